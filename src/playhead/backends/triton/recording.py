"""Records the body and the head once for each bucket, with and without the adapters' launches."""

import subprocess
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain

import torch
import triton

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.device.compile_cache import compile_cache
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.loading import Loading
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.staging import WeightStager
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.triton.blocks import TritonBlocks
from playhead.backends.triton.bucketed import Bucketed, Variant, run_all
from playhead.backends.triton.compiling import compile_all
from playhead.backends.triton.kernels.common import INTERPRETED
from playhead.backends.triton.launches import Frame, KernelLaunch, Workspace
from playhead.backends.triton.lists import WorkLists
from playhead.backends.triton.lowering import OPS
from playhead.backends.triton.self_check.run import SelfCheck
from playhead.backends.triton.table import TileTable
from playhead.backends.triton.target import RELEASE, current_target
from playhead.backends.triton.tiles import Scratch
from playhead.backends.triton.tuned import read_tuned, tuned_path
from playhead.errors import SettingsError
from playhead.progress import progress_bar
from playhead.step import BASE_SLOT, SPARE_BLOCK
from playhead.step_buffers import StepBuffers


def check_driver() -> None:
    """Starts Triton's driver, whose first build needs a C compiler and Python's headers."""
    try:
        with compile_cache(RELEASE):
            target = triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, AssertionError, subprocess.SubprocessError) as error:
        raise SettingsError(
            f"Triton cannot start ({str(error).strip():.200}); install a C compiler and Python's "
            "headers, or use --backend torch"
        ) from error
    if target.backend == "cuda" and target.arch < 80:
        raise SettingsError(
            f"Triton needs sm_80 or later, not sm_{target.arch}; use --backend torch"
        )


def record(
    runtime: Runtime,
    threads: int,
    eager: bool,
    deterministic: bool,
    layout: Layout,
    read: ReadWeight,
    exchange: Exchange | None,
) -> Program:
    OPS.check(layout.ops)
    dtype = torch_dtype(layout.dtype)
    weights = DeviceWeights(runtime, read, threads)
    loading = Loading(weights, runtime.device, dtype, exchange)
    lowered = {id(op): OPS.lower(op, loading) for op in layout.ops}
    stager = WeightStager(runtime, threads, OPS, loading, lowered)

    memory, pool = StepMemory(runtime, layout), AdapterPool(runtime, layout, weights)
    step, scratch = StepBuffers(layout.capacity), Scratch.of(layout, deterministic)
    cuts = [pool.sites[module.name] for module in layout.modules() if module.weight.cut]

    def stays_absorbed(slot: int) -> bool:
        return slot != BASE_SLOT and bool(pool.patched(slot, cuts))

    def make_lists(of: StepBuffers) -> WorkLists:
        return WorkLists(of, layout, pool.vocabs, pool.starts, stays_absorbed, deterministic)

    lists = make_lists(step)
    tuned = read_tuned(tuned_path(runtime.description))
    link = DeviceLink(runtime, step, lists)
    frame = Frame(
        rows=0,
        adapted=False,
        part="body",
        capacity=layout.capacity,
        attention=lists.attention,
        recurrent=lists.recurrent,
        table=TileTable(current_target(), deterministic, tuned),
        memory=memory,
        buffers=link.tensors,
        pool=pool,
        floats=runtime.empty(scratch.floats, torch.float32),
        space=Workspace.of(runtime, scratch, dtype),
        seen=runtime.zeros(scratch.seen, torch.int32),
        routes=runtime.zeros(scratch.routes, torch.int32),
    )
    parts = []
    # A step of drafting has one token for each request, or one block.
    drafted = layout.capacity.seats * (layout.block.size if layout.block else 1)
    for graph, largest in zip(layout.graphs, (layout.capacity.tokens, drafted), strict=False):
        for part, listed in (("body", graph.body), ("head", graph.head)):
            own = [lowered[id(op)] for op in listed]
            framed = replace(frame, part=part)
            parts.append(Bucketed(runtime, listed, own, framed, step, lists, largest))
    body, head, *drafting = parts
    check = SelfCheck(runtime, layout, frame, weights, make_lists, parts)
    blocks = TritonBlocks(runtime, memory)
    copies = blocks if layout.capacity.takes_snapshots else None
    get_ready = partial(_get_ready, runtime, threads, eager, parts, check, copies)
    return Program(
        step,
        link,
        body,
        head,
        memory.arena,
        memory.cache,
        blocks,
        pool,
        get_ready,
        tuple(drafting),
        stage_weights=stager,
    )


def _get_ready(
    runtime: Runtime,
    threads: int,
    eager: bool,
    parts: list[Bucketed],
    check: SelfCheck,
    copies: TritonBlocks | None,
    show_progress: bool,
) -> str:
    """Compiles, checks and captures. The buffers are zeros, which is a step of only padding."""
    work = [(part, variant) for part in parts for variant in part.variants]
    # The largest first, so that the others reuse what it has taken from the graphs' memory pool.
    work.sort(key=lambda each: each[1], reverse=True)
    captures = runtime.has_graphs and not eager
    if not INTERPRETED:
        _compile(runtime, threads, work, show_progress)
        if copies:  # Or the first snapshot would wait for the compiler.
            with compile_cache(RELEASE):
                copies.copy([SPARE_BLOCK], [SPARE_BLOCK])
        check.run(show_progress)
    if captures or not INTERPRETED:
        _warm_up_and_capture(runtime, work, captures, show_progress)
    if captures:
        return f"replayed from {len(work)} device graphs"
    missing = f"PyTorch {torch.__version__} has no device graphs for {runtime.platform.name}"
    return f"replayed as a launch list: {missing}"


def _compile(
    runtime: Runtime, threads: int, work: list[tuple[Bucketed, Variant]], show_progress: bool
) -> None:
    """Runs Triton's kernels alone, since the ranks take turns with the cache.

    A collective here would wait for a rank that is itself waiting for its turn.
    """
    with (
        progress_bar("Compiling kernels", len(work), show_progress) as advance,
        compile_cache(RELEASE),
    ):
        launched = [part.warm_up_launches(variant) for part, variant in work]
        compile_all(runtime, chain.from_iterable(launched), threads)
        for listed in launched:
            run_all(each for each in listed if isinstance(each, KernelLaunch))
            advance(1)


def _warm_up_and_capture(
    runtime: Runtime, work: list[tuple[Bucketed, Variant]], captures: bool, show_progress: bool
) -> None:
    """Runs the libraries' calls once, then captures each device graph.

    The vendor's libraries pick kernels and connect at first use, which a capture forbids.
    """
    label = "Recording graphs" if captures else "Warming up"
    with (
        progress_bar(label, len(work), show_progress) as advance,
        runtime.capturing() if captures else nullcontext() as capture,
    ):
        for part, variant in work:
            launched = part.warm_up_launches(variant)
            run_all(each for each in launched if not isinstance(each, KernelLaunch))
            if capture:
                part.graphs[variant] = capture(partial(run_all, part.launches(variant)))
            advance(1)
