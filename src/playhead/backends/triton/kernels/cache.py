"""Loads from the KV cache and stores to it, in each of its types.

FP8 is held as bytes, since sm_80 has no such type. Its scales are the caller's to apply.
"""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import has_sm, rounded
from playhead.graph import ops

_LARGEST_FP8 = tl.constexpr(ops.LARGEST_FP8)


@triton.constexpr_function
def product_type(cached: tl.dtype, activations: tl.dtype) -> tl.dtype:
    """Returns the type in which a cache's numbers are multiplied. Each holds all of FP8 exactly."""
    return activations if cached == tl.uint8 else cached


@triton.jit
def load_cached(
    pointers: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, AGAIN: tl.constexpr = False
) -> tl.tensor:
    """Loads numbers as `DTYPE`, with zeros outside the mask.

    Triton converts FP8 in the layout of each product, and copies ahead only what has one layout. So
    keys that are values too are loaded `AGAIN`, with a hint that keeps the two loads apart.
    """
    held = tl.load(pointers, mask, other=0, cache_modifier=".cg" if AGAIN else "")
    if held.dtype != tl.uint8:
        numbers = held
    elif has_sm(89):
        numbers = held.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        # Moved to their places in a float16, the bits stand for 1/256 of the number. The further
        # bit of its exponent is then set only by the carry out of a NaN's seven ones.
        moved = held.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True) << 7
        numbers = (moved ^ moved + 0x80 & 0x4000).to(tl.float16, bitcast=True) * 256.0
    return numbers if numbers.dtype == DTYPE else rounded(numbers.to(tl.float32), DTYPE)


@triton.jit
def store_cached(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Rounds float32 values to the cache's type. FP8 saturates, and keeps infinities as NaN."""
    if pointers.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(values), _LARGEST_FP8)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        tiny = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # Its last place is worth 2^-9.
        code = tl.where(size < 0.015625, tiny, normal)
        code = tl.where(tl.abs(values) < float("inf"), code, 0x7F)
        held = (code | values.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    else:
        if pointers.dtype.element_ty == tl.float16:
            # As an infinity, a key that overflows could score -inf and be left out unnoticed.
            values = tl.where(tl.abs(values) < 65520.0, values, float("nan"))
        held = rounded(values, pointers.dtype.element_ty)
    tl.store(pointers, held, mask)


@triton.jit
def load_scale(scales: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Loads one of a layer's scales, which is 1 if it has none."""
    scale = 1.0
    if scales is not None:
        scale = tl.load(scales + index)
    return scale
