"""Turns each op into launches whose grids and arguments are fixed by the bucket alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import gcd
from typing import Any, Self

import torch
from torch import Tensor

from playhead.backends.contract import Exchange
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import embed, rowwise
from playhead.backends.triton.table import Tile, TileTable
from playhead.backends.triton.target import current_target
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.step import Capacity, ceil_div, round_up

Launch = Callable[[], object]

_ROW_BLOCK = 1024
STARTS_EARLY = True


@dataclass(frozen=True)
class KernelLaunch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, object]

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)


def launch(
    kernel: Any, grid: tuple[int, ...], *given: Mapping[str, object], **named: object
) -> KernelLaunch:
    """Takes the kernel's arguments that are not `named` from the mappings, by their names."""
    found = {name: of[name] for of in given for name in kernel.arg_names if name in of}
    options = {"enable_fp_fusion": True}
    if STARTS_EARLY and current_target().sm >= 90:  # See `kernels.common.wait_for_inputs`.
        options["launch_pdl"] = True
    return KernelLaunch(kernel, grid, found | named | options)


def matrix_arguments(matrix: Matrix, inputs: int, tile: Tile) -> dict[str, object]:
    """What a kernel needs to read a matrix by tiles, against rows of `inputs` numbers."""
    depth = tile.depth
    if matrix.scales is not None:  # Its rows are read without a mask.
        depth = gcd(depth, matrix.depth)
    return {
        **vars(matrix),
        "inputs": inputs,
        "outputs": matrix.outputs,
        "depth": matrix.depth,
        "groups": matrix.groups,
        "KIND": matrix.kind,
        # One group for all the inputs needs no kernel for each size of matrix.
        "GROUP": 1 << 30 if matrix.groups == 1 else matrix.group,
        "HAS_ZEROS": matrix.has_zeros,
        "RAGGED": inputs != round_up(matrix.depth, depth),
        "TILE_ROWS": tile.rows,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_DEPTH": depth,
    }


@dataclass(frozen=True)
class Workspace:
    """The scratch of a product, as `tiles.Scratch` sizes it."""

    partials: Tensor
    arrivals: Tensor  # For each tile, the splits that have ended. Zeros between two launches.
    arranged: Tensor
    unpacked: Tensor

    @classmethod
    def of(cls, runtime: Runtime, sizes: tiles.Scratch, dtype: torch.dtype) -> Self:
        return cls(
            runtime.empty(sizes.partials, torch.float32),
            runtime.zeros(tiles.PROGRAMS, torch.int32),
            runtime.empty(sizes.arranged, dtype),
            runtime.empty(sizes.unpacked, dtype),
        )


@dataclass(frozen=True)
class Frame:
    """What the launches of one recording are made for."""

    rows: int  # The bucket.
    adapted: bool
    part: str
    capacity: Capacity
    attention: tiles.AttentionTiles
    table: TileTable
    memory: StepMemory
    buffers: Mapping[str, Tensor]
    pool: AdapterPool
    floats: Tensor
    space: Workspace
    seen: Tensor
    routes: Tensor

    def router_logits(self, experts: int) -> Tensor:
        """Where a `RouterLinear` leaves its float32 results, which the arena could not hold."""
        size = experts * round_up(self.capacity.tokens, 4)  # So that they start aligned.
        return self.routes[-size:].view(torch.float32).view(-1, experts)

    def adapters(self, op: Op) -> dict[str, object]:
        """The arguments by which a kernel finds each row's patch."""
        return {
            "pool": self.pool.words if self.adapted else None,
            "adapters": self.buffers[f"{self.part}_adapters"],
            "site": self.pool.sites[op.modules[0].name] if op.modules else 0,
        }


def embed_launches(op: ops.Embed, table: Matrix, frame: Frame) -> Iterator[Launch]:
    out, block = frame.memory.view(op.outputs[0]), 256
    yield launch(
        embed.embed,
        (frame.rows, ceil_div(table.inputs, block)),
        frame.buffers,
        frame.adapters(op),
        vars(table),
        context=frame.capacity.context,
        out=out,
        KIND=table.kind,
        VOCAB=table.outputs,
        WIDTH=table.inputs,
        GROUP=table.group,
        DEPTH=table.depth,
        HAS_ZEROS=table.has_zeros,
        BLOCK=block,
    )


def norm_launches(op: ops.RmsNorm, gains: Tensor, frame: Frame) -> Iterator[Launch]:
    x, *skipped = map(frame.memory.view, op.inputs)
    out, *total = map(frame.memory.view, op.outputs)
    width, block = x.shape[1], power_of_two(len(gains))
    yield launch(
        rowwise.rms_norm,
        (frame.rows, width // len(gains)),
        frame.adapters(op),
        x=x,
        skipped=skipped[0] if skipped else None,
        total=total[0] if total else None,
        out=out,
        gains=gains,
        X_STRIDE=x.stride(0),
        WIDTH=width,
        SIZE=len(gains),
        EPS=op.eps,
        BLOCK=block,
        num_warps=min(16, max(1, block // 512)),
    )


def by_rows(kernel: Any, out: Tensor, frame: Frame, **named: object) -> Launch:
    """For a kernel whose programs each write a block of one row."""
    width = out.shape[1]
    grid = frame.rows, ceil_div(width, _ROW_BLOCK)
    return launch(kernel, grid, frame.buffers, out=out, WIDTH=width, BLOCK=_ROW_BLOCK, **named)


def rowwise_launches(op: Op, frame: Frame) -> Iterator[Launch]:
    x, out = [*map(frame.memory.view, op.inputs)], [*map(frame.memory.view, op.outputs)]
    kept, positions = frame.memory.kept, len(frame.memory.kept) // frame.capacity.seats

    def gather(source: Tensor, target: Tensor, **named: object) -> Launch:
        plain = {"added": None, "SIZE": target.shape[1], "APART": 0, "FACTOR": 1.0}
        strides = {"X_STRIDE": source.stride(0), "OUT_STRIDE": target.stride(0)}
        return by_rows(rowwise.gather_columns, target, frame, x=source, **plain | strides | named)

    match op:
        case ops.Gated():
            stride = x[0].stride(0)
            yield by_rows(
                rowwise.gated, out[0], frame, gate=x[0], up=x[1], STRIDE=stride, GELU=op.gelu
            )
        case ops.Add():
            yield gather(x[0], out[0], added=x[1])
        case ops.Scale():
            yield gather(x[0], out[0], FACTOR=op.factor)
        case ops.Split():
            start, apart = 0, x[0].shape[1] // op.heads
            for part in out:
                yield gather(x[0][:, start:], part, SIZE=part.shape[1] // op.heads, APART=apart)
                start += part.shape[1] // op.heads
        case ops.Join():
            yield from map(gather, x, out[0].split([part.shape[1] for part in x], 1))
        case ops.InputEmbeddings():
            yield by_rows(rowwise.supply, out[0], frame, x=x[0])
        case ops.TakeRows():
            yield by_rows(rowwise.take_rows, out[0], frame, x=x[0])
        case ops.PreviousHidden():
            given = x[0] if x else None
            yield by_rows(rowwise.recall, out[0], frame, x=given, kept=kept, POSITIONS=positions)
        case ops.SaveHidden():
            yield by_rows(rowwise.keep, kept, frame, x=x[0], POSITIONS=positions)
        case _:
            raise NotImplementedError(f"the triton backend has no kernel for {op}")


def collective_launches(op: ops.Collective, exchange: Exchange, frame: Frame) -> Iterator[Launch]:
    """NCCL's are recorded into the device graph like any kernel."""
    x, out = (frame.memory.view(value)[: frame.rows] for value in (*op.inputs, *op.outputs))
    yield partial(exchange, op.gathers, x, out)
