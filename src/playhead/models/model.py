"""What an architecture's file returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from playhead.graph.ops import Graph, Value
from playhead.graph.recorder import Recorder
from playhead.step import DraftBlock


@dataclass(frozen=True)
class Media:
    """How a model takes input other than text. Its encoder's tensors are among the spare ones."""

    placeholder: int  # The token whose places the encoder's embeddings take.
    has_adapter: bool  # In the model's own folder, for the requests that have media and no others.
    to_transcribe: str  # The words that it was trained with.


class Taps(NamedTuple):
    """The hidden states that a drafter takes from a model's step."""

    layers: Sequence[int]  # Those whose inputs it reads. The number of layers is for the output.
    read: Callable[[Recorder, list[Value]], None]  # Records its ops, once all of them exist.


@dataclass(frozen=True)
class Model:
    """A model's graphs, and what its checkpoint holds beside their weights."""

    graph: Graph
    context: int  # The most positions that it was made for.
    spare: tuple[str, ...] = ()  # Tensors whose names start so have no part in its text.
    drafting: Graph | None = None  # Guesses the next token, with the graph's weights and cache.
    media: Media | None = None
    with_mtp: "Callable[[int], Model] | None" = None  # The model for so many drafts a step.
    layers: int = 0
    # Records the graph again, for a drafter.
    with_taps: Callable[[Taps], Graph] | None = field(default=None, repr=False)
    block: DraftBlock | None = None  # If `drafting` takes a block, and not a token, of a request.

    @property
    def root(self) -> str:
        """What comes before `model.` and `lm_head` in the names of the text model's weights."""
        return self.graph.body[0].modules[0].name.removesuffix("model.embed_tokens")

    def map_graphs(self, change: Callable[[Graph], Graph]) -> "Model":
        drafting = self.drafting and change(self.drafting)
        return replace(self, graph=change(self.graph), drafting=drafting)
