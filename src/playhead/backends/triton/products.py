"""The launches that multiply rows by one matrix: Playhead's own kernel, or the vendor's library."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import linear
from playhead.backends.triton.launches import Launch, Workspace, launch, matrix_arguments
from playhead.backends.triton.table import Choice, Problem, Tile
from playhead.backends.triton.target import current_target
from playhead.step import ceil_div

PREFETCH = 512  # Bytes of each row of weights that go to the L2 while the kernel before ends.
_FP8_BLOCK = 128


def problem_of(matrix: Matrix, x: Tensor, rows: int) -> Problem:
    matrices = len(matrix.data) if matrix.data.ndim == 3 else 1
    dtype, rows = str(x.dtype).removeprefix("torch."), tiles.power_of_two(rows, 16)
    return Problem(matrix.kind, dtype, rows, matrix.outputs, matrix.inputs, matrices)


@dataclass(frozen=True)
class Product:
    """out = x . matrix + bias"""

    x: Tensor
    matrix: Matrix
    bias: Tensor | None
    out: Tensor
    space: Workspace

    def launches(self, choice: Choice) -> Iterator[Launch]:
        if choice == "scaled_mm" and self.takes_fp8_inputs():
            yield from self._in_fp8()
            return
        x, matrix = self.x, self.matrix
        if matrix.order is not None or matrix.input_scales is not None:
            x = self.space.arranged[: len(x) * matrix.depth].view(len(x), -1)
            yield launch(
                linear.arrange_inputs,
                (len(x), ceil_div(matrix.depth, 256)),
                vars(matrix),
                x=self.x,
                out=x,
                INPUTS=matrix.inputs,
                DEPTH=matrix.depth,
                BLOCK=256,
            )
        if isinstance(choice, Tile):
            yield self._tiled(x, choice)
        elif matrix.scales is None:
            yield self._mm(x, matrix.data, slice(None))
        else:
            yield from self._unpacked(x)

    def takes_fp8_inputs(self) -> bool:
        """Whether `torch._scaled_mm` has a kernel for it on this GPU."""
        x, matrix, sm = self.x, self.matrix, current_target().sm
        if matrix.kind != "fp8" or matrix.order is not None or matrix.input_scales is not None:
            return False
        if x.dtype != torch.bfloat16 or self.bias is not None or not self.out.is_contiguous():
            return False
        if matrix.depth != matrix.inputs or matrix.outputs % 16 or len(x) % 4:
            return False
        if matrix.groups == 1:
            return sm >= 89
        cuda = [*map(int, (torch.version.cuda or "0").split("."))]
        return matrix.group == _FP8_BLOCK and sm == 90 and cuda >= [12, 9]

    def _tiled(self, x: Tensor, tile: Tile) -> Launch:
        matrix, space = self.matrix, self.space
        count = ceil_div(len(x), tile.rows) * ceil_div(matrix.outputs, tile.outputs)
        splits = min(
            tile.fill * current_target().multiprocessors // count,
            ceil_div(matrix.depth, tile.depth) // 2,
            len(space.partials) // (count * tile.rows * tile.outputs),
            tiles.MOST_SPLITS if count <= len(space.arrivals) else 1,
        )
        aligned = matrix.scales is not None or matrix.inputs % tile.depth == 0
        return launch(
            linear.tiled_linear,
            (count, max(1, splits)),
            matrix_arguments(matrix, x.shape[1], tile),
            x=x,
            bias=self.bias,
            out=self.out,
            partials=space.partials if splits > 1 else None,
            arrivals=space.arrivals,
            rows=len(x),
            splits=max(1, splits),
            out_stride=self.out.stride(0),
            PREFETCH=PREFETCH if aligned and tile.rows <= 64 and x.element_size() == 2 else 0,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _mm(self, x: Tensor, weights: Tensor, columns: slice) -> Launch:
        out = self.out[:, columns]
        if self.bias is None:
            return partial(torch.mm, x, weights.T, out=out)
        return partial(torch.addmm, self.bias[columns], x, weights.T, out=out)

    def _unpacked(self, x: Tensor) -> Iterator[Launch]:
        matrix, room = self.matrix, self.space.unpacked
        units = ceil_div(matrix.outputs, tiles.UNPACKED_ROWS)
        rounds = ceil_div(units, len(room) // matrix.depth // tiles.UNPACKED_ROWS)
        some = ceil_div(units, rounds) * tiles.UNPACKED_ROWS
        for first in range(0, matrix.outputs, some):
            outputs = min(some, matrix.outputs - first)
            values = room[: outputs * matrix.depth].view(outputs, -1)
            tile = Tile(0, 32, 128, 4, 1)
            yield launch(
                linear.unpack,
                (matrix.depth // tile.depth, ceil_div(outputs, tile.outputs)),
                matrix_arguments(matrix, matrix.inputs, tile),
                out=values,
                first_output=first,
            )
            yield self._mm(x, values[:, : x.shape[1]], slice(first, first + outputs))

    def _in_fp8(self) -> Iterator[Launch]:
        matrix, (rows, inputs) = self.matrix, self.x.shape
        room, size = self.space.arranged.view(torch.uint8), rows * inputs
        rounded = room[:size].view(torch.float8_e4m3fn).view(rows, inputs)
        scales = room[size : size + 4 * rows * matrix.groups].view(torch.float32).view(-1, rows)
        group = inputs // matrix.groups
        block = tiles.power_of_two(group)
        block_rows = max(1, 2048 // block)
        yield launch(
            linear.round_to_fp8,
            (ceil_div(rows, block_rows), matrix.groups),
            x=self.x,
            out=rounded,
            scales=scales,
            rows=rows,
            INPUTS=inputs,
            GROUP=group,
            BLOCK_ROWS=block_rows,
            BLOCK=block,
            num_warps=min(16, max(4, block // 1024)),
        )
        assert matrix.scales is not None
        weights = matrix.data.view(torch.float8_e4m3fn).T
        operands = rounded, weights, scales.T, matrix.scales
        yield partial(torch._scaled_mm, *operands, out_dtype=self.out.dtype, out=self.out)
