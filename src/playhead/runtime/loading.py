"""From a configured model to a runner. All checks come before its weights are read."""

from collections.abc import Callable
from dataclasses import dataclass

from playhead.backends.contract import Backend, DeviceMemory, Layout, Program, ReadWeight
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Tensor
from playhead.checkpoint.weights import Weights
from playhead.graph.ops import Graph, Weight
from playhead.progress import format_bytes, progress_bar
from playhead.runtime.identity import ModelIdentity
from playhead.runtime.plan.limits import choose_limits
from playhead.runtime.plan.machine import unneeded_flags
from playhead.runtime.plan.model import ModelSpec
from playhead.runtime.plan.plan import Plan, make_plan
from playhead.runtime.reloading import CheckpointReader
from playhead.runtime.runner import Runner
from playhead.settings import Settings

Record = Callable[[Layout, ReadWeight], Program]


@dataclass(frozen=True)
class RecordedModel:
    """A model that is ready to run steps."""

    plan: Plan
    runner: Runner
    draft_runner: Runner | None
    backend: Backend
    whole_graph: Graph  # Unsharded, as adapters are checked against it.
    identity: str  # Of the first weights and the arithmetic. Each cached prefix's root covers it.
    summary: dict[str, str]
    checkpoints: CheckpointReader  # Opens other weights for it.


def record_model(
    configured: ModelSpec,
    draft: ModelSpec | None,
    settings: Settings,
    backend: Backend,
    available: DeviceMemory,
    show_progress: bool,
    record: Record,
) -> RecordedModel:
    """Plans, loads and records. `record` is the backend's, or has the other ranks do the same."""
    choose_limits(configured.model, settings, backend, available.total)  # Before the download.
    weights = configured.open_weights(show_progress)
    named = ModelIdentity(configured)
    draft_weights = draft.open_weights(show_progress) if draft else None
    drafter = draft.bind(draft_weights) if draft else None
    model = configured.bind(weights)
    plan = make_plan(model, settings, backend, available, drafter)

    eager, layout, draft_runner = settings.disable_cuda_graph, plan.layout, None
    if plan.draft and draft_weights:
        draft_runner, _ = _record(plan.draft, draft_weights, backend.record, eager, show_progress)
    runner, how = _record(layout, weights, record, eager, show_progress)

    name, quantization = configured.folder.name, configured.quantization
    whole = configured.bind_whole(weights).graph if configured.ranks > 1 else layout.graph.whole
    total = sum(weight.size for weight in whole.weights())
    capacity, memory = layout.capacity, plan.memory
    summary = {
        "Model": f"{name}, {total / 1e6:,.0f}M parameters" + (quantization and f", {quantization}"),
        "Backend": backend.description + f", {layout.dtype}" * (backend.name != "cpu"),
        "Graph": f"{len(layout.graph.ops)} ops, {how}",
        "Memory": f"{format_bytes(memory.weights)} of weights, up to {format_bytes(memory.cache)} "
        f"of {layout.cache_dtype} cache ({plan.cache_tokens:,} tokens)",
        "Limits": f"{capacity.context:,} tokens of context, {capacity.seats:,} requests and "
        f"{capacity.tokens:,} tokens a step",
    }
    if speculation := settings.speculation:
        trained = draft or configured.drafter
        source = f" from {trained.folder.name}" if trained else ""
        most = layout.block.size - 1 if layout.block else speculation.drafts
        summary["Drafts"] = f"{speculation.method}{source}, up to {most} a step"
    if notes := unneeded_flags(settings, backend, layout.graph):
        summary["Unneeded"] = "; ".join(notes)
    identity = named.digest(layout, settings, backend)
    reader = CheckpointReader(configured, weights, model, layout, -1, settings, backend)
    return RecordedModel(plan, runner, draft_runner, backend, whole, identity, summary, reader)


def _record(
    layout: Layout, weights: Weights, record: Record, eager: bool, show_progress: bool
) -> tuple[Runner, str]:
    total = sum(weight.size for weight in layout.weights())
    with progress_bar("Loading weights", total, show_progress) as advance:

        def read(weight: Weight) -> Tensor | Quantised:
            advance(weight.size)
            return weights.read(weight)

        program = record(layout, read)
    how = program.get_ready(show_progress)
    return Runner(
        program, layout, eager
    ), "launched one by one (--disable-cuda-graph)" if eager else how
