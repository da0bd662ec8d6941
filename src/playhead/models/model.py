"""What an architecture's file returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from playhead.graph.ops import Graph


@dataclass(frozen=True)
class Media:
    """How a model takes input other than text. Its encoder's tensors are among the spare ones."""

    placeholder: int  # The token whose places the encoder's embeddings take.
    has_adapter: bool  # In the model's own folder, for the requests that have media and no others.
    to_transcribe: str  # The words that it was trained with.


@dataclass(frozen=True)
class Model:
    """A model's graphs, and what its checkpoint holds beside their weights."""

    graph: Graph
    context: int  # The most positions that it was made for.
    spare: tuple[str, ...] = ()  # Tensors whose names start so have no part in its text.
    drafting: Graph | None = None  # Guesses the next token, with the graph's weights and cache.
    media: Media | None = None
    with_mtp: "Callable[[int], Model] | None" = None  # The model for so many drafts a step.

    @property
    def root(self) -> str:
        """What comes before `model.` and `lm_head` in the names of the text model's weights."""
        return self.graph.body[0].modules[0].name.removesuffix("model.embed_tokens")

    def map_graphs(self, change: Callable[[Graph], Graph]) -> "Model":
        drafting = self.drafting and change(self.drafting)
        return replace(self, graph=change(self.graph), drafting=drafting)
