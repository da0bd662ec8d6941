"""What the kernels share: products, quantised numbers, and the way into an adapter."""

import triton
import triton.language as tl

from playhead.backends.device import sizes

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

RANK, SCALE, DOWN, UP, OUTPUT_SCALE, BIAS, ROW_MAP, ROWS = map(
    tl.constexpr, range(len(sizes.PATCH_FIELDS))
)
FIELDS = tl.constexpr(len(sizes.PATCH_FIELDS))
_UNIT_WORDS = tl.constexpr(sizes.POOL_UNIT // 4)

if INTERPRETED:

    def bound(limit: tl.tensor) -> tl.tensor:
        """Before Triton 3.7 the interpreter cannot loop up to a tensor."""
        return limit.handle.data.item()

else:

    @triton.jit
    def bound(limit: tl.tensor) -> tl.tensor:
        return limit


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """a @ b + total, where `total` must not be another product of the same turn of a loop.

    Triton 3.6 and 3.7 miscompile such a chain for Blackwell, and make one of a sum of two products.
    """
    if INTERPRETED or a.dtype == tl.float32:  # The interpreter multiplies bfloat16 wrongly.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converts float32 values to the nearest numbers of another type."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # The interpreter would truncate them.
        bits = values.to(tl.uint32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        converted = nearest.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        converted = values.to(DTYPE)
    return converted


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def largest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest value, and the lowest id that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, ids, 1 << 30))


@triton.jit
def centred(numbers: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Quantised numbers less their zero points. Every result is exact in 16 bits."""
    bits = numbers.to(tl.int32)
    if KIND == "fp8":
        # sm_80 has no e4m3. Its bits, moved to their places in a float16, stand for 1/256 of it.
        half = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        # As the low bits of 2^23, because a conversion runs at a quarter of the speed.
        values = (bits | 0x4B000000).to(tl.float32, bitcast=True) - (zeros + 8388608.0)
    return values


@triton.jit
def load_zeros(zeros: tl.tensor, at: tl.tensor, mask: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if zeros is not None:
        points = tl.load(zeros + at, mask, other=0).to(tl.float32)
    else:
        points = tl.full(at.shape, 8.0 if KIND == "int4" else 128.0, tl.float32)
    return points


@triton.jit
def find_patch(
    pool: tl.tensor, adapters: tl.tensor, row: tl.tensor, site: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The start of a row's adapter in the pool, and the fields of its patch for one module."""
    adapter = pool + tl.load(adapters + row).to(tl.int64) * _UNIT_WORDS
    return adapter, adapter + site * FIELDS


@triton.jit
def patch_array(adapter: tl.tensor, offset: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (adapter + offset.to(tl.int64) * _UNIT_WORDS).to(tl.pointer_type(DTYPE))


@triton.jit
def load_gains(
    base: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    row: tl.tensor,
    site: tl.tensor,
) -> tl.tensor:
    """A norm's weight, or what the row's adapter has in its place."""
    gains = load_floats(base + at, mask)
    if pool is not None:
        adapter, patch = find_patch(pool, adapters, row, site)
        own = tl.load(patch + OUTPUT_SCALE)
        if own != 0:
            gains = load_floats(patch_array(adapter, own, tl.float32) + at, mask)
    return gains
