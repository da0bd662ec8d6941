"""A linear's launches: the base's products, then what each row's adapter makes of them."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from playhead.backends.device.sizes import round_up
from playhead.backends.device.weights import DeviceWeights, Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import adapters, linear
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.graph import ops
from playhead.step import ceil_div

_SHRINK_BLOCK = 128
_EXPAND_BLOCK = 128
_ROW_BLOCK = 256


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
        start = 0
        for stack in self._stacks:
            columns = slice(start, start := start + stack.outputs)
            bias = None if self._bias is None else self._bias[columns]
            if is_router or stack.scales is not None:
                yield from _tiled(x, stack, bias, out[:, columns], frame)
            elif bias is None:
                yield partial(torch.mm, x, stack.data.T, out=out[:, columns])
            else:
                yield partial(torch.addmm, bias, x, stack.data.T, out=out[:, columns])
        if frame.adapted:
            yield from self._patched(x, out, frame)

    def _patched(self, x: Tensor, out: Tensor, frame: Frame) -> Iterator[Launch]:
        modules, inputs = len(self._op.modules), x.shape[1]
        count = tiles.adapter_tiles(frame.rows, frame.capacity)
        splits = tiles.splits(count * modules, ceil_div(inputs, _SHRINK_BLOCK))
        common = {
            **frame.adapters(self._op),
            "x": x,
            "shrunk": frame.floats,
            "tiles": frame.buffers[f"{frame.part}_tiles"],
            "splits": splits,
            "INPUTS": inputs,
            "MODULES": modules,
        }
        yield launch(adapters.shrink, (count, splits, modules), common, BLOCK=_SHRINK_BLOCK)
        yield launch(
            adapters.expand,
            (count, ceil_div(self._widest, _EXPAND_BLOCK), modules),
            common,
            out=out,
            bias=self._bias,
            edges=self._edges,
            WRITTEN=self._written,
            OUT_STRIDE=out.stride(0),
            BLOCK=_EXPAND_BLOCK,
        )


def _tiled(
    x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor, frame: Frame
) -> Iterator[Launch]:
    rows, run = frame.rows, matrix.run or tiles.FLOAT_RUN
    if matrix.scales is None:
        depth = round_up(matrix.inputs, run)
    else:
        depth = len(matrix.scales) * matrix.group
    common = {
        **vars(matrix),
        "x": x,
        "partials": frame.floats,
        "INPUTS": matrix.inputs,
        "DEPTH": depth,
        "OUTPUTS": matrix.outputs,
        "OUT_STRIDE": out.stride(0),
        "BLOCK": _ROW_BLOCK,
    }
    if matrix.order is not None or matrix.input_scales is not None:
        grid = rows, ceil_div(depth, _ROW_BLOCK)
        yield launch(linear.arrange_inputs, grid, common, out=frame.arranged)
        common |= {"x": frame.arranged, "INPUTS": depth}

    tile_rows, tile_outputs = tiles.linear_tile(rows)
    down, across = ceil_div(rows, tile_rows), ceil_div(matrix.outputs, tile_outputs)
    splits = tiles.splits(down * across, depth // run)
    common |= {"out": out, "splits": splits}
    yield launch(
        linear.tiled_linear,
        (down, across, splits),
        common,
        bias=bias,
        rows=rows,
        KIND=matrix.kind,
        GROUP=matrix.group,
        RUN=run,
        TILE_ROWS=tile_rows,
        TILE_OUTPUTS=tile_outputs,
        num_warps=tile_outputs // 16,
        num_stages=2 if x.dtype == torch.float32 else 3,
    )
    if splits > 1:
        grid = rows, ceil_div(matrix.outputs, _ROW_BLOCK)
        yield launch(linear.sum_splits, grid, common, MOST_SPLITS=tiles.MOST_SPLITS)
