"""Reads a message's audio, and resamples it to one channel at the model's rate."""

import base64
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from playhead.checkpoint.tensors import Floats
from playhead.errors import RequestError
from playhead.frontend.media.audio_files import decode

AUDIO_PARTS = ("input_audio", "audio_url", "audio")
FIELD = "audio"

_MOST_SAMPLES = 1 << 28  # Over all channels. A small file of silence can hold far more.
_RATES = range(1000, 768_001)


@dataclass(frozen=True, eq=False)
class Audio:
    """A clip: a file's path or bytes, or with `rate`, samples as [time] or [time, channel]."""

    source: bytes | str | os.PathLike[str] | ArrayLike
    rate: int | None = None


def read_part(part: Mapping[str, Any], rate: int, most_seconds: float) -> Floats:
    """Returns a message part's audio as mono samples at `rate`.

    Only an `Audio`, which no JSON can make, may name a file.
    """
    try:
        match part:
            case {"type": "audio", "audio": Audio() as audio}:
                pass
            case {"type": "input_audio", "input_audio": {"data": str(data)}}:
                audio = Audio(_from_base64(data))
            case {"type": "audio_url", "audio_url": {"url": str(url)}}:
                if not url.startswith("data:"):
                    raise RequestError(FIELD, "the server fetches no URLs; send it as input_audio")
                audio = Audio(_from_base64(url))
            case _:
                raise RequestError(FIELD, "needs input_audio.data, which is the file in base64")
        return _resampled(*_blocks(audio, most_seconds), rate)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise RequestError(FIELD, f"is not valid WAV, FLAC, MP3 or OGG: {error!s:.200}") from error


def _from_base64(text: str) -> bytes:
    data = text.partition(",")[2] if text.startswith("data:") else text
    return base64.b64decode("".join(data.split()), validate=True)


def _blocks(audio: Audio, most_seconds: float) -> tuple[Iterator[Floats], int]:
    """Returns mono blocks and their rate. They are counted as read, since a header may be wrong."""
    if audio.rate is None:
        source = audio.source
        blocks, rate = decode(source if isinstance(source, bytes) else Path(source).read_bytes())  # type: ignore[arg-type]
    else:
        samples, rate = np.asarray(audio.source), audio.rate
        if samples.dtype.kind != "f" or samples.ndim not in (1, 2):
            raise RequestError(FIELD, "samples must be floats, as [time] or [time, channel]")
        blocks = iter([samples.astype(np.float32).reshape(len(samples), -1)])
    if rate not in _RATES:
        raise RequestError(FIELD, f"its rate must be from {_RATES[0]:,} to {_RATES[-1]:,}")

    def checked() -> Iterator[Floats]:
        frames = 0
        for block in blocks:
            frames += len(block)
            if frames > most_seconds * rate or frames * block.shape[1] > _MOST_SAMPLES:
                raise RequestError(FIELD, "is longer than --max-audio-seconds allows a request")
            if not np.abs(block).max() < 1e9:
                raise RequestError(FIELD, "holds samples that are not finite")
            yield block.mean(1)

    return checked(), rate


def _resampled(blocks: Iterator[Floats], rate: int, wanted: int) -> Floats:
    import soxr

    nothing = np.zeros(0, np.float32)
    if rate == wanted:
        return np.concatenate([nothing, *blocks])
    stream = soxr.ResampleStream(rate, wanted, 1)
    pieces = [stream.resample_chunk(block) for block in blocks]
    pieces.append(stream.resample_chunk(nothing, last=True))
    return np.concatenate(pieces)
