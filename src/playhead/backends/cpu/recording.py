"""Records a graph as native launches. One recording serves every batch shape."""

from collections.abc import Callable, Iterable
from dataclasses import astuple
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight, Recording
from playhead.backends.cpu import _native
from playhead.backends.cpu.adapters import CpuSlots
from playhead.backends.cpu.blocks import HostBlocks
from playhead.backends.cpu.matrices import pack_weight
from playhead.backends.cpu.memory import Region
from playhead.checkpoint.tensors import Floats
from playhead.graph import ops
from playhead.graph.ops import Module, Op, Value, Weight
from playhead.step import Draws, StepBuffers

if TYPE_CHECKING:
    from playhead.backends.cpu.backend import CpuBackend


class _SharedBuffers:
    """The kernels use the host's own."""

    def __init__(self, buffers: StepBuffers) -> None:
        self._buffers = buffers

    def send(self) -> None:
        self._buffers.take_edits()

    def send_masks(self) -> None:
        pass

    def fetch(self) -> Callable[[], Draws]:
        draws = Draws(*(self._buffers.arrays[name].copy() for name in Draws._fields))
        return lambda: draws


class _Pausing:
    """Native recordings, between which the ranks exchange their results."""

    def __init__(self, pieces: list[_native.Recording | Callable[[], None]]) -> None:
        self._replays = [each if callable(each) else each.replay for each in pieces]
        self._launches: list[Callable[[], None]] = []
        for each in pieces:
            self._launches += (
                [each] if callable(each) else [partial(each.launch, i) for i in range(len(each))]
            )

    def __len__(self) -> int:
        return len(self._launches)

    def replay(self) -> None:
        for replay in self._replays:
            replay()

    def launch(self, index: int, /) -> None:
        self._launches[index]()


class Recorder:
    def __init__(
        self, backend: "CpuBackend", layout: Layout, read: ReadWeight, exchange: Exchange | None
    ) -> None:
        self._backend = backend
        self._layout = layout
        self._read = read
        self._exchange = exchange
        self._buffers = StepBuffers(layout.capacity)
        self._matrices: dict[Weight, _native.Matrix] = {}
        self._vectors: dict[Weight, Floats] = {}
        self._slots = _native.AdapterSlots(
            backend.device,
            layout.capacity.adapters + 1,
            layout.graph.vocab,
            layout.graph.largest_vocab,
        )
        self._weights = Region(sum(map(backend.weight_bytes, layout.weights())))
        self._arena = Region(4 * layout.arena.floats).bytes.view(np.float32)
        self._blocks = HostBlocks(layout, backend.page_bytes(layout.blocks.size))
        self._cache = self._blocks.bytes
        self._kept = np.zeros(layout.kept, np.float32)

    def program(self) -> Program:
        body, head, *drafting = (
            self._record(listed, part)
            for graph in self._layout.graphs
            for listed, part in ((graph.body, _native.Part.body), (graph.head, _native.Part.head))
        )
        # NumPy has no bfloat16, so such a cache is seen as its bits.
        cache_dtype = self._layout.cache_dtype.replace("bfloat16", "uint16")
        return Program(
            self._buffers,
            _SharedBuffers(self._buffers),
            body,
            head,
            self._arena,
            self._cache.reshape(-1).view(cache_dtype),
            CpuSlots(self._backend.device, self._slots, self._matrices | self._vectors),
            lambda show_progress: "replayed",
            tuple(drafting),
        )

    def _record(self, listed: tuple[Op, ...], part: _native.Part) -> Recording:
        if not self._exchange:
            return self._launch_list(listed, part)
        pieces: list[_native.Recording | Callable[[], None]] = []
        for pauses, group in groupby(listed, lambda op: isinstance(op, ops.Collective)):
            some = list(group)
            pieces += (
                [self._pause(op, part) for op in some]
                if pauses
                else [self._launch_list(some, part)]
            )
        return _Pausing(pieces)

    def _pause(self, op: Op, part: _native.Part) -> Callable[[], None]:
        assert isinstance(op, ops.Collective)
        assert self._exchange
        x, out, exchange = self._view(op.inputs[0]), self._view(op.outputs[0]), self._exchange
        counts, place = self._buffers.counts, 0 if part is _native.Part.body else 2
        return lambda: exchange(op.gathers, x[: counts[place]], out[: counts[place]])

    def _launch_list(self, listed: Iterable[Op], part: _native.Part) -> _native.Recording:
        recording = _native.Recording(self._slots, self._buffers, self._layout.capacity.pages, part)
        for op in listed:
            self._append(recording, op)
        return recording

    def _append(self, to: _native.Recording, op: Op) -> None:
        x, out = [*map(self._view, op.inputs)], [*map(self._view, op.outputs)]
        match op:
            case ops.Embed():
                to.embed(self._projection(op.modules[0]), out[0])
            case ops.InputEmbeddings():
                to.supply(x[0], out[0])
            case ops.RmsNorm():
                [gains] = op.modules
                to.rms_norm(x[0], gains.name, self._vector(gains.weight), op.eps, out[0])
            case ops.Linear():
                residual = x[1] if len(x) > 1 else None
                to.linear(x[0], [*map(self._projection, op.modules)], out, residual)
            case ops.GatedLinear():
                gate, up = map(self._projection, op.modules)
                to.gated_linear(x[0], gate, up, op.gelu, out[0])
            case ops.Gated():
                to.gated(x[0], x[1], op.gelu, out[0])
            case ops.Route():
                bias = self._vector(op.modules[0].weight) if op.modules else None
                to.route(x[0], bias, _native.Routing(*astuple(op.routing)), out[0], out[1])
            case ops.Grouped():
                ids = x[1] if len(x) > 1 else None
                to.grouped(x[0], ids, [*map(self._projection, op.modules)], out[0])
            case ops.Combine():
                to.combine(x[0], x[1], out[0])
            case ops.Scale():
                to.scale(x[0], op.factor, out[0])
            case ops.Split():
                to.split(x[0], op.heads, out)
            case ops.Join():
                to.join(x[0], x[1], out[0])
            case ops.PreviousHidden():
                to.recall(x[0] if x else None, self._kept, out[0])
            case ops.SaveHidden():
                to.keep(x[0], self._kept)
            case ops.Add():
                to.add(x[0], x[1], out[0])
            case ops.Angles():
                to.angles(np.array(op.frequencies, np.float32), op.scale, out[0])
            case ops.Rope():
                to.rope(x[0], x[1], op.head_dim, op.interleaved, out[0])
            case ops.Attention():
                self._attention(to, op, x, out[0])
            case ops.TakeRows():
                to.take_rows(x[0], out[0])
            case ops.Sample():
                to.sample(x[0])
            case _:
                raise NotImplementedError(f"the cpu backend has no kernel for {op}")

    def _attention(
        self, to: _native.Recording, op: ops.Attention, x: list[Floats], out: Floats
    ) -> None:
        (q, k, v), tail = x[:3], x[3] if len(x) > 3 else None
        at = self._layout.blocks.pages[op.layer].offset
        dtype, sight = (
            _native.Dtype[self._layout.cache_dtype],
            _native.AttentionWindow(op.scale, op.window, op.first_key),
        )
        to.attention(q, k, v, tail, self._cache, at, dtype, op.key_heads, op.head_dim, sight, out)

    def _view(self, value: Value) -> Floats:
        place = self._layout.arena.places[value]
        return self._arena[place.offset : place.end].reshape(place.rows, place.width)

    def _projection(self, module: Module) -> tuple[str, _native.Matrix, Floats | None]:
        bias = self._vector(module.bias) if module.bias else None
        return module.name, self._matrix(module.weight), bias

    def _vector(self, weight: Weight) -> Floats:
        if weight not in self._vectors:
            self._vectors[weight] = self._weights.take(4 * weight.size).view(np.float32)
            self._vectors[weight][:] = self._read(weight).floats()
        return self._vectors[weight]

    def _matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self._matrices:
            device, source = self._backend.device, self._read(weight)
            storage = self._weights.take(self._backend.weight_bytes(weight))
            self._matrices[weight] = pack_weight(device, weight, source, storage)
        return self._matrices[weight]
