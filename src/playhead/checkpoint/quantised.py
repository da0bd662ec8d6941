"""A quantised matrix as any format stores it: small numbers, and a scale for each group of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.tensors import Array, Floats
from playhead.graph.ops import BLOCK_INPUTS, Packing

BITS = {"int4": 4, "int5": 5, "int6": 6, "int8": 8, "fp8": 8, "fp4": 4, "nl4": 4}
HALF_BLOCK = BLOCK_INPUTS // 2

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_CODES = np.arange(256, dtype=np.uint16)
# An e4m3 number's bits, placed in a float16, stand for 1/256 of it.
_E4M3 = (_CODES >> 7 << 15 | (_CODES & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
# The least e8m0, 2^-127, is subnormal, and kernels take it as zero.
_E8M0 = (_CODES.astype(np.uint32) << 23).view(np.float32)
_NL4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]

# The value of each code, for the types that are not plain integers.
CODE_TABLES: dict[str, Floats] = {
    "fp4": np.concatenate([_E2M1, -_E2M1]),
    "nl4": np.array(_NL4, np.float32),  # The levels of GGUF's IQ4_NL and IQ4_XS.
    "fp8": _E4M3,
    "e4m3": _E4M3,
    "e8m0": _E8M0,
}


@dataclass(frozen=True)
class Arrangement:
    """Inputs as the kernels take them: each group's side by side, padded to whole blocks."""

    group: int
    inputs: NDArray[np.int32]  # The input at each place, or -1.
    sources: NDArray[np.intp]  # The stored group behind each run of `group` places.


class Factors(NamedTuple):
    """The second level of scales that are bytes: floats that multiply those of `span` groups."""

    span: int
    scales: Array  # [output, span]
    minimums: Array | None = None

    def taken(self, indices: Array, axis: int) -> "Factors":
        minimums = _taken(self.minimums, indices, axis)
        return Factors(self.span, self.scales.take(indices, axis), minimums)


class Grids(NamedTuple):
    """What a matrix has for each output, and for each group or span of its `Arrangement`."""

    scales: Array
    zeros: Array | None
    minimums: Array | None
    factors: Array | None
    minimum_factors: Array | None


@dataclass(frozen=True)
class Quantised:
    """A quantised matrix, as a description of where its numbers are stored.

    weight[n, k] = (value(number[n, k]) * scales[n, g] + minimums[n, g]) * input_scales[k],
    where g = groups[k].

    Number [n, k] starts at bit `output_bits[n] + input_bits[k]` of the data, which covers every
    format's order without a copy. Its value is in `CODE_TABLES`, or else it is an unsigned integer
    less its zero point.
    """

    dtype: str
    read_data: Callable[[], NDArray[np.uint8]]
    output_bits: NDArray[np.int64]
    input_bits: NDArray[np.int64]
    groups: NDArray[np.int64]
    scales: Array  # [output, group], of `scale_type`.
    zeros: NDArray[np.uint8] | None = None  # None: 0 with minimums, or else the range's middle.
    input_scales: Floats | None = None  # None: ones.
    # Of int5 and int6: `input_bits` finds the lowest four bits, and this the rest.
    high_bits: NDArray[np.int64] | None = None
    minimums: Array | None = None  # Of int4 and int5, held as the scales are.
    scale_type: str = "float"  # Or bytes: "int8", "e4m3" or "e8m0".
    factors: Factors | None = None
    wide_scales: bool = False  # Its scales are held in float32, whether or not float16 would do.

    @cached_property
    def arrangement(self) -> Arrangement:
        return arrange(self.groups, self.dtype)

    @cached_property
    def packing(self) -> Packing:
        floats: Sequence[Array | None] = self.factors[1:] if self.factors else ()
        if self.scale_type == "float":
            floats = self.scales, self.minimums
        wide = self.wide_scales or not all(each is None or _fits_float16(each) for each in floats)
        return Packing(
            self.arrangement.group,
            len(self.arrangement.inputs),
            has_zeros=self.zeros is not None,
            wide_scales=wide,
            has_minimums=self.minimums is not None,
            scale_type=self.scale_type,
            span=self._span(),
        )

    def _span(self) -> int:
        if not self.factors:
            return 0
        places = np.bincount(self.arrangement.sources // self.factors.span) * self.arrangement.group
        return _common_run(places)

    def arranged(self) -> Grids:
        groups, factors = self.arrangement.sources, None
        if self.factors:
            step = self.packing.span // self.packing.group
            factors = self.factors.taken(groups[::step] // self.factors.span, 1)
        in_order = np.array_equal(groups, np.arange(self.scales.shape[1]))
        return Grids(
            self.scales if in_order else self.scales.take(groups, 1),
            _taken(self.zeros, groups, 1),
            _taken(self.minimums, groups, 1),
            factors.scales if factors else None,
            factors.minimums if factors else None,
        )

    def take(self, indices: Sequence[int], axis: int) -> "Quantised":
        """Selects some outputs, or on axis 1 some inputs, with no copy of the numbers."""
        if axis == 0:
            kept = np.asarray(indices)
            factors = self.factors and self.factors.taken(kept, 0)
            part = replace(self, output_bits=self.output_bits[kept], factors=factors)
        else:
            kept, groups = np.unique(self.groups[indices], return_inverse=True)
            factors = self.factors
            if factors:
                _, counts = np.unique(kept // factors.span, return_counts=True)
                span = _common_run(counts)
                if span % 2 and len(counts) > 1:  # A factor must not change within a block.
                    # An outline's scales are zeros, and it must have the real ones' packing.
                    return replace(self.with_float_scales(), wide_scales=True).take(indices, axis)
                factors = factors.taken(kept[::span] // factors.span, 1)._replace(span=span)
            part = replace(
                self,
                input_bits=self.input_bits[indices],
                high_bits=_taken(self.high_bits, np.asarray(indices), 0),
                input_scales=_taken(self.input_scales, np.asarray(indices), 0),
                groups=groups,
                factors=factors,
            )
        return replace(
            part,
            scales=self.scales.take(kept, axis),
            zeros=_taken(self.zeros, kept, axis),
            minimums=_taken(self.minimums, kept, axis),
        )

    def with_float_scales(self) -> "Quantised":
        """Returns the same weights with one level of scales and minimums, in float32."""

        def widened(stored: Array, factors: Array | None) -> Floats:
            table = CODE_TABLES.get(self.scale_type)
            values = stored.astype(np.float32, copy=False) if table is None else table[stored]
            if self.factors is None or factors is None:
                return values
            owners = np.arange(stored.shape[1]) // self.factors.span
            return np.asarray(values * factors[:, owners], np.float32)

        _, of_scales, of_minimums = self.factors or (0, None, None)
        minimums = None if self.minimums is None else widened(self.minimums, of_minimums)
        scales = widened(self.scales, of_scales)
        return replace(self, scales=scales, minimums=minimums, scale_type="float", factors=None)

    def numbers(self) -> NDArray[np.uint8]:
        """Returns [output, input] codes or unsigned integers."""
        data, width = self.read_data(), BITS[self.dtype]

        def field(input_bits: Array, size: int) -> NDArray[np.uint8]:
            bits = self.output_bits[:, None] + input_bits
            return np.asarray(data[bits // 8] >> (bits % 8).astype(np.uint8) & (1 << size) - 1)

        if self.high_bits is None:
            return field(self.input_bits, width)
        return np.asarray(field(self.input_bits, 4) | field(self.high_bits, width - 4) << 4)

    def floats(self) -> Floats:
        plain, numbers = self.with_float_scales(), self.numbers()
        if self.dtype in CODE_TABLES:
            values = CODE_TABLES[self.dtype][numbers]
        elif self.zeros is not None:
            values = numbers.astype(np.float32) - self.zeros[:, self.groups]
        else:
            middle = 1 << BITS[self.dtype] - 1 if self.minimums is None else 0
            values = numbers.astype(np.float32) - middle
        weights = np.ascontiguousarray(values * plain.scales[:, self.groups], np.float32)
        if plain.minimums is not None:
            weights += plain.minimums[:, self.groups]
        return weights if self.input_scales is None else weights * self.input_scales


def arrange(groups: NDArray[np.int64], dtype: str) -> Arrangement:
    sizes = np.bincount(groups)
    # The kernels of these two take a scale for each half of a block.
    in_halves = dtype == "int6" or (dtype == "fp4" and sizes.max() <= HALF_BLOCK)
    unit = 1 if dtype == "fp8" else HALF_BLOCK if in_halves else BLOCK_INPUTS
    padded = -(-sizes // unit) * unit
    if in_halves:
        padded[-1] += padded.sum() % BLOCK_INPUTS
    group = HALF_BLOCK if in_halves else _common_run(padded)
    padding_before = np.cumsum(padded - sizes) - (padded - sizes)
    places = np.arange(len(groups)) + np.repeat(padding_before, sizes)
    inputs = np.full(padded.sum(), -1, np.int32)
    inputs[places] = np.argsort(groups, kind="stable")
    return Arrangement(group, inputs, np.repeat(np.arange(len(sizes)), padded)[::group])


def row_major_bits(outputs: int, inputs: int, width: int, row_bytes: int) -> tuple[Array, Array]:
    return np.arange(outputs) * (8 * row_bytes), np.arange(inputs) * width


def _common_run(sizes: Array) -> int:
    """Returns the longest run into which all the sizes can be cut, but that the last ends short."""
    return int(np.gcd.reduce(sizes[:-1]) or sizes[-1])


def _taken(array: Array | None, indices: Array, axis: int) -> Array | None:
    return None if array is None else array.take(indices, axis)


def _fits_float16(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return values.dtype == np.float16 or np.array_equal(values.astype(np.float16), values)
