"""A trained drafter's folder, and how its tensors stand beside its target's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from playhead.checkpoint.config import Config
from playhead.checkpoint.drafters import EMBEDDING, HEAD, PREFIX, list_drafter_tensors, same_tensor
from playhead.checkpoint.expected import expect_weights
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats import read_format
from playhead.checkpoint.formats.parts import Format
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.tensors import StoredTensor
from playhead.graph.ops import Graph, Module
from playhead.models.model import Model


@dataclass(frozen=True)
class DrafterSpec:
    """An EAGLE-3 or DFlash drafter, as its config describes it."""

    folder: Folder
    config: Config
    format: Format | None

    def tensors_beside(
        self, target: Mapping[str, StoredTensor], graph: Graph, show_progress: bool
    ) -> dict[str, StoredTensor]:
        """Returns the target's tensors and its own, less its copies of the embedding and head."""
        tensors = {**target, **list_drafter_tensors(self.folder, graph.vocab, show_progress)}
        for name, original in _lendable(graph).items():
            if same_tensor(tensors, f"{name}.weight", original.weight.name):
                del tensors[f"{name}.weight"]
        return tensors

    def borrowing(self, model: Model, is_stored: Callable[[str], bool] | None) -> Model:
        """Gives it the target's embedding and head where it stores none, or most likely doesn't."""
        lent = _lendable(model.graph)
        if is_stored:
            lent = {name: each for name, each in lent.items() if not is_stored(f"{name}.weight")}
        elif self.config.has("draft_vocab_size"):
            del lent[HEAD]

        def borrowed(own: Module) -> Module:
            other = lent.get(own.name, own)
            return other if other.weight.shape == own.weight.shape else own

        return model.map_graphs(lambda graph: graph.map_modules(borrowed))

    def expect_weights(self, graph: Graph, as_target: Graph) -> Graph:
        """Types its own modules of `graph` by its config, and takes the others from `as_target`."""
        typed = expect_weights(graph, self.config, self.format).modules()
        own = {module.name: module for module in typed if module.name.startswith(PREFIX)}
        return as_target.map_modules(lambda module: own.get(module.name, module))


def read_drafter(name: str) -> DrafterSpec:
    folder = open_folder(name, None)
    config = Config(folder.read_json("config.json"), f"{folder.name}: config.json")
    return DrafterSpec(folder, config, read_format(folder, config))


def _lendable(graph: Graph) -> dict[str, Module]:
    return {EMBEDDING: graph.body[0].modules[0], HEAD: graph.projection.modules[0]}
