"""The kernels of embedding and reranking models."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import bound, load_floats, wait_for_inputs


@triton.jit
def add_places(
    x: tl.tensor,
    by_position: tl.tensor,
    by_type: tl.tensor,
    token_positions: tl.tensor,
    token_seats: tl.tensor,
    second_text: tl.tensor,
    out: tl.tensor,
    SHIFT: tl.constexpr,
    TYPES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    position, live = tl.load(token_positions + row).to(tl.int64), column < WIDTH
    if TYPES > 1:
        second = tl.load(second_text + tl.load(token_seats + row))
        by_type += tl.where((second > 0) & (position >= second), WIDTH, 0)
    values = load_floats(x + row * WIDTH + column, live) + load_floats(by_type + column, live)
    values += load_floats(by_position + (position + SHIFT) * WIDTH + column, live)
    tl.store(out + row * WIDTH + column, values, live)


@triton.jit
def pool_rows(
    x: tl.tensor,
    row_tokens: tl.tensor,
    token_positions: tl.tensor,
    token_seats: tl.tensor,
    pool_from: tl.tensor,
    out: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Pools some columns of one text. Its blocks start with it, wherever it is in the step."""
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, live = tl.load(row_tokens + row), column < WIDTH
    last = tl.load(token_positions + token)
    first = tl.minimum(tl.load(pool_from + tl.load(token_seats + token)), last)
    text = x + (token - last).to(tl.int64) * WIDTH + column[None, :]
    if MODE == "first":
        last = first
    total, top = tl.zeros((BLOCK,), tl.float32), tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(bound(first), bound(last + 1), BLOCK_TOKENS):
        position = start + tl.arange(0, BLOCK_TOKENS).to(tl.int64)[:, None]
        values = load_floats(text + position * WIDTH, (position <= last) & live[None, :])
        if MODE == "max":
            top = tl.maximum(top, tl.max(tl.where(position <= last, values, -float("inf")), 0))
        elif MODE == "weighted_mean":
            values *= (position + 1).to(tl.float32)
        total += tl.sum(values, 0)
    count = (last + 1 - first).to(tl.float32)
    if MODE == "max":  # The sum has any NaN, which the maximum would hide.
        result = tl.where(total == total, top, total)
    elif MODE == "sqrt_mean":
        result = total / tl.sqrt(count)
    elif MODE == "weighted_mean":
        result = total / (count * (first + last + 2).to(tl.float32) / 2)
    else:
        result = total / count
    tl.store(out + row * WIDTH + column, result, live)
