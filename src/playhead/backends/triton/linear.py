"""A linear's launches: the base's products, then what each row's adapter makes of them."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import gcd

import torch
from torch import Tensor

from playhead.backends.device.weights import DeviceWeights
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import adapters
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.products import Product, problem_of
from playhead.backends.triton.table import Tile
from playhead.graph import ops
from playhead.step import ceil_div

_SHRINK_BLOCK = 128
_EXPAND_BLOCK = 128


class Projection:
    """The op's outputs lie side by side in the arena, so that one product can write them all."""

    def __init__(self, op: ops.Linear, weights: DeviceWeights, dtype: torch.dtype) -> None:
        self._op = op
        self._stacks = weights.stacked([module.weight for module in op.modules])
        device = self._stacks[0].data.device
        *widths, _ = (module.weight.shape[0] for module in op.modules)
        # The last module has all the columns that are left, the logits' spare ones among them.
        edges = [*accumulate(widths, initial=0), sum(value.width for value in op.outputs)]
        self._widest = max(end - start for start, end in pairwise(edges))
        self._alignment = gcd(16, *edges)
        self._edges = torch.tensor(edges, dtype=torch.int32, device=device)
        self._written = sum(stack.outputs for stack in self._stacks)
        self._bias = None
        if any(module.bias for module in op.modules):
            self._bias = torch.zeros(self._written, dtype=dtype, device=device)
            for module, edge in zip(op.modules, edges, strict=False):
                if module.bias:
                    self._bias[edge : edge + module.bias.size] = weights.vector(module.bias)

    def launches(self, frame: Frame) -> Iterator[Launch]:
        x, first = frame.memory.view(self._op.inputs[0]), frame.memory.view(self._op.outputs[0])
        x, out = x[: frame.rows], first.as_strided((frame.rows, self._written), first.stride())
        is_router = isinstance(self._op, ops.RouterLinear)
        if is_router:
            out = frame.router_logits(self._written)[: frame.rows]
        start, choice = 0, None
        for stack in self._stacks:
            columns = slice(start, start := start + stack.outputs)
            bias = None if self._bias is None else self._bias[columns]
            problem = problem_of(stack, x, frame.rows)
            choice = frame.table.own(problem) if is_router else frame.table.linear(problem)
            yield from Product(x, stack, bias, out[:, columns], frame.space).launches(choice)
        if frame.adapted:
            yield from self._patched(x, out, frame, beside_base=isinstance(choice, Tile))

    def _patched(self, x: Tensor, out: Tensor, frame: Frame, beside_base: bool) -> Iterator[Launch]:
        modules, inputs = len(self._op.modules), x.shape[1]
        deterministic = frame.table.deterministic
        count = tiles.adapter_tiles(frame.rows, frame.capacity, deterministic)
        splits = 1
        if frame.rows <= tiles.PROGRAMS and not deterministic:
            splits = max(1, min(tiles.SHRINK_SPLITS, inputs // _SHRINK_BLOCK // 2))
        common = {
            **frame.adapters(self._op),
            "x": x,
            "shrunk": frame.floats,
            "tiles": frame.buffers[f"{frame.part}_tiles"],
            "INPUTS": inputs,
            "MODULES": modules,
            "SPLITS": splits,
            "TILE_ROWS": tiles.adapter_rows(frame.rows, deterministic),
        }
        yield launch(
            adapters.shrink,
            (modules, splits, count),
            common,
            BESIDE_BASE=beside_base,
            BLOCK=_SHRINK_BLOCK * 2 // x.element_size(),
        )
        yield launch(
            adapters.expand,
            (ceil_div(self._widest, _EXPAND_BLOCK), modules, count),
            common,
            out=out,
            bias=self._bias,
            edges=self._edges,
            WRITTEN=self._written,
            ALIGNMENT=self._alignment,
            OUT_STRIDE=out.stride(0),
            BLOCK=_EXPAND_BLOCK,
        )
