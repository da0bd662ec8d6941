"""The kernels that merge what the ranks of a context-parallel group have found."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.attention import padded
from playhead.backends.triton.kernels.common import load_floats, wait_for_inputs
from playhead.backends.triton.kernels.select import find_threshold
from playhead.graph import ops

_PART_TAIL = tl.constexpr(ops.PART_TAIL)
_NO_MERIT = tl.constexpr(ops.NO_MERIT)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a token that has no key gives no NaN.
_LAST_INDEX = tl.constexpr((1 << 31) - 1)


@triton.jit
def merge_attention(
    parts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Finishes one head of one row."""
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, padded(DIM))
    APART: tl.constexpr = HEADS * (DIM + _PART_TAIL)
    first = parts + row * RANKS * APART + head * (DIM + _PART_TAIL)
    sink = tl.full((), -float("inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head)
    wait_for_inputs()
    top = tl.maximum(sink, _LOWEST)
    for rank in tl.static_range(RANKS):
        top = tl.maximum(top, tl.load(first + rank * APART + DIM).to(tl.float32))
    weight, total = tl.exp(sink - top), tl.zeros((padded(DIM),), tl.float32)
    for rank in tl.static_range(RANKS):
        part = first + rank * APART
        high, low = tl.load(part + DIM).to(tl.float32), tl.load(part + DIM + 1).to(tl.float32)
        share = tl.exp(high - top + low)
        weight, total = weight + share, total + load_floats(part + d, d < DIM) * share
    results = total / tl.where(weight == 0, 1.0, weight)
    tl.store(out + (row * HEADS + head) * DIM + d, results, d < DIM)


@triton.jit
def merge_selections(
    lists: tl.tensor,
    out: tl.tensor,
    counts: tl.tensor,
    LIST_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    RANKS: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Keeps one token's best candidates, and puts them in order of position."""
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_RANKS * BLOCK)
    own, place = out + token * OUT_STRIDE, tl.arange(0, BLOCK)
    at = lists + token * RANKS * LIST_STRIDE + (i // BLOCK * LIST_STRIDE + i % BLOCK)
    live = (i // BLOCK < RANKS) & (i % BLOCK < COUNT) & (token < tl.load(counts))
    wait_for_inputs()
    merit = tl.load(at + COUNT, live, other=_NO_MERIT)
    if tl.sum((merit != _NO_MERIT).to(tl.int32)) < COUNT:
        tl.store(own + place, place, place < COUNT)
    else:
        threshold = find_threshold(merit, COUNT)
        ties = COUNT - tl.sum((merit > threshold).to(tl.int32))
        latest = tl.full((), _LAST_INDEX, tl.int32)  # Of the tied keys that are kept.
        if tl.sum((merit == threshold).to(tl.int32)) > ties:
            latest = -find_threshold(-tl.load(at, merit == threshold, other=_LAST_INDEX), ties)
        kept = tl.zeros((), tl.int32)
        for rank in range(RANKS):
            listed = lists + (token * RANKS + rank) * LIST_STRIDE + place
            index = tl.load(listed, place < COUNT, other=0)
            its = tl.load(listed + COUNT, place < COUNT, other=_NO_MERIT)
            is_kept = (its > threshold) | ((its == threshold) & (index <= latest))
            slot = kept + tl.cumsum(is_kept.to(tl.int32)) - 1
            tl.store(own + slot, index, is_kept & (slot < COUNT))
            kept += tl.sum(is_kept.to(tl.int32))
        tl.debug_barrier()
        rising = tl.sort(tl.load(own + place, place < COUNT, other=_LAST_INDEX))
        tl.debug_barrier()
        tl.store(own + place, rising, place < COUNT)
