"""What the engine asks of an encoder, which turns media into embeddings."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from playhead.checkpoint.tensors import Floats

Part = Mapping[str, Any]  # Of a message's content.


class OpenedPart(NamedTuple):
    """A part that has been read and checked. Only `encode` is slow."""

    digest: str
    tokens: int
    # Gives a row for each token. Results are reused only under an equal cache salt, so that no
    # tenant can learn from timing what another has sent.
    encode: Callable[[str | None], Floats]


class Encoder(Protocol):
    """A model that makes embeddings from some kinds of message part. It runs beside the core."""

    @property
    def part_types(self) -> tuple[str, ...]: ...

    def open(self, parts: list[Part]) -> list[OpenedPart]:
        """Reads all the parts of one prompt. A bad one raises `RequestError`."""
