"""Records a graph as a list of launches: pieces, and between them the ops that read the step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.device.blocks import DeviceBlocks
from playhead.backends.device.compile_cache import compile_cache
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.lists import StepLists
from playhead.backends.device.loading import Loading
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.staging import WeightStager
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.torch import pieces
from playhead.backends.torch.frame import Frame
from playhead.backends.torch.lowering import OPS, StepForm
from playhead.backends.torch.pieces import Operand, PureForm
from playhead.errors import SettingsError
from playhead.graph.ops import Op, signature
from playhead.progress import progress_bar
from playhead.step import Capacity
from playhead.step_buffers import StepBuffers

_Run = list[tuple[Op, PureForm]]  # The ops of one piece.


class _LaunchList:
    def __init__(
        self, runtime: Runtime, launches: list[StepForm], frame: Frame, capacity: Capacity
    ) -> None:
        self._runtime = runtime
        self._launches = launches
        self._frame = frame
        self._padded = capacity.padded if frame.part == "body" else capacity.padded_rows

    def __len__(self) -> int:
        return len(self._launches)

    def replay(self) -> None:
        self._run(self._launches)

    def launch(self, index: int, /) -> None:
        self._run([self._launches[index]])

    def _run(self, launches: list[StepForm]) -> None:
        frame = replace(self._frame, rows=self._padded(self._frame.live_rows))
        with self._runtime.selected():
            for launch in launches:
                launch(frame)


def record(
    runtime: Runtime,
    threads: int,
    compiles: bool,
    layout: Layout,
    read: ReadWeight,
    exchange: Exchange | None,
) -> Program:
    OPS.check(layout.ops)
    torch.set_num_threads(threads)
    weights = DeviceWeights(runtime, read, threads)
    loading = Loading(weights, runtime.device, torch_dtype(layout.dtype), exchange)
    forms = {id(op): OPS.lower(op, loading) for op in layout.ops}
    stager = WeightStager(runtime, threads, OPS, loading, forms)

    memory, pool = StepMemory(runtime, layout), AdapterPool(runtime, layout, weights)
    step = StepBuffers(layout.capacity)
    lists = StepLists(step, layout.capacity, pool.vocabs)
    link = DeviceLink(runtime, step, lists)
    maker, parts = _PieceMaker(layout, compiles), []
    for graph in layout.graphs:
        for part, listed in (("body", graph.body), ("head", graph.head)):
            frame = Frame(0, part, step, link.tensors, lists, memory, pool)
            launches = maker.launches([(op, forms[id(op)]) for op in listed], frame)
            parts.append(_LaunchList(runtime, [*launches], frame, layout.capacity))
    body, head, *drafting = parts
    get_ready = partial(_compile, maker.first_runs) if compiles else lambda shown: "interpreted"
    blocks = DeviceBlocks(runtime, memory)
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


class _PieceMaker:
    """Makes one launch of each run of pure ops. Runs that are alike share a function."""

    def __init__(self, layout: Layout, compiles: bool) -> None:
        self.first_runs: list[Callable[[], None]] = []  # One for each function.
        self._compiles = compiles
        self._functions: dict[Hashable, pieces.Function] = {}
        self._last_reader = {value: op for op in layout.ops for value in op.inputs}
        self._sent = set(layout.graph.sent)

    def launches(
        self, forms: Sequence[tuple[Op, PureForm | StepForm]], frame: Frame
    ) -> Iterator[StepForm]:
        run: _Run = []
        for op, form in forms:
            if isinstance(form, PureForm):
                run.append((op, form))
                continue
            if run:
                yield self._piece(run, frame)
                run = []
            yield form
        if run:
            yield self._piece(run, frame)

    def _piece(self, run: _Run, frame: Frame) -> StepForm:
        listed = [op for op, _ in run]
        made = [value for op in listed for value in op.outputs]
        needed = [*dict.fromkeys(v for op in listed for v in op.inputs if v not in made)]
        kept = [
            value
            for value in made
            if value in self._sent or self._last_reader.get(value, listed[0]) not in listed
        ]
        operands = [operand for _, form in run for operand in form.operands]
        key = signature(listed), tuple(map(made.index, kept)), tuple(map(_form, operands))
        is_new = key not in self._functions
        if is_new:
            plain = pieces.make_function(run, needed, kept)
            self._functions[key] = pieces.compile_function(plain) if self._compiles else plain

        function, apply = self._functions[key], _patcher(run, frame)
        inputs, outputs = [*map(frame.memory.view, needed)], [*map(frame.memory.view, kept)]
        reads_tokens = any(form.reads_tokens for _, form in run)

        def launch(now: Frame) -> None:
            given = pieces.token_inputs(now.tensors, now.rows) if reads_tokens else []
            given += [x[: now.rows] for x in inputs]
            before = pieces.patcher.set(apply if now.lists.runs[now.part] else None)
            try:
                results = function(given, operands)
            finally:
                pieces.patcher.reset(before)
            for out, result in zip(outputs, results, strict=True):
                out[: now.rows] = result

        if is_new:
            self.first_runs.append(partial(launch, replace(frame, rows=len(outputs[0]))))
        return launch


def _patcher(run: _Run, frame: Frame) -> pieces.Patcher:
    pool, runs, part = frame.pool, frame.lists.runs, frame.part
    sites: dict[int, tuple[int, pieces.Rewrite]] = {}  # By operand.
    first_operand = 0
    for op, form in run:
        for i, rewrite in enumerate(form.rewrites):
            sites[first_operand + i] = pool.sites[op.modules[i].name], rewrite
        first_operand += len(form.operands)

    def apply(operand: int, y: Tensor, x: Tensor) -> None:
        site, rewrite = sites[operand]
        for first, end, slot in runs[part]:
            scale, patch = pool.patch(slot, site)
            if patch:
                y[first:end] = rewrite(y[first:end], x[first:end], scale, patch)

    return apply


def _form(operand: Operand) -> Hashable:
    """Returns what a compilation depends on, and a weight's description does not say."""
    matrix = operand.matrix
    return matrix and (matrix.order is None, matrix.input_scales is None)


def _compile(first_runs: list[Callable[[], None]], show_progress: bool) -> str:
    from torch._dynamo.exc import ShortenTraceback

    with (
        progress_bar("Compiling", len(first_runs), show_progress) as advance,
        compile_cache(f"torch-{torch.__version__}"),
    ):
        for run in first_runs:
            try:
                run()
            except ShortenTraceback as error:  # The compiler has failed, or is missing.
                cause = str(error).strip().splitlines()[0]
                raise SettingsError(f"--enable-torch-compile: {cause}") from error
            advance(1)
    return f"replayed from {len(first_runs)} compiled pieces"
