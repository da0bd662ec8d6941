"""The launches of RoPE and attention."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

from torch import Tensor

from playhead.backends.device.loading import Loading
from playhead.backends.device.weights import Matrix
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels import attention, expanded, rotary
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import PAGE_SIZE, ceil_div


def rope_launches(
    op: ops.FusedRope, frequencies: Tensor, axes: Tensor | None, frame: Frame
) -> Iterator[Launch]:
    x, out = map(frame.memory.view, (*op.inputs, *op.outputs))
    heads = x.shape[1] // op.head_dim
    yield launch(
        rotary.rope,
        (frame.rows, ceil_div(heads, 8)),
        frame.buffers,
        x=x,
        out=out,
        frequencies=frequencies,
        axes=axes,
        AXES=frame.capacity.rope_axes,
        STRIDE=x.stride(0),
        HEADS=heads,
        DIM=op.head_dim,
        SETS=len(frequencies),
        PAIRS=frequencies.shape[1],
        INTERLEAVED=op.interleaved,
        AT_END=op.at_end,
        SHIFT=op.shift,
        MAGNITUDE=op.magnitude,
        BLOCK_HEADS=8,
        BLOCK_DIM=power_of_two(op.head_dim),
    )


def _paged(op: ops.Attention, frame: Frame) -> dict[str, Tensor | int]:
    """Returns the arguments by which kernels find a layer's pages."""
    cache = frame.memory.layer(op)
    return {
        **frame.memory.tables(op, frame.buffers),
        "cache": cache,
        "table_width": frame.buffers["page_table"].shape[1],
        "GAP": cache.stride(0) - PAGE_SIZE * cache.stride(1),
    }


@dataclass(frozen=True)
class Constants:
    """What an attention's kernels read besides the step. Each is None if the op has none."""

    frequencies: Tensor | None
    query_gains: Tensor | None
    key_gains: Tensor | None
    sinks: Tensor | None
    cache_scales: Tensor | None

    @classmethod
    def of(cls, op: ops.Attention, on: Loading) -> Self:
        frequencies = query_gains = key_gains = None
        if isinstance(op, ops.RotaryAttention):
            frequencies = on.constant(op.frequencies)
            if op.norms:
                query_gains, key_gains = (on.weights.vector(norm.weight) for norm in op.norms)
        sinks = on.weights.vector(op.sinks) if op.sinks else None
        return cls(frequencies, query_gains, key_gains, sinks, on.cache_scales(op))


def attention_launches(op: ops.Attention, constants: Constants, frame: Frame) -> Iterator[Launch]:
    q, k, v, *q_tail = map(frame.memory.view, op.inputs)
    dtype, group = frame.attention.product_dtype, tiles.query_group(op)
    heads, block_dim = op.heads, power_of_two(op.head_dim, 16)
    tail = v.shape[1] if q_tail else 0
    common = {
        **frame.buffers,
        **_paged(op, frame),
        **vars(constants),
        "q": q,
        "k": k,
        "v": v,
        "Q_STRIDE": q.stride(0),
        "K_STRIDE": k.stride(0),
        "V_STRIDE": v.stride(0),
        "out": frame.memory.view(op.outputs[0]),
        "partials": frame.floats,
        "HEADS": heads,
        "GROUP": group,
        "DIM": op.head_dim,
        "TAIL": tail,
        "BLOCK_DIM": block_dim,
        "BLOCK_TAIL": power_of_two(tail, 16),
    }
    rotated = op if isinstance(op, ops.RotaryAttention) else None
    if q_tail:
        yield launch(rotary.store_latent, (frame.rows,), common)
    else:
        yield launch(
            rotary.rope_and_store,
            (frame.rows, op.key_heads),
            common,
            frame.adapters(op),
            SETS=len(rotated.frequencies) if rotated else 0,
            EPS=rotated.eps if rotated else 0,
            MAGNITUDE=rotated.magnitude if rotated else 1,
            BLOCK_GROUP=power_of_two(group),
            BLOCK_HALF=block_dim // 2,
            num_warps=2,
        )
    for pieces in frame.attention.lists:
        if not (count := pieces.pieces(frame.rows)):
            continue
        rows = tiles.query_rows(op, pieces is frame.attention.wide, dtype)
        position = block_dim + (power_of_two(tail) if tail else block_dim)
        tile = frame.table.attention(rows, position * ops.ITEM_BYTES[dtype])
        yield launch(
            attention.attend,
            (heads // group, count),
            common,
            q_tail=q_tail[0] if q_tail else None,
            pieces=frame.buffers[pieces.name],
            SCALE=op.scale,
            WINDOW=op.window,
            FIRST_KEY=op.first_key,
            TWO_WAY=op.two_way,
            BLOCK_ROWS=rows,
            BLOCK_KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **(frame.all_registers if op.two_way else {}),
        )
    if merges := min(frame.attention.merges(frame.rows), ceil_div(2 * tiles.PROGRAMS, heads)):
        yield launch(attention.merge_pieces, (heads, merges), common, BLOCK_PIECES=16)


def store_launches(op: ops.FillPages, frame: Frame) -> Iterator[Launch]:
    """Yields the first launch of an attention that has no RoPE, which only writes the cache."""
    reader = replace(op.reader, outputs=op.inputs[:1])
    plain = Constants(**dict.fromkeys(field.name for field in fields(Constants)))
    yield next(attention_launches(reader, plain, replace(frame, adapted=False)))


def expanded_launches(
    op: ops.ExpandedAttention, keys: Matrix, values: Matrix, scales: Tensor | None, frame: Frame
) -> Iterator[Launch]:
    expansion = frame.attention.expansion
    if not (expansion and (pieces := expansion.pieces.pieces(frame.rows))):
        return
    q, q_tail, out = map(frame.memory.view, op.inputs)
    common = {
        **frame.buffers,
        "q": q,
        "q_tail": q_tail,
        "out": out,
        **_paged(op.absorbed, frame),
        "cache_scales": scales,
        "key_weights": keys.data,
        "value_weights": values.data,
        "expanded": frame.space.unpacked,
        "Q_STRIDE": q.stride(0),
        "HEADS": op.heads,
        "LATENT": op.absorbed.head_dim,
        "DIM": op.key_dim,
        "TAIL": q_tail.shape[1] // op.heads,
        "VALUE_DIM": op.value_dim,
        "SCALE": op.absorbed.scale,
        "FIRST_KEY": op.absorbed.first_key,
    }
    rows, dim = expansion.pieces.tokens, power_of_two(max(op.key_dim, op.value_dim), 16)
    position = 2 * dim + power_of_two(q_tail.shape[1] // op.heads)
    tile = frame.table.attention(rows, position * q.element_size(), paged=False)
    for index in range(expansion.rounds):
        yield launch(
            expanded.expand_latents,
            (frame.table.target.multiprocessors,),
            common,
            round=index,
            SPANS=len(frame.buffers["expanded_spans"]),
            BLOCK_LATENT=max(16, (16 << 10) // dim // q.element_size() // 2),
            num_warps=8,
        )
        # Every round before this one was full, so it can have only so many heads.
        yield launch(
            expanded.attend_expanded,
            (ceil_div(op.heads, index + 1), pieces),
            common,
            round=index,
            BLOCK_ROWS=rows,
            BLOCK_KEYS=tile.keys,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
