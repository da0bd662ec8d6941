"""Records the body and the head once for each bucket, with and without the adapters' launches."""

import subprocess
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, product
from typing import TYPE_CHECKING

import torch
import triton

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.device.compile_cache import compile_cache
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.triton import attention, experts, launches, sampling
from playhead.backends.triton.compiling import compile_all
from playhead.backends.triton.kernels.common import INTERPRETED
from playhead.backends.triton.launches import Frame, KernelLaunch, Launch, Workspace
from playhead.backends.triton.linear import Projection
from playhead.backends.triton.lists import WorkLists
from playhead.backends.triton.self_check.run import SelfCheck
from playhead.backends.triton.table import TileTable
from playhead.backends.triton.target import RELEASE, current_target
from playhead.backends.triton.tiles import Scratch
from playhead.backends.triton.tuned import read_tuned, tuned_path
from playhead.errors import SettingsError
from playhead.graph import ops
from playhead.graph.ops import Op, signature
from playhead.progress import progress_bar
from playhead.step import BASE_SLOT, StepBuffers

if TYPE_CHECKING:
    from playhead.backends.triton.backend import TritonBackend

Lowered = Callable[[Frame], Iterable[Launch]]
Variant = tuple[int, bool]  # A bucket, and whether adapters are applied.


class Bucketed:
    """One part of the step. The host's own counts pick the recording, so it never waits."""

    def __init__(
        self,
        runtime: Runtime,
        listed: Sequence[Op],
        lowered: list[Lowered],
        frame: Frame,
        step: StepBuffers,
        lists: WorkLists,
        largest: int,
    ) -> None:
        self.ops = listed
        self._runtime = runtime
        self._lowered = lowered
        self._frame = frame
        self._step = step
        self._lists = lists
        capacity = frame.capacity
        buckets = capacity.buckets if frame.part == "body" else capacity.row_buckets
        needed = buckets[: bisect_left(buckets, largest) + 1]
        self.variants: list[Variant] = [
            *product(needed, (False, True)[: 1 + bool(capacity.adapters)])
        ]
        self.graphs: dict[Variant, Callable[[], None]] = {}
        self._lists_of: dict[Variant, list[list[Launch]]] = {}
        self.distinct = [*{signature([op]): i for i, op in enumerate(listed)}.values()]

    def __len__(self) -> int:
        return len(self._lowered)

    def replay(self) -> None:
        variant = self._variant()
        with self._runtime.selected():
            if variant in self.graphs:
                self.graphs[variant]()
            else:  # The platform has none.
                for listed in self._frozen(variant):
                    _run(listed)

    def launch(self, index: int, /) -> None:
        with self._runtime.selected():
            _run(self._frozen(self._variant())[index])

    def launches(self, variant: Variant, indices: Iterable[int] | None = None) -> list[Launch]:
        frame = replace(self._frame, rows=variant[0], adapted=variant[1])
        chosen = range(len(self)) if indices is None else indices
        return [launch for i in chosen for launch in self._lowered[i](frame)]

    def warm_up_launches(self, variant: Variant) -> list[Launch]:
        """Enough launches to meet every kernel and shape of the variant. Like layers count once."""
        return self.launches(variant, None if variant[0] == self.variants[0][0] else self.distinct)

    def _frozen(self, variant: Variant) -> list[list[Launch]]:
        """Each op's launches."""
        if variant not in self._lists_of:
            self._lists_of[variant] = [self.launches(variant, [i]) for i in range(len(self))]
        return self._lists_of[variant]

    def _variant(self) -> Variant:
        part, capacity = self._frame.part, self._frame.capacity
        tokens, _, rows = self._step.counts.tolist()
        bucket = capacity.padded(tokens) if part == "body" else capacity.padded_rows(rows)
        return bucket, bool(self._lists.runs[part])


def check_driver() -> None:
    """Triton builds its own driver at first use, which needs a C compiler and Python's headers."""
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
    backend: "TritonBackend", layout: Layout, read: ReadWeight, exchange: Exchange | None
) -> Program:
    runtime, dtype = backend.runtime, torch_dtype(layout.dtype)
    weights = DeviceWeights(runtime, read, backend.threads)
    lowered = {id(op): _lower(op, weights, runtime, dtype, exchange) for op in layout.ops}

    memory, pool = StepMemory(runtime, layout), AdapterPool(runtime, layout, weights)
    step, scratch = StepBuffers(layout.capacity), Scratch.of(layout, backend.deterministic)
    cuts = [pool.sites[module.name] for module in layout.modules() if module.weight.cut]

    def stays_absorbed(slot: int) -> bool:
        return slot != BASE_SLOT and bool(pool.patched(slot, cuts))

    def make_lists(of: StepBuffers) -> WorkLists:
        deterministic = backend.deterministic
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
        table=TileTable(current_target(), backend.deterministic, tuned),
        memory=memory,
        buffers=link.tensors,
        pool=pool,
        floats=runtime.empty(scratch.floats, torch.float32),
        space=Workspace.of(runtime, scratch, dtype),
        seen=runtime.zeros(scratch.seen, torch.int32),
        routes=runtime.zeros(scratch.routes, torch.int32),
    )
    parts = []
    # A step of drafting has one token for each request.
    for graph, largest in zip(
        layout.graphs, (layout.capacity.tokens, layout.capacity.seats), strict=False
    ):
        for part, listed in (("body", graph.body), ("head", graph.head)):
            own = [lowered[id(op)] for op in listed]
            framed = replace(frame, part=part)
            parts.append(Bucketed(runtime, listed, own, framed, step, lists, largest))
    body, head, *drafting = parts
    check = SelfCheck(runtime, layout, frame, weights, make_lists, parts)
    get_ready = partial(_get_ready, backend, parts, check)
    return Program(
        step, link, body, head, memory.arena, memory.cache, pool, get_ready, tuple(drafting)
    )


def _lower(
    op: Op, weights: DeviceWeights, runtime: Runtime, dtype: torch.dtype, exchange: Exchange | None
) -> Lowered:
    vectors = [weights.vector(m.weight) for m in op.modules if len(m.weight.shape) == 1]
    frequencies = None
    if isinstance(op, ops.FusedRope | ops.RotaryAttention):
        frequencies = torch.tensor(op.frequencies, dtype=torch.float32, device=runtime.device)
    match op:
        case ops.Embed():
            return partial(launches.embed_launches, op, weights.matrix(op.modules[0].weight))
        case ops.RmsNorm():
            return partial(launches.norm_launches, op, vectors[0])
        case ops.Linear(inputs=(_,)):
            return Projection(op, weights, dtype).launches
        case ops.FusedRope() if frequencies is not None:
            return partial(attention.turn_launches, op, frequencies)
        case ops.Attention():
            return partial(attention.attention_launches, op, frequencies, vectors)
        case ops.ExpandedAttention():
            keys, values = weights.grouped(op.keys), weights.grouped(op.values)
            return partial(attention.expanded_launches, op, keys, values)
        case ops.Route():
            return partial(experts.route_launches, op, vectors[0] if vectors else None)
        case ops.Grouped():
            stack = weights.grouped([module.weight for module in op.modules])
            return partial(experts.grouped_launches, op, stack)
        case ops.Combine():
            return partial(experts.combine_launches, op)
        case ops.Collective() if exchange:
            return partial(launches.collective_launches, op, exchange)
        case ops.Sample():
            return partial(sampling.sample_launches, op)
    return partial(launches.rowwise_launches, op)


def _get_ready(
    backend: "TritonBackend", parts: list[Bucketed], check: SelfCheck, show_progress: bool
) -> str:
    """The buffers are all zeros, which is a step of nothing but padding."""
    work = [(part, variant) for part in parts for variant in part.variants]
    # The largest first, so that the others reuse what it has taken from the graphs' memory pool.
    work.sort(key=lambda each: each[1], reverse=True)
    runtime = backend.runtime
    captures = runtime.has_graphs and not backend.eager
    if not INTERPRETED:
        _compile(backend, work, show_progress)
        check.run(show_progress)
    if captures or not INTERPRETED:
        _warm_up_and_capture(runtime, work, captures, show_progress)
    if captures:
        return f"replayed from {len(work)} device graphs"
    missing = f"PyTorch {torch.__version__} has no device graphs for {runtime.platform.name}"
    return f"replayed as a launch list: {missing}"


def _compile(
    backend: "TritonBackend", work: list[tuple[Bucketed, Variant]], show_progress: bool
) -> None:
    """Runs Triton's kernels alone, since the ranks take turns with the cache.

    A collective here would wait for a rank that is itself waiting for its turn.
    """
    with (
        progress_bar("Compiling kernels", len(work), show_progress) as advance,
        compile_cache(RELEASE),
    ):
        launched = [part.warm_up_launches(variant) for part, variant in work]
        compile_all(backend.runtime, chain.from_iterable(launched), backend.threads)
        for listed in launched:
            _run(each for each in listed if isinstance(each, KernelLaunch))
            advance(1)


def _warm_up_and_capture(
    runtime: Runtime, work: list[tuple[Bucketed, Variant]], captures: bool, show_progress: bool
) -> None:
    """The vendor's libraries pick kernels and connect at first use, which a capture forbids."""
    label = "Recording graphs" if captures else "Warming up"
    with (
        progress_bar(label, len(work), show_progress) as advance,
        runtime.capturing() if captures else nullcontext() as capture,
    ):
        for part, variant in work:
            launched = part.warm_up_launches(variant)
            _run(each for each in launched if not isinstance(each, KernelLaunch))
            if capture:
                part.graphs[variant] = capture(partial(_run, part.launches(variant)))
            advance(1)


def _run(listed: Iterable[Launch]) -> None:
    for launch in listed:
        launch()
