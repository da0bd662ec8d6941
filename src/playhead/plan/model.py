"""From a model's name to its plan. Nothing here reads a weight or a tokenizer."""

from dataclasses import dataclass, replace

from playhead.backends import Choices, make_backend
from playhead.backends.contract import Backend, DeviceMemory
from playhead.backends.platforms import choose_platform
from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder, open_folder
from playhead.checkpoint.formats import FORMAT_ALIASES, read_format
from playhead.checkpoint.formats.parts import Format
from playhead.errors import SettingsError
from playhead.graph.ops import Graph
from playhead.graph.passes import quantise, reserve_ids
from playhead.models import build_model
from playhead.models.model import Model
from playhead.plan.host import Host
from playhead.plan.plan import Plan, make_plan
from playhead.plan.settings import ROUNDED_AT_LOAD, Settings


@dataclass(frozen=True)
class Configured:
    """A model as its config describes it."""

    folder: Folder
    config: Config
    model: Model
    format: Format | None


def configure_model(name: str, revision: str | None) -> Configured:
    folder = open_folder(name, revision)
    config = Config(folder.read_json("config.json"), f"{name}: config.json")
    model = build_model(config)
    model = replace(model, graph=reserve_ids(model.graph))
    return Configured(folder, config, model, read_format(folder, config))


def choose_backend(settings: Settings, host: Host) -> Backend:
    choices = Choices(
        settings.threads or host.cores,
        settings.cpu_kernels,
        settings.enable_torch_compile,
        settings.disable_cuda_graph,
    )
    platform = choose_platform(settings.device, settings.backend)
    return make_backend(settings.backend, platform, choices)


def usable_memory(found: DeviceMemory | None, settings: Settings, host: Host) -> DeviceMemory:
    total, free = found or (host.free_memory, host.free_memory)
    return DeviceMemory(*(min(size, settings.device_memory or size) for size in (total, free)))


def plan_model(
    configured: Configured, bound: Graph, settings: Settings, backend: Backend, memory: DeviceMemory
) -> Plan:
    """`bound` is the model's graph, with each weight as it is stored."""
    if (kind := quantization_of(configured, settings)) in ROUNDED_AT_LOAD:
        bound = quantise(bound, kind)
    return make_plan(replace(configured.model, graph=bound), settings, backend, memory)


def quantization_of(configured: Configured, settings: Settings) -> str:
    """Empty for none."""
    model, stored = configured.folder.name, configured.format
    found = stored.name if stored else ""
    asked = FORMAT_ALIASES.get(settings.quantization, settings.quantization)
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


def unneeded_flags(settings: Settings, backend: Backend) -> list[str]:
    """Says why each flag that was accepted changes nothing here."""
    name, notes = backend.name, []
    if settings.enable_torch_compile and name != "torch":
        notes.append(f"--enable-torch-compile: the {name} backend's kernels are already fused")
    elif settings.enable_torch_compile and settings.disable_cuda_graph:
        notes.append("--enable-torch-compile: --disable-cuda-graph launches the ops uncompiled")
    if not backend.pads_steps and settings != settings.without_buckets():
        notes.append(f"the bucket flags: the {name} backend's one recording serves every size")
    if name == "cpu" and settings.dtype not in ("auto", "float32"):
        notes.append("--dtype: the cpu backend keeps weights as stored, and computes in float32")
    return notes
