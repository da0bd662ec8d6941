"""Puts a load on an engine, times its steps, and holds it in one of them to be looked at."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, pairwise

import numpy as np
import torch
from torch import Tensor

from gpu_checks.checkpoints import RANK
from gpu_checks.forms import Case, Load
from gpu_checks.timing import Timed, synchronize
from playhead import Engine, SamplingParams, Settings
from playhead.backends.contract import Program, Recording
from playhead.backends.device.sizes import adapter_bytes
from playhead.cli.bench.costs import op_cost
from playhead.graph import ops
from playhead.graph.ops import Cost, Op, Value
from playhead.step import PAGE_SIZE, Span

MOST_STEPS = 40  # Of decode, that one load may be asked for.
_SPARE_STEPS = 8  # Streams are admitted over a few steps, so the first ones must go on for longer.
GREEDY = SamplingParams(temperature=0, ignore_eos=True)


def settings_for(case: Case) -> Settings:
    """Makes room for the case's loads, and for no more."""
    loads = [*map(case.load, case.loads)]
    spare = MOST_STEPS + _SPARE_STEPS + 2 * PAGE_SIZE
    streams = max(load.streams for load in loads)
    tokens = max(load.streams * load.tokens for load in loads)
    settings = Settings(
        device=case.device,
        dtype=case.dtype,
        backend="triton" if case.tiny else "auto",
        max_running_requests=streams,
        chunked_prefill_size=tokens,
        max_total_tokens=max(load.streams * (load.cached + load.tokens + spare) for load in loads),
    )
    if not case.all_buckets:
        decode = tuple(load.streams for load in loads)
        settings = replace(settings, cuda_graph_bs=decode, cuda_graph_bs_prefill=(tokens,))
    return replace(settings, **case.overrides)


@dataclass(frozen=True)
class _Intercepted:
    """A recording whose replay is another function."""

    own: Recording
    instead: Callable[[], None]

    def __len__(self) -> int:
        return len(self.own)

    def replay(self) -> None:
        self.instead()

    def launch(self, index: int, /) -> None:
        self.own.launch(index)


@contextmanager
def intercepted(
    engine: Engine, body: Callable[[], None], head: Callable[[], None]
) -> Iterator[None]:
    """Has the step loop call these in place of the replays. The engine must be idle."""
    runner = engine.core.model.runner
    program = runner.program
    runner.program = replace(
        program, body=_Intercepted(program.body, body), head=_Intercepted(program.head, head)
    )
    try:
        yield
    finally:
        runner.program = program


def arena_view(engine: Engine, value: Value, rows: int) -> Tensor:
    place = engine.core.model.plan.layout.arena.places[value]
    arena: Tensor = engine.core.model.runner.program.arena
    return arena.as_strided((rows, place.width), (place.stride, 1), place.offset)


@dataclass
class TimedStep:
    started: float  # When the host launched it.
    replays: list[Timed] = field(default_factory=list)
    is_full: bool = False  # Every stream drew a token in it.

    @property
    def device_seconds(self) -> float:
        return sum(replay.seconds() for replay in self.replays)


@dataclass(frozen=True)
class PlacedOp:
    """An op of the step that an engine is held in."""

    op: Op
    recording: Recording
    index: int
    rows: int

    def launch(self) -> None:
        self.recording.launch(self.index)


@dataclass(frozen=True)
class HeldStep:
    """The buffers hold a step that has run. It can be run again, whole or op by op."""

    engine: Engine
    program: Program
    steps: list[TimedStep]  # All that the load has run, up to this one.
    seconds: float  # From the first request to the end of this step.
    adapters: int  # In use.

    def replay(self) -> None:
        self.program.body.replay()
        self.program.head.replay()

    def ops(self) -> list[PlacedOp]:
        graph, program = self.engine.core.model.plan.layout.graph, self.program
        tokens, _, rows = program.buffers.counts.tolist()
        body = [PlacedOp(op, program.body, i, tokens) for i, op in enumerate(graph.body)]
        return body + [PlacedOp(op, program.head, i, rows) for i, op in enumerate(graph.head)]

    @cached_property
    def spans(self) -> list[Span]:
        buffers, spans = self.program.buffers, []
        for first, end in pairwise(buffers.sequence_offsets[: buffers.counts[1] + 1].tolist()):
            seat, start = int(buffers.token_seats[first]), int(buffers.token_positions[first])
            spans.append(Span(seat, start, start + end - first, 1, 0, ()))
        return spans

    def experts_in_use(self) -> dict[Value, int]:
        """Counts the experts that each router chooses, by the value that holds their ids."""
        listed, counts = self.ops(), {}
        has_routers = any(isinstance(placed.op, ops.Route) for placed in listed)
        if has_routers and self.engine.core.model.backend.name == "triton":  # Others join ops.
            for placed in listed:
                placed.launch()
                if isinstance(placed.op, ops.Route):
                    ids = placed.op.outputs[1]
                    low, high = arena_view(self.engine, ids, placed.rows).long().chunk(2, 1)
                    counts[ids] = len(torch.unique(low + ops.ID_BASE * high))
        return counts

    def cost(self, placed: PlacedOp, experts: Mapping[Value, int]) -> Cost:
        """Returns the least that an op must read and compute."""
        op, loaded = placed.op, self.engine.core.model
        weight_bytes = loaded.backend.weight_bytes
        cost = op_cost(op, placed.rows, self.spans, loaded.plan.layout, weight_bytes)
        if isinstance(op, ops.Grouped) and op.inputs[-1] in experts:
            return cost._replace(bytes=experts[op.inputs[-1]] * weight_bytes(op.modules[0].weight))
        return cost

    @property
    def adapter_bytes(self) -> int:
        return self.adapters * adapter_bytes(self.engine.core.model.plan.layout, RANK)


class _Watch:
    """Runs on the step loop's thread. It times each step, and stops in the last that is wanted."""

    def __init__(self, program: Program, streams: int, wanted: int) -> None:
        self.steps: list[TimedStep] = []
        self.may_start = threading.Event()
        self.has_stopped = threading.Event()
        self.may_go_on = threading.Event()
        self.left = wanted
        self._program = program
        self._streams = streams
        self._device = program.arena.device.type

    def body(self) -> None:
        self.may_start.wait()
        self.steps.append(TimedStep(time.perf_counter()))
        self.steps[-1].replays.append(Timed(self._device, self._program.body.replay))

    def head(self) -> None:
        step = self.steps[-1]
        step.replays.append(Timed(self._device, self._program.head.replay))
        step.is_full = int(self._program.buffers.counts[2]) == self._streams
        self.left -= step.is_full
        if not self.left:
            self.has_stopped.set()
            self.may_go_on.wait()


@contextmanager
def held_step(
    engine: Engine,
    load: Load,
    steps: int = 1,
    adapters: Sequence[str] = (),
    params: SamplingParams = GREEDY,
) -> Iterator[HeldStep]:
    """Runs the load through the whole engine, until all streams have drawn in `steps` steps."""
    program, vocab = engine.core.model.runner.program, engine.core.model.plan.layout.graph.vocab
    # A prompt that is to be computed must be a new one, or the prefix cache would have it.
    rng = np.random.default_rng(0 if load.cached else None)
    prompts = rng.integers(vocab, size=(load.streams, load.cached + load.tokens)).tolist()
    requests = list(zip(prompts, cycle(adapters or [None])))
    if load.cached:
        _put_in_prefix_cache(engine, requests)

    watch = _Watch(program, load.streams, steps)
    params = replace(params, max_tokens=steps + _SPARE_STEPS)
    with (
        intercepted(engine, watch.body, watch.head),
        ThreadPoolExecutor(1) as reader,
        ExitStack() as ending,
    ):
        ending.callback(watch.may_go_on.set)
        ending.callback(watch.may_start.set)
        started = time.perf_counter()
        streams = [
            ending.enter_context(engine.stream(prompt, params, adapter=adapter))
            for prompt, adapter in requests
        ]
        watch.may_start.set()
        reading = reader.submit(lambda: [list(stream) for stream in streams])
        reading.add_done_callback(lambda _: watch.has_stopped.set())
        watch.has_stopped.wait()
        if watch.left:
            reading.result()
            raise RuntimeError(f"the engine did not run {load.streams} streams in one step")
        synchronize(program.arena.device.type)
        seconds = time.perf_counter() - started
        if not np.isfinite(program.link.fetch()().sampled_logprobs[: load.streams]).all():
            raise RuntimeError("the model's output is not finite")
        yield HeldStep(engine, program, watch.steps, seconds, min(len(adapters), load.streams))


def _put_in_prefix_cache(engine: Engine, requests: Sequence[tuple[list[int], str | None]]) -> None:
    """Gives each prompt pages of its own, with the device left idle.

    To compute them would take far longer than the measurement, which does not depend on what the
    pages hold. They keep the numbers that `fill_cache` has written.
    """
    params = replace(GREEDY, max_tokens=1)
    with intercepted(engine, lambda: None, lambda: None):
        streams = [engine.stream(prompt, params, adapter=adapter) for prompt, adapter in requests]
        for stream in streams:
            list(stream)


def fill_cache(engine: Engine) -> None:
    cache = engine.core.model.runner.program.cache
    if cache.is_floating_point():
        cache.normal_()
    else:  # These bytes are finite as FP8, and as parts of the wider numbers beside it.
        cache.random_(0x3C)
