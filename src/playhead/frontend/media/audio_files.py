"""Decodes audio files with FFmpeg. libsndfile silently stops at an MP3's estimated length."""

import errno
import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from playhead.checkpoint.tensors import Floats

if TYPE_CHECKING:
    from av import AudioFrame, Packet
    from av.container import InputContainer

# Other formats, such as playlists, would have it open files and URLs.
_OPTIONS = {"format_whitelist": "wav,flac,mp3,ogg", "protocol_whitelist": "none"}
_MOST_PACKETS_A_SECOND = 1000  # Each costs time under the GIL. Opus, at its finest, has 400.

_DAMAGED = "it is cut short or damaged"
# Given a file's real size, FFmpeg clips a WAV's length to it, and guesses an MP3's from it. With
# these sizes it reports only what the header states.
_CLAIMED_SIZES = {"wav": 1 << 40, "mp3": 1}
_UNKNOWN_SIZE = 1 << 29  # Writers to a pipe state one huge size or another.
# Some writers count a WAV's header as sound, and MP3 encoders differ on which frames count.
_SPARE_SAMPLES = {"wav": 64, "mp3": 1152, "ogg": 4096}
_SPARE_SHARE = 0.01  # A compressed WAV's length is worked out from a rounded rate.
_SOUND_MARKS = {"wav": b"WAVEfmt ", "ogg": b"OggS"}  # What begins a file, or a page.
_NEXT_IN_CHAIN = b"OggS\0\2"  # Begins the headers of an OGG that was joined to the one before.
_SPARE_BYTES = 64  # For a page's header, and for a page with no sound.
_SPARE_BYTES_BEFORE = 700  # For the pages that hold the codec's headers, and the tags.
_LONGEST_LEAD_SECONDS = 0.1  # An Opus encoder's is at most 0.08.


def decode(content: bytes) -> tuple[Iterator[Floats], int]:
    """Returns a file's sound as blocks of [time, channel], and its rate. Raises ValueError."""
    frames = _frames(content)
    first = next(frames, None)
    if first is None:
        raise ValueError("it holds no sound")

    def blocks() -> Iterator[Floats]:
        for frame in chain([first], frames):
            if frame.rate != first.rate:
                raise ValueError("its rate changes")
            yield _samples(frame)

    return blocks(), first.rate


def _frames(content: bytes) -> Iterator["AudioFrame"]:
    """Yields the decoded frames. Raises if the file is damaged, or shorter than it states."""
    with _as_value_errors(), _open(io.BytesIO(content)) as file:
        if not file.streams.audio:
            return
        stream, container = file.streams.audio[0], file.format.name
        if container == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        seconds, codec, next_pts = 0.0, stream.codec_context.name, None
        for count, packet in enumerate(_packets(file, content)):
            if count > _MOST_PACKETS_A_SECOND * (seconds + 1):
                raise ValueError("its packets are too short")
            for frame in packet.decode() if packet.stream is stream else ():
                if container == "flac" and frame.pts is not None:  # Its frames are numbered.
                    if next_pts is not None and frame.pts > next_pts:
                        raise ValueError(_DAMAGED)
                    next_pts = frame.pts + frame.samples
                seconds += frame.samples / max(frame.rate, 1)
                yield frame
        stated = _stated_seconds(content, container)
        is_estimate = container == "wav" and not codec.startswith("pcm_")
        missing = stated * (1 - _SPARE_SHARE * is_estimate) - seconds
        if round(missing * (stream.rate or 1)) > _SPARE_SAMPLES.get(container, 0):
            raise ValueError(f"{_DAMAGED}: it has {seconds:.2f} s of the {stated:.2f} s it states")


def _packets(file: "InputContainer", content: bytes) -> Iterator["Packet[Any]"]:
    """Yields the packets. Raises if FFmpeg passes over an OGG's bad page or a second WAV."""
    stream, mark = file.streams.audio[0], _SOUND_MARKS.get(file.format.name)
    # Sound that starts late, and further on than the codec's headers reach, has lost a page.
    starts_late = (stream.start_time or 0) * (stream.time_base or 0) > _LONGEST_LEAD_SECONDS
    headers = len(stream.codec_context.extradata or b"") + _SPARE_BYTES_BEFORE
    last, end = 0, headers if starts_late else len(content)
    for packet in file.demux():
        if mark and (start := packet.pos) is not None:
            reach = end + _SPARE_BYTES
            if start > reach and not 0 <= content.find(_NEXT_IN_CHAIN, last + 1, start) <= reach:
                raise ValueError(_DAMAGED)
            # An OGG's packets have the position of their page, and take a little more than their
            # size: a byte of length for each 255, and a header for each further page.
            end = max(start, end if last else 0) + packet.size + packet.size // 90 + 1
            last = start
        yield packet
    # Tags may follow the sound, but no more sound may.
    if mark and len(content) - end > _SPARE_BYTES and content.find(mark, last + 1) >= 0:
        raise ValueError(_DAMAGED)


def _stated_seconds(content: bytes, container: str) -> float:
    """Returns the length that the file states, or 0 if it states none."""
    with _open(_OfClaimedSize(content, _CLAIMED_SIZES.get(container, len(content)))) as file:
        stream = file.streams.audio[0]
        if stream.codec_context.name == "opus":  # A recording of a call leaves its silences out.
            return 0
        seconds = float((stream.duration or 0) * (stream.time_base or 0))
        return seconds if seconds * (stream.bit_rate or 0) / 8 < _UNKNOWN_SIZE else 0


class _OfClaimedSize(io.BytesIO):
    """A file whose end seems to be at `size`."""

    def __init__(self, content: bytes, size: int) -> None:
        super().__init__(content)
        self._size = size

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence == io.SEEK_END:
            return super().seek(max(0, self._size + offset))
        return super().seek(offset, whence)


def _open(source: io.BytesIO) -> "InputContainer":
    import av

    return av.open(source, "r", container_options=_OPTIONS, metadata_errors="ignore")


@contextmanager
def _as_value_errors() -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        cause = "it is in another format" if error.errno == errno.EINVAL else error.strerror
        raise ValueError(cause) from error


def _samples(frame: "AudioFrame") -> Floats:
    """Returns a frame as floats of [time, channel], with full scale at 1."""
    raw = frame.to_ndarray()
    raw = raw.T if frame.format.is_planar else raw.reshape(frame.samples, -1)
    if raw.dtype.kind == "f":
        return raw.astype(np.float32)
    half = 1 << (8 * raw.itemsize - 1)
    return (raw.astype(np.float32) - half * (raw.dtype.kind == "u")) / np.float32(half)
