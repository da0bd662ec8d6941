"""Finds the damage to an audio file that FFmpeg passes over without a word."""

import struct
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import AudioFrame

_DAMAGED = "it is cut short or damaged"
_UNKNOWN_SIZE = 1 << 29  # Writers to a pipe state one huge size or another.
_SPARE_BYTES = 64  # Some writers count the WAV's header as data.
_SPARE_FRAMES = 2  # MP3 encoders differ on which frames count.
_MOST_HEADERS = 1000  # Tags or chunks before the sound. Each costs time under the GIL.
_SPARE_PAGES = 10_000  # Beyond one for each packet: headers, pictures and other streams.
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_whole(content: bytes, container: str, packets: int) -> None:
    """`container` is FFmpeg's name for it, and `packets` how many it read. Raises ValueError."""
    body = _after_tags(content)
    match container:
        case "wav":
            end = _stated_wav_end(body)
            whole = end <= len(body) + _SPARE_BYTES and not body.startswith(b"RIFF", end)
        case "mp3":
            whole = _stated_mp3_frames(body) <= packets + _SPARE_FRAMES
        case "ogg":
            whole = _ogg_pages_hold(body, packets + _SPARE_PAGES)
        case _:
            whole = True
    if not whole:
        raise ValueError(_DAMAGED)


def check_follows(frame: "AudioFrame", last: "AudioFrame") -> None:
    """For FLAC, whose frames are numbered. In Opus a gap may be a silence. Raises ValueError."""
    if frame.pts is None or last.pts is None or frame.pts > last.pts + last.samples:
        raise ValueError(_DAMAGED)


def _after_tags(content: bytes) -> bytes:
    at = 0
    for _ in range(_MOST_HEADERS):
        if not content.startswith(b"ID3", at) or len(header := content[at : at + 10]) < 10:
            break
        size = sum(byte << 7 * place for place, byte in enumerate(header[:5:-1]))
        at += size + (20 if header[5] & 0x10 else 10)
    return content[at:]


def _stated_wav_end(body: bytes) -> int:
    """Where the sound should end. FFmpeg stops there, though a second file may follow."""
    at, long_size = 12, _UNKNOWN_SIZE
    order = ">" if body.startswith(b"RIFX") else "<"
    for _ in range(_MOST_HEADERS):
        if at + 8 > len(body):
            break
        name, size = struct.unpack_from(order + "4sI", body, at)
        at += 8
        if name == b"ds64":  # RF64 states its sizes here.
            long_size = int.from_bytes(body[at + 8 : at + 16], "little")
        elif name == b"data":
            size = long_size if size == 0xFFFF_FFFF else size
            return at + size if size < _UNKNOWN_SIZE else len(body)
        at += size + size % 2
    return len(body)


def _stated_mp3_frames(body: bytes) -> int:
    """From the Xing header, which follows the first frame's side information, or else 0."""
    for at in (13, 21, 36):
        header = body[at : at + 12]
        if header[:4] in (b"Xing", b"Info") and int.from_bytes(header[4:8]) & 1:
            return int.from_bytes(header[8:])
    return 0


def _ogg_pages_hold(body: bytes, most_pages: int) -> bool:
    """A recording may stop after any page, but tags may follow only one that is marked last."""
    at, last = body.find(b"OggS"), False
    for _ in range(most_pages):
        if not body.startswith(b"OggS", at) or at + 27 > len(body):
            return last or at == len(body)
        data = at + 27 + body[at + 26]
        page = body[at : data + sum(body[at + 27 : data])]
        if not _ogg_checksum_holds(page):
            return False
        at, last = at + len(page), bool(page[5] & 4)
    return False


def _ogg_checksum_holds(page: bytes) -> bool:
    """Ogg's CRC is zlib's with each byte's bits mirrored, and with neither end inverted."""
    mirrored = page.translate(_MIRRORED)
    found = zlib.crc32(mirrored[:22] + bytes(4) + mirrored[26:], 0xFFFF_FFFF) ^ 0xFFFF_FFFF
    return found.to_bytes(4) == mirrored[22:26]
