"""The gated delta rule over long spans, a chunk of positions at a time, on tensor cores.

Within a chunk that starts with the state S, let G be the running sum of the log decays, and D[i, j]
be exp(G[i] - G[j]) for j <= i. The rows U that the tokens add to the state then solve

    (I + strictly_lower(beta * K K' * D)) U = beta * (V - exp(G) * K S)

and the results are exp(G) * Q S + (Q K' * D) U. `delta_solve` does all that does not depend on S,
for every chunk at once. `delta_chunks` then walks each span.
"""

import triton
import triton.language as tl

from playhead.backends.triton import recurrent_sizes
from playhead.backends.triton.kernels.common import (
    bound,
    load_floats,
    multiply,
    rounded,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.recurrent import find_state, log_decay, read_span

_CHUNK = tl.constexpr(recurrent_sizes.CHUNK)
_LEVELS = tl.constexpr(recurrent_sizes.CHUNK.bit_length() - 1)
_SPAN_WORDS = tl.constexpr(recurrent_sizes.SPAN_WORDS)
_FACTORS = tl.constexpr(recurrent_sizes.FACTORS)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return multiply(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))


@triton.jit
def floored(log_decays: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Below -32 a decay is zero anyway, and the differences of the sums would lose digits."""
    return tl.where(live, tl.where(log_decays < -32.0, -32.0, log_decays), 0.0)


@triton.jit
def invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular.

    Each round joins the inverses of pairs of diagonal blocks, by two products. No entry of the
    delta rule's inverse exceeds 1, so float16 serves for these whatever the activations' type.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(DTYPE)
    narrow = lower.to(DTYPE)
    for level in range(1, _LEVELS):
        between = (i ^ j) >> level == 1
        joined = product(product(inverse, tl.where(between, narrow, 0.0)).to(DTYPE), inverse)
        inverse = tl.where(between, (-joined).to(DTYPE), inverse)
    return inverse


@triton.jit
def delta_solve(
    mixed: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    chunks: tl.tensor,
    STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
) -> None:
    """One head of one chunk.

    For each token, `solved` gets its row of the inverse times beta, and its row of Q K' * D.
    `factors` gets what turns the raw q and k, which are multiplied unrounded, into the terms above.
    """
    chunk, head = chunks + 2 * tl.program_id(0), tl.program_id(1)
    first, tokens = tl.load(chunk).to(tl.int64), tl.load(chunk + 1)
    wait_for_inputs()
    if tokens == 0:
        return
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    i, d = tl.arange(0, _CHUNK), tl.arange(0, BLOCK_KEY)[None, :]
    token, live = first + i, i < tokens
    own_a = load_floats(a + token * A_STRIDE + head, live)
    decays = log_decay(own_a + tl.load(dt_bias + head), tl.load(a_log + head), LOWER_BOUND)
    decays = floored(decays, live)
    sums, total = tl.cumsum(decays, 0), tl.sum(decays)
    beta = 1.0 / (1.0 + tl.exp(-load_floats(b + token * B_STRIDE + head, live)))

    at = mixed + token[:, None] * STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM + d
    q = tl.load(at, live[:, None] & (d < KEY_DIM), other=0.0)
    k = tl.load(at + KEY_HEADS * KEY_DIM, live[:, None] & (d < KEY_DIM), other=0.0)
    q_scale = tl.rsqrt((tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + 1e-6) * KEY_DIM)
    k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + 1e-6)
    factors += (token * HEADS + head) * _FACTORS
    tl.store(factors, q_scale * tl.exp(sums), live)
    tl.store(factors + 1, k_scale * tl.exp(sums), live)
    tl.store(factors + 2, k_scale * tl.exp(total - sums), live)
    tl.store(factors + 3, tl.exp(sums), live)

    seen = i[:, None] >= i[None, :]
    weights = tl.exp(tl.where(seen, sums[:, None] - sums[None, :], -float("inf")))
    weights *= k_scale[None, :]
    solved += (token[:, None] * HEADS + head) * (2 * _CHUNK) + i[None, :]
    scores = product(q, tl.trans(k)) * weights * q_scale[:, None]
    tl.store(solved + _CHUNK, rounded(scores, DTYPE), live[:, None])
    lower = product(k, tl.trans(k)) * weights * (k_scale * beta)[:, None]
    lower = tl.where(i[:, None] > i[None, :], lower, 0.0)
    inverse = invert(lower, tl.float32 if tl.float32 == DTYPE else tl.float16)
    tl.store(solved, rounded(inverse.to(tl.float32) * beta[None, :], DTYPE), live[:, None])


@triton.jit(do_not_specialize=["table_width"])
def delta_chunks(
    mixed: tl.tensor,
    out: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    chunked_spans: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK_KEY: tl.constexpr,
    CUTS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Some value columns of one head over one span, which takes the stored state to its end.

    The state stays float32, and is rounded only as an operand of a product.
    """
    first, tokens, seat, start = read_span(chunked_spans + tl.program_id(2) * _SPAN_WORDS)
    wait_for_inputs()
    if tokens == 0:
        return
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    head, i, d = tl.program_id(1), tl.arange(0, _CHUNK), tl.arange(0, BLOCK_KEY)
    column = (tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE))[None, :]
    in_key, in_value = (d < KEY_DIM)[None, :], column < VALUE_DIM
    row, first_column = state_table + seat * table_width, tl.program_id(0) * BLOCK_VALUE
    stored = find_state(
        blocks, row, places, head, first_column, block_floats, KEY_DIM, VALUE_DIM, CUTS
    )
    in_state = (d < KEY_DIM)[:, None] & in_value
    state = load_floats(stored + column * KEY_DIM + d[:, None], in_state & (start > 0))
    queries = i[:, None] * STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM + d[None, :]
    values = i[:, None] * STRIDE + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
    end = start + tokens

    for chunk in range(bound(start // _CHUNK), bound(tl.cdiv(end, _CHUNK))):
        position = tl.maximum(start, chunk * _CHUNK)
        token, count = first + position - start, tl.minimum(end, (chunk + 1) * _CHUNK) - position
        live, rows = (i < count)[:, None], mixed + token * STRIDE
        q = tl.load(rows + queries, live & in_key, other=0.0)
        k = tl.load(rows + queries + KEY_HEADS * KEY_DIM, live & in_key, other=0.0)
        own = solved + (token * HEADS + head) * (2 * _CHUNK)
        own += i[:, None] * (HEADS * 2 * _CHUNK) + i[None, :]
        inverse, scores = tl.load(own, live, other=0.0), tl.load(own + _CHUNK, live, other=0.0)
        scales = factors + (token * HEADS + head) * _FACTORS
        decay = tl.load(scales + (count - 1) * HEADS * _FACTORS + 3)
        scales += i[:, None] * (HEADS * _FACTORS)

        narrow = rounded(state, DTYPE)
        unexplained = load_floats(rows + values, live & in_value)
        unexplained -= product(k, narrow) * load_floats(scales + 1, live)
        added = rounded(product(inverse, rounded(unexplained, DTYPE)), DTYPE)
        results = multiply(scores, added, product(q, narrow) * load_floats(scales, live))
        at = out + (token * HEADS + head) * VALUE_DIM + (i[:, None] * HEADS * VALUE_DIM + column)
        tl.store(at, rounded(results, DTYPE), live & in_value)
        keys = rounded(k.to(tl.float32) * load_floats(scales + 2, live), DTYPE)
        state = multiply(tl.trans(keys), added, state * decay)
    tl.store(stored + column * KEY_DIM + d[:, None], state, in_state)
