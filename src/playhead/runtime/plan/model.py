"""From a model's name to what is planned for. Nothing here reads a weight or a tokenizer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from playhead.checkpoint.config import Config
from playhead.checkpoint.drafters import JointFormat
from playhead.checkpoint.expected import expect_weights
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.formats import is_named
from playhead.checkpoint.formats.parts import Format
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.gguf.weights import GgufWeights
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.shards import list_model_tensors, list_module_tensors
from playhead.checkpoint.tensors import StoredTensor
from playhead.checkpoint.weights import Weights
from playhead.errors import SettingsError
from playhead.graph.context_parallel import copied_layers, shard_context
from playhead.graph.lookahead import with_lookahead
from playhead.graph.ops import Graph
from playhead.graph.passes import quantise, reserve_ids
from playhead.graph.sharding import check_ranks, shard
from playhead.graph.stages import choose_cuts
from playhead.models.drafters import drafter_method, with_drafter
from playhead.models.folders import read_model_folder
from playhead.models.model import Model, Pooling
from playhead.models.pooling import PoolingFlags, read_adapter_pooling, with_pooling
from playhead.runtime.plan.drafter import DrafterSpec, read_drafter
from playhead.runtime.plan.images import with_images
from playhead.settings import ROUNDED_AT_LOAD, TRAINED_DRAFTERS, Settings


@dataclass(frozen=True)
class ModelSpec:
    """A model as its config describes it."""

    folder: Folder
    config: Config
    model: Model
    format: Format | None
    quantization: str  # As stored, or to be done at load. Empty for none.
    ranks: int
    rank: int
    dcp_size: int
    fp8_cache: bool
    drafter: DrafterSpec | None  # One that is part of `model`.
    why_no_images: str  # Empty if `model` takes them.
    ep_size: int

    def open_weights(self, show_progress: bool = False) -> Weights:
        """Returns the stored tensors, which it downloads if they are on the hub."""
        tensors = self.list_own_tensors(show_progress)
        if self.drafter:
            tensors = self.drafter.tensors_beside(tensors, self.model.graph, show_progress)
        return self.weights_of(tensors)

    def list_own_tensors(self, show_progress: bool = False) -> Mapping[str, StoredTensor]:
        """Lists the tensors in its folder, which are all but a trained drafter's."""
        tensors = list_model_tensors(self.folder, show_progress, self.model.root)
        if self.model.pooling:
            return {**tensors, **list_module_tensors(self.folder, self.model.pooling.folders)}
        return tensors

    def weights_of(self, tensors: Mapping[str, StoredTensor]) -> Weights:
        kind = partial(GgufWeights, self.folder) if isinstance(self.folder, GgufFolder) else Weights
        if not (drafter := self.drafter):
            return kind(self.folder.name, tensors, self.format)
        format = JointFormat(self.format, drafter.format) if self.format or drafter.format else None
        return kind(f"{self.folder.name} with {drafter.folder.name}", tensors, format)

    def bind(self, weights: Weights | None) -> Model:
        """Returns this rank's share, with each weight as it is stored, or most likely is."""
        model = self._as_stored(weights)
        if weights and self.fp8_cache:
            model = model.map_graphs(weights.with_cache_scales)
        if self.ranks > 1:
            model = model.map_graphs(
                lambda graph: shard(graph, self.rank, self.ranks, self.ep_size)
            )
        if self.dcp_size > 1:
            layers = copied_layers(self.model.graph, self.model.drafting, self.ranks, self.dcp_size)
            model = model.map_graphs(
                lambda graph: shard_context(graph, layers, self.rank, self.dcp_size)
            )
        if weights:
            if self.ranks > 1 and not self.rank:
                self.bind_whole(weights)  # One rank checks every tensor. The rest open their own.
            model = model.map_graphs(weights.bind)
            if self.ranks == 1:
                weights.check_all_used(model.spare)
        else:
            model = model.map_graphs(self._expect_weights)
        if self.quantization in ROUNDED_AT_LOAD:
            model = model.map_graphs(lambda graph: quantise(graph, self.quantization))
        return model

    def bind_whole(self, weights: Weights) -> Model:
        model = self._as_stored(weights).map_graphs(weights.bind)
        weights.check_all_used(model.spare)
        return model

    def adapter_pooling(self, adapter: Folder, settings: Settings) -> Pooling | None:
        """Returns how an adapter takes its texts, if the model pools and its folder says so."""
        if not (served := self.model.pooling):
            return None
        flags = _pooling_flags(settings)
        return read_adapter_pooling(adapter, served, self.folder, self.config, flags)

    def _as_stored(self, weights: Weights | None) -> Model:
        if not self.drafter:
            return self.model
        return self.drafter.borrowing(self.model, weights.stores if weights else None)

    def _expect_weights(self, graph: Graph) -> Graph:
        typed = expect_weights(graph, self.config, self.format)
        return self.drafter.expect_weights(graph, typed) if self.drafter else typed


def _pooling_flags(settings: Settings) -> PoolingFlags:
    pooler = Config(json.loads(settings.pooler_config or "{}"), "--pooler-config")
    return PoolingFlags(settings.runner, settings.convert, pooler)


def configure_model(name: str, settings: Settings, runs_tower: bool = True) -> ModelSpec:
    """Only rank 0 `runs_tower`, so the others take images without the `vision` extra."""
    folder = open_folder(name, settings.revision)
    config, model, format = read_model_folder(folder, json.loads(settings.hf_overrides or "{}"))
    model = with_pooling(model, folder, config, _pooling_flags(settings))
    model, why_no_images = with_images(model, folder, settings, runs_tower)
    vision, drafter = model.vision, None
    if speculation := settings.speculation:
        if model.pooling:
            raise SettingsError(
                f"--speculative-algorithm: {name} embeds or scores texts, so it has no tokens to "
                "draft; leave the flag out"
            )
        if speculation.method == "NEXTN":
            model = _with_mtp(name, model, settings, speculation.drafts)
        elif speculation.method in TRAINED_DRAFTERS:
            drafter = read_drafter(settings.speculative_draft_model_path or "")
            model = with_drafter(model, drafter.config, speculation.method, speculation.drafts)
        model = _looking_ahead(model, model.block.size - 1 if model.block else speculation.drafts)
    is_gguf = settings.quantization == "gguf" and isinstance(folder, GgufFolder)  # Even of floats.
    quantization = _quantization(name, "auto" if is_gguf else settings.quantization, format)
    for graph in filter(None, (model.graph, model.drafting)):
        check_ranks(graph, settings.tp_size)
    model = replace(model, cuts=choose_cuts(model.graph, model.drafting, settings.pp_size))
    return ModelSpec(
        folder,
        config,
        replace(model.map_graphs(reserve_ids), vision=vision),
        format,
        quantization,
        settings.tp_size,
        rank=0,
        dcp_size=settings.dcp_size,
        fp8_cache=settings.has_fp8_cache,
        drafter=drafter,
        why_no_images=why_no_images,
        ep_size=settings.ep_size,
    )


def configure_draft(target: ModelSpec, settings: Settings) -> ModelSpec | None:
    """Returns any draft model. It is rounded at load if the target is, unless it is quantised."""
    if not (speculation := settings.speculation) or speculation.method != "STANDALONE":
        return None
    path = settings.speculative_draft_model_path or ""
    if method := drafter_method(read_drafter(path).config):
        raise SettingsError(
            f"--speculative-draft-model-path {path} is no model of its own, but a drafter; use "
            f"--speculative-algorithm {method}"
        )
    draft = configure_model(path, Settings(max_images=0))
    draft = replace(draft, model=_looking_ahead(draft.model, speculation.drafts))
    draft = replace(draft, fp8_cache=target.fp8_cache)
    rounded = target.quantization in ROUNDED_AT_LOAD and not draft.format
    return replace(draft, quantization=target.quantization) if rounded else draft


def _with_mtp(name: str, model: Model, settings: Settings, drafts: int) -> Model:
    flag = f"--speculative-algorithm {settings.speculative_algorithm}"
    if settings.speculative_draft_model_path not in (None, name):
        raise SettingsError(
            f"{flag} drafts with the model's own MTP layer, and the first EAGLE's heads and Gemma "
            "4's assistants are not supported; leave out --speculative-draft-model-path, or use "
            "EAGLE3, DFLASH or STANDALONE with a draft model of that kind"
        )
    if not model.with_mtp:
        raise SettingsError(f"{flag}: {name} has no MTP layer; the other algorithms need none")
    return model.with_mtp(drafts)


def _looking_ahead(model: Model, drafts: int) -> Model:
    return model.map_graphs(lambda graph: with_lookahead(graph, drafts))


def _quantization(model: str, asked: str, stored: Format | None) -> str:
    found = stored.name if stored else ""
    if asked == "auto" or (stored and is_named(stored, asked)):
        return found
    if asked in ROUNDED_AT_LOAD and not stored:
        return asked
    if stored:
        raise SettingsError(
            f"--quantization {asked}: {model} is in {found} form; leave the flag out"
        )
    raise SettingsError(
        f"--quantization {asked}: {model} is not quantised; int8 and int4 quantise it at load"
    )
