"""What the kernels share: their order, products, and the way into an adapter."""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra import cuda

from playhead.backends.device import sizes
from playhead.step import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

RANK, SCALE, DOWN, UP, OUTPUT_SCALE, BIAS, ROW_MAP, ROWS = map(
    tl.constexpr, range(len(sizes.PATCH_FIELDS))
)
FIELDS = tl.constexpr(len(sizes.PATCH_FIELDS))
_UNIT_WORDS = tl.constexpr(sizes.POOL_UNIT // 4)

if INTERPRETED:

    def bound(limit: tl.tensor) -> tl.tensor:
        """Returns a loop's limit. Before Triton 3.7 the interpreter cannot loop up to a tensor."""
        return limit.handle.data.item() if isinstance(limit, tl.tensor) else limit

else:

    @triton.jit
    def bound(limit: tl.tensor) -> tl.tensor:
        return limit


@triton.constexpr_function
def has_sm(version: int) -> bool:
    """Whether kernels are compiled for an NVIDIA GPU of at least this architecture."""
    return not INTERPRETED.value and target_info.cuda_capability_geq(*divmod(version, 10))


@triton.jit
def wait_for_inputs() -> None:
    """Waits for the kernel before this one to end, and lets the next one start.

    From sm_90 on, a kernel starts early, which hides the launch behind the kernel before. So every
    program must call this before it returns, writes, or reads what another kernel has written.
    Weights, adapters and the host's buffers may be read before.
    """
    if has_sm(90):
        cuda.gdc_wait()
        cuda.gdc_launch_dependents()


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Returns a @ b + total, where `total` must not be another product of the same iteration.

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
def slot_start(slot: tl.tensor, SLOT: tl.constexpr, GAP: tl.constexpr) -> tl.tensor:
    """Returns the start of a slot of `SLOT` numbers, in a layer whose pages are `GAP` apart."""
    start = slot.to(tl.int64) * SLOT
    if GAP:
        start += (slot // _PAGE).to(tl.int64) * GAP
    return start


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def largest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the largest value, and the lowest id that has it."""
    top = tl.max(values)
    return top, tl.min(tl.where(values == top, ids, 1 << 30))


@triton.jit
def find_patch(
    pool: tl.tensor, adapters: tl.tensor, row: tl.tensor, site: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a row's adapter in the pool, and the fields of its patch for one module."""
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
    """Loads a norm's weight, or what the row's adapter has in its place."""
    gains = load_floats(base + at, mask)
    if pool is not None:
        adapter, patch = find_patch(pool, adapters, row, site)
        own = tl.load(patch + OUTPUT_SCALE)
        if own != 0:
            gains = load_floats(patch_array(adapter, own, tl.float32) + at, mask)
    return gains
