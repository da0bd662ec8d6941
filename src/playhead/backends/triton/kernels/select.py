"""The indexer's kernels: they score a token's keys, and keep the best in order of position.

Scores stream past a list of candidates, a chunk at a time. Only those above the last threshold
join it, and when it fills it is cut back to the best, which raises the threshold. So a long context
is sorted only a few times, and no program holds more than that list.
"""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.attention import padded
from playhead.backends.triton.kernels.common import bound, load_floats, multiply, wait_for_inputs
from playhead.backends.triton.kernels.keys import held_before, key_starts
from playhead.backends.triton.kernels.sparse import load_keys
from playhead.graph import ops

_NO_RANK = tl.constexpr(ops.NO_MERIT)  # Below every score's.


@triton.jit(do_not_specialize=["table_width", "row_floats"])
def score_keys(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    row_floats: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    Q_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Scores a share of one token's keys, for a bucket whose tokens alone would not fill a GPU."""
    token = tl.program_id(1).to(tl.int64)
    seen = _keys_seen(token, token_seats, token_positions, first_drafts, FIRST, GROUP)
    scored = held_before(tl.where(seen > COUNT, seen, 0), SHARD, SHARDS)
    share = tl.cdiv(tl.cdiv(scored, tl.num_programs(0)), BLOCK_KEYS) * BLOCK_KEYS
    begin = tl.program_id(0) * share
    wait_for_inputs()
    if (token < tl.load(counts)) & (begin < scored):
        pages = page_table + tl.load(token_seats + token).to(tl.int64) * table_width
        # fmt: off
        _score(q + token * Q_STRIDE, weights + token * WEIGHT_STRIDE, cache, pages,
               scores + token * row_floats, begin, tl.minimum(begin + share, scored), HEADS, WIDTH,
               FIRST, GROUP, PAGE_STRIDE, SHARD, SHARDS, BLOCK_KEYS)
        # fmt: on


@triton.jit
def _keys_seen(
    token: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """With `first_drafts`, a token that is not at its seat's position there has none to score."""
    position = tl.load(token_positions + token)
    seen = (position + 1 - FIRST) // GROUP
    if first_drafts is not None:
        seen = tl.where(position == tl.load(first_drafts + tl.load(token_seats + token)), seen, 0)
    return seen


@triton.jit
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    scores: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    head, d = tl.arange(0, padded(HEADS))[None, :], tl.arange(0, padded(WIDTH))[:, None]
    queries = tl.load(q + head * WIDTH + d, (head < HEADS) & (d < WIDTH), other=0.0)
    factors = load_floats(weights + head, head < HEADS)
    for first in range(bound(begin), bound(end), BLOCK_KEYS):
        index = first + tl.arange(0, BLOCK_KEYS)
        live = index < end
        key = index * SHARDS + SHARD
        starts = cache + key_starts(pages, key, live, FIRST, GROUP, WIDTH, PAGE_STRIDE, SHARDS)
        keys = load_keys(starts, live, WIDTH, queries.dtype)
        products = multiply(keys, queries, tl.zeros((BLOCK_KEYS, padded(HEADS)), tl.float32))
        tl.store(scores + index, tl.sum(tl.maximum(products, 0.0) * factors, 1), live)


@triton.jit(do_not_specialize=["table_width", "row_floats"])
def select(
    q: tl.tensor,
    weights: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    row_floats: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    first_drafts: tl.tensor,
    Q_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    FIRST: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    SHARD: tl.constexpr,
    SHARDS: tl.constexpr,
    COUNT: tl.constexpr,
    IS_SCORED: tl.constexpr,
    CHUNK: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Selects for a token at a time. Unless `score_keys` has run, it scores each chunk itself."""
    program, i = tl.program_id(0), tl.arange(0, CHUNK)
    ranks, indices = candidates + program * 2 * ROOM, candidates + (program * 2 + 1) * ROOM
    wait_for_inputs()
    for row in range(bound(program), bound(tl.load(counts)), bound(tl.num_programs(0))):
        token = tl.cast(row, tl.int64)
        seen = _keys_seen(token, token_seats, token_positions, first_drafts, FIRST, GROUP)
        sifted = held_before(tl.where(seen > COUNT, seen, 0), SHARD, SHARDS)
        if ROOM:
            pages = page_table + tl.load(token_seats + token).to(tl.int64) * table_width
            held, floor = tl.zeros((), tl.int32), tl.full((), _NO_RANK, tl.int32)
            for first in range(0, bound(sifted), CHUNK):
                end = tl.minimum(first + CHUNK, sifted)
                if IS_SCORED:
                    own = scores + token * row_floats
                else:
                    own = scores + (program * CHUNK - first)
                    # fmt: off
                    _score(q + token * Q_STRIDE, weights + token * WEIGHT_STRIDE, cache, pages, own,
                           first, end, HEADS, WIDTH, FIRST, GROUP, PAGE_STRIDE, SHARD, SHARDS,
                           BLOCK_KEYS)
                    # fmt: on
                    tl.debug_barrier()
                rank = _rank_of(load_floats(own + first + i, first + i < end))
                joins = (first + i < end) & (rank > floor)
                place = held + tl.cumsum(joins.to(tl.int32)) - 1
                tl.store(ranks + place, rank, joins)
                tl.store(indices + place, first + i, joins)
                held += tl.sum(joins.to(tl.int32))
                tl.debug_barrier()
                if (held > ROOM - CHUNK) | (end == sifted):
                    floor = _keep_best(ranks, indices, held, COUNT, CHUNK, ROOM)
                    held = tl.full((), COUNT, tl.int32)
        for first in range(0, COUNT, CHUNK):
            place = first + i
            is_listed, to = place < tl.minimum(sifted, COUNT), out + token * OUT_STRIDE + place
            best = tl.load(indices + place, is_listed)
            if SHARDS == 1:
                tl.store(to, tl.where(is_listed, best, place), place < COUNT)
            else:
                tl.store(to, tl.where(is_listed, best * SHARDS + SHARD, 0), place < COUNT)
                tl.store(to + COUNT, tl.load(ranks + place, is_listed, _NO_RANK), place < COUNT)
        tl.debug_barrier()


@triton.jit
def _rank_of(scores: tl.tensor) -> tl.tensor:
    """Returns integers in the order of the scores. The two zeros are one."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def find_threshold(rank: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns a rank that the `wanted` best reach, and that no other exceeds."""
    # It is found bit by bit, until just the best reach it or the bits run out.
    reaching = tl.sum((rank >= 0).to(tl.int32))
    threshold = tl.where(reaching >= wanted, 0, _NO_RANK).to(tl.int32)
    bit = tl.where(reaching == wanted, 0, 1 << 30)
    while bit > 0:
        reaching = tl.sum((rank >= threshold + bit).to(tl.int32))
        threshold += tl.where(reaching >= wanted, bit, 0)
        bit = tl.where(reaching == wanted, 0, bit >> 1)
    return threshold


@triton.jit
def _keep_best(
    ranks: tl.tensor,
    indices: tl.tensor,
    held: tl.tensor,
    COUNT: tl.constexpr,
    CHUNK: tl.constexpr,
    ROOM: tl.constexpr,
) -> tl.tensor:
    """Moves the best candidates to the list's start, in order. Returns a rank that all reach."""
    i = tl.arange(0, ROOM)
    rank = tl.load(ranks + i, i < held, other=_NO_RANK)
    threshold = find_threshold(rank, COUNT)
    ties, kept = COUNT - tl.sum((rank > threshold).to(tl.int32)), tl.zeros((), tl.int32)
    for first in range(0, bound(held), CHUNK):
        at = first + tl.arange(0, CHUNK)
        own, index = tl.load(ranks + at, at < held, other=_NO_RANK), tl.load(indices + at)
        # One scan counts those above the threshold in its high half, and the ties in its low.
        kind = tl.where(own > threshold, 1 << 16, (own == threshold).to(tl.int32))
        counted, total = tl.cumsum(kind), tl.sum(kind)
        is_kept = (own > threshold) | ((own == threshold) & (counted & 0xFFFF <= ties))
        place = kept + (counted >> 16) + tl.minimum(counted & 0xFFFF, ties) - 1
        tl.debug_barrier()
        tl.store(ranks + place, own, is_kept)
        tl.store(indices + place, index, is_kept)
        tied = tl.minimum(total & 0xFFFF, ties)
        ties, kept = ties - tied, kept + (total >> 16) + tied
    tl.debug_barrier()
    return threshold
