"""The chunked delta rule of `chunked.py`, for a decay in each channel of the key.

The weight exp(G[i] - G[j]) is now inside the sum over channels, and splitting it into exp(G[i]) and
exp(-G[j]) would overflow. So the chunk is halved again and again, as the inverse is. A pair j < i
lies on both sides of exactly one middle m, and exp(G[i] - G[m]) and exp(G[m] - G[j]) are both at
most 1. Each level of halving is then a product on tensor cores, whatever the decays are.
"""

import triton
import triton.language as tl

from playhead.backends.triton import recurrent_sizes
from playhead.backends.triton.kernels.chunked import floored, invert, product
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


@triton.jit
def _decay(taken: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """For each row of the mask `taken`, the decay over the tokens that it marks.

    The logs all have one sign, so rounding them to float16 changes no decay by more than 2e-4.
    """
    return tl.exp(product(tl.where(taken, 1.0, 0.0).to(logs.dtype), logs))


@triton.jit
def _scaled(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return rounded(x.to(tl.float32) * factors, x.dtype)


@triton.jit
def channels_solve(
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
    SOLVED: tl.constexpr,
    LOWER_BOUND: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """One head of one chunk.

    For each token, `solved` gets its row of the inverse times beta, its row of the scores, its q
    and k as decayed from the chunk's start, and its k as decayed to the chunk's end. `factors` gets
    the whole chunk's decays.
    """
    chunk, head = tl.program_id(0), tl.program_id(1)
    first, tokens = tl.load(chunks + 2 * chunk).to(tl.int64), tl.load(chunks + 2 * chunk + 1)
    wait_for_inputs()
    if tokens == 0:
        return
    DTYPE: tl.constexpr = mixed.dtype.element_ty
    FINE: tl.constexpr = tl.float32 if tl.float32 == DTYPE else tl.float16
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    live, key_head = i < tokens, head // (HEADS // KEY_HEADS)
    mixed += first * STRIDE + key_head * KEY_DIM
    a += first * A_STRIDE + head * KEY_DIM
    solved += (first * HEADS + head) * SOLVED

    d = tl.arange(0, BLOCK_KEY)[None, :]
    whole_q = load_floats(mixed + i * STRIDE + d, live & (d < KEY_DIM))
    whole_k = load_floats(mixed + i * STRIDE + KEY_HEADS * KEY_DIM + d, live & (d < KEY_DIM))
    q_scale = tl.rsqrt((tl.sum(whole_q * whole_q, 1) + 1e-6) * KEY_DIM)[:, None]
    k_scale = tl.rsqrt(tl.sum(whole_k * whole_k, 1) + 1e-6)
    scores = tl.where(i == j, tl.sum(whole_q * whole_k, 1)[:, None], 0.0)
    lower = tl.zeros((_CHUNK, _CHUNK), tl.float32)

    for block in range(0, BLOCK_KEY, BLOCK_CHANNELS):
        channel = block + tl.arange(0, BLOCK_CHANNELS)[None, :]
        in_key = channel < KEY_DIM
        q = tl.load(mixed + i * STRIDE + channel, live & in_key, other=0.0)
        k = tl.load(mixed + i * STRIDE + KEY_HEADS * KEY_DIM + channel, live & in_key, other=0.0)
        own_a = load_floats(a + i * A_STRIDE + channel, live & in_key)
        own_a += load_floats(dt_bias + head * KEY_DIM + channel, in_key)
        logs = floored(log_decay(own_a, tl.load(a_log + head), LOWER_BOUND), live)
        whole = tl.exp(tl.sum(logs, 0))[None, :]
        tl.store(factors + (chunk * HEADS + head) * KEY_DIM + channel, whole, in_key)

        narrow, at = logs.to(FINE), solved + i * (HEADS * SOLVED) + 2 * _CHUNK + channel
        so_far, to_come = _decay(j <= i, narrow), _decay(j > i, narrow)
        tl.store(at, _scaled(q, so_far * q_scale), live & in_key)
        tl.store(at + KEY_DIM, _scaled(k, so_far * k_scale[:, None]), live & in_key)
        tl.store(at + 2 * KEY_DIM, _scaled(k, to_come * k_scale[:, None]), live & in_key)

        for level in range(_LEVELS):
            # The tokens between each one and the middle of its run of 2 << level.
            in_half, is_after = (i ^ j) >> level == 0, i >> level & 1 == 1
            decays = _decay(in_half & (is_after == (j <= i)), narrow)
            keys, across = _scaled(k, decays), ((i ^ j) >> level == 1) & is_after
            scores += tl.where(across, product(_scaled(q, decays), tl.trans(keys)), 0.0)
            lower += tl.where(across, product(keys, tl.trans(keys)), 0.0)

    solved += i * (HEADS * SOLVED) + j
    tl.store(solved + _CHUNK, rounded(scores * q_scale * k_scale[None, :], DTYPE), live)
    row = tl.arange(0, _CHUNK)
    beta = 1.0 / (1.0 + tl.exp(-load_floats(b + (first + row) * B_STRIDE + head, row < tokens)))
    inverse = invert(lower * (k_scale * beta)[:, None] * k_scale[None, :], FINE)
    tl.store(solved, rounded(inverse.to(tl.float32) * beta[None, :], DTYPE), live)


@triton.jit(do_not_specialize=["table_width"])
def channels_chunks(
    mixed: tl.tensor,
    out: tl.tensor,
    solved: tl.tensor,
    factors: tl.tensor,
    blocks: tl.tensor,
    places: tl.tensor,
    state_table: tl.tensor,
    table_width: tl.tensor,
    chunked_spans: tl.tensor,
    first_chunks: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SOLVED: tl.constexpr,
    block_floats: tl.tensor,
    BLOCK_KEY: tl.constexpr,
    CUTS: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Some value columns of one head over one span, which takes the stored state to its end."""
    first, tokens, seat, start = read_span(chunked_spans + tl.program_id(2) * _SPAN_WORDS)
    first_chunk = tl.load(first_chunks + tl.program_id(2))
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
    values = i[:, None] * STRIDE + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + column
    factors += ((first_chunk - start // _CHUNK) * HEADS + head) * KEY_DIM
    end = start + tokens

    for chunk in range(bound(start // _CHUNK), bound(tl.cdiv(end, _CHUNK))):
        position = tl.maximum(start, chunk * _CHUNK)
        token, count = first + position - start, tl.minimum(end, (chunk + 1) * _CHUNK) - position
        live = (i < count)[:, None]
        own = solved + (token * HEADS + head) * SOLVED + i[:, None] * (HEADS * SOLVED)
        inverse = tl.load(own + i[None, :], live, other=0.0)
        scores = tl.load(own + _CHUNK + i[None, :], live, other=0.0)
        own += 2 * _CHUNK + d[None, :]
        q = tl.load(own, live & in_key, other=0.0)
        k = tl.load(own + KEY_DIM, live & in_key, other=0.0)
        keys = tl.load(own + 2 * KEY_DIM, live & in_key, other=0.0)
        decays = load_floats(factors + chunk * HEADS * KEY_DIM + d, d < KEY_DIM)

        narrow = rounded(state, DTYPE)
        unexplained = load_floats(mixed + token * STRIDE + values, live & in_value)
        unexplained -= product(k, narrow)
        added = rounded(product(inverse, rounded(unexplained, DTYPE)), DTYPE)
        # The mask keeps the two products from being chained: see `multiply`.
        results = multiply(scores, added, tl.where(live, product(q, narrow), 0.0))
        at = out + (token * HEADS + head) * VALUE_DIM + (i[:, None] * HEADS * VALUE_DIM + column)
        tl.store(at, rounded(results, DTYPE), live & in_value)
        state = multiply(tl.trans(keys), added, state * decays[:, None])
    tl.store(stored + column * KEY_DIM + d[:, None], state, in_state)
