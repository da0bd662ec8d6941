"""Mamba-2 over long spans, a chunk of positions at a time, on tensor cores.

Within a chunk that starts with the state S, let G be the running sum of the log decays, and W[i, j]
be exp(G[i] - G[j]) * step[j] for j <= i. The results are exp(G) * C S + (C B' * W) X + D * X. There
is no system to solve, so it is one launch with no scratch.
"""

import triton
import triton.language as tl

from playhead.backends.triton import recurrent_sizes
from playhead.backends.triton.kernels.chunked import floored, product
from playhead.backends.triton.kernels.common import (
    bound,
    load_floats,
    multiply,
    rounded,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.recurrent import find_piece, read_span, time_step

_CHUNK = tl.constexpr(recurrent_sizes.CHUNK)
_SPAN_WORDS = tl.constexpr(recurrent_sizes.SPAN_WORDS)


@triton.jit(do_not_specialize=["table_width"])
def mamba_chunks(
    mixed: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    skip: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    chunked_spans: tl.tensor,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    STARTS: tl.constexpr,
    LEAST_STEP: tl.constexpr,
    MOST_STEP: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Some value columns of one head over one span, which takes the stored state to its end.

    The state stays float32, and is rounded only as an operand of a product.
    """
    first, tokens, seat, start = read_span(chunked_spans + tl.program_id(2) * _SPAN_WORDS)
    head, i, d = tl.program_id(1), tl.arange(0, _CHUNK), tl.arange(0, BLOCK_KEY)
    rate, bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    skipped = tl.load(skip + head)
    wait_for_inputs()
    if tokens == 0:
        return
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    column = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[None, :]
    in_key, in_value = (d < KEY_DIM)[None, :], column < VALUE_DIM
    stored = find_piece(blocks, state_table + seat * table_width, places, head, block_floats)
    in_state = (d < KEY_DIM)[:, None] & in_value
    state = load_floats(stored + column * KEY_DIM + d[:, None], in_state & (start > 0))
    keys = i[:, None] * STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM + d[None, :]
    values = i[:, None] * STRIDE + STARTS[2] + head * VALUE_DIM + column
    end = start + tokens

    for chunk in range(bound(start // _CHUNK), bound(tl.cdiv(end, _CHUNK))):
        position = tl.maximum(start, chunk * _CHUNK)
        token, count = first + position - start, tl.minimum(end, (chunk + 1) * _CHUNK) - position
        live, rows = (i < count)[:, None], mixed + token * STRIDE
        c = tl.load(rows + keys + STARTS[0], live & in_key, other=0.0)
        b = tl.load(rows + keys + STARTS[1], live & in_key, other=0.0)
        x = tl.load(rows + values, live & in_value, other=0.0)
        dt = load_floats(a + token * A_STRIDE + head + i * A_STRIDE, i < count)
        steps = time_step(dt + bias, LEAST_STEP, MOST_STEP)
        logs = floored(-rate * steps, i < count)
        sums, total = tl.cumsum(logs, 0), tl.sum(logs)

        seen = i[:, None] >= i[None, :]
        weights = tl.exp(tl.where(seen, sums[:, None] - sums[None, :], -float("inf")))
        scores = rounded(product(c, tl.trans(b)) * weights * steps[None, :], DTYPE)
        carried = product(c, rounded(state, DTYPE)) * tl.exp(sums)[:, None]
        results = multiply(scores, x, carried + skipped * x.to(tl.float32))
        at = out + (token * HEADS + head) * VALUE_DIM + (i[:, None] * HEADS * VALUE_DIM + column)
        tl.store(at, rounded(results, DTYPE), live & in_value)
        added = rounded(x.to(tl.float32) * (steps * tl.exp(total - sums))[:, None], DTYPE)
        state = multiply(tl.trans(b), added, state * tl.exp(total))
    tl.store(stored + column * KEY_DIM + d[:, None], state, in_state)
