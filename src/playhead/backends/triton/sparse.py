"""The launches of sparse attention's ops."""

from collections.abc import Iterator

import torch
from torch import Tensor

from playhead.backends.triton import sparse_sizes, tiles
from playhead.backends.triton.kernels import keys, select, sparse
from playhead.backends.triton.launches import Frame, Launch, launch
from playhead.backends.triton.rowwise import ring_arguments, ring_launches
from playhead.backends.triton.sparse_sizes import SelectSizes
from playhead.backends.triton.tiles import power_of_two
from playhead.graph import ops
from playhead.step import ceil_div

_ASYNCHRONOUS = 90, 100, 103  # The architectures whose products read shared memory themselves.


def _stored(cache: ops.KeyCache, frame: Frame) -> dict[str, object]:
    """Returns the arguments by which kernels find a layer's keys."""
    held = frame.memory.keys(cache)
    return {
        **frame.memory.tables(cache, frame.buffers),
        "cache": held,
        "table_width": frame.buffers["page_table"].shape[1],
        "cache_scale": float(cache.scale),
        "WIDTH": cache.width,
        "FIRST": cache.first,
        "GROUP": cache.group,
        "PAGE_STRIDE": held.stride(0),
        "SHARD": cache.shard,
        "SHARDS": cache.shards,
    }


def _score_stages(q: Tensor, sm: int) -> int:
    """Returns the stages that give keys two buffers.

    Triton shares them between the dependent loads, and adds a buffer for asynchronous products.
    """
    if q.element_size() > 2:  # Wider tiles would not fit in shared memory twice.
        return 1
    return 3 if sm in _ASYNCHRONOUS else 5


def _attention_tile(op: ops.SparseAttention, q: Tensor, frame: Frame) -> dict[str, int]:
    """Returns the most keys of which two buffers fit in shared memory, and the stages for that."""
    sm, loads = frame.table.target.sm, 3 if op.selection else 2
    is_converted = frame.memory.keys(op.caches[0]).dtype != q.dtype
    if q.element_size() > 2:
        count, stages = 16, 1
    elif sm == 90 and not is_converted:
        count, stages = 64, 1 + loads
    else:
        count, stages = 32 if sm in _ASYNCHRONOUS else 16, 1 + 2 * loads
    tile = {"BLOCK_KEYS": count, "KEY_AXIS": int(sm not in _ASYNCHRONOUS)}
    return tile | {"num_stages": stages, "num_warps": 8} | frame.all_registers


def layer_norm_launches(
    op: ops.LayerNorm, gains: Tensor, bias: Tensor, frame: Frame
) -> Iterator[Launch]:
    x, out = frame.views(op)
    width = x.shape[1]
    shape = {"STRIDE": x.stride(0), "WIDTH": width, "BLOCK": power_of_two(width), "EPS": op.eps}
    yield launch(keys.layer_norm, (frame.rows,), shape, x=x, gains=gains, bias=bias, out=out)


def store_launches(op: ops.StoreKeys, frame: Frame) -> Iterator[Launch]:
    x, *tail, _ = frame.views(op)
    yield launch(
        keys.store_keys,
        (frame.rows,),
        frame.buffers,
        _stored(op.cache, frame),
        x=x,
        tail=tail[0] if tail else None,
        STRIDE=x.stride(0),
        TAIL_STRIDE=tail[0].stride(0) if tail else 0,
        DIM=x.shape[1],
        BLOCK=power_of_two(max(value.width for value in op.inputs)),
    )


def pool_launches(op: ops.Pool, bias: Tensor, frame: Frame) -> Iterator[Launch]:
    k, gates, out = frame.views(op)
    back = power_of_two((1 + op.overlap) * op.group)
    block = max(16, min(power_of_two(out.shape[1]), 2048 // back))
    yield launch(
        keys.pool,
        (frame.rows, ceil_div(out.shape[1], block)),
        frame.buffers,
        ring_arguments(op.layer, frame),
        k=k,
        gates=gates,
        bias=bias,
        out=out,
        K_STRIDE=k.stride(0),
        GATE_STRIDE=gates.stride(0),
        WIDTH=out.shape[1],
        PARTS=1 + op.overlap,
        FIRST=op.first,
        GROUP=op.group,
        BLOCK_BACK=back,
        BLOCK=block,
    )
    yield from ring_launches(op, frame)  # Once what was there has been read.


def select_launches(op: ops.Select, frame: Frame) -> Iterator[Launch]:
    q, weights, _, out = frame.views(op)
    sizes, out = SelectSizes.of(op, frame.capacity, tiles.PROGRAMS), out.view(torch.int32)
    # The two kernels may add up a score in different orders.
    is_spread = frame.rows <= sizes.spread_rows and not frame.table.deterministic
    is_tall = frame.table.target.sm in _ASYNCHRONOUS and q.element_size() == 2
    block = min(sparse_sizes.CHUNK, 128 if is_tall else 64)
    common = {
        **frame.buffers,
        **_stored(op.keys, frame),
        "q": q,
        "weights": weights,
        "first_drafts": frame.buffers["state_from"] if op.as_first_draft else None,
        "scores": frame.floats[sizes.candidate_words :],
        "row_floats": sizes.keys,
        "Q_STRIDE": q.stride(0),
        "WEIGHT_STRIDE": weights.stride(0),
        "HEADS": op.heads,
        "COUNT": op.count,
        "BLOCK_KEYS": block,
    }
    stages = _score_stages(q, frame.table.target.sm)
    if is_spread:
        shares = min(ceil_div(tiles.PROGRAMS, frame.rows), ceil_div(sizes.keys, block))
        yield launch(select.score_keys, (shares, frame.rows), common, num_stages=stages)
    yield launch(
        select.select,
        (min(frame.rows, sizes.programs),),
        common,
        candidates=frame.floats.view(torch.int32),
        out=out,
        OUT_STRIDE=out.stride(0),
        IS_SCORED=is_spread,
        CHUNK=sparse_sizes.CHUNK,
        ROOM=sizes.room,
        num_warps=8,
        num_stages=1 if is_spread else stages,
        **frame.all_registers,
    )


def attention_launches(
    op: ops.SparseAttention, sinks: list[Tensor], frame: Frame
) -> Iterator[Launch]:
    view = frame.memory.view
    q, tails = view(op.inputs[0]), view(op.tails) if op.tails else None
    heads = sparse_sizes.block_heads(op) if q.element_size() == 2 else 16
    selection = view(op.selection).view(torch.int32) if op.selection else None
    stored, recent = _stored(op.caches[0], frame), _stored(op.caches[-1], frame)
    splits = sparse_sizes.key_splits(op, frame.capacity, frame.rows, tiles.PROGRAMS)
    splits = 1 if frame.table.deterministic else splits
    common = {
        **frame.buffers,
        "out": view(op.outputs[0]),
        "first_drafts": frame.buffers["state_from"] if op.as_first_draft else None,
        "partials": frame.floats if splits > 1 else None,
        "HEADS": op.heads,
        "DIM": op.value_dim,
        "SHARDS": op.shards,
        "selection": selection,
        "SELECTION_STRIDE": 0 if selection is None else selection.stride(0),
        "COUNT": op.count,
        "INDEX_GROUP": op.group,
        "held": None,
        "HELD_STRIDE": sparse_sizes.held_words(op),
    }
    if sparse_sizes.held_words(op):
        after_partials = frame.floats[sparse_sizes.partial_floats(op, tiles.PROGRAMS) :]
        common["held"] = after_partials.view(torch.int32)
        block = min(sparse_sizes.CHUNK, power_of_two(op.count * op.keys_per_index, 16))
        yield launch(sparse.list_held, (frame.rows,), common, stored, BLOCK=block)
    yield launch(
        sparse.attend_sparse,
        (frame.rows * ceil_div(op.heads, heads), splits),
        common,
        stored,
        q=q,
        q_tail=tails,
        sinks=sinks[0] if sinks else None,
        cache=stored["cache"] if op.keys else None,
        recent=recent["cache"] if op.recent else None,
        recent_table=recent["page_table"],
        Q_STRIDE=q.stride(0),
        TAIL_STRIDE=0 if tails is None else tails.stride(0),
        RECENT_STRIDE=recent["PAGE_STRIDE"],
        WINDOW=op.recent.window if op.recent else 0,
        SCALE=op.scale,
        BLOCK_HEADS=heads,
        **_attention_tile(op, q, frame),
    )
    if splits > 1:
        grid, most = (op.heads, frame.rows), sparse_sizes.MOST_SPLITS
        yield launch(sparse.merge_splits, grid, common, splits=splits, BLOCK_SPLITS=most)
