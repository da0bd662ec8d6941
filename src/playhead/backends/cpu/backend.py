"""Records a graph as native launches. One recording serves every batch shape."""

import logging
from collections.abc import Callable
from functools import cache

import numpy as np

from playhead.backends.contract import Layout, Program, ReadWeight
from playhead.backends.cpu import _native
from playhead.backends.cpu.adapters import CpuSlots
from playhead.backends.cpu.matrices import native_shape, pack_weight
from playhead.backends.cpu.memory import Region, aligned
from playhead.backends.platforms import PLATFORMS
from playhead.checkpoint.tensors import Floats
from playhead.errors import SettingsError
from playhead.graph import ops
from playhead.graph.arena import Arena, plan_arena
from playhead.graph.ops import Graph, Module, Op, Value, Weight
from playhead.graph.passes import optimise
from playhead.step import PAGE_SIZE, Capacity, Draws, StepBuffers

log = logging.getLogger(__name__)


@cache
def _passes_self_check(kernels: str) -> bool:
    if kernels != "baseline" and (wrong := _native.Device(kernels, 1).self_check()):
        log.warning(
            "the %s kernels give wrong results on this CPU (%s), so slower ones are used; "
            "please report this",
            kernels,
            wrong,
        )
        return False
    return True


class CpuBackend:
    name = "cpu"
    platform = PLATFORMS["cpu"]
    pads_steps = False
    steps_in_flight = 1  # The host's cores are the device, so there is nothing to overlap.

    def __init__(self, threads: int, kernels: str | None = None) -> None:
        runnable = _native.runnable_kernels()
        kernels = kernels or runnable[0]
        if kernels not in runnable:
            raise SettingsError(f"--cpu-kernels {kernels}: this CPU can run {', '.join(runnable)}")
        kernels = next(filter(_passes_self_check, runnable[runnable.index(kernels) :]))
        self.description = f"cpu, {kernels} kernels, {threads} thread{'s' * (threads > 1)}"
        self.device = _native.Device(kernels, threads)

    def open(self) -> None:
        """It needs nothing that is not built in."""

    def close(self) -> None:
        """A program's memory is unmapped when it is dropped."""

    def lower(self, graph: Graph, dtype: str) -> Graph:
        return optimise(graph)

    def place(self, graph: Graph, capacity: Capacity) -> Arena:
        return plan_arena(graph, capacity.tokens, capacity.rows)

    def scratch_bytes(self, layout: Layout) -> int:
        """A few megabytes, which the reserve covers."""
        return 0

    def weight_bytes(self, weight: Weight) -> int:
        if len(weight.shape) == 1:
            return aligned(4 * weight.size)
        return aligned(self.device.matrix_bytes(native_shape(weight)))

    def page_bytes(self, size: int) -> int:
        """A stride of a large power of two would put all of a head's keys in one set of a cache."""
        return aligned(size) + 4096 * (size % 8192 == 0)

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        return _Recorder(self, layout, read).program()


class _SharedBuffers:
    """The kernels use the host's own."""

    def __init__(self, buffers: StepBuffers) -> None:
        self._buffers = buffers

    def send(self) -> None:
        self._buffers.take_edits()

    def fetch(self) -> Callable[[], Draws]:
        draws = Draws(*(self._buffers.arrays[name].copy() for name in Draws._fields))
        return lambda: draws


class _Recorder:
    def __init__(self, backend: CpuBackend, layout: Layout, read: ReadWeight) -> None:
        self._backend = backend
        self._layout = layout
        self._read = read
        self._buffers = StepBuffers(layout.capacity)
        self._matrices: dict[Weight, _native.Matrix] = {}
        self._vectors: dict[Weight, Floats] = {}
        self._slots = _native.AdapterSlots(
            backend.device,
            layout.capacity.adapters + 1,
            layout.graph.vocab,
            layout.graph.largest_vocab,
        )
        self._weights = Region(sum(map(backend.weight_bytes, layout.graph.weights())))
        self._arena = Region(4 * layout.arena.floats).bytes.view(np.float32)
        # A page holds every layer, so the pages in use are together and can be huge ones.
        self._bytes_per_cached = PAGE_SIZE * np.dtype(layout.cache_dtype).itemsize
        page = backend.page_bytes(layout.graph.cached_per_token * self._bytes_per_cached)
        self._cache = Region(layout.capacity.pages * page).bytes.reshape(-1, page)
        self._cache_offset = 0

    def program(self) -> Program:
        graph = self._layout.graph
        return Program(
            self._buffers,
            _SharedBuffers(self._buffers),
            self._record(graph.body, _native.Part.body),
            self._record(graph.head, _native.Part.head),
            self._arena,
            self._cache.reshape(-1).view(self._layout.cache_dtype),
            CpuSlots(self._backend.device, self._slots, self._matrices | self._vectors),
            lambda show_progress: "replayed",
        )

    def _record(self, listed: tuple[Op, ...], part: _native.Part) -> _native.Recording:
        recording = _native.Recording(self._slots, self._buffers, self._layout.capacity.pages, part)
        for op in listed:
            self._append(recording, op)
        return recording

    def _append(self, to: _native.Recording, op: Op) -> None:
        x, out = [*map(self._view, op.inputs)], [*map(self._view, op.outputs)]
        match op:
            case ops.Embed():
                to.embed(self._projection(op.modules[0]), out[0])
            case ops.RmsNorm():
                [gains] = op.modules
                to.rms_norm(x[0], gains.name, self._vector(gains.weight), op.eps, out[0])
            case ops.Linear():
                residual = x[1] if len(x) > 1 else None
                to.linear(x[0], [*map(self._projection, op.modules)], out, residual)
            case ops.GatedLinear():
                gate, up = map(self._projection, op.modules)
                to.gated_linear(x[0], gate, up, out[0])
            case ops.Gated():
                to.gated(x[0], x[1], out[0])
            case ops.Add():
                to.add(x[0], x[1], out[0])
            case ops.Angles():
                to.angles(np.array(op.frequencies, np.float32), op.scale, out[0])
            case ops.Rope():
                to.rope(x[0], x[1], out[0])
            case ops.Attention():
                q, k, v = x
                cache, at = self._cache, self._cache_offset
                self._cache_offset += op.cached_per_token * self._bytes_per_cached
                dtype = _native.Dtype[self._layout.cache_dtype]
                heads, dim = op.key_heads, op.head_dim
                to.attention(q, k, v, cache, at, dtype, heads, dim, op.scale, op.window, out[0])
            case ops.TakeRows():
                to.take_rows(x[0], out[0])
            case ops.Sample():
                to.sample(x[0])
            case _:
                raise NotImplementedError(f"the cpu backend has no kernel for {op}")

    def _view(self, value: Value) -> Floats:
        place = self._layout.arena.places[value]
        return self._arena[place.offset : place.end].reshape(place.rows, place.width)

    def _projection(self, module: Module) -> tuple[str, _native.Matrix, Floats | None]:
        bias = self._vector(module.bias) if module.bias else None
        return module.name, self._matrix(module.weight), bias

    def _vector(self, weight: Weight) -> Floats:
        vector = self._vectors[weight] = self._weights.take(4 * weight.size).view(np.float32)
        vector[:] = self._read(weight).floats()
        return vector

    def _matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self._matrices:
            device, source = self._backend.device, self._read(weight)
            storage = self._weights.take(self._backend.weight_bytes(weight))
            self._matrices[weight] = pack_weight(device, weight, source, storage)
        return self._matrices[weight]
