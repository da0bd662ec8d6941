"""The kernels that make sparse attention's keys, and the way to a stored one."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.cache import store_cached
from playhead.backends.triton.kernels.common import load_floats, wait_for_inputs
from playhead.backends.triton.kernels.rowwise import piece_start
from playhead.step import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def key_starts(
    pages: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SHARDS: tl.constexpr,
) -> tl.tensor:
    """Returns where some keys of a sequence are in their layer of the cache."""
    end = index * GROUP + (FIRST + GROUP - 1)
    page = tl.load(pages + end // _PAGE, live, other=0).to(tl.int64)
    return page * PAGE_STRIDE + end % _PAGE // (GROUP * SHARDS) * WIDTH


@triton.jit
def held_before(index: tl.tensor, SHARD: tl.constexpr, SHARDS: tl.constexpr) -> tl.tensor:
    """Returns how many of the keys before this one a shard holds."""
    return (index + (SHARDS - 1 - SHARD)) // SHARDS


@triton.jit
def layer_norm(
    x: tl.tensor,
    gains: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = i < WIDTH
    factors, shifts = load_floats(gains + i, live), load_floats(bias + i, live)
    wait_for_inputs()
    values = load_floats(x + row * STRIDE + i, live)
    centred = tl.where(live, values - tl.sum(values) / WIDTH, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + EPS)
    tl.store(out + row * WIDTH + i, normed * factors + shifts, live)


@triton.jit
def store_keys(
    x: tl.tensor,
    tail: tl.tensor,
    cache: tl.tensor,
    token_slots: tl.tensor,
    token_positions: tl.tensor,
    cache_scale: tl.tensor,
    STRIDE: tl.constexpr,
    TAIL_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    slot, positions = tl.load(token_slots + token), tl.load(token_positions + token) + 1 - FIRST
    APART: tl.constexpr = GROUP * SHARDS
    wait_for_inputs()
    if (positions > 0) & (positions % APART == (SHARD + 1) * GROUP % APART):
        key = cache + (slot // _PAGE).to(tl.int64) * PAGE_STRIDE + slot % _PAGE // APART * WIDTH
        store_cached(key + d, load_floats(x + token * STRIDE + d, d < DIM) / cache_scale, d < DIM)
        if tail is not None:
            live = d < WIDTH - DIM
            rest = load_floats(tail + token * TAIL_STRIDE + d, live)
            store_cached(key + DIM + d, rest / cache_scale, live)


@triton.jit
def pool(
    k: tl.tensor,
    gates: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    pieces: tl.tensor,
    state_table: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    K_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    FLOATS: tl.constexpr,
    POSITIONS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_BACK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Pools some channels of one token's group, from the step and from the seat's ring."""
    token, c = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat, position = tl.load(token_seats + token), tl.load(token_positions + token)
    positions, pooled = position + 1 - FIRST, tl.zeros((BLOCK,), tl.float32)
    wait_for_inputs()
    if (token < tl.load(counts)) & (positions > 0) & (positions % GROUP == 0):
        back = tl.arange(0, BLOCK_BACK)[:, None]
        exists = back < tl.minimum(positions, PARTS * GROUP)
        in_step = tl.load(token_seats + token - back, back <= token, other=-1) == seat
        column = tl.where(back < GROUP, (PARTS - 1) * WIDTH, 0) + c[None, :]
        live = exists & (c < WIDTH)[None, :]
        piece = pieces + 2 * (tl.maximum(position - back, 0) % POSITIONS)
        saved = states + piece_start(piece, state_table + seat * COLUMNS, FLOATS) + column
        keys = load_floats(k + (token - back) * K_STRIDE + column, live & in_step)
        keys += load_floats(saved, live & ~in_step)
        scores = load_floats(gates + (token - back) * GATE_STRIDE + column, live & in_step)
        scores += load_floats(saved + PARTS * WIDTH, live & ~in_step)
        scores += load_floats(bias + (GROUP - 1 - back % GROUP) * PARTS * WIDTH + column, live)
        scores = tl.where(exists, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0, keep_dims=True))
        pooled = tl.sum(weights * keys, 0) / tl.sum(weights, 0)
    tl.store(out + token * WIDTH + c, pooled, c < WIDTH)
