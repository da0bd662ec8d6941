"""A quantised matrix as any format stores it: small numbers, and a scale for each group of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.tensors import Array, Floats
from playhead.graph.ops import BLOCK_INPUTS, Packing

BITS = {"int4": 4, "int8": 8, "fp8": 8}


@dataclass(frozen=True)
class Arrangement:
    """Inputs as the kernels take them: each group's side by side, padded to whole blocks."""

    group: int
    inputs: NDArray[np.int32]  # The input at each place, or -1.
    sources: NDArray[np.intp]  # The stored group behind each run of `group` places.


@dataclass(frozen=True)
class Quantised:
    """A quantised matrix, as a description of where its numbers are stored.

    weight[n, k] = (number[n, k] - zeros[n, groups[k]]) * scales[n, groups[k]] * input_scales[k]

    Number [n, k] starts at bit `output_bits[n] + input_bits[k]` of the data, which covers every
    format's order without a copy. Integers are unsigned.
    """

    dtype: str
    read_data: Callable[[], NDArray[np.uint8]]
    output_bits: NDArray[np.int64]
    input_bits: NDArray[np.int64]
    groups: NDArray[np.int64]
    scales: Floats
    zeros: NDArray[np.uint8] | None = None  # None: the middle of an integer's range.
    input_scales: Floats | None = None  # None: ones.

    @cached_property
    def arrangement(self) -> Arrangement:
        return arrange(self.groups, self.dtype)

    @property
    def packing(self) -> Packing:
        with np.errstate(over="ignore"):
            narrow = np.array_equal(self.scales.astype(np.float16), self.scales)
        group, depth = self.arrangement.group, len(self.arrangement.inputs)
        return Packing(group, depth, has_zeros=self.zeros is not None, wide_scales=not narrow)

    def take(self, indices: Sequence[int], axis: int) -> "Quantised":
        """Selects some outputs, or on axis 1 some inputs, with no copy of the numbers."""
        if axis == 0:
            part, kept = replace(self, output_bits=self.output_bits[indices]), np.asarray(indices)
        else:
            kept, groups = np.unique(self.groups[indices], return_inverse=True)
            scales = None if self.input_scales is None else self.input_scales[indices]
            part = replace(
                self, input_bits=self.input_bits[indices], groups=groups, input_scales=scales
            )
        zeros = None if self.zeros is None else self.zeros.take(kept, axis)
        return replace(part, scales=self.scales.take(kept, axis), zeros=zeros)

    def floats(self) -> Floats:
        width, bits = BITS[self.dtype], self.output_bits[:, None] + self.input_bits
        numbers = self.read_data()[bits // 8] >> (bits % 8).astype(np.uint8) & (1 << width) - 1
        if self.dtype == "fp8":
            values = _fp8_values()[numbers]
        else:
            zeros = 1 << width - 1 if self.zeros is None else self.zeros[:, self.groups]
            values = numbers.astype(np.float32) - zeros
        weights = np.ascontiguousarray(values * self.scales[:, self.groups], np.float32)
        return weights if self.input_scales is None else weights * self.input_scales


def arrange(groups: NDArray[np.int64], dtype: str) -> Arrangement:
    sizes = np.bincount(groups)
    padded = sizes if dtype == "fp8" else -(-sizes // BLOCK_INPUTS) * BLOCK_INPUTS
    # The last group may be short. Others of unequal size are cut into equal runs.
    group = int(np.gcd.reduce(padded[:-1]) or padded[-1])
    padding_before = np.cumsum(padded - sizes) - (padded - sizes)
    places = np.arange(len(groups)) + np.repeat(padding_before, sizes)
    inputs = np.full(padded.sum(), -1, np.int32)
    inputs[places] = np.argsort(groups, kind="stable")
    return Arrangement(group, inputs, np.repeat(np.arange(len(sizes)), padded)[::group])


def row_major_bits(outputs: int, inputs: int, width: int, row_bytes: int) -> tuple[Array, Array]:
    return np.arange(outputs) * (8 * row_bytes), np.arange(inputs) * width


def _fp8_values() -> Array:
    """Lists each e4m3 code's value. Its bits, placed in a float16, stand for 1/256 of that."""
    codes = np.arange(256, dtype=np.uint16)
    return (codes >> 7 << 15 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
