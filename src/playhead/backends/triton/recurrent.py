"""The launches of the convolution and of the scans."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import chunked, chunked_channels, chunked_mamba, recurrent
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.recurrent_sizes import solved_width
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.graph.ops.recurrent import Scan
from playhead.step import ceil_div

_STEPPED_FLOATS = 1024  # Of a state, in one warp's registers.
_STEPPED_SHARE = 16  # Programs of one warp that take the place of one of `tiles.PROGRAMS`.
_CHUNKED_COLUMNS = 16  # The fewest that a product takes, so that one prompt fills the GPU.


def _state_arguments(op: ops.Conv | Scan, frame: Frame) -> dict[str, object]:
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
    op: ops.DeltaRule, vectors: Sequence[Tensor], frame: Frame
) -> Iterator[Launch]:
    assert frame.recurrent
    b = frame.memory.view(op.inputs[2])
    common = _scan_arguments(op, vectors, frame) | {
        "b": b,
        "solved": frame.space.unpacked,
        "factors": frame.floats,
        "B_STRIDE": b.stride(0),
        "DECAYS": op.decays,
        "SOLVED": solved_width(op),
        "LOWER_BOUND": op.lower_bound,
    }
    yield from _stepped_launches(op, common, frame)
    if spans := frame.recurrent.chunked_spans(frame.rows):
        # Four warps would spill registers: in the first before Hopper, in the second after it.
        sm, chunks = frame.table.target.sm, (frame.recurrent.chunks(frame.rows), op.heads)
        if op.decays > 1:
            channels = min(32 if sm >= 90 else 16, power_of_two(op.key_dim, 16))  # More spill too.
            solve = chunked_channels.channels_solve
            yield launch(solve, chunks, common, BLOCK_CHANNELS=channels, num_warps=8, num_stages=1)
        else:
            yield launch(chunked.delta_solve, chunks, common, num_warps=4 if sm >= 90 else 8)
        yield launch(
            chunked_channels.channels_chunks if op.decays > 1 else chunked.delta_chunks,
            (ceil_div(op.value_dim, _CHUNKED_COLUMNS), op.heads, spans),
            common,
            BLOCK_VALUE=_CHUNKED_COLUMNS,
            num_warps=8 if sm >= 100 else 4,
            num_stages=2,
        )


def mamba2_launches(op: ops.Mamba2, vectors: Sequence[Tensor], frame: Frame) -> Iterator[Launch]:
    assert frame.recurrent
    least, most = map(float, op.step_limits)
    own = {"skip": vectors[2], "LEAST_STEP": least, "MOST_STEP": most}
    common = _scan_arguments(op, vectors, frame) | own
    yield from _stepped_launches(op, common, frame)
    if spans := frame.recurrent.chunked_spans(frame.rows):
        # Each strip repeats its head's scores, so they are as wide as registers allow.
        sm = frame.table.target.sm
        columns = 2 * _CHUNKED_COLUMNS if sm >= 90 else _CHUNKED_COLUMNS
        yield launch(
            chunked_mamba.mamba_chunks,
            (ceil_div(op.value_dim, columns), op.heads, spans),
            common,
            BLOCK_VALUE=columns,
            num_warps=4 if sm == 90 else 8,
            num_stages=2,
        )


def _scan_arguments(op: Scan, vectors: Sequence[Tensor], frame: Frame) -> dict[str, object]:
    """Returns what every scan's kernels take. What only one scan has is None."""
    mixed, a = map(frame.memory.view, op.inputs[:2])
    return _state_arguments(op, frame) | {
        **dict.fromkeys(("b", "skip", "B_STRIDE", "LOWER_BOUND", "LEAST_STEP", "MOST_STEP")),
        "mixed": mixed,
        "a": a,
        "out": frame.memory.view(op.outputs[0]),
        "a_log": vectors[0],
        "dt_bias": vectors[1],
        "STRIDE": mixed.stride(0),
        "A_STRIDE": a.stride(0),
        "HEADS": op.heads,
        "KEY_HEADS": op.key_heads,
        "KEY_DIM": op.key_dim,
        "VALUE_DIM": op.value_dim,
        "CUTS": op.cuts,
        "STARTS": op.starts,
        "DECAYS": 1,
        "LOOKAHEAD": op.lookahead,
        "LOG_FLOATS": op.lookahead * op.entry_floats,
        "LOGS_PER_PIECE": op.logs_per_piece,
        "BLOCK_KEY": power_of_two(op.key_dim, 16),
        "BLOCK_ENTRY": power_of_two(op.key_dim + op.value_dim),
    }


def _stepped_launches(op: Scan, common: Mapping[str, object], frame: Frame) -> Iterator[Launch]:
    assert frame.recurrent
    spans = frame.recurrent.stepped_spans(frame.rows)
    fitting = ceil_div(_STEPPED_FLOATS, power_of_two(op.key_dim, 16))
    columns = min(power_of_two(op.piece_columns), fitting)
    strips = ceil_div(op.value_dim, columns)
    # Programs take several spans each, or a prompt's step would start idle ones for every seat.
    grid = (
        strips,
        op.heads,
        min(spans, ceil_div(_STEPPED_SHARE * tiles.PROGRAMS, strips * op.heads)),
    )
    yield launch(recurrent.scan_steps, grid, common, BLOCK_VALUE=columns, num_warps=1)
    if op.lookahead:
        yield launch(recurrent.scan_log, (op.heads, spans), common, num_warps=2)
