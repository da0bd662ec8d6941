"""Limits on a request, checked before it is parsed."""

import numpy as np

from playhead.server.http.errors import ApiError

MAX_HEAD_BYTES = 1 << 20
MAX_BODY_BYTES = 16 << 20
MAX_NESTING = 64
MAX_CONTAINERS = 100_000

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[*b"[{]}"]] = 1, 1, -1, -1


def check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")


def check_structure(body: bytes) -> None:
    """Refuses JSON that is nested too deep or has too many objects and lists.

    Parsing holds the GIL, for a time that grows with their number.
    """
    if body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    marks = np.frombuffer(plain, np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    if _DEPTH_CHANGE[brackets[: 2 * MAX_CONTAINERS]].cumsum().max(initial=0) > MAX_NESTING:
        raise ApiError(400, f"the body's JSON is nested more than {MAX_NESTING} deep")
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ApiError(400, f"the body's JSON has more than {MAX_CONTAINERS:,} objects and lists")
