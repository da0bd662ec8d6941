"""What the settings choose of this machine: a backend, its threads and its memory."""

from playhead.backends import Choices, make_backend
from playhead.backends.contract import Backend, DeviceMemory
from playhead.backends.detection import choose_platform
from playhead.graph.context_parallel import is_context_sharded
from playhead.graph.ops import Graph, Route
from playhead.runtime.plan.host import Host
from playhead.settings import Settings


def thread_count(settings: Settings, host: Host) -> int:
    """Returns the kernels' threads for one rank."""
    return settings.threads or max(1, host.cores // settings.local_ranks)


def choose_backend(settings: Settings, host: Host) -> Backend:
    choices = Choices(
        thread_count(settings, host),
        settings.cpu_kernels,
        settings.enable_torch_compile,
        settings.disable_cuda_graph,
        settings.enable_deterministic_inference,
        exact=settings.dtype == "float32",
    )
    platform = choose_platform(settings.device, settings.backend)
    return make_backend(settings.backend, platform, choices)


def usable_memory(found: DeviceMemory | None, settings: Settings, host: Host) -> DeviceMemory:
    total, free = found or (host.free_memory // settings.local_ranks,) * 2
    return DeviceMemory(*(min(size, settings.device_memory or size) for size in (total, free)))


def unneeded_flags(settings: Settings, backend: Backend, graph: Graph) -> list[str]:
    """Says why each flag that was accepted changes nothing here, for a rank's `graph`."""
    name, notes = backend.name, []
    if settings.enable_torch_compile and name != "torch":
        notes.append(f"--enable-torch-compile: the {name} backend's kernels are already fused")
    elif settings.enable_torch_compile and settings.disable_cuda_graph:
        notes.append("--enable-torch-compile: --disable-cuda-graph launches the ops uncompiled")
    if not backend.pads_steps and settings != settings.without_buckets():
        notes.append(f"the bucket flags: the {name} backend's one recording serves every size")
    speculation = settings.speculation
    if speculation and speculation.method == "NGRAM" and settings.speculative_draft_model_path:
        notes.append("--speculative-draft-model-path: NGRAM needs no model")
    has_windows = (
        settings.speculative_ngram_min_match_window_size
        or settings.speculative_ngram_max_match_window_size
    )
    has_sizes = settings.speculative_num_steps or settings.speculative_num_draft_tokens
    if not speculation and (has_windows or has_sizes or settings.speculative_eagle_topk):
        notes.append("the flags for speculation: --speculative-algorithm turns it on")
    if speculation and speculation.method != "NGRAM" and has_windows:
        notes.append("the --speculative-ngram flags: only NGRAM matches n-grams")
    if name == "cpu" and settings.enable_deterministic_inference:
        notes.append("--enable-deterministic-inference: the cpu backend always is")
    if name != "cpu" and settings.cpu_kernels:
        notes.append(f"--cpu-kernels: the {name} backend has kernels of its own")
    if name == "cpu" and settings.dtype not in ("auto", "float32"):
        notes.append(f"--dtype {settings.dtype}: on the cpu backend that is the same as auto")
    if settings.ep_size > 1 and not any(isinstance(op, Route) for op in graph.whole.ops):
        notes.append("--ep-size: this model has no experts")
    if settings.dcp_size > 1 and not is_context_sharded(graph.whole):
        notes.append(
            "--decode-context-parallel-size: there is nothing to shard, since this model has no "
            f"latent cache, and no KV head that {settings.dcp_size} ranks would hold and can share"
        )
    return notes
