"""From a model's name to a recorded program. All checks come before weights are read."""

from dataclasses import dataclass, replace

from playhead.backends import open_backend
from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import open_folder
from playhead.checkpoint.formats import FORMAT_ALIASES, read_format
from playhead.checkpoint.formats.parts import Format
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Tensor, list_model_tensors
from playhead.checkpoint.weights import Weights
from playhead.engine.served import Served, read_served
from playhead.errors import SettingsError
from playhead.graph.ops import Weight
from playhead.graph.passes import optimise, quantise, reserve_ids
from playhead.models import build_model
from playhead.models.model import Model
from playhead.plan.host import Host
from playhead.plan.plan import Plan, make_plan, step_capacity
from playhead.plan.settings import ROUNDED_AT_LOAD, Settings
from playhead.progress import format_bytes, progress_bar
from playhead.runner.runner import Runner


@dataclass(frozen=True)
class Loaded:
    served: Served
    plan: Plan
    runner: Runner
    steps_in_flight: int
    summary: dict[str, str]


@dataclass(frozen=True)
class Described:
    """A model as its small files describe it."""

    model: Model
    served: Served
    format: Format | None


def describe_model(name: str, revision: str | None) -> Described:
    folder = open_folder(name, revision)
    config = Config(folder.read_json("config.json"), f"{name}: config.json")
    model = build_model(config)
    return Described(
        replace(model, graph=reserve_ids(model.graph)),
        read_served(folder, config, model.graph.vocab),
        read_format(folder, config),
    )


def load(name: str, settings: Settings, host: Host, show_progress: bool) -> Loaded:
    threads = settings.threads or host.cores
    backend = open_backend(settings.backend, threads, settings.cpu_kernels)
    described = describe_model(name, settings.revision)
    model, served = described.model, described.served
    quantization = _quantization(name, settings.quantization, described.format)

    step_capacity(model, settings, backend)  # Refuses bad limits before the download.
    weights = Weights(name, list_model_tensors(served.folder), described.format)
    graph = optimise(weights.bind(model.graph))
    if quantization in ROUNDED_AT_LOAD:
        graph = quantise(graph, quantization)
    plan = make_plan(replace(model, graph=graph), settings, backend, host.free_memory)

    total = sum(weight.size for weight in graph.weights())
    with progress_bar("Loading weights", total, show_progress) as advance:

        def read(weight: Weight) -> Tensor | Quantised:
            advance(weight.size)
            return weights.read(weight)

        program = backend.record(plan.layout, read)

    capacity, memory = plan.layout.capacity, plan.memory
    how = (
        "launched one by one (--disable-cuda-graph)" if settings.disable_cuda_graph else "replayed"
    )
    summary = {
        "Model": f"{name}, {total / 1e6:,.0f}M parameters" + (quantization and f", {quantization}"),
        "Backend": f"{backend.description}, {threads} thread{'s' * (threads > 1)}",
        "Graph": f"{len(graph.ops)} ops, {how}",
        "Memory": f"{format_bytes(memory.weights)} of weights, up to {format_bytes(memory.cache)} "
        f"of {plan.layout.cache_dtype} cache ({plan.cache_tokens:,} tokens)",
        "Limits": f"{capacity.context:,} tokens of context, {capacity.seats:,} requests and "
        f"{capacity.tokens:,} tokens a step",
    }
    runner = Runner(program, plan.layout, eager=settings.disable_cuda_graph)
    return Loaded(served, plan, runner, backend.steps_in_flight, summary)


def _quantization(model: str, asked: str, stored: Format | None) -> str:
    found, asked = stored.name if stored else "", FORMAT_ALIASES.get(asked, asked)
    if asked in ("auto", found):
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
