"""Matches a graph's weights with a GGUF model's tensors."""

from collections.abc import Mapping

from playhead.checkpoint.formats.parts import Format, Parts, Scheme
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.gguf.tensors import GgufTensor
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import StoredTensor
from playhead.checkpoint.weights import Weights
from playhead.graph.ops import BLOCK_INPUTS, Weight


class GgufFormat:
    """Names the format. A tensor has its blocks' scales in it, so there are no parts to open."""

    name = "gguf"
    scheme = Scheme("int4", BLOCK_INPUTS)

    def open(self, parts: Parts) -> Quantised | None:
        return None


class GgufWeights(Weights):
    """A GGUF model's tensors. Binding them reads only the headers, and errors use their names."""

    described_by = "its metadata"

    def __init__(
        self,
        folder: GgufFolder,
        name: str,
        tensors: Mapping[str, StoredTensor],
        format: Format | None = None,
    ) -> None:
        super().__init__(name, tensors, format)
        self._folder = folder

    def plain(self, weight: Weight) -> StoredTensor | None:
        stored = super().plain(weight)
        return None if isinstance(stored, GgufTensor) else stored

    def _open_quantised(self, weight: Weight, outline: bool = False) -> Quantised | None:
        stored, part = self._tensors.get(weight.name), weight.shard
        if not isinstance(stored, GgufTensor):
            return super()._open_quantised(weight, outline)  # A drafter's may have its own format.
        if not (weight.is_matrix and weight.rounds):
            return None
        if stored.shape != (part.whole if part else weight.shape):
            return None  # It is refused as a float tensor would be.
        quantised = stored.quantised(outline)
        return quantised.take(part.indices, part.axis) if quantised and part else quantised

    def _stored_name(self, name: str) -> str:
        recipe = self._folder.recipes.get(name)
        return recipe.pieces[0].name if recipe else self._folder.layout.in_gguf(name)
