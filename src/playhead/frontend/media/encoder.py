"""What the engine asks of an encoder, which turns media into embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from playhead.adapters.tower import TowerAdapter
from playhead.step import Supplied

if TYPE_CHECKING:  # A front end's process has no runtime.
    from playhead.runtime.plan.model import ModelSpec

Part = Mapping[str, Any]  # Of a message's content.
IsUnwanted = Callable[[], bool]


class UnwantedError(Exception):
    """An encoder has stopped, since nobody waits for its result."""


@dataclass(eq=False)
class OpenedPart:
    """A part that has been read and checked. Its positions count from its first token."""

    digest: str  # Of all that its embeddings depend on, besides the model.
    ids: Sequence[int]  # What stands for it in the prompt.
    uncut: Sequence[tuple[int, int]]  # The ranges whose tokens attend to each other.
    # The slow work, which may raise `UnwantedError`. After a weight update it is done again.
    encode: Callable[[IsUnwanted], Sequence[Supplied]]
    supplied: Sequence[Supplied] = ()
    updates: int = 0  # Those that the encoder had had when it made `supplied`.


class Encoder(Protocol):
    """A model that makes embeddings from some kinds of message part. It runs beside the core."""

    cache_bytes: int  # Of embeddings to keep, for the later turns of a conversation.

    def open(self, parts: list[Part], adapter: TowerAdapter | None) -> list[OpenedPart]:
        """Reads all the parts of one prompt. A bad one raises `RequestError`."""

    def stage(self, spec: "ModelSpec") -> Callable[[], None]:
        """Reads another folder's weights, and returns the call that puts them in use."""

    def close(self) -> None: ...
