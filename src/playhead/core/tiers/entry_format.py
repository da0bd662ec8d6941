"""A page or a snapshot as a file. It is a stored format, which docs/scaling.md describes."""

from struct import Struct

import numpy as np
from numpy.typing import NDArray

from playhead.core.cache.transfer import Key, Piece

VERSION = 1

_MAGIC = b"PLAYHEAD"
_NAME = Struct("<8sIi32s")  # The magic, the version, the group and the digest.
_SHAPE = Struct("<IIQ")  # The lag, the blocks, and the bytes in each.
_CHECKED = _NAME.size + _SHAPE.size
HEADER_BYTES = _CHECKED + 16  # It ends with a checksum of all else in the file.


def header_of(piece: Piece) -> bytes:
    """Returns what comes before a piece's contents in its file."""
    fields = _name(piece.key) + _SHAPE.pack(piece.lag, *piece.contents.shape)
    from xxhash import xxh3_128  # A GPU's image may lack it.

    checksum = xxh3_128(fields)
    checksum.update(np.ascontiguousarray(piece.contents).data)
    return fields + checksum.digest()


def decode(key: Key, file: NDArray[np.uint8]) -> Piece | None:
    """Returns None if the file is damaged, cut off, another key's or of another version."""
    header, contents = file[:HEADER_BYTES].tobytes(), file[HEADER_BYTES:]
    if not (len(contents) and header.startswith(_name(key))):
        return None
    lag, blocks, width = _SHAPE.unpack_from(header, _NAME.size)
    if blocks * width != len(contents):
        return None
    piece = Piece(key, contents.reshape(blocks, width), lag)
    return piece if header_of(piece) == header else None


def _name(key: Key) -> bytes:
    return _NAME.pack(_MAGIC, VERSION, key.group, key.digest)
