"""Opens a folder of new weights for a recorded model, and refuses one that it does not fit."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from playhead.backends.contract import Backend, Layout, Program, StagedWeights
from playhead.checkpoint.copies import check_finite, converted, unmapped
from playhead.checkpoint.drafters import PREFIX
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import FLOAT_DTYPES, Tensor
from playhead.checkpoint.weights import Weights
from playhead.errors import ModelError
from playhead.graph.ops import Graph, Module, Weight
from playhead.models import build_model
from playhead.models.folders import read_model_folder
from playhead.models.model import Model
from playhead.progress import format_bytes
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.model import ModelSpec
from playhead.runtime.plan.plan import lay_out_stages
from playhead.settings import Settings

_RESTART = "start a server on it instead"
_RESERVE = 100 << 20  # Bytes that an update leaves free.
# Saving a model rewrites these, and none of them is why two graphs differ.
_BOOKKEEPING = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")


@dataclass(frozen=True)
class Checkpoint:
    """A folder whose config and tensors fit a recorded model. Its numbers are yet to be read."""

    spec: ModelSpec
    weights: Weights
    layout: Layout  # The recorded one, with this folder's scales for an FP8 cache.
    dtypes: Mapping[str, str]  # For each matrix of another float type, the one that is served.
    check_wanted: Callable[[], None]  # It raises to stop the reading.

    def stage(self, program: Program) -> StagedWeights:
        """Reads and packs this rank's share, beside the steps."""
        assert program.stage_weights
        return program.stage_weights(self.layout, self._read)

    def _read(self, weight: Weight) -> Tensor | Quantised:
        self.check_wanted()
        found = self.weights.read(weight)
        if not (isinstance(found, Tensor) and weight.is_stored):
            return found
        name = self.spec.folder.name
        check_finite(name, weight.name, found)
        if dtype := self.dtypes.get(weight.name):
            return check_finite(f"{name}, in {dtype}", weight.name, converted(found, dtype))
        return found


@dataclass(frozen=True)
class CheckpointReader:
    """What one rank has recorded, which another folder must agree with."""

    spec: ModelSpec
    weights: Weights
    model: Model  # Bound to those.
    layout: Layout
    stage: int
    settings: Settings
    backend: Backend

    def open(self, folder: Folder, check_wanted: Callable[[], None] = lambda: None) -> Checkpoint:
        spec = self._read_config(folder)
        tensors = {name: unmapped(each) for name, each in spec.list_own_tensors().items()}
        # A trained drafter stays as it is, and goes on borrowing what it has borrowed.
        weights = spec.weights_of(tensors | self.weights.under(PREFIX))
        model, dtypes = self._as_served(folder.name, spec.bind(weights))
        stages = lay_out_stages(model, self.layout.capacity, self.settings, self.backend)
        self._check_memory(folder.name)
        return Checkpoint(spec, weights, stages[self.stage].layout, dtypes, check_wanted)

    def _read_config(self, folder: Folder) -> ModelSpec:
        """Compares the graphs and not the configs, which each library spells in its own way."""
        served = self.spec
        config, model, format = read_model_folder(
            folder, json.loads(self.settings.hf_overrides or "{}")
        )
        own = build_model(served.config)
        if (_untied(model.graph), model.context) != (_untied(own.graph), own.context):
            difference = next(_differences(served.config.fields, config.fields), "its fields")
            raise ModelError(
                f"{folder.name}: config.json describes another model than the served one "
                f"({difference:.300}); {_RESTART}"
            )
        new, old = (each.name if each else "unquantised" for each in (format, served.format))
        if new != old:
            raise ModelError(
                f"{folder.name}: its weights are {new}, and the served ones {old}; {_RESTART}"
            )
        return replace(served, folder=folder, config=config, format=format)

    def _as_served(self, source: str, model: Model) -> tuple[Model, dict[str, str]]:
        """Returns a bound model with the served float types, and the matrices that had others."""
        served = dict(zip(_modules(model), _modules(self.model), strict=True))
        dtypes = {}
        for new, old in served.items():
            if new.weight.name != old.weight.name:
                raise ModelError(
                    f"{source}: {new.name} has the tensor {new.weight.name!r}, but the served one "
                    f"{old.weight.name!r}, so one is tied and the other is not; {_RESTART}"
                )
            if new.weight == old.weight:
                continue
            if not all(each.weight.dtype in FLOAT_DTYPES for each in (new, old)):
                raise ModelError(
                    f"{source}: tensor {new.weight.name!r} is quantised in another way than the "
                    f"served one; {_RESTART}"
                )
            if old.weight.is_matrix:  # Every backend holds the others in float32.
                dtypes[old.weight.name] = old.weight.dtype
        model = model.map_graphs(lambda graph: graph.map_modules(served.__getitem__))
        if model.graph != self.model.graph:
            raise ModelError(f"{source}: its scales for the FP8 cache are others; {_RESTART}")
        return model, dtypes

    def _check_memory(self, source: str) -> None:
        weights = self.layout.weights()
        needed = sum(map(self.backend.weight_bytes, weights)) + _RESERVE
        needed += 8 * max(weight.size for weight in weights)  # One as it is read and converted.
        free = read_host().free_memory // self.settings.local_ranks
        if needed > free:
            raise ModelError(
                f"{source}: not enough memory: an update holds the new weights beside the old, "
                f"which takes {format_bytes(needed)} of the host's memory, and "
                f"{format_bytes(free)} is free; free some, or {_RESTART}"
            )


@contextmanager
def refusing_failures(source: str) -> Iterator[None]:
    """Turns a file that cannot be read, or memory that runs out, into a `ModelError`."""
    try:
        yield
    except (OSError, MemoryError) as error:
        cause = str(error) or "not enough memory"
        raise ModelError(f"{source}: cannot be loaded: {cause:.300}") from error


def _modules(model: Model) -> Iterator[Module]:
    for graph in filter(None, (model.graph, model.drafting)):
        yield from graph.modules()


def _untied(graph: Graph) -> Graph:
    """Gives each module a weight of its own. What is tied shows in the tensors, not the config."""
    return graph.map_modules(
        lambda module: replace(module, weight=replace(module.weight, name=module.name))
    )


def _differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    """Describes the fields that two configs differ in, those that both have first."""
    for name in sorted(old.keys() | new.keys(), key=lambda n: (n not in old or n not in new, n)):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from (f"{name}.{each}" for each in _differences(before, after))
        elif before != after and name not in _BOOKKEEPING and not name.endswith("_token_id"):
            yield f"{name} is {after!r}, and was {before!r}"
