"""From the words of a quantised matrix, as `device/weights.py` lays them out, to its values."""

import triton
import triton.language as tl

from playhead.backends.device import sizes
from playhead.backends.triton.kernels.common import has_sm, rounded

CHUNK_WORDS = tl.constexpr(sizes.CHUNK_WORDS)
_UNITS = tl.constexpr(2.0**23)  # The float32 whose last place is worth one.


@triton.constexpr_function
def per_word(kind: str) -> int:
    return {"floats": 1, "int4": 4}.get(kind, 2)


@triton.constexpr_function
def _sharing(group: int, places: int) -> int:
    """Returns the longest run of a block's places that always has one scale."""
    return min(group & -group, places)


@triton.jit
def load_values(
    data: tl.tensor,
    scales: tl.tensor,
    member: tl.tensor,
    n: tl.tensor,
    first: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    PLACES: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Loads [output, place] from place `first` on, for outputs `n` of one member of a stack.

    Triton makes the values in the very registers that multiply them, but only while they follow
    from loads and constants alone, through views and elementwise steps.
    """
    PER: tl.constexpr = per_word(KIND)
    ROWS: tl.constexpr = n.shape[0]
    WORDS: tl.constexpr = PLACES // PER
    row = data + (member * outputs + n).to(tl.int64) * (depth // 128) * (128 // PER)
    words = tl.load(row + first // PLACES * WORDS + tl.arange(0, WORDS)[None, :])

    SHARING: tl.constexpr = _sharing(GROUP, PLACES)
    group = (first + SHARING * tl.arange(0, PLACES // SHARING)[None, :]) // GROUP
    scale = tl.load(scales + (member * groups + tl.minimum(group, groups - 1)) * outputs + n)
    scale, zero = split_scale(scale, KIND, HAS_ZEROS)
    if has_sm(80) and KIND != "int8" and tl.float32 != DTYPE:
        zero = (-zero - (1024.0 if tl.float16 == DTYPE else 128.0)).to(DTYPE)
        scale = scale.to(DTYPE)
    zero, scale = _for_each_word(zero, WORDS), _for_each_word(scale, WORDS)
    if PER == 4:
        values = tl.join(
            tl.join(
                _field(words, zero, scale, 0, KIND, DTYPE),
                _field(words, zero, scale, 2, KIND, DTYPE),
            ),
            tl.join(
                _field(words, zero, scale, 1, KIND, DTYPE),
                _field(words, zero, scale, 3, KIND, DTYPE),
            ),
        )
    else:
        values = tl.join(
            _field(words, zero, scale, 0, KIND, DTYPE), _field(words, zero, scale, 1, KIND, DTYPE)
        )
    chunks = tl.reshape(values, (ROWS, WORDS // CHUNK_WORDS, CHUNK_WORDS, PER))
    return tl.reshape(tl.permute(chunks, (0, 1, 3, 2)), (ROWS, PLACES))


@triton.jit
def split_scale(
    stored: tl.tensor, KIND: tl.constexpr, HAS_ZEROS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the scales and the zero points, in float32."""
    if HAS_ZEROS:
        bits = stored.to(tl.int32, bitcast=True)
        scale, zero = (bits & -256).to(tl.float32, bitcast=True), _as_float(bits & 255) - _UNITS
    else:
        scale, zero = stored, tl.full(stored.shape, 8 if KIND == "int4" else 128, tl.float32)
    return scale, zero


@triton.jit
def _as_float(numbers: tl.tensor) -> tl.tensor:
    """Returns them plus 2^23, at four times the speed of a conversion."""
    return (numbers | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _for_each_word(by_group: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = by_group.shape[0]
    GROUPS: tl.constexpr = by_group.shape[1]
    spread = tl.broadcast_to(by_group[:, :, None], (ROWS, GROUPS, WORDS // GROUPS))
    return tl.reshape(spread, (ROWS, WORDS))


@triton.jit
def _field(
    words: tl.tensor,
    zero: tl.tensor,
    scale: tl.tensor,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the value of one number of each word."""
    if zero.dtype != tl.float32:
        PTX: tl.constexpr = _two_at_a_time(KIND, FIELD, tl.float16 == DTYPE)
        values = tl.inline_asm_elementwise(
            PTX, "=r,r,r,r", [words, zero, scale], zero.dtype, True, 2
        )
    else:
        BITS: tl.constexpr = 16 // per_word(KIND)
        numbers = words.to(tl.int32) >> FIELD * BITS & (1 << BITS) - 1
        values = rounded(centred(numbers, zero, KIND) * scale, DTYPE)
    return values


@triton.constexpr_function
def _two_at_a_time(kind: str, field: int, is_float16: bool) -> str:
    """Returns PTX for `_field` on two words at once. Only its product with the scale is rounded."""
    fma = "fma.rn.f16x2" if is_float16 else "fma.rn.bf16x2"
    if kind == "int4":
        # A number becomes the lowest bits of 1,024 or 128, where the last place is worth one.
        base, one = (0x64006400, 0x3C003C00) if is_float16 else (0x43004300, 0x3F803F80)
        exact = f"""shr.b32 a, $1, {4 * field}; lop3.b32 a, a, 0x000F000F, {base}, 0xEA;
            mov.b32 b, {one}; {fma} a, a, b, $2;"""
    else:
        # The bits of an e4m3, moved to their places, stand for it divided by 2^8 or 2^120.
        shift, bias = (1, 0x5C005C00) if is_float16 else (4, 0x7B807B80)
        exact = f"""shl.b32 a, $1, {8 - 8 * field}; and.b32 b, a, 0x7F007F00; shr.b32 b, b, {shift};
            lop3.b32 a, a, 0x80008000, b, 0xEA; mov.b32 b, {bias}; {fma} a, a, b, zero;"""
    return f"{{ .reg .b32 a, b, zero; mov.b32 zero, 0x80008000; {exact} {fma} $0, a, $3, zero; }}"


@triton.jit
def centred(numbers: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns quantised numbers less their zero points, in float32."""
    if KIND == "fp8":
        # sm_80 has no e4m3. Its bits, moved to their places in a float16, stand for 1/256 of it.
        half = ((numbers & 0x80) << 8 | (numbers & 0x7F) << 7).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        values = _as_float(numbers) - (zeros + _UNITS)
    return values
