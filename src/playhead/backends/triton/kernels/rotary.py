"""RoPE, and the writes to the cache."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.cache import load_scale, store_cached
from playhead.backends.triton.kernels.common import (
    load_floats,
    load_gains,
    slot_start,
    wait_for_inputs,
)


@triton.jit
def rope(
    x: tl.tensor,
    out: tl.tensor,
    token_positions: tl.tensor,
    token_seats: tl.tensor,
    long_rope: tl.tensor,
    rope_offsets: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    AXES: tl.constexpr,
    SETS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    AT_END: tl.constexpr,
    SHIFT: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair, live, rotated = d % PAIRS, (head < HEADS) & (d < DIM), d < 2 * PAIRS
    if AT_END:
        start: tl.constexpr = DIM - 2 * PAIRS
        pair, rotated = tl.maximum(d - start, 0) // 2 % PAIRS, d >= start
    if SETS > 1:
        frequencies += PAIRS * tl.load(long_rope + tl.load(token_seats + token))
    position = tl.load(token_positions + token) + SHIFT
    if axes is not None:
        position = position + tl.load(rope_offsets + token * AXES + tl.load(axes + pair))
    angles = position.to(tl.float32) * tl.load(frequencies + pair)
    cos, sin = tl.cos(angles) * MAGNITUDE, tl.sin(angles) * MAGNITUDE
    at = x + token * STRIDE + head * DIM
    if AT_END:
        own, other = load_floats(at + d, live), load_floats(at + (d ^ 1), live & rotated)
        values = tl.where(rotated, own * cos + other * tl.where(d % 2 == 0, -sin, sin), own)
    else:
        a = load_floats(at + tl.where(rotated, 2 * pair if INTERLEAVED else pair, d), live)
        b = load_floats(at + (2 * pair + 1 if INTERLEAVED else pair + PAIRS), live)
        values = tl.where(d < PAIRS, a * cos - b * sin, tl.where(rotated, b * cos + a * sin, a))
    tl.store(out + (token * HEADS + head) * DIM + d, values, live)


@triton.jit
def store_latent(
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    token_slots: tl.tensor,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TAIL: tl.constexpr,
    GAP: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_TAIL: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, d, t = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_DIM), tl.arange(0, BLOCK_TAIL)
    slot = cache + slot_start(tl.load(token_slots + token), DIM + TAIL, GAP)
    scale = load_scale(cache_scales, 0)
    store_cached(slot + d, load_floats(k + token * K_STRIDE + d, d < DIM) / scale, d < DIM)
    store_cached(slot + DIM + t, load_floats(v + token * V_STRIDE + t, t < TAIL) / scale, t < TAIL)


@triton.jit(do_not_specialize=["site"])
def rope_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor,
    token_positions: tl.tensor,
    token_slots: tl.tensor,
    token_seats: tl.tensor,
    long_rope: tl.tensor,
    frequencies: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GAP: tl.constexpr,
    SETS: tl.constexpr,
    EPS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
) -> None:
    """Applies the head norms and RoPE to one key head of one token, and writes the cache."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    HALF: tl.constexpr = DIM // 2
    i = tl.arange(0, BLOCK_HALF)[None, :]
    live = i < HALF
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    keys = (
        cache + slot_start(tl.load(token_slots + token), 2 * KEY_HEADS * DIM, GAP) + head * DIM + i
    )
    if frequencies is not None:
        if SETS > 1:
            frequencies += HALF * tl.load(long_rope + tl.load(token_seats + token))
        angles = tl.load(token_positions + token).to(tl.float32) * load_floats(
            frequencies + i, live
        )
        cos, sin = tl.cos(angles) * MAGNITUDE, tl.sin(angles) * MAGNITUDE

    wait_for_inputs()
    values = v + token * V_STRIDE + head * DIM + i
    low, high = load_floats(values, live), load_floats(values + HALF, live)
    at = k + token * K_STRIDE + head * DIM + i
    c, d = _halves(at, live, i, key_gains, pool, adapters, token, site + 1, HALF, EPS)
    if frequencies is not None:
        c, d = c * cos - d * sin, d * cos + c * sin
        member = tl.arange(0, BLOCK_GROUP)[:, None]
        queries = q + token * Q_STRIDE + (head * GROUP + member) * DIM + i
        present = live & (member < GROUP)
        a, b = _halves(queries, present, i, query_gains, pool, adapters, token, site, HALF, EPS)
        tl.debug_barrier()  # In place, and in a small tile several threads may read each query.
        tl.store(queries, a * cos - b * sin, present)
        tl.store(queries + HALF, b * cos + a * sin, present)

    if cache_scales is not None:
        key_scale = tl.load(cache_scales + head)
        value_scale = tl.load(cache_scales + KEY_HEADS + head)
        c, d, low, high = c / key_scale, d / key_scale, low / value_scale, high / value_scale
    store_cached(keys, c, live)
    store_cached(keys + HALF, d, live)
    store_cached(keys + KEY_HEADS * DIM, low, live)
    store_cached(keys + KEY_HEADS * DIM + HALF, high, live)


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
