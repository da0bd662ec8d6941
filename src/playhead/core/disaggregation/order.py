"""What passes between a decode server and a prefill server, whatever carries it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from playhead.core.cache.transfer import Key, Piece
from playhead.runtime.parallel.handshake import SECRET_VARIABLE
from playhead.step import Supplied

BEAT_SECONDS = 0.25  # A prefill server that has nothing to send yet says so this often.
SILENCE_SECONDS = 10  # After which a decode server gives it up.

NO_PEERS = (
    "this decode server computes every prompt itself: it calls only the prefill servers that "
    "--disaggregation-peers names, never one that a request names"
)
NO_PORT = (
    f"this prefill server takes no orders from decode servers: set {SECRET_VARIABLE} to the same "
    "secret on both sides ('openssl rand -hex 32' makes one), for --disaggregation-bootstrap-port"
)
OTHER_MODEL = (
    "it has other weights, arithmetic, ranks, speculation or another build of Playhead; "
    "start both sides alike"
)


@dataclass(frozen=True, eq=False)
class Order:
    """A prompt to compute, with the pages and snapshots of it to send back."""

    identity: str  # Of the weights, the arithmetic and the build.
    keys: Sequence[Key]  # In the order in which they are wanted.
    tokens: Sequence[int]
    adapter: str | None  # By digest.
    salt: str | None  # With the tenant's part in it.
    supplied: Sequence[Supplied]
    uncut: Sequence[tuple[int, int]]
    vocab: int
    tenant: str
    priority: int
    share: int  # The orders of one job have the same.


class Parcel(NamedTuple):
    """An order's next pieces. One with none says that the prefill server is still at work."""

    pieces: Sequence[Piece] = ()
    cached_tokens: int = 0  # Of the prompt, that the prefill server did not have to compute.


class PrefillPeer(Protocol):
    """A prefill server, as a decode server calls it."""

    @property
    def name(self) -> str: ...

    def fit(self, host: str, port: int | None) -> int:
        """Returns how well it matches a router's choice: 0 if not at all, and more if better."""

    def fetch(self, order: Order) -> Generator[Parcel, None, None]:
        """Yields parcels as they come. Closing it cancels the order.

        It raises `TimeoutError` if the server is silent or out of reach, and else `OSError` or
        `PlayheadError`.
        """
