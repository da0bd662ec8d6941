"""The launches of the convolution and of the gated delta rule."""

from collections.abc import Iterator

from torch import Tensor

from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import chunked, recurrent
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div

_STEPPED_FLOATS = 1024  # Of a state, in one warp's registers.
_STEPPED_SHARE = 16  # Programs of one warp that take the place of one of `tiles.PROGRAMS`.
_CHUNKED_COLUMNS = 16  # The fewest that a product takes, so that one prompt fills the GPU.


def _state_arguments(op: ops.Conv | ops.DeltaRule, frame: Frame) -> dict[str, object]:
    blocks = frame.memory.states
    return {
        **frame.buffers,
        "blocks": blocks,
        "block_floats": blocks.stride(0),
        "places": frame.memory.pieces(op.layer),
        "table_width": frame.buffers["state_table"].shape[1],
    }


def conv_launches(
    op: ops.Conv, weights: Tensor, bias: Tensor | None, frame: Frame
) -> Iterator[Launch]:
    """One launch for each input. `weights` is [tap, channel]."""
    assert frame.recurrent
    out, places = frame.memory.view(op.outputs[0]), frame.memory.pieces(op.layer)
    channel = piece = 0
    for x in map(frame.memory.view, op.inputs):
        pieces = ceil_div(x.shape[1], op.piece_channels)
        yield launch(
            recurrent.convolve,
            (frame.recurrent.conv_tiles(frame.rows), pieces),
            _state_arguments(op, frame),
            x=x,
            out=out[:, channel:],
            weights=weights[:, channel:],
            bias=None if bias is None else bias[channel:],
            places=places[piece:],
            X_STRIDE=x.stride(0),
            OUT_STRIDE=out.stride(0),
            WIDTH=x.shape[1],
            TAPS=op.taps,
            SILU=op.silu,
            RING=op.ring,
            PIECE=op.piece_channels,
            BLOCK=power_of_two(op.piece_channels),
            num_warps=2,
        )
        channel, piece = channel + x.shape[1], piece + pieces


def delta_rule_launches(
    op: ops.DeltaRule, a_log: Tensor, dt_bias: Tensor, frame: Frame
) -> Iterator[Launch]:
    assert frame.recurrent
    qkv, a, b = map(frame.memory.view, op.inputs)
    block_key = power_of_two(op.key_dim, 16)
    common = _state_arguments(op, frame) | {
        "qkv": qkv,
        "a": a,
        "b": b,
        "out": frame.memory.view(op.outputs[0]),
        "a_log": a_log,
        "dt_bias": dt_bias,
        "solved": frame.space.unpacked,
        "factors": frame.floats,
        "STRIDE": qkv.stride(0),
        "A_STRIDE": a.stride(0),
        "B_STRIDE": b.stride(0),
        "HEADS": op.heads,
        "KEY_HEADS": op.key_heads,
        "KEY_DIM": op.key_dim,
        "VALUE_DIM": op.value_dim,
        "LOOKAHEAD": op.lookahead,
        "LOG_FLOATS": op.lookahead * op.entry_floats,
        "LOGS_PER_PIECE": op.logs_per_piece,
        "BLOCK_KEY": block_key,
        "BLOCK_ENTRY": power_of_two(op.key_dim + op.value_dim),
    }
    spans = frame.recurrent.stepped_spans(frame.rows)
    columns = min(power_of_two(op.value_dim), ceil_div(_STEPPED_FLOATS, block_key))
    strips = ceil_div(op.value_dim, columns)
    # Programs take several spans each, or a prompt's step would start idle ones for every seat.
    grid = (
        strips,
        op.heads,
        min(spans, ceil_div(_STEPPED_SHARE * tiles.PROGRAMS, strips * op.heads)),
    )
    yield launch(recurrent.delta_steps, grid, common, BLOCK_VALUE=columns, num_warps=1)
    if op.lookahead:
        yield launch(recurrent.delta_log, (op.heads, spans), common, num_warps=2)
    if spans := frame.recurrent.chunked_spans(frame.rows):
        # Four warps would spill registers: in the first before Hopper, in the second after it.
        sm, grid_of_chunks = frame.table.target.sm, (frame.recurrent.chunks(frame.rows), op.heads)
        yield launch(chunked.delta_solve, grid_of_chunks, common, num_warps=4 if sm >= 90 else 8)
        grid = ceil_div(op.value_dim, _CHUNKED_COLUMNS), op.heads, spans
        yield launch(
            chunked.delta_chunks,
            grid,
            common,
            BLOCK_VALUE=_CHUNKED_COLUMNS,
            num_warps=8 if sm >= 100 else 4,
            num_stages=2,
        )
