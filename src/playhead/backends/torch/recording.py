"""Records a graph as a list of launches: pieces, and between them the ops that read the step."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.device.compile_cache import compile_cache
from playhead.backends.device.link import DeviceLink
from playhead.backends.device.lists import StepLists
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.torch import adapters, experts, kernels, pieces
from playhead.backends.torch.backend import TorchBackend
from playhead.backends.torch.pieces import Operand
from playhead.backends.torch.sampling import sample
from playhead.errors import SettingsError
from playhead.graph import ops
from playhead.graph.ops import Op, signature
from playhead.progress import progress_bar
from playhead.step import StepBuffers

_Launch = Callable[[int], None]  # Takes the bucket.
_Rewrite = Callable[[Tensor, Tensor, float, adapters.Patch], Tensor]

_BETWEEN_PIECES = (
    ops.InputEmbeddings
    | ops.Collective
    | ops.Attention
    | ops.Grouped
    | ops.PreviousHidden
    | ops.SaveHidden
    | ops.TakeRows
    | ops.Sample
)


class _LaunchList:
    def __init__(
        self, runtime: Runtime, launches: list[_Launch], bucket: Callable[[], int]
    ) -> None:
        self._runtime = runtime
        self._launches = launches
        self._bucket = bucket

    def __len__(self) -> int:
        return len(self._launches)

    def replay(self) -> None:
        bucket = self._bucket()
        with self._runtime.selected():
            for launch in self._launches:
                launch(bucket)

    def launch(self, index: int, /) -> None:
        with self._runtime.selected():
            self._launches[index](self._bucket())


def record(
    backend: TorchBackend, layout: Layout, read: ReadWeight, exchange: Exchange | None
) -> Program:
    torch.set_num_threads(backend.threads)
    return _Recorder(backend, layout, read, exchange).program()


class _Recorder:
    def __init__(
        self, backend: TorchBackend, layout: Layout, read: ReadWeight, exchange: Exchange | None
    ) -> None:
        self._layout = layout
        self._exchange = exchange
        self._compiles = backend.compiles
        self._runtime = runtime = backend.runtime
        weights = DeviceWeights(runtime, read, backend.threads)
        self._operands = {id(op): [*self._load(op, weights)] for op in layout.ops}
        self._memory = StepMemory(runtime, layout)
        self._pool = AdapterPool(runtime, layout, weights)
        self._step = StepBuffers(layout.capacity)
        self._lists = StepLists(self._step, layout.capacity, self._pool.vocabs)
        self._link = DeviceLink(runtime, self._step, self._lists)
        self._functions: dict[Hashable, pieces.Function] = {}
        self._first_runs: list[Callable[[], None]] = []
        self._last_use = {v: i for i, op in enumerate(layout.ops) for v in op.inputs}

    def program(self) -> Program:
        capacity, counts, recordings, start = self._layout.capacity, self._step.counts, [], 0
        listed = partial(_LaunchList, self._runtime)
        for graph in self._layout.graphs:
            in_body = self._launches("body", graph.body, start)
            in_head = self._launches("head", graph.head, start + len(graph.body))
            recordings.append(listed([*in_body], lambda: capacity.padded(counts[0])))
            recordings.append(listed([*in_head], lambda: capacity.padded_rows(counts[2])))
            start += len(graph.ops)
        body, head, *drafting = recordings
        return Program(
            self._step,
            self._link,
            body,
            head,
            self._memory.arena,
            self._memory.cache,
            self._pool,
            partial(_compile, self._first_runs) if self._compiles else lambda shown: "interpreted",
            tuple(drafting),
        )

    def _load(self, op: Op, weights: DeviceWeights) -> Iterator[Operand]:
        if isinstance(op, ops.Angles):
            device = self._runtime.device
            yield Operand(None, torch.tensor(op.frequencies, dtype=torch.float32, device=device))
        if isinstance(op, ops.Grouped):
            yield Operand(weights.grouped([module.weight for module in op.modules]), None)
            return
        for module in op.modules:
            if isinstance(op, ops.RmsNorm | ops.Route):
                yield Operand(None, weights.vector(module.weight))
            else:
                bias = weights.vector(module.bias) if module.bias else None
                yield Operand(weights.matrix(module.weight), bias)

    def _launches(self, part: str, listed: Sequence[Op], end: int) -> Iterator[_Launch]:
        for between, group in groupby(listed, lambda op: isinstance(op, _BETWEEN_PIECES)):
            some = list(group)
            end += len(some)
            if between:
                yield from (self._between(part, op) for op in some)
            else:
                yield self._piece(part, some, end)

    def _between(self, part: str, op: Op) -> _Launch:
        step, tensors, memory = self._step, self._link.tensors, self._memory
        x, out = [*map(memory.view, op.inputs)], [*map(memory.view, op.outputs)]

        def attention(op: ops.Attention, rows: int) -> None:
            live = [each[:rows] for each in x]
            out[0][:rows] = kernels.attention(op, step, tensors, memory.layer(op), live)

        def take_rows(rows: int) -> None:
            out[0][:rows] = x[0][tensors["row_tokens"][:rows]]

        def supply(rows: int) -> None:
            own = tensors["token_supplies"][:rows]
            out[0][:rows] = torch.where(own[:, None] > 0, tensors["supplied"][own - 1], x[0][:rows])

        match op:
            case ops.Collective(gathers=gathers) if exchange := self._exchange:
                return lambda rows: exchange(gathers, x[0][:rows], out[0][:rows])
            case ops.InputEmbeddings():
                return supply
            case ops.Attention():
                return partial(attention, op)
            case ops.Grouped():
                return partial(self._grouped, part, op, x, out[0])
            case ops.PreviousHidden():
                return lambda rows: kernels.recall(
                    step, memory.kept, x[0] if x else None, out[0][:rows]
                )
            case ops.SaveHidden():
                return lambda rows: kernels.keep(step, memory.kept, x[0])
            case ops.TakeRows():
                return take_rows
        return lambda rows: sample(step, self._lists.arrays, tensors, x[0])

    def _grouped(
        self, part: str, op: ops.Grouped, given: list[Tensor], out: Tensor, bucket: int
    ) -> None:
        [(stack, _)], rows = (
            self._operands[id(op)],
            int(self._step.counts[0 if part == "body" else 2]),
        )
        assert stack
        x = given[0][:rows].unflatten(1, (-1, stack.inputs)).expand(-1, op.uses, -1)
        ids = experts.read_ids(given[1][:rows]) if given[1:] else None
        y = experts.by_head(x, stack) if ids is None else experts.by_expert(x, ids, stack)
        pool, site = self._pool, self._pool.sites[op.modules[0].name]
        sites, runs = range(site, site + len(op.modules)), self._lists.runs[part]
        changed = ((run, own - site) for run in runs for own in pool.patched(run.slot, sites))
        for (first, end, slot), i in changed:
            scale, patch = pool.patch(slot, site + i)
            at = (slice(first, end), slice(i, i + 1) if ids is None else slice(None))
            patched = adapters.project(None, y[at].flatten(0, 1), x[at].flatten(0, 1), scale, patch)
            patched = patched.view_as(y[at])
            y[at] = patched if ids is None else torch.where(ids[at][..., None] == i, patched, y[at])
        out[:rows] = y.flatten(1)

    def _piece(self, part: str, listed: list[Op], end: int) -> _Launch:
        made = [value for op in listed for value in op.outputs]
        needed = [*dict.fromkeys(v for op in listed for v in op.inputs if v not in made)]
        kept = [value for value in made if self._last_use.get(value, 0) >= end]
        operands = [operand for op in listed for operand in self._operands[id(op)]]
        key = signature(listed), tuple(map(made.index, kept)), tuple(map(_form, operands))
        is_new = key not in self._functions
        if is_new:
            made_now = pieces.make_function(listed, needed, kept, torch_dtype(self._layout.dtype))
            self._functions[key] = pieces.compile_function(made_now) if self._compiles else made_now

        function, tensors, runs = self._functions[key], self._link.tensors, self._lists.runs
        inputs, outputs = [*map(self._memory.view, needed)], [*map(self._memory.view, kept)]
        apply = self._patcher(part, listed)

        def launch(rows: int) -> None:
            given = pieces.token_inputs(listed, tensors, rows) + [x[:rows] for x in inputs]
            before = pieces.patcher.set(apply if runs[part] else None)
            try:
                results = function(given, operands)
            finally:
                pieces.patcher.reset(before)
            for out, result in zip(outputs, results, strict=True):
                out[:rows] = result

        if is_new:
            self._first_runs.append(partial(launch, len(outputs[0])))
        return launch

    def _patcher(self, part: str, listed: list[Op]) -> pieces.Patcher:
        pool, runs = self._pool, self._lists.runs
        sites: list[tuple[int, _Rewrite] | None] = []
        for op in listed:
            sites += [None] * isinstance(op, ops.Angles)
            for module, operand in zip(op.modules, self._operands[id(op)], strict=False):
                rewrite: _Rewrite = partial(adapters.project, operand.vector)
                if isinstance(op, ops.Embed):
                    rewrite = adapters.embed
                elif isinstance(op, ops.RmsNorm):
                    rewrite = partial(adapters.rms_norm, op.eps)
                sites.append((pool.sites[module.name], rewrite))

        def apply(operand: int, y: Tensor, x: Tensor) -> None:
            found = sites[operand]
            assert found
            site, rewrite = found
            for first, end, slot in runs[part]:
                scale, patch = pool.patch(slot, site)
                if patch:
                    y[first:end] = rewrite(y[first:end], x[first:end], scale, patch)

        return apply


def _form(operand: Operand) -> Hashable:
    """What a compilation depends on, and a weight's description does not say."""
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
