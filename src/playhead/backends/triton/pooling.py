"""The launches of the ops of embedding and reranking models."""

from collections.abc import Iterator

from torch import Tensor

from playhead.backends.triton.kernels import pooling
from playhead.backends.triton.launches import Frame, Launch, by_rows, launch
from playhead.backends.triton.rowwise import copy_launch
from playhead.graph import ops
from playhead.step import ceil_div

_COLUMNS, _TOKENS = 64, 64  # Of a tile. A step has few texts, so each is cut among many programs.


def places_launches(op: ops.AddPlaces, tables: list[Tensor], frame: Frame) -> Iterator[Launch]:
    (x, out), (by_position, by_type) = frame.views(op), tables
    named = {"by_position": by_position, "by_type": by_type, "TYPES": len(by_type)}
    yield by_rows(pooling.add_places, out, frame, x=x, SHIFT=op.shift, **named)


def pool_launches(op: ops.PoolRows, frame: Frame) -> Iterator[Launch]:
    x, out = frame.views(op)
    grid = frame.rows, ceil_div(out.shape[1], _COLUMNS)
    shape = {"MODE": op.mode, "WIDTH": out.shape[1], "BLOCK": _COLUMNS, "BLOCK_TOKENS": _TOKENS}
    yield launch(pooling.pool_rows, grid, frame.buffers, shape, x=x, out=out)


def emit_launches(op: ops.Emit, frame: Frame) -> Iterator[Launch]:
    yield copy_launch(frame.memory.view(op.inputs[0]), frame.buffers["vectors"], frame)
