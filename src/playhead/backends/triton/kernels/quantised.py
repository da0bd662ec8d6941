"""From the words of a quantised matrix, as `device/weights.py` lays them out, to its values."""

import triton
import triton.language as tl

from playhead.backends.device import sizes
from playhead.backends.triton.kernels.common import has_sm, rounded

CHUNK_WORDS = tl.constexpr(sizes.CHUNK_WORDS)
_UNITS = tl.constexpr(2.0**23)  # The float32 whose last place is worth one.


@triton.constexpr_function
def per_word(kind: str) -> int:
    return 1 if kind == "floats" else 16 // sizes.KIND_BITS[kind]


@triton.constexpr_function
def _is_fp4(kind: str) -> bool:
    return kind in sizes.FP4_KINDS


@triton.constexpr_function
def is_affine(kind: str) -> bool:
    return kind in sizes.AFFINE_KINDS


@triton.constexpr_function
def _sharing(group: int, places: int, per: int) -> int:
    """Returns the longest run of a block's places that always has one scale, or else a chunk."""
    return max(min(group & -group, places), per * sizes.CHUNK_WORDS)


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

    NVFP4's are still to be multiplied by `output_factors`.

    Triton makes the values in the very registers that multiply them, but only while they follow
    from loads and constants alone, through views and elementwise steps.
    """
    PER: tl.constexpr = per_word(KIND)
    ROWS: tl.constexpr = n.shape[0]
    WORDS: tl.constexpr = PLACES // PER
    row = data + (member * outputs + n).to(tl.int64) * (depth // 128) * (128 // PER)
    words = tl.load(row + first // PLACES * WORDS + tl.arange(0, WORDS)[None, :])

    SHARING: tl.constexpr = _sharing(GROUP, PLACES, PER)
    group = (first + SHARING * tl.arange(0, PLACES // SHARING)[None, :]) // GROUP
    scale, zero, other = group_terms(scales, member, n, group, outputs, groups, KIND, HAS_ZEROS)
    if has_sm(80) and (PER == 4 or KIND == "fp8") and tl.float32 != DTYPE:
        zero = (-zero - (1024.0 if tl.float16 == DTYPE else 128.0)).to(DTYPE)
        scale, other = scale.to(DTYPE), other.to(DTYPE)
    zero, scale = _for_each_word(zero, WORDS), _for_each_word(scale, WORDS)
    other = _for_each_word(other, WORDS)
    if PER == 4:
        later = other if GROUP < SHARING else scale  # The upper fields are another group of 16.
        values = tl.join(
            tl.join(
                _field(words, zero, scale, other, 0, KIND, DTYPE),
                _field(words, zero, later, other, 2, KIND, DTYPE),
            ),
            tl.join(
                _field(words, zero, scale, other, 1, KIND, DTYPE),
                _field(words, zero, later, other, 3, KIND, DTYPE),
            ),
        )
    else:
        values = tl.join(
            _field(words, zero, scale, other, 0, KIND, DTYPE),
            _field(words, zero, scale, other, 1, KIND, DTYPE),
        )
    chunks = tl.reshape(values, (ROWS, WORDS // CHUNK_WORDS, CHUNK_WORDS, PER))
    return tl.reshape(tl.permute(chunks, (0, 1, 3, 2)), (ROWS, PLACES))


@triton.jit
def group_terms(
    scales: tl.tensor,
    member: tl.tensor,
    n: tl.tensor,
    group: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads the scales of some groups of outputs `n`, their zero points and one more float32.

    For the affine kinds that is the value at the zero point, which keeps a 16-bit product small.
    For the FP4 kinds it is the scale of the next group, if this one's number is even.
    """
    MIDDLE: tl.constexpr = 8 if per_word(KIND) == 4 else 128
    if _is_fp4(KIND):
        rows = groups // 4 + (1 if KIND == "nvfp4" else 0)
        at = scales + (member * rows + tl.minimum(group // 4, groups // 4 - 1)) * outputs + n
        codes = tl.load(at).to(tl.int32, bitcast=True) >> (group % 4 * 8).to(tl.int32)
        scale, other = _from_byte(codes & 255, KIND), _from_byte(codes >> 8 & 255, KIND)
    elif is_affine(KIND):
        at = scales + (member * groups + tl.minimum(group, groups - 1)) * 2 * outputs + n
        scale = tl.load(at)
        other = tl.load(at + outputs) + MIDDLE * scale
    else:
        scale = tl.load(scales + (member * groups + tl.minimum(group, groups - 1)) * outputs + n)
        other = scale
    if HAS_ZEROS:
        bits = scale.to(tl.int32, bitcast=True)
        scale, zero = (bits & -256).to(tl.float32, bitcast=True), _as_float(bits & 255) - _UNITS
    else:
        zero = tl.full(scale.shape, MIDDLE, tl.float32)
    return scale, zero, other


@triton.jit
def output_factors(
    scales: tl.tensor, member: tl.tensor, n: tl.tensor, outputs: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """Loads NVFP4's factors. They come last, since a code times its scale is exact in 16 bits."""
    return tl.load(scales + (member * (groups // 4 + 1) + groups // 4) * outputs + n)


@triton.jit
def _from_byte(codes: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "mxfp4":
        scales = (codes << 23).to(tl.float32, bitcast=True)
    else:
        scales = centred(codes, None, "fp8")
    return scales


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
    offset: tl.tensor,
    FIELD: tl.constexpr,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Returns the value of one number of each word. Only the affine kinds add `offset`."""
    if zero.dtype != tl.float32:
        PTX: tl.constexpr = _two_at_a_time(KIND, FIELD, tl.float16 == DTYPE)
        if is_affine(KIND):
            values = tl.inline_asm_elementwise(
                PTX, "=r,r,r,r,r", [words, zero, scale, offset], zero.dtype, True, 2
            )
        else:
            values = tl.inline_asm_elementwise(
                PTX, "=r,r,r,r", [words, zero, scale], zero.dtype, True, 2
            )
    else:
        BITS: tl.constexpr = 16 // per_word(KIND)
        numbers = words.to(tl.int32) >> FIELD * BITS & (1 << BITS) - 1
        values = centred(numbers, zero, KIND) * scale
        values = rounded(values + offset if is_affine(KIND) else values, DTYPE)
    return values


@triton.constexpr_function
def _two_at_a_time(kind: str, field: int, is_float16: bool) -> str:
    """Returns PTX for `_field` on two words at once. Only its product with the scale is rounded."""
    fma = "fma.rn.f16x2" if is_float16 else "fma.rn.bf16x2"
    if kind in ("int4", "affine4"):
        # A number becomes the lowest bits of 1,024 or 128, where the last place is worth one.
        base, one = (0x64006400, 0x3C003C00) if is_float16 else (0x43004300, 0x3F803F80)
        exact = f"""shr.b32 a, $1, {4 * field}; lop3.b32 a, a, 0x000F000F, {base}, 0xEA;
            mov.b32 b, {one}; {fma} a, a, b, $2;"""
    else:
        # A small float's bits, moved to their places, stand for it divided by a power of two: an
        # e4m3's by 2^8 or 2^120, and an e2m1's by 2^14 or 2^126.
        bits, exponent = (8, 4) if kind == "fp8" else (4, 2)
        shift = (5 if is_float16 else 8) - exponent
        largest, mantissa = (15, 10) if is_float16 else (127, 7)
        bias = 0x10001 * (2 * largest + 1 - (1 << exponent - 1) << mantissa)
        magnitudes = 0x10001 * (0x8000 - (1 << 16 - bits))
        exact = f"""shl.b32 a, $1, {16 - bits - bits * field}; and.b32 b, a, {magnitudes};
            shr.b32 b, b, {shift}; lop3.b32 a, a, 0x80008000, b, 0xEA;
            mov.b32 b, {bias}; {fma} a, a, b, zero;"""
    last = f"{fma} $0, a, $3, {'$4' if kind == 'affine4' else 'zero'};"
    return f"{{ .reg .b32 a, b, zero; mov.b32 zero, 0x80008000; {exact} {last} }}"


@triton.jit
def centred(numbers: tl.tensor, zeros: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Returns quantised numbers less their zero points, in float32."""
    if KIND == "fp8":
        # sm_80 has no e4m3. Its bits, moved to their places in a float16, stand for 1/256 of it.
        half = ((numbers & 0x80) << 8 | (numbers & 0x7F) << 7).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    elif _is_fp4(KIND):
        half = ((numbers & 8) << 12 | (numbers & 7) << 9).to(tl.uint16)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    else:
        values = _as_float(numbers) - (zeros + _UNITS)
    return values
