"""Records a graph as a list of PyTorch calls, which a replay interprets over padded steps."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from playhead.adapters.patch import Patch
from playhead.backends.contract import Layout, Program, ReadWeight
from playhead.backends.cpu.backend import CpuBackend
from playhead.backends.cpu.matrices import round_tensor
from playhead.backends.torch import adapters, kernels
from playhead.backends.torch.sampling import sample
from playhead.checkpoint import tensors
from playhead.graph import ops
from playhead.graph.ops import Module, Op, Value, Weight
from playhead.step import PAGE_SIZE, StepBuffers

# Takes an op's inputs, cut to the padded count, and that count; returns its outputs.
Kernel = Callable[[list[Tensor], int], list[Tensor]]


class TorchBackend:
    description = "torch, interpreted"
    pads_steps = True
    steps_in_flight = 2

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)

    def weight_bytes(self, weight: Weight) -> int:
        return 4 * weight.size

    def page_bytes(self, size: int) -> int:
        return size

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        return _Recorder(layout, read).program()


def _dequantised(weight: Weight, read: ReadWeight) -> Tensor:
    source = read(weight)
    if weight.packing and isinstance(source, tensors.Tensor):
        source = round_tensor(CpuBackend(1).device, source, weight.dtype)
    return torch.from_numpy(source.floats())


class _LaunchList:
    def __init__(self, launches: list[Callable[[int], None]], count: Callable[[], int]) -> None:
        self._launches = launches
        self._count = count

    def __len__(self) -> int:
        return len(self._launches)

    def replay(self) -> None:
        count = self._count()
        for launch in self._launches:
            launch(count)

    def timed_replay(self) -> list[float]:
        times = [time.monotonic()]
        for launch in self._launches:
            launch(self._count())
            times.append(time.monotonic())
        return times

    def launch(self, index: int, /) -> None:
        self._launches[index](self._count())


class _Recorder:
    def __init__(self, layout: Layout, read: ReadWeight) -> None:
        self._layout = layout
        self._buffers = StepBuffers(layout.capacity)
        self._weights = {weight: _dequantised(weight, read) for weight in layout.graph.weights()}
        self._adapters = adapters.TorchSlots(layout.graph.vocab, self._weights)
        self._head_ops = set(map(id, layout.graph.head))
        self._arena = np.zeros(layout.arena.floats, np.float32)
        self._slots = layout.capacity.pages * PAGE_SIZE
        self._cache = np.zeros(self._slots * layout.graph.cached_per_token, layout.cache_dtype)
        self._spare_cache = torch.from_numpy(self._cache)

    def program(self) -> Program:
        graph, capacity, counts = self._layout.graph, self._layout.capacity, self._buffers.counts
        return Program(
            self._buffers,
            _LaunchList([*map(self._launch, graph.body)], lambda: capacity.padded(counts[0])),
            _LaunchList([*map(self._launch, graph.head)], lambda: capacity.padded(counts[2])),
            self._arena,
            self._cache,
            self._adapters,
        )

    def _launch(self, op: Op) -> Callable[[int], None]:
        kernel = self._kernel(op)
        inputs, outputs = [*map(self._view, op.inputs)], [*map(self._view, op.outputs)]
        reads_the_body = isinstance(op, ops.TakeRows)

        @torch.inference_mode()
        def launch(count: int) -> None:
            live = inputs if reads_the_body else [x[:count] for x in inputs]
            for out, result in zip(outputs, kernel(live, count), strict=True):
                out[:count] = result

        return launch

    def _kernel(self, op: Op) -> Kernel:
        step = self._buffers
        modules = [self._module(op, module) for module in op.modules]
        match op:
            case ops.Embed():
                return lambda x, count: [modules[0](kernels.token_ids(step, count))]
            case ops.RmsNorm():
                return lambda x, count: [modules[0](x[0])]
            case ops.Linear(inputs=(_, _)):
                return lambda x, count: [x[1] + modules[0](x[0])]
            case ops.Linear():
                return lambda x, count: [module(x[0]) for module in modules]
            case ops.GatedLinear():
                return lambda x, count: [kernels.gated(modules[0](x[0]), modules[1](x[0]))]
            case ops.Gated():
                return lambda x, count: [kernels.gated(x[0], x[1])]
            case ops.Add():
                return lambda x, count: [x[0] + x[1]]
            case ops.Angles(scale=scale):
                rates, positions = (
                    torch.tensor(op.frequencies),
                    torch.from_numpy(step.token_positions),
                )
                return lambda x, count: [kernels.angles(positions[:count], rates, scale)]
            case ops.Rope():
                return lambda x, count: [kernels.rope(x[0], x[1])]
            case ops.Attention():
                attend = partial(kernels.attention, step, self._take_cache(op), op.scale, op.window)
                return lambda x, count: [attend(x[0], x[1], x[2])]
            case ops.TakeRows():
                return lambda x, count: [x[0][torch.from_numpy(step.row_tokens[:count])]]
            case ops.Sample():

                def draw(x: list[Tensor], count: int) -> list[Tensor]:
                    slots = self._slots_of(op, count).tolist()
                    sample(step, x[0], [self._adapters[slot].vocab for slot in slots])
                    return []

                return draw
        raise NotImplementedError(f"the torch backend has no kernel for {op}")

    def _module(self, op: Op, module: Module) -> Callable[[Tensor], Tensor]:
        weight = self._weights[module.weight]
        bias = self._weights[module.bias] if module.bias else None
        width = op.outputs[op.modules.index(module) % len(op.outputs)].width

        def patched(patch: Patch, x: Tensor) -> Tensor:
            if isinstance(op, ops.Embed):
                return adapters.embed(weight, patch, x)
            if isinstance(op, ops.RmsNorm):
                return kernels.rms_norm(x, adapters.norm_weight(weight, patch), op.eps)
            return adapters.project(weight, bias, width, patch, x)

        return lambda x: self._adapters.by_slot(module.name, self._slots_of(op, len(x)), x, patched)

    def _slots_of(self, op: Op, count: int) -> tensors.Array:
        step, in_head = self._buffers, id(op) in self._head_ops
        tokens = step.row_tokens[:count] if in_head else slice(count)
        return step.adapter_slot[step.token_seats[tokens]]

    def _take_cache(self, op: ops.Attention) -> Tensor:
        size = self._slots * op.cached_per_token
        taken, self._spare_cache = self._spare_cache[:size], self._spare_cache[size:]
        return taken.view(self._slots, 2, op.key_heads, op.head_dim)

    def _view(self, value: Value) -> Tensor:
        place = self._layout.arena.places[value]
        return torch.from_numpy(self._arena[place.offset : place.end]).view(place.rows, place.width)
