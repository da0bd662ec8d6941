"""MLA without absorption, for long spans: their latents are expanded into keys and values.

The scratch is [head, position, key and tail and value]. If it cannot hold every head, they take
several rounds. `expansion` gives the heads in a round, and the blocks of positions in a head.
"""

import triton
import triton.language as tl

from playhead import step
from playhead.backends.triton import tiles
from playhead.backends.triton.kernels.attention import attend_piece, padded
from playhead.backends.triton.kernels.cache import load_cached, load_scale
from playhead.backends.triton.kernels.common import bound, multiply, slot_start, wait_for_inputs

_PAGE = tl.constexpr(step.PAGE_SIZE)
_PIECE_WORDS = tl.constexpr(tiles.PIECE_WORDS)
_SPAN_WORDS = tl.constexpr(tiles.SPAN_WORDS)
_BLOCK = tl.constexpr(tiles.EXPANDED_BLOCK)


@triton.jit(do_not_specialize=["table_width", "round"])
def expand_latents(
    cache: tl.tensor,
    cache_scales: tl.tensor,
    key_weights: tl.tensor,
    value_weights: tl.tensor,
    expanded: tl.tensor,
    expansion: tl.tensor,
    expanded_spans: tl.tensor,
    page_table: tl.tensor,
    table_width: tl.tensor,
    round: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GAP: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
) -> None:
    """Expands cached latents into the keys and values of one round's heads.

    A head's weights are [latent, key] and [value, latent], as absorption holds them.
    """
    wait_for_inputs()
    most, blocks = tl.load(expansion), tl.load(expansion + 1)
    heads = tl.minimum(most, HEADS - round * most)
    ends = tl.load(expanded_spans + tl.arange(0, SPANS) * _SPAN_WORDS + 3)
    t, scale = tl.arange(0, padded(TAIL))[None, :], load_scale(cache_scales, 0)
    for item in range(bound(tl.program_id(0)), bound(heads * blocks), bound(tl.num_programs(0))):
        block, head = item // heads, round * most + item % heads
        span = expanded_spans + tl.sum(((ends > 0) & (ends <= block)).to(tl.int32)) * _SPAN_WORDS
        position = (block - tl.load(span + 2)) * _BLOCK + tl.arange(0, _BLOCK)[:, None]
        stored = position < tl.load(span + 1)
        pages = page_table + tl.load(span).to(tl.int64) * table_width
        page = tl.load(pages + position // _PAGE, stored, other=0)
        source = cache + slot_start(page * _PAGE + position % _PAGE, LATENT + TAIL, GAP)

        row = (item % heads * blocks + block) * _BLOCK + tl.arange(0, _BLOCK)[:, None]
        target = expanded + row.to(tl.int64) * (DIM + TAIL + VALUE_DIM)
        weights = key_weights + head * LATENT * DIM
        _project(source, stored, scale, weights, target, LATENT, DIM, DIM, 1, BLOCK_LATENT)
        tails = load_cached(source + LATENT + t, stored & (t < TAIL), tl.float32)
        tl.store(target + DIM + t, tails * scale, t < TAIL)
        weights, target = value_weights + head * VALUE_DIM * LATENT, target + DIM + TAIL
        _project(source, stored, scale, weights, target, LATENT, VALUE_DIM, 1, LATENT, BLOCK_LATENT)


@triton.jit
def _project(
    source: tl.tensor,
    stored: tl.tensor,
    scale: tl.tensor,
    weights: tl.tensor,
    target: tl.tensor,
    LATENT: tl.constexpr,
    SIZE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
) -> None:
    """Multiplies the latents that start at `source` by one head's weights."""
    n, total = tl.arange(0, padded(SIZE))[None, :], tl.zeros((_BLOCK, padded(SIZE)), tl.float32)
    for first in range(0, LATENT, BLOCK_LATENT):
        k = first + tl.arange(0, BLOCK_LATENT)
        at = weights + k[:, None] * LATENT_STRIDE + n * OUTPUT_STRIDE
        some = tl.load(at, (k < LATENT)[:, None] & (n < SIZE), other=0.0)
        latents = load_cached(source + k[None, :], stored & (k < LATENT)[None, :], some.dtype)
        total = multiply(latents, some, total)
    tl.store(target + n, total * scale, n < SIZE)


@triton.jit(do_not_specialize=["round"])
def attend_expanded(
    q: tl.tensor,
    q_tail: tl.tensor,
    expanded: tl.tensor,
    expansion: tl.tensor,
    expanded_pieces: tl.tensor,
    out: tl.tensor,
    round: tl.tensor,
    Q_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    FIRST_KEY: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """Attends over the expanded keys and values.

    A piece has its span's first block in the place of its seat.
    """
    wait_for_inputs()
    nth, piece = tl.program_id(0), expanded_pieces + tl.program_id(1) * _PIECE_WORDS
    most, blocks = tl.load(expansion), tl.load(expansion + 1)
    head = round * most + nth
    if (tl.load(piece + 1) == 0) | (nth >= most) | (head >= HEADS):
        return
    SLOT: tl.constexpr = DIM + TAIL + VALUE_DIM
    expanded += (nth * blocks + tl.load(piece + 2)).to(tl.int64) * (_BLOCK * SLOT)
    # fmt: off
    attend_piece(q, q_tail, expanded, out, None, piece, None, head, Q_STRIDE, HEADS, 1, DIM, TAIL,
                 VALUE_DIM, DIM + TAIL, SLOT, 0, SCALE, 0, FIRST_KEY, BLOCK_ROWS, BLOCK_KEYS)
    # fmt: on
