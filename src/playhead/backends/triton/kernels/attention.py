"""Paged attention over a cache of [slot, key or value, head, dim], or of [slot, latent and tail].

The grid is fixed. Each program reads its piece of work, some consecutive tokens of one sequence and
a range of its keys, from the list that `triton/lists.py` writes. So one launch serves prefill,
decode and both at once.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels.common import bound, load_floats, multiply, rounded

_PAGE = tl.constexpr(step.PAGE_SIZE)
_NARROW_ROWS = tl.constexpr(16)
_PIECE_WORDS = tl.constexpr(tiles.PIECE_WORDS)
_MERGE_WORDS = tl.constexpr(tiles.MERGE_WORDS)
_PARTIAL_TAIL = tl.constexpr(tiles.PARTIAL_TAIL)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row that sees no key gives no NaN.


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
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    piece = pieces + tl.program_id(1) * _PIECE_WORDS
    rows = tl.load(piece + 1) * GROUP
    pages = page_table + tl.load(piece + 2).to(tl.int64) * table_width
    # A decode fills few rows, and would waste most of a prefill's tile.
    # fmt: off
    if rows > _NARROW_ROWS:
        _attend(q, q_tail, cache, out, partials, piece, pages, Q_STRIDE, HEADS, GROUP, DIM, TAIL,
                SCALE, WINDOW, FIRST_KEY, BLOCK_ROWS, BLOCK_KEYS, BLOCK_DIM, BLOCK_TAIL)
    elif rows > 0:
        _attend(q, q_tail, cache, out, partials, piece, pages, Q_STRIDE, HEADS, GROUP, DIM, TAIL,
                SCALE, WINDOW, FIRST_KEY, _NARROW_ROWS, BLOCK_KEYS, BLOCK_DIM, BLOCK_TAIL)
    # fmt: on


@triton.jit
def _attend(
    q: tl.tensor,
    q_tail: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    piece: tl.tensor,
    pages: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    """The queries that share a key head are the rows of one tile, so they share each load."""
    first_token, tokens, first_position = tl.load(piece), tl.load(piece + 1), tl.load(piece + 3)
    begin, end, first_partial = tl.load(piece + 4), tl.load(piece + 5), tl.load(piece + 6)
    begin = tl.maximum(begin, FIRST_KEY)
    if WINDOW:
        begin = tl.maximum(begin, first_position + 1 - WINDOW)
    key_head, row, d = tl.program_id(0), tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_DIM)[None, :]
    offset, head = row // GROUP, key_head * GROUP + row % GROUP
    token = (first_token + offset).to(tl.int64)
    live = (offset < tokens)[:, None] & (d < DIM)
    CACHED: tl.constexpr = cache.dtype.element_ty
    queries = rounded(load_floats(q + (token * Q_STRIDE + head * DIM)[:, None] + d, live), CACHED)
    VALUES: tl.constexpr = HEADS // GROUP * DIM  # How far after the keys they are.
    SLOT: tl.constexpr = DIM + TAIL if TAIL else 2 * VALUES
    if TAIL:
        t = tl.arange(0, BLOCK_TAIL)[None, :]
        at_tails = q_tail + ((token * HEADS + head) * TAIL)[:, None] + t
        tails = rounded(load_floats(at_tails, (offset < tokens)[:, None] & (t < TAIL)), CACHED)
    else:
        cache += key_head * DIM

    FACTOR: tl.constexpr = SCALE * 1.4426950408889634  # So that exp2 stands for exp.
    nothing = tl.zeros((BLOCK_ROWS, BLOCK_KEYS), tl.float32)
    top = tl.full((BLOCK_ROWS,), _LOWEST, tl.float32)
    weight = tl.zeros((BLOCK_ROWS,), tl.float32)
    total = tl.zeros((BLOCK_ROWS, BLOCK_DIM), tl.float32)
    for first in range(bound(begin), bound(end), BLOCK_KEYS):
        position = first + tl.arange(0, BLOCK_KEYS)
        page = tl.load(pages + position // _PAGE, position < end, other=0).to(tl.int64)
        at = cache + ((page * _PAGE + position % _PAGE) * SLOT)[:, None]
        # Never past the end: the rest of a page may hold anything, and zero times NaN is NaN.
        stored = (position < end)[:, None] & (d < DIM)
        keys = tl.load(at + d, stored, other=0.0)
        scores = multiply(queries, tl.trans(keys), nothing) * FACTOR
        if TAIL:
            rest = tl.load(at + DIM + t, (position < end)[:, None] & (t < TAIL), other=0.0)
            # Each is scaled before the sum, or the compiler would chain the two products.
            scores += multiply(tails, tl.trans(rest), nothing) * FACTOR
            values = keys
        else:
            values = tl.load(at + VALUES + d, stored, other=0.0)
        age = (first_position + offset)[:, None] - position[None, :]
        seen = (age >= 0) & (position < end)[None, :]
        if WINDOW:
            seen &= age < WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(top - higher)
        total = multiply(rounded(weights, CACHED), values, total * kept[:, None])
        top, weight = higher, weight * kept + tl.sum(weights, 1)

    if first_partial < 0:
        share = 1.0 / tl.where(weight == 0, 1.0, weight)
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
