"""Limits on a request, checked before it is parsed, and on the memory that it leaves behind."""

import ctypes
from collections import Counter

import numpy as np

from playhead.errors import OverloadedError
from playhead.server.http.errors import ApiError

MAX_HEAD_BYTES = 1 << 20
MAX_BODY_BYTES = 16 << 20
MAX_ARRIVING_BYTES = 32 * MAX_BODY_BYTES  # Of one key's large bodies that have come in part.
MAX_NESTING = 64
MAX_CONTAINERS = 100_000
MAX_KEYS = 300_000
MAX_KEYS_OF_OBJECT = 32_768  # Checked as it is parsed. Each key could give an error of its own.
MAX_VALUES = 3_000_000  # More token ids than the largest body holds.

SMALL_BODY_BYTES = 1 << 16  # Checking and parsing one takes the event loop a millisecond or two.

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From malloc.h.
_LARGE_BLOCK_BYTES = 2 << 20  # A step makes nothing so large, but for the masks of a full batch.

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[*b"[{]}"]] = 1, 1, -1, -1


class ArrivingBodies:
    """Counts what has come of the large bodies that are not yet whole, by API key.

    As with the queue, a key may hold no more than would stay free of twice the limit. So those that
    take all that they can leave room for others.
    """

    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    def hold(self, key: str, size: int) -> None:
        """Counts more bytes, or raises and counts none."""
        if self._held[key] + size > 2 * MAX_ARRIVING_BYTES - self._held.total() - size:
            raise OverloadedError("too many large bodies are arriving at once; retry shortly")
        self._held[key] += size

    def release(self, key: str, size: int) -> None:
        self._held -= Counter({key: size})


def give_back_large_blocks() -> None:
    """Has glibc unmap a large block once it is free. It would keep some for every thread."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _LARGE_BLOCK_BYTES)


def check_length(length: int, has_access: bool = True) -> None:
    """A caller without a key reaches the probes, but must not make the server hold a large body."""
    if length > SMALL_BODY_BYTES and not has_access:
        raise ApiError(413, f"without a key, a body may have {SMALL_BODY_BYTES >> 10} KiB")
    if length > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def check_structure(body: bytes) -> None:
    """Refuses JSON that is nested too deep or has too many objects, lists, keys or values.

    Parsing holds the GIL, for a time that grows with their number.
    """
    if len(body) <= MAX_KEYS and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(plain, np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    colons, commas = marks == ord(":"), marks == ord(",")
    brackets = marks[~(colons | commas)]
    if _DEPTH_CHANGE[brackets[: 2 * MAX_CONTAINERS]].cumsum().max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the body's JSON is nested more than {MAX_NESTING} deep")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ApiError(400, f"the body's JSON has more than {MAX_CONTAINERS:,} objects and lists")
    for found, most, name in ((colons, MAX_KEYS, "keys"), (commas, MAX_VALUES, "values")):
        if np.count_nonzero(found) > most:
            raise ApiError(400, f"the body's JSON has more than {most:,} {name}")
