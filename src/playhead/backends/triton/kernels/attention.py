"""Paged attention over a cache of [slot, key or value, head, dim], or of [slot, latent and tail].

The grid is fixed. Each program reads its piece of work, some consecutive tokens of one sequence and
a range of its keys, from a list that `triton/lists.py` writes. Decode and prefill each have a list,
and a launch with its own tile.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels.cache import load_cached, load_scale, product_type
from playhead.backends.triton.kernels.common import (
    bound,
    has_sm,
    load_floats,
    multiply,
    rounded,
    slot_start,
    wait_for_inputs,
)

_PAGE = tl.constexpr(step.PAGE_SIZE)
_PIECE_WORDS = tl.constexpr(tiles.PIECE_WORDS)
_MERGE_WORDS = tl.constexpr(tiles.MERGE_WORDS)
_PARTIAL_TAIL = tl.constexpr(tiles.PARTIAL_TAIL)
_LOG2_E = tl.constexpr(1.4426950408889634)  # So that exp2 stands for exp.
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row that sees no key gives no NaN.


@triton.constexpr_function
def padded(size: int) -> int:
    """Returns the side of the smallest product that holds so many."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit(do_not_specialize=["table_width"])
def attend(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    pieces: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    token_ahead: tl.tensor,
    cache_scales: tl.tensor,
    sinks: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    GAP: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    TWO_WAY: tl.constexpr,
) -> None:
    key_head, piece = tl.program_id(0), pieces + tl.program_id(1) * _PIECE_WORDS
    is_idle = tl.load(piece + 1) == 0
    wait_for_inputs()
    if is_idle:
        return
    pages = page_table + tl.load(piece + 2).to(tl.int64) * table_width
    VALUES: tl.constexpr = 0 if TAIL else HEADS // GROUP * DIM
    SLOT: tl.constexpr = DIM + TAIL if TAIL else 2 * VALUES
    if not TAIL:
        cache += key_head * DIM
    key_scale = load_scale(cache_scales, 0 if TAIL else key_head)
    value_scale = load_scale(cache_scales, 0 if TAIL else HEADS // GROUP + key_head)
    # fmt: off
    attend_piece(q, q_tail, cache, out, partials, piece, pages, key_head, Q_STRIDE, HEADS, GROUP,
                 DIM, TAIL, DIM, VALUES, SLOT, GAP, SCALE * key_scale, WINDOW, FIRST_KEY,
                 BLOCK_ROWS, BLOCK_KEYS, sinks, value_scale, token_ahead if TWO_WAY else None)
    # fmt: on


@triton.jit
def attend_piece(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    piece: tl.tensor,
    pages: tl.tensor,
    key_head: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    SLOT: tl.constexpr,
    GAP: tl.constexpr,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    sinks: tl.tensor = None,
    value_scale: tl.tensor = 1.0,
    token_ahead: tl.tensor = None,
) -> None:
    """Attends over one piece's keys.

    The queries that share a key head are the rows of one tile, so they share each load.

    A position takes `SLOT` numbers of the cache: its key, the key's tail, and from `VALUES` on its
    value. Without `pages`, positions follow each other. With `token_ahead`, rows see later keys.
    """
    first_token, tokens, first_position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 3)
    begin, end = tl.maximum(tl.load(piece + 4), FIRST_KEY), tl.load(piece + 5)
    if WINDOW:
        begin = tl.maximum(begin, first_position + 1 - WINDOW)
    common_end = first_position + 1  # Of the keys that no row is too early to see.
    if token_ahead is not None:
        common_end += tl.load(token_ahead + first_token)
        # The piece that has the tile's own last key takes the later ones too.
        later = tl.load(token_ahead + first_token + tokens - 1)
        end = tl.where(end == first_position + tokens, end + later, end)
    row, d = tl.arange(0, BLOCK_ROWS), tl.arange(0, padded(DIM))[None, :]
    offset, head = row // GROUP, key_head * GROUP + row % GROUP
    token, live = (first_token + offset).to(tl.int64), (offset < tokens)[:, None]
    CACHED: tl.constexpr = product_type(cache.dtype.element_ty, q.dtype.element_ty)
    at = q + (token * Q_STRIDE + head * DIM)[:, None] + d
    queries, tails = _converted(tl.load(at, live & (d < DIM), other=0.0), CACHED), None
    if TAIL:
        t = tl.arange(0, padded(TAIL))[None, :]
        at_tails = q_tail + ((token * HEADS + head) * TAIL)[:, None] + t
        tails = _converted(tl.load(at_tails, live & (t < TAIL), other=0.0), CACHED)

    top = tl.full((BLOCK_ROWS,), _LOWEST, tl.float32)
    weight = tl.zeros((BLOCK_ROWS,), tl.float32)
    total = tl.zeros((BLOCK_ROWS, padded(VALUE_DIM)), tl.float32)
    # Blocks start at the same positions however a sequence is cut, so they round the same way.
    first, own = begin // BLOCK_KEYS, first_position + offset
    last_seen = own
    if token_ahead is not None:
        last_seen += tl.load(token_ahead + first_token + offset, offset < tokens, other=0)
    if sinks is not None:  # A row's sink joins the one piece that has the row's own key.
        has_sink = (own >= begin) & (own < end)
        top = tl.where(has_sink, tl.load(sinks + head) * _LOG2_E, top)
        weight = tl.where(has_sink, 1.0, weight)
    # fmt: off
    if BLOCK_ROWS >= 64 and not WINDOW:  # Most of a prompt's blocks need no mask.
        clear = tl.minimum(common_end, end) // BLOCK_KEYS
        clear = tl.where(begin % BLOCK_KEYS == 0, tl.maximum(first, clear), first)
        for block in range(bound(first), bound(clear)):
            top, weight, total = _fold_block(queries, tails, top, weight, total, cache, pages,
                                             block, None, None, None, DIM, TAIL, VALUE_DIM, VALUES,
                                             SLOT, GAP, scale, WINDOW, BLOCK_KEYS)
        first = clear
    for block in range(bound(first), bound((end + BLOCK_KEYS - 1) // BLOCK_KEYS)):
        top, weight, total = _fold_block(queries, tails, top, weight, total, cache, pages, block,
                                         begin, end, own, DIM, TAIL, VALUE_DIM, VALUES, SLOT, GAP,
                                         scale, WINDOW, BLOCK_KEYS, last_seen)
    # fmt: on
    total *= value_scale

    v, first_partial = tl.arange(0, padded(VALUE_DIM))[None, :], tl.load(piece + 6)
    if partials is None or first_partial < 0:
        share = 1.0 / tl.where(weight == 0, 1.0, weight)
        results = out + ((token * HEADS + head) * VALUE_DIM)[:, None] + v
        tl.store(results, total * share[:, None], live & (v < VALUE_DIM))
    else:
        partial = partials + ((first_partial + offset) * HEADS + head) * (DIM + _PARTIAL_TAIL)
        tl.store(partial[:, None] + v, total, live & (v < DIM))
        tl.store(partial + DIM, top, offset < tokens)
        tl.store(partial + DIM + 1, weight, offset < tokens)


@triton.jit
def _converted(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return values if values.dtype == DTYPE else rounded(values.to(tl.float32), DTYPE)


@triton.jit
def _fold_block(
    queries: tl.tensor,
    tails: tl.tensor,
    top: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    cache: tl.tensor,
    pages: tl.tensor,
    block: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    own: tl.tensor,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    SLOT: tl.constexpr,
    GAP: tl.constexpr,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    last_seen: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a block of keys to a running softmax. Without `own` positions, rows see them all."""
    position = block * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
    # Never outside the piece: the rest of a page may hold anything, and zero times NaN is NaN.
    stored = tl.full((BLOCK_KEYS,), True, tl.int1)
    if own is not None:
        stored = (position >= begin) & (position < end)
    slot = position
    if pages is not None:
        page = tl.load(pages + position // _PAGE, stored, other=0)
        slot = page * _PAGE + position % _PAGE
    at = cache + slot_start(slot, SLOT, GAP)[:, None]
    keys = _load_rows(at, stored, DIM, queries.dtype)
    nothing = tl.zeros((queries.shape[0], BLOCK_KEYS), tl.float32)
    scores = multiply(queries, tl.trans(keys), nothing)
    factor = scale * _LOG2_E
    if TAIL:
        rest = tl.trans(_load_rows(at + DIM, stored, TAIL, keys.dtype))
        if has_sm(100):  # Each is scaled before the sum, or the compiler would chain the products.
            scores, factor = scores * factor + multiply(tails, rest, nothing) * factor, 1.0
        else:
            scores = multiply(tails, rest, scores)
    values = keys
    if VALUES or cache.dtype.element_ty == tl.uint8:
        values = _load_rows(at + VALUES, stored, VALUE_DIM, keys.dtype, AGAIN=not VALUES)
    if own is not None:
        seen = (last_seen[:, None] - position[None, :] >= 0) & stored[None, :]
        if WINDOW:
            seen = seen & (own[:, None] - position[None, :] < WINDOW)
        scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1) * factor)
    weights, kept = tl.exp2(scores * factor - higher[:, None]), tl.exp2(top - higher)
    total = multiply(rounded(weights, values.dtype), values, total * kept[:, None])
    return higher, weight * kept + tl.sum(weights, 1), total


@triton.jit
def _load_rows(
    starts: tl.tensor,
    stored: tl.tensor,
    SIZE: tl.constexpr,
    DTYPE: tl.constexpr,
    AGAIN: tl.constexpr = False,
) -> tl.tensor:
    i, live = tl.arange(0, padded(SIZE))[None, :], stored[:, None]
    if padded(SIZE) > SIZE:
        live &= i < SIZE
    return load_cached(starts + i, live, DTYPE, AGAIN)


@triton.jit
def merge_pieces(
    partials: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    merge_count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_PIECES: tl.constexpr,
) -> None:
    """Finishes one head of the tokens whose keys were split over several pieces."""
    head, d = tl.program_id(0), tl.arange(0, padded(DIM))
    own, step = bound(tl.program_id(1)), bound(tl.num_programs(1))
    listed = tl.load(merge_count)
    wait_for_inputs()
    for index in range(own, bound(listed), step):
        merge = merges + index * _MERGE_WORDS
        token, count = tl.load(merge).to(tl.int64), tl.load(merge + 1)
        first_partial, apart = tl.load(merge + 2), tl.load(merge + 3)
        top, weight = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
        total = tl.zeros((padded(DIM),), tl.float32)
        for first in range(0, bound(count), BLOCK_PIECES):
            i = first + tl.arange(0, BLOCK_PIECES)
            at = partials + ((first_partial + i * apart) * HEADS + head) * (DIM + _PARTIAL_TAIL)
            tops = tl.load(at + DIM, i < count, other=_LOWEST)
            weights = load_floats(at + DIM + 1, i < count)
            parts = load_floats(at[:, None] + d[None, :], (i < count)[:, None] & (d < DIM)[None, :])
            higher = tl.maximum(top, tl.max(tops))
            shares, kept = tl.exp2(tops - higher), tl.exp2(top - higher)
            total = total * kept + tl.sum(parts * shares[:, None], 0)
            top, weight = higher, weight * kept + tl.sum(weights * shares)
        tl.store(out + (token * HEADS + head) * DIM + d, total / weight, d < DIM)
