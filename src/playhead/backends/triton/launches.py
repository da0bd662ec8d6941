"""What launches are made of. Their grids and arguments are fixed by the bucket alone."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any, Self

import torch
from torch import Tensor

from playhead.backends.device.memory import StepMemory
from playhead.backends.device.pool import AdapterPool
from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.recurrent_sizes import RecurrentSizes
from playhead.backends.triton.table import Tile, TileTable
from playhead.backends.triton.target import current_target
from playhead.graph.ops import Op
from playhead.step import Capacity, ceil_div, round_up

Launch = Callable[[], object]

_ROW_BLOCK = 1024
STARTS_EARLY = True


@dataclass(frozen=True)
class KernelLaunch:
    """A Triton kernel with its grid and all its arguments."""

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
    """Returns what a kernel needs to read a matrix by tiles, against rows of `inputs` numbers."""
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
    recurrent: RecurrentSizes | None
    table: TileTable
    memory: StepMemory
    buffers: Mapping[str, Tensor]
    pool: AdapterPool
    floats: Tensor
    space: Workspace
    seen: Tensor
    routes: Tensor

    @property
    def all_registers(self) -> dict[str, int]:
        """The option for a kernel that ptxas would otherwise spill, to save a few registers."""
        return {"maxnreg": 255} if self.table.target.sm else {}

    def views(self, op: Op) -> list[Tensor]:
        """Returns an op's inputs and then its outputs, in the arena."""
        return [self.memory.view(value) for value in (*op.inputs, *op.outputs)]

    def router_logits(self, experts: int) -> Tensor:
        """Returns the place of a `RouterLinear`'s float32 results, which the arena cannot hold."""
        size = experts * round_up(self.capacity.tokens, 4)  # So that they start aligned.
        return self.routes[-size:].view(torch.float32).view(-1, experts)

    def adapters(self, op: Op) -> dict[str, object]:
        """Returns the arguments by which a kernel finds each row's patch."""
        return {
            "pool": self.pool.words if self.adapted else None,
            "adapters": self.buffers[f"{self.part}_adapters"],
            "site": self.pool.sites[op.modules[0].name] if op.modules else 0,
        }


Lowered = Callable[[Frame], Iterable[Launch]]  # An op, with its weights on the device.


def by_rows(kernel: Any, out: Tensor, frame: Frame, **named: object) -> Launch:
    """Launches a kernel whose programs each write a block of one row."""
    width = out.shape[1]
    grid = frame.rows, ceil_div(width, _ROW_BLOCK)
    return launch(kernel, grid, frame.buffers, out=out, WIDTH=width, BLOCK=_ROW_BLOCK, **named)
