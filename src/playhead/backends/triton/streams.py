"""The launches of `ReadStreams` and `WriteStreams`."""

from collections.abc import Iterator, Sequence
from functools import partial

from torch import Tensor

from playhead.backends.device.loading import Loading
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import streams
from playhead.backends.triton.launches import Frame, Launch, Lowered, launch
from playhead.graph import ops
from playhead.step import ceil_div

_MIXED_COLUMNS = 128  # Of all the streams together, in one product.
_READ_COLUMNS = 256  # One warp adds them up, so that Sinkhorn's sums never cross warps.


def lower_read(op: ops.ReadStreams, on: Loading) -> Lowered:
    (matrix, scales), bias = on.vectors(op), op.modules[0].bias
    assert bias
    return partial(_read_launches, op, matrix, on.weights.vector(bias), scales)


def _read_launches(
    op: ops.ReadStreams, matrix: Tensor, bias: Tensor, scales: Tensor, frame: Frame
) -> Iterator[Launch]:
    inputs, outputs = ([*map(frame.memory.view, values)] for values in (op.inputs, op.outputs))
    how, written = op.mixing, outputs[-1] if inputs[1:] else None
    shape = _shape(how.streams, op.width, op.logits)
    mixing, splits = _mix(inputs, written, matrix, shape, frame)
    yield mixing
    yield launch(
        streams.read_streams,
        (frame.rows, ceil_div(op.width, _READ_COLUMNS) + op.gives_gates),
        shape,
        streams=inputs[0] if written is None else written,
        partials=frame.floats,
        bias=bias,
        scales=scales,
        out=outputs[0],
        gates=outputs[1] if op.gives_gates else None,
        splits=splits,
        ITERATIONS=how.iterations,
        EPS=how.eps,
        NORM_EPS=how.norm_eps,
        BLOCK_SPLITS=tiles.STREAM_SPLITS,
        BLOCK=_READ_COLUMNS,
        num_warps=1,
    )


def write_launches(op: ops.WriteStreams, frame: Frame) -> Iterator[Launch]:
    *inputs, written = frame.views(op)
    yield _mix(inputs, written, None, _shape(op.streams, op.inputs[1].width, 0), frame)[0]


def _shape(count: int, width: int, logits: int) -> dict[str, int]:
    return {
        "STREAMS": count,
        "WIDTH": width,
        "LOGITS": logits,
        "BLOCK_STREAMS": tiles.power_of_two(count),
        "BLOCK_LOGITS": tiles.stream_sums(logits),
    }


def _mix(
    inputs: Sequence[Tensor],
    written: Tensor | None,
    matrix: Tensor | None,
    shape: dict[str, int],
    frame: Frame,
) -> tuple[Launch, int]:
    """Returns the launch of the first pass, and the parts into which it splits each sum."""
    block = _MIXED_COLUMNS // shape["BLOCK_STREAMS"]
    blocks = ceil_div(shape["WIDTH"], block)
    each = ceil_div(blocks, tiles.stream_splits(frame.rows, frame.table.deterministic))
    splits = ceil_div(blocks, each)
    mixing = launch(
        streams.mix_streams,
        (ceil_div(frame.rows, tiles.STREAM_ROWS), splits),
        shape,
        streams=inputs[0],
        added=inputs[1] if inputs[1:] else None,
        gates=inputs[2] if inputs[1:] else None,
        written=written,
        matrix=matrix,
        partials=frame.floats,
        rows=frame.rows,
        blocks=each,
        TILE_ROWS=tiles.STREAM_ROWS,
        BLOCK=block,
        num_warps=8,
        num_stages=3,
    )
    return mixing, splits
