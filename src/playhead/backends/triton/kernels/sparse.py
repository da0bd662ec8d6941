"""Attention over each token's own list of keys.

No two tokens share a list, so a program has one token and some of its heads. Either is the rows
of its products, by `KEY_AXIS`. A rank may have too few heads for the rows of Hopper's instruction.
With Ampere's, Triton copies keys ahead only if they are the columns.
"""

import triton
import triton.language as tl

from playhead.backends.triton import sparse_sizes
from playhead.backends.triton.kernels.attention import padded
from playhead.backends.triton.kernels.cache import load_cached
from playhead.backends.triton.kernels.common import (
    bound,
    load_floats,
    multiply,
    rounded,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.keys import held_before, key_starts
from playhead.graph import ops

_PARTIAL_TAIL = tl.constexpr(sparse_sizes.PARTIAL_TAIL)
_PART_TAIL = tl.constexpr(ops.PART_TAIL)
_HELD_START = tl.constexpr(sparse_sizes.HELD_START)
_LOG2_E = tl.constexpr(1.4426950408889634)  # So that exp2 stands for exp.
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a token that has no key gives no NaN.


@triton.jit
def load_keys(
    starts: tl.tensor,
    live: tl.tensor,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    AXIS: tl.constexpr = 0,
    AGAIN: tl.constexpr = False,
) -> tl.tensor:
    """Loads a row for each key, or along `AXIS` 1 a column, in the queries' type."""
    i, wanted = tl.expand_dims(tl.arange(0, padded(SIZE)), AXIS), tl.expand_dims(live, 1 - AXIS)
    if padded(SIZE) > SIZE:
        wanted &= i < SIZE
    return load_cached(tl.expand_dims(starts, 1 - AXIS) + i, wanted, DTYPE, AGAIN)


@triton.jit
def _positions_seen(
    token: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    FIRST: tl.constexpr,
) -> tl.tensor:
    position = tl.load(token_positions + token)
    if first_drafts is not None:
        position = tl.load(first_drafts + tl.load(token_seats + token))
    return tl.maximum(position + 1 - FIRST, 0)


@triton.jit
def _selected(
    selection: tl.tensor, place: tl.tensor, live: tl.tensor, groups: tl.tensor, EACH: tl.constexpr
) -> tl.tensor:
    """Returns the indices of the keys at some places of a token's selection."""
    chosen = tl.load(selection + place // EACH, live)
    # A launch may be run alone, on an arena that holds no selection.
    return tl.minimum(tl.maximum(chosen, 0), groups - 1) * EACH + place % EACH


@triton.jit
def list_held(
    selection: tl.tensor,
    held: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    SELECTION_STRIDE: tl.constexpr,
    HELD_STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    COUNT: tl.constexpr,
    INDEX_GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes how many of a token's selected keys a shard holds, and then their indices."""
    token = tl.program_id(0).to(tl.int64)
    groups = (
        _positions_seen(token, token_seats, token_positions, first_drafts, FIRST) // INDEX_GROUP
    )
    EACH: tl.constexpr = INDEX_GROUP // GROUP
    own, end, count = (
        held + token * HELD_STRIDE,
        tl.minimum(groups, COUNT) * EACH,
        tl.zeros((), tl.int32),
    )
    wait_for_inputs()
    for first in range(0, bound(end), BLOCK):
        place = first + tl.arange(0, BLOCK)
        index = _selected(selection + token * SELECTION_STRIDE, place, place < end, groups, EACH)
        is_held = (place < end) & (index % SHARDS == SHARD)
        tl.store(own + (_HELD_START - 1) + count + tl.cumsum(is_held.to(tl.int32)), index, is_held)
        count += tl.sum(is_held.to(tl.int32))
    tl.store(own, count)


@triton.jit
def _store_part_tails(tails: tl.tensor, top: tl.tensor, weight: tl.tensor, live: tl.tensor) -> None:
    """Writes what weighs a shard's results against the others'. It takes columns or scalars."""
    i = tl.arange(0, _PART_TAIL)[None, :]
    logarithm = (top + tl.log2(tl.where(weight == 0, 1.0, weight))) / _LOG2_E
    logarithm = tl.where(weight == 0, 0.0, logarithm)
    high = rounded(logarithm, tails.dtype.element_ty).to(tl.float32)
    low, high = logarithm - high, tl.where(weight == 0, -float("inf"), high)
    tl.store(tails + i, tl.where(i == 0, high, tl.where(i == 1, low, 0.0)), live)


@triton.jit(do_not_specialize=["table_width"])
def attend_sparse(
    q: tl.tensor,
    q_tail: tl.tensor,
    selection: tl.tensor,
    sinks: tl.tensor,
    held: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    cache: tl.tensor,
    page_table: tl.tensor,
    recent: tl.tensor,
    recent_table: tl.tensor,
    table_width: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    cache_scale: tl.tensor,
    Q_STRIDE: tl.constexpr,
    TAIL_STRIDE: tl.constexpr,
    SELECTION_STRIDE: tl.constexpr,
    HELD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    RECENT_STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    WINDOW: tl.constexpr,
    COUNT: tl.constexpr,
    INDEX_GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> None:
    """With `partials` it takes one split of the list. The first has the sinks.

    A shard takes its selected keys from `held`, which `list_held` has written.
    """
    BLOCKS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    token, split = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % BLOCKS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    positions = _positions_seen(token, token_seats, token_positions, first_drafts, FIRST)
    row = tl.load(token_seats + token).to(tl.int64) * table_width
    is_padding = token >= tl.load(counts)
    wait_for_inputs()
    if is_padding:
        return
    heads = tl.expand_dims(head, KEY_AXIS)
    d, is_head = tl.expand_dims(tl.arange(0, padded(DIM)), 1 - KEY_AXIS), heads < HEADS
    at = q + token * Q_STRIDE + heads * DIM + d
    queries, tails = tl.load(at, is_head & (d < DIM), other=0.0), None
    if q_tail is not None:
        t = tl.expand_dims(tl.arange(0, padded(WIDTH - DIM)), 1 - KEY_AXIS)
        at_tails = q_tail + token * TAIL_STRIDE + heads * (WIDTH - DIM) + t
        tails = tl.load(at_tails, is_head & (t < WIDTH - DIM), other=0.0)

    top = tl.full((BLOCK_HEADS,), _LOWEST, tl.float32)
    weight = tl.zeros((BLOCK_HEADS,), tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    if sinks is not None:
        top = tl.where(split == 0, load_floats(sinks + head, head < HEADS) * _LOG2_E, top)
        weight = tl.where(split == 0, 1.0, weight)

    # The list has `distant` selected keys, and then the recent ones from the `oldest`-th.
    # Each counts only the keys that the cache holds.
    EACH: tl.constexpr = 0 if cache is None else INDEX_GROUP // GROUP
    groups, factor = positions // INDEX_GROUP, cache_scale * SCALE * _LOG2_E
    distant = (groups if selection is None else tl.minimum(groups, COUNT)) * EACH
    distant = held_before(distant, SHARD, SHARDS)
    if held is not None:
        distant = tl.load(held + token * HELD_STRIDE)
    oldest = tl.maximum(positions - WINDOW, 0) if WINDOW else groups * INDEX_GROUP
    oldest = held_before(oldest, SHARD, SHARDS)
    size = distant if recent is None else distant + held_before(positions, SHARD, SHARDS) - oldest
    share = tl.cdiv(tl.cdiv(size, tl.num_programs(1)), BLOCK_KEYS) * BLOCK_KEYS
    end = tl.minimum((split + 1) * share, size)
    for first in range(bound(split * share), bound(end), BLOCK_KEYS):
        place = first + tl.arange(0, BLOCK_KEYS)
        live, is_distant = place < end, place < distant
        if cache is not None:
            if held is not None:
                index = tl.load(held + token * HELD_STRIDE + _HELD_START + place, is_distant, 0)
            elif selection is not None:
                chosen = selection + token * SELECTION_STRIDE
                index = _selected(chosen, place, is_distant, groups, EACH)
            else:
                index = place * SHARDS + SHARD
            starts = cache + key_starts(
                page_table + row, index, is_distant, FIRST, GROUP, WIDTH, PAGE_STRIDE, SHARDS
            )
        if recent is not None:
            later, is_recent = (oldest + place - distant) * SHARDS + SHARD, live & ~is_distant
            near = recent + key_starts(
                recent_table + row, later, is_recent, FIRST, 1, WIDTH, RECENT_STRIDE, SHARDS
            )
            starts = near if cache is None else tl.where(is_distant, starts, near)
        top, weight, total = _fold_keys(
            queries, tails, top, weight, total, starts, live, factor, DIM, WIDTH, KEY_AXIS
        )

    total *= cache_scale
    if partials is None:
        results = total / tl.expand_dims(tl.where(weight == 0, 1.0, weight), KEY_AXIS)
        APART: tl.constexpr = DIM + _PART_TAIL if SHARDS > 1 else DIM
        tl.store(out + (token * HEADS + heads) * APART + d, results, is_head & (d < DIM))
        if SHARDS > 1:
            ends = out + (token * HEADS + head[:, None]) * APART + DIM
            _store_part_tails(ends, top[:, None], weight[:, None], head[:, None] < HEADS)
    else:
        own = (token * HEADS + head) * tl.num_programs(1) + split
        partial = partials + own * (DIM + _PARTIAL_TAIL)
        tl.store(tl.expand_dims(partial, KEY_AXIS) + d, total, is_head & (d < DIM))
        tl.store(partial + DIM, top, head < HEADS)
        tl.store(partial + DIM + 1, weight, head < HEADS)


@triton.jit
def _fold_keys(
    queries: tl.tensor,
    tails: tl.tensor,
    top: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    starts: tl.tensor,
    live: tl.tensor,
    factor: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    KEY_AXIS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to a running softmax."""
    values = load_keys(starts, live, DIM, queries.dtype)
    scores = _scores(values, queries, KEY_AXIS) * factor
    if tails is not None:  # Each is scaled before the sum, or the compiler would chain them.
        rest = load_keys(starts + DIM, live, WIDTH - DIM, queries.dtype)
        scores += _scores(rest, tails, KEY_AXIS) * factor
    scores = tl.where(tl.expand_dims(live, 1 - KEY_AXIS), scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, KEY_AXIS))
    weights, kept = tl.exp2(scores - tl.expand_dims(higher, KEY_AXIS)), tl.exp2(top - higher)
    if starts.dtype.element_ty == tl.uint8:
        values = load_keys(starts, live, DIM, queries.dtype, 1 - KEY_AXIS, AGAIN=True)
    elif not KEY_AXIS:
        values = tl.trans(values)
    total, narrow = total * tl.expand_dims(kept, KEY_AXIS), rounded(weights, values.dtype)
    total = multiply(narrow, values, total) if KEY_AXIS else multiply(values, narrow, total)
    return higher, weight * kept + tl.sum(weights, KEY_AXIS), total


@triton.jit
def _scores(keys: tl.tensor, queries: tl.tensor, KEY_AXIS: tl.constexpr) -> tl.tensor:
    if KEY_AXIS:
        a, b = queries, tl.trans(keys)
    else:
        a, b = keys, queries
    return multiply(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    partials: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SHARDS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Finishes one head of one token."""
    token, d, i = tl.program_id(1), tl.arange(0, padded(DIM)), tl.arange(0, BLOCK_SPLITS)
    own = token * HEADS + tl.program_id(0)
    wait_for_inputs()
    if token < tl.load(counts):
        at, live = partials + (own * splits + i) * (DIM + _PARTIAL_TAIL), i < splits
        tops = tl.load(at + DIM, live, other=_LOWEST)
        shares = tl.exp2(tops - tl.max(tops))
        weight = tl.sum(load_floats(at + DIM + 1, live) * shares)
        parts = load_floats(at[:, None] + d[None, :], live[:, None] & (d < DIM)[None, :])
        total = tl.sum(parts * shares[:, None], 0)
        result = out + own * (DIM + _PART_TAIL if SHARDS > 1 else DIM)
        tl.store(result + d, total / tl.where(weight == 0, 1.0, weight), d < DIM)
        if SHARDS > 1:
            _store_part_tails(result + DIM, tl.max(tops), weight, True)
