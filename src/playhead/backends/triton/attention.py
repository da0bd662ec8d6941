"""The launches of RoPE and attention."""

from collections.abc import Iterator

from torch import Tensor

from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import attention, rotary
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div


def turn_launches(op: ops.Turn, frequencies: Tensor, frame: Frame) -> Iterator[Launch]:
    x, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    heads = x.shape[1] // op.head_dim
    yield launch(
        rotary.turn,
        (frame.rows, ceil_div(heads, 8)),
        frame.buffers,
        x=x,
        out=out,
        frequencies=frequencies,
        STRIDE=x.stride(0),
        HEADS=heads,
        DIM=op.head_dim,
        SETS=len(frequencies),
        PAIRS=frequencies.shape[1],
        INTERLEAVED=op.interleaved,
        MAGNITUDE=op.magnitude,
        BLOCK_HEADS=8,
        BLOCK_DIM=power_of_two(op.head_dim),
    )


def attention_launches(
    op: ops.Attention, frequencies: Tensor | None, gains: list[Tensor], frame: Frame
) -> Iterator[Launch]:
    q, k, v, *q_tail = map(frame.memory.view, op.inputs)
    cache, group = frame.memory.layer(op), tiles.query_group(op)
    heads, block_dim = op.heads, power_of_two(op.head_dim, 16)
    tail = v.shape[1] if q_tail else 0
    common = {
        **frame.buffers,
        "q": q,
        "k": k,
        "v": v,
        "Q_STRIDE": q.stride(0),
        "K_STRIDE": k.stride(0),
        "V_STRIDE": v.stride(0),
        "cache": cache,
        "out": frame.memory.view(op.outputs[0]),
        "partials": frame.floats,
        "HEADS": heads,
        "GROUP": group,
        "DIM": op.head_dim,
        "TAIL": tail,
        "BLOCK_DIM": block_dim,
        "BLOCK_TAIL": power_of_two(tail, 16),
    }
    turned = op if isinstance(op, ops.RotaryAttention) else None
    if q_tail:
        yield launch(rotary.store_latent, (frame.rows,), common)
    else:
        yield launch(
            rotary.turn_and_store,
            (frame.rows, op.key_heads),
            common,
            frame.adapters(op),
            frequencies=frequencies,
            query_gains=gains[0] if gains else None,
            key_gains=gains[1] if gains else None,
            SETS=len(turned.frequencies) if turned else 0,
            EPS=turned.eps if turned else 0,
            MAGNITUDE=turned.magnitude if turned else 1,
            BLOCK_GROUP=power_of_two(group),
            BLOCK_HALF=block_dim // 2,
            num_warps=2,
        )
    key_bytes = block_dim * cache.element_size()
    yield launch(
        attention.attend,
        (heads // group, frame.attention.pieces(frame.rows)),
        common,
        q_tail=q_tail[0] if q_tail else None,
        table_width=frame.buffers["page_table"].shape[1],
        SCALE=op.scale,
        WINDOW=op.window,
        FIRST_KEY=op.first_key,
        BLOCK_ROWS=tiles.query_rows(op),
        # 16 KiB of keys at a time, so that the stages fit any GPU's shared memory.
        BLOCK_KEYS=max(16, min(64, (16 << 10) // key_bytes)),
        num_warps=4 if block_dim <= 256 else 8,
        num_stages=3 if key_bytes <= 512 else 2,
    )
    grid = frame.attention.merges(frame.rows), heads
    yield launch(attention.merge_pieces, grid, common, BLOCK_PIECES=32)
