"""What passes between the front and the replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from playhead.server.http.access import Caller


@dataclass(frozen=True, eq=False)
class Forwarded:
    """An HTTP request that has passed the front's checks."""

    method: str
    path: str
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes
    caller: Caller
    adapters_version: int
    keys: Sequence[int] = ()  # For the router.


class Head(NamedTuple):
    status: int
    headers: Sequence[tuple[bytes, bytes]]


class Answer(NamedTuple):
    """One replica's, to a request that went to all."""

    replica: int
    pid: int
    status: int
    body: bytes


class Entry(NamedTuple):
    """An adapter as it was when it was loaded, whatever has become of its folder."""

    version: int
    path: str
    pinned: bool
    files: Any  # In Ray's object store: their contents by name.
