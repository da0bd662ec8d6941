"""From a configured model to a runner. All checks come before weights are read."""

from dataclasses import dataclass

from playhead.backends.contract import Backend, DeviceMemory
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Tensor, list_model_tensors
from playhead.checkpoint.weights import Weights
from playhead.graph.ops import Weight
from playhead.plan.limits import choose_limits
from playhead.plan.model import Configured, plan_model, quantization_of, unneeded_flags
from playhead.plan.plan import Plan
from playhead.plan.settings import Settings
from playhead.progress import format_bytes, progress_bar
from playhead.runner.runner import Runner


@dataclass(frozen=True)
class Recorded:
    plan: Plan
    runner: Runner
    backend: Backend
    summary: dict[str, str]


def record_model(
    configured: Configured,
    settings: Settings,
    backend: Backend,
    available: DeviceMemory,
    show_progress: bool,
) -> Recorded:
    # Bad settings are refused before the download.
    name, quantization = configured.folder.name, quantization_of(configured, settings)
    choose_limits(configured.model, settings, backend, available.total)
    weights = Weights(name, list_model_tensors(configured.folder), configured.format)
    bound = weights.bind(configured.model.graph)
    plan = plan_model(configured, bound, settings, backend, available)

    layout = plan.layout
    total = sum(weight.size for weight in layout.graph.weights())
    with progress_bar("Loading weights", total, show_progress) as advance:

        def read(weight: Weight) -> Tensor | Quantised:
            advance(weight.size)
            return weights.read(weight)

        program = backend.record(layout, read)
    how = program.get_ready(show_progress)
    if settings.disable_cuda_graph:
        how = "launched one by one (--disable-cuda-graph)"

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
    if notes := unneeded_flags(settings, backend):
        summary["Unneeded"] = "; ".join(notes)
    runner = Runner(program, layout, eager=settings.disable_cuda_graph)
    return Recorded(plan, runner, backend, summary)
