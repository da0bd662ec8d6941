"""The messages between the ingress and the replicas."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from playhead.frontend.weight_commands import Pause, RenameWeights, UpdateWeights
from playhead.messages import FIRST_WEIGHT_VERSION
from playhead.server.http.access import Caller

_FIRST_NAME = RenameWeights(FIRST_WEIGHT_VERSION)


@dataclass(frozen=True, eq=False)
class Forwarded:
    """An HTTP request that has passed the ingress's checks."""

    method: str
    path: str
    query: bytes
    headers: Sequence[tuple[bytes, bytes]]
    body: bytes
    caller: Caller
    adapters_version: int
    keys: Sequence[int] = ()  # For the router.
    weights_serial: int = 0


class Head(NamedTuple):
    """A reply's status and headers."""

    status: int
    headers: Sequence[tuple[bytes, bytes]]
    missing: Sequence[str] = ()  # The adapters that the ingress may load, to try again.


class Answer(NamedTuple):
    """One replica's whole reply to a request that went to all of them."""

    replica: int
    pid: int
    status: int
    body: bytes


class Entry(NamedTuple):
    """A copy of an adapter as it was loaded, whatever has since become of its folder."""

    version: int
    path: str
    pinned: bool
    files: Any  # In Ray's object store: their contents by name.


@dataclass(frozen=True)
class WeightRecord:
    """What every replica should serve."""

    serial: int = 0  # It rises with each change.
    updates: int = 0
    update: UpdateWeights | None = None  # The last one.
    sample: str = ""  # Of its files.
    version: RenameWeights = _FIRST_NAME
    pause: Pause | None = None
