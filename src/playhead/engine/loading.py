"""From a model's name to a recorded program. All checks come before weights are read."""

from dataclasses import dataclass, replace

from playhead.backends import open_backend
from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import open_folder
from playhead.checkpoint.tensors import Tensor, list_model_tensors
from playhead.checkpoint.weights import Weights
from playhead.engine.served import Served, read_served
from playhead.graph.ops import Weight
from playhead.graph.passes import optimise
from playhead.models import build_model
from playhead.plan.host import Host
from playhead.plan.plan import Plan, make_plan, step_capacity
from playhead.plan.settings import Settings
from playhead.progress import format_bytes, progress_bar
from playhead.runner.runner import Runner


@dataclass(frozen=True)
class Loaded:
    served: Served
    plan: Plan
    runner: Runner
    steps_in_flight: int
    summary: dict[str, str]


def load(name: str, settings: Settings, host: Host, show_progress: bool) -> Loaded:
    threads = settings.threads or host.cores
    backend = open_backend(settings.backend, threads, settings.cpu_kernels)
    folder = open_folder(name, settings.revision)
    config = Config(folder.read_json("config.json"), f"{name}: config.json")
    model = build_model(config)
    config.expect("quantization_config")
    served = read_served(folder, config, model.graph.vocab)

    step_capacity(model, settings, backend)  # Refuses bad limits before the download.
    weights = Weights(name, list_model_tensors(folder))
    graph = optimise(weights.bind(model.graph))
    plan = make_plan(replace(model, graph=graph), settings, backend, host.free_memory)

    total = sum(weight.size for weight in graph.weights())
    with progress_bar("Loading weights", total, show_progress) as advance:

        def read(weight: Weight) -> Tensor:
            advance(weight.size)
            return weights.read(weight)

        program = backend.record(plan.layout, read)

    capacity, memory = plan.layout.capacity, plan.memory
    how = (
        "launched one by one (--disable-cuda-graph)" if settings.disable_cuda_graph else "replayed"
    )
    summary = {
        "Model": f"{name}, {total / 1e6:,.0f}M parameters",
        "Backend": f"{backend.description}, {threads} thread{'s' * (threads > 1)}",
        "Graph": f"{len(graph.ops)} ops, {how}",
        "Memory": f"{format_bytes(memory.weights)} of weights, up to {format_bytes(memory.cache)} "
        f"of {plan.layout.cache_dtype} cache ({plan.cache_tokens:,} tokens)",
        "Limits": f"{capacity.context:,} tokens of context, {capacity.seats:,} requests and "
        f"{capacity.tokens:,} tokens a step",
    }
    runner = Runner(program, plan.layout, eager=settings.disable_cuda_graph)
    return Loaded(served, plan, runner, backend.steps_in_flight, summary)
