"""Paged attention over a cache of [slot, key or value, head, dim].

The grid is fixed. Each program reads its piece of work, some consecutive tokens of one sequence and
a range of its keys, from the list that `triton/lists.py` writes. So one launch serves prefill,
decode and both at once.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels.common import bound, load_floats, load_gains, multiply

_PAGE = tl.constexpr(step.PAGE_SIZE)
_NARROW_ROWS = tl.constexpr(16)
_PIECE_WORDS = tl.constexpr(tiles.PIECE_WORDS)
_MERGE_WORDS = tl.constexpr(tiles.MERGE_WORDS)
_PARTIAL_TAIL = tl.constexpr(tiles.PARTIAL_TAIL)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row that sees no key gives no NaN.


@triton.jit(do_not_specialize=["site"])
def turn_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    token_positions: tl.tensor,
    token_slots: tl.tensor,
    frequencies: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    EPS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """For one key head of one token: the head norms, RoPE and the write to the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HALF: tl.constexpr = DIM // 2
    i = tl.arange(0, BLOCK_HALF)[None, :]
    live = i < HALF
    angles = tl.load(token_positions + token).to(tl.float32) * load_floats(frequencies + i, live)
    cos, sin = tl.cos(angles) * MAGNITUDE, tl.sin(angles) * MAGNITUDE

    member = tl.arange(0, BLOCK_GROUP)[:, None]
    at, present = q + token * STRIDE + (head * GROUP + member) * DIM + i, live & (member < GROUP)
    a, b = _halves(at, present, i, query_gains, pool, adapters, token, site, HALF, EPS)
    tl.debug_barrier()  # In place, and in a small tile several threads may read each query.
    tl.store(at, a * cos - b * sin, present)
    tl.store(at + HALF, b * cos + a * sin, present)

    source = token * STRIDE + head * DIM + i
    keys = cache + (tl.load(token_slots + token).to(tl.int64) * 2 * KEY_HEADS + head) * DIM + i
    c, d = _halves(k + source, live, i, key_gains, pool, adapters, token, site + 1, HALF, EPS)
    tl.store(keys, c * cos - d * sin, live)
    tl.store(keys + HALF, d * cos + c * sin, live)
    tl.store(keys + KEY_HEADS * DIM, load_floats(v + source, live), live)
    tl.store(keys + KEY_HEADS * DIM + HALF, load_floats(v + source + HALF, live), live)


@triton.jit
def _halves(
    at: tl.tensor,
    present: tl.tensor,
    i: tl.tensor,
    gains: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    token: tl.tensor,
    site: tl.tensor,
    HALF: tl.constexpr,
    EPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    a, b = load_floats(at, present), load_floats(at + HALF, present)
    if gains is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + EPS)
        a *= scale * load_gains(gains, i, i < HALF, pool, adapters, token, site)
        b *= scale * load_gains(gains, i + HALF, i < HALF, pool, adapters, token, site)
    return a, b


@triton.jit(do_not_specialize=["table_width"])
def attend(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    pieces: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    piece = pieces + tl.program_id(1) * _PIECE_WORDS
    rows = tl.load(piece + 1) * GROUP
    pages = page_table + tl.load(piece + 2).to(tl.int64) * table_width
    # A decode fills few rows, and would waste most of a prefill's tile.
    # fmt: off
    if rows > _NARROW_ROWS:
        _attend(q, cache, out, partials, piece, pages, STRIDE, KEY_HEADS, GROUP, DIM, SCALE, WINDOW,
                BLOCK_ROWS, BLOCK_KEYS, BLOCK_DIM)
    elif rows > 0:
        _attend(q, cache, out, partials, piece, pages, STRIDE, KEY_HEADS, GROUP, DIM, SCALE, WINDOW,
                _NARROW_ROWS, BLOCK_KEYS, BLOCK_DIM)
    # fmt: on


@triton.jit
def _attend(
    q: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    piece: tl.tensor,
    pages: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """The queries that share a key head are the rows of one tile, so they share each load."""
    first_token, tokens, first_position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 3)
    begin, end, first_partial = tl.load(piece + 4), tl.load(piece + 5), tl.load(piece + 6)
    if WINDOW:
        begin = tl.maximum(begin, first_position + 1 - WINDOW)
    key_head, row, d = tl.program_id(0), tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    offset, head = row // GROUP, key_head * GROUP + row % GROUP
    token = (first_token + offset).to(tl.int64)
    live = (offset < tokens)[:, None] & (d < DIM)
    queries = load_floats(q + (token * STRIDE + head * DIM)[:, None] + d, live)
    queries = queries.to(cache.dtype.element_ty)

    top = tl.full((BLOCK_ROWS,), _LOWEST, tl.float32)
    weight = tl.zeros((BLOCK_ROWS,), tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for first in range(bound(begin), bound(end), BLOCK_KEYS):
        position = first + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + position // _PAGE, position < end, other=0).to(tl.int64)
        at = cache + (((page * _PAGE + position % _PAGE) * 2 * KEY_HEADS + key_head) * DIM)[:, None]
        # Never past the end: the rest of a page may hold anything, and zero times NaN is NaN.
        stored = (position < end)[:, None] & (d < DIM)
        keys = tl.load(at + d, stored, other=0.0)
        scores = multiply(queries, tl.trans(keys), tl.zeros((BLOCK_ROWS, BLOCK_KEYS), tl.float32))
        age = (first_position + offset)[:, None] - position[None, :]
        seen = (age >= 0) & (position < end)[None, :]
        if WINDOW:
            seen &= age < WINDOW
        scores = tl.where(seen, scores * (SCALE * 1.4426950408889634), -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        values = tl.load(at + KEY_HEADS * DIM + d, stored, other=0.0)
        total = multiply(weights.to(values.dtype), values, total * kept[:, None])
        top, weight = higher, weight * kept + tl.sum(weights, 1)

    HEADS: tl.constexpr = KEY_HEADS * GROUP
    if first_partial < 0:
        share = 1.0 / tl.where(offset < tokens, weight, 1.0)
        tl.store(out + ((token * HEADS + head) * DIM)[:, None] + d, total * share[:, None], live)
    else:
        partial = partials + ((first_partial + offset) * HEADS + head) * (DIM + _PARTIAL_TAIL)
        tl.store(partial[:, None] + d, total, live)
        tl.store(partial + DIM, top, offset < tokens)
        tl.store(partial + DIM + 1, weight, offset < tokens)


@triton.jit
def merge_pieces(
    partials: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """Finishes one head of one token whose keys were split over several pieces."""
    merge, head = merges + tl.program_id(0) * _MERGE_WORDS, tl.program_id(1)
    count = tl.load(merge + 1)
    if count == 0:
        return
    token, first_partial, apart = (
        tl.load(merge).to(tl.int64),
        tl.load(merge + 2),
        tl.load(merge + 3),
    )
    d = tl.arange(0, BLOCK_DIM)
    top, weight = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
    total = tl.zeros((BLOCK_DIM,), tl.float32)
    for first in range(0, bound(count), BLOCK_PIECES):
        i = first + tl.arange(0, BLOCK_PIECES)
        partial = partials + ((first_partial + i * apart) * HEADS + head) * (DIM + _PARTIAL_TAIL)
        tops = tl.load(partial + DIM, i < count, other=_LOWEST)
        higher = tl.maximum(top, tl.max(tops))
        shares, kept = tl.exp2(tops - higher), tl.exp2(top - higher)
        parts = load_floats(
            partial[:, None] + d[None, :], (i < count)[:, None] & (d < DIM)[None, :]
        )
        total = total * kept + tl.sum(parts * shares[:, None], 0)
        weight = weight * kept + tl.sum(load_floats(partial + DIM + 1, i < count) * shares)
        top = higher
    tl.store(out + (token * HEADS + head) * DIM + d, total / weight, d < DIM)
