"""What an architecture's file returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from playhead.checkpoint.config import Config
from playhead.graph.ops import Graph, Value
from playhead.graph.recorder import Recorder
from playhead.models.vision.base import Vision
from playhead.step import DraftBlock

Task = Literal["embed", "score"]  # A vector for each text, or a number for each pair.


@dataclass(frozen=True)
class Media:
    """How a model takes audio. Its encoder's tensors are among the spare ones."""

    placeholder: int  # The token whose places the encoder's embeddings take.
    has_adapter: bool  # In the model's own folder, for the requests that have media and no others.
    to_transcribe: str  # The words that it was trained with.


@dataclass(frozen=True)
class Pooling:
    """How an embedding or reranking model takes its texts, and what becomes of its results."""

    task: Task
    activates: bool = True  # A vector is scaled to length 1, or a score goes through a sigmoid.
    dimensions: int | None = None  # Vectors are cut to so many by default.
    similarity: str = "cosine"  # How two vectors are scored.
    max_length: int | None = None  # That it was trained for, if less than its context.
    prompts: Mapping[str, str] = field(default_factory=dict)  # What may go before a text, by name.
    default_prompt: str = ""
    pools_prompt: bool = True
    lower_case: bool = False
    takes_chats: bool = False  # Its texts go through its chat template.
    add_generation_prompt: bool = False
    answers_yes_or_no: bool = False  # Its score compares the logits of two tokens.
    folders: tuple[str, ...] = ()  # Of sentence-transformers' modules that have weights.
    head: tuple[str, ...] = ()  # What follows the layers, in words. It is part of the recording.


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
    vision: Vision | None = None  # If its graph takes images.
    # The model that does, given its image processor's config.
    with_vision: "Callable[[Config], Model] | None" = field(default=None, repr=False)
    with_mtp: "Callable[[int], Model] | None" = None  # The model for so many drafts a step.
    layers: int = 0
    # Records the graph again, for a drafter.
    with_taps: Callable[[Taps], Graph] | None = field(default=None, repr=False)
    block: DraftBlock | None = None  # If `drafting` takes a block, and not a token, of a request.
    pooling: Pooling | None = None  # If its graph gives vectors or scores, and not tokens.
    cuts: tuple[int, ...] = ()  # The first layer of each pipeline stage but the first.

    @property
    def root(self) -> str:
        """What comes before `model.` and `lm_head` in the names of the text model's weights."""
        return self.graph.body[0].modules[0].name.rpartition("model.embed_tokens")[0]

    def map_graphs(self, change: Callable[[Graph], Graph]) -> "Model":
        drafting = self.drafting and change(self.drafting)
        return replace(self, graph=change(self.graph), drafting=drafting)
