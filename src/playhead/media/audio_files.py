"""Audio files, through FFmpeg. libsndfile stops at an MP3's estimated length, without a word."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from playhead.checkpoint.tensors import Floats
from playhead.media.audio_damage import check_follows, check_whole

if TYPE_CHECKING:
    from av import AudioFrame

# Other formats, such as playlists, would have it open files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none"}
_MOST_PACKETS_A_SECOND = 1000  # Each costs time under the GIL. Opus, at its finest, has 400.


def decode(content: bytes) -> tuple[Iterator[Floats], int]:
    """Blocks of [time, channel], to the end of the data, and their rate. Raises ValueError."""
    frames = _frames(content)
    if (first := next(frames, None)) is None:
        raise ValueError("it holds no sound")

    def blocks() -> Iterator[Floats]:
        for frame in chain([first], frames):
            if frame.rate != first.rate:
                raise ValueError("its rate changes")
            yield _samples(frame)

    return blocks(), first.rate


def _frames(content: bytes) -> Iterator["AudioFrame"]:
    import av

    source = io.BytesIO(content)
    with (
        _as_value_errors(),
        av.open(source, "r", container_options=_OPTIONS, metadata_errors="ignore") as file,
    ):
        if not file.streams.audio:
            return
        stream, container = file.streams.audio[0], file.format.name
        if container == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        count, seconds, last = 0, 0.0, None
        for count, packet in enumerate(file.demux(stream)):
            if count > _MOST_PACKETS_A_SECOND * (seconds + 1):
                raise ValueError("its packets are too short")
            for frame in packet.decode():
                if container == "flac" and last is not None:
                    check_follows(frame, last)
                seconds, last = seconds + frame.samples / max(frame.rate, 1), frame
                yield frame
        check_whole(content, container, count)


@contextmanager
def _as_value_errors() -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        cause = "it is in another format" if error.errno == errno.EINVAL else error.strerror
        raise ValueError(cause) from error


def _samples(frame: "AudioFrame") -> Floats:
    raw = frame.to_ndarray()
    raw = raw.T if frame.format.is_planar else raw.reshape(frame.samples, -1)
    if raw.dtype.kind == "f":
        return raw.astype(np.float32)
    half = 1 << (8 * raw.itemsize - 1)
    return (raw.astype(np.float32) - half * (raw.dtype.kind == "u")) / np.float32(half)
