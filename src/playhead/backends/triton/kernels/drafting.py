"""The kernels of the trained drafters' ops."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import bound, largest, load_floats, wait_for_inputs
from playhead.backends.triton.kernels.sample import noise
from playhead.graph.ops.drafting import ABSENT_LOGIT

_ABSENT = tl.constexpr(ABSENT_LOGIT)


@triton.jit
def shift(
    x: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    token_seats: tl.tensor,
    BY: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = token - BY
    seat = tl.load(token_seats + source, (source >= 0) & (source < tl.load(counts)), other=-1)
    held = tl.where(seat == tl.load(token_seats + token), WIDTH, 0)
    wait_for_inputs()
    values = tl.load(x + source * WIDTH + column, column < held, other=0.0)
    tl.store(out + token * WIDTH + column, values, column < WIDTH)


@triton.jit
def widen_logits(
    x: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, id = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    column = tl.load(columns + id, id < WIDTH, other=-1.0).to(tl.int32)
    wait_for_inputs()
    values = tl.where(column >= 0, load_floats(x + row * STRIDE + column, column >= 0), _ABSENT)
    tl.store(out + row * WIDTH + id, values, id < WIDTH)


@triton.jit
def list_candidates(
    logits: tl.tensor,
    ids: tl.tensor,
    best_logits: tl.tensor,
    best_ids: tl.tensor,
    counts: tl.tensor,
    row_vocabs: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the largest of one block of a row's logits. Without `ids`, a logit's place is its id.

    A second launch takes all that the first has written for a row as one block.
    """
    wait_for_inputs()
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    if row >= tl.load(counts + 2):
        return
    if ids is None:
        live = place < tl.minimum(SIZE, tl.load(row_vocabs + row))
        id = tl.where(live, place, 0)
    else:
        live = place < SIZE
        id = tl.load(ids + row * STRIDE + place, live, other=0)
    values = load_floats(logits + row * STRIDE + place, live)
    values = tl.where(live & (values == values), values, -float("inf"))
    first = (row * tl.num_programs(1) + tl.program_id(1)) * CANDIDATES
    for i in range(CANDIDATES):
        top, top_id = largest(values, id)
        tl.store(best_logits + first + i, top)
        tl.store(best_ids + first + i, top_id)
        values = tl.where(id == top_id, -float("inf"), values)


@triton.jit(do_not_specialize=["context"])
def walk_path(
    best_logits: tl.tensor,
    best_ids: tl.tensor,
    hidden: tl.tensor,
    predecessors: tl.tensor,
    successors: tl.tensor,
    counts: tl.tensor,
    row_seats: tl.tensor,
    row_positions: tl.tensor,
    row_keys: tl.tensor,
    temperature: tl.tensor,
    history: tl.tensor,
    context: tl.tensor,
    sampled_ids: tl.tensor,
    sampled_logprobs: tl.tensor,
    VOCAB: tl.constexpr,
    RANK: tl.constexpr,
    CANDIDATES: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_CANDIDATES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    """The program of a span's first row draws all the span's rows, and the others end at once."""
    wait_for_inputs()
    first, rows = tl.program_id(0), tl.load(counts + 2)
    seat = tl.load(row_seats + first)
    if (first >= rows) | (tl.load(row_seats + first - 1, first > 0, other=-1) == seat):
        return
    later = first + tl.arange(0, BLOCK_ROWS)
    count = tl.sum((tl.load(row_seats + later, later < rows, other=-1) == seat).to(tl.int32))
    tokens = history + seat.to(tl.int64) * context + tl.load(row_positions + first)
    before, heat = tl.minimum(tl.load(tokens), VOCAB - 1), tl.load(temperature + seat)
    i, r = tl.arange(0, BLOCK_CANDIDATES), tl.arange(0, BLOCK_RANK)
    for step in range(bound(count)):
        row, listed = first + step, i < CANDIDATES
        id = tl.load(best_ids + row * CANDIDATES + i, listed, other=0)
        scores = tl.load(best_logits + row * CANDIDATES + i, listed, other=-float("inf"))
        codes = load_floats(successors + id.to(tl.int64)[:, None] * RANK + r, (r < RANK)[None, :])
        weights = load_floats(predecessors + before.to(tl.int64) * RANK + r, r < RANK)
        weights *= load_floats(hidden + row * RANK + r, r < RANK)
        scores += tl.sum(codes * weights[None, :], 1)
        raced = scores - heat * tl.log(noise(row_keys + 2 * row, id))
        _, before = largest(tl.where(raced == raced, raced, -float("inf")), id)
        scores -= tl.max(scores)
        own = tl.max(tl.where(id == before, scores, -float("inf")))
        tl.store(tokens + step + 1, before)
        tl.store(sampled_ids + row, before)
        tl.store(sampled_logprobs + row, own - tl.log(tl.sum(tl.exp(scores))))
