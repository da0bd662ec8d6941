"""GGML's block types, each described as a `Quantised`, so that its numbers are packed unchanged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.gguf.header import BlockType
from playhead.checkpoint.quantised import Factors, Quantised
from playhead.checkpoint.tensors import Array

Blocks = NDArray[np.uint8]  # [row, block, byte]


class _Field(NamedTuple):
    """Where a block has `width` bits of each of its numbers.

    `run` consecutive numbers take the lowest bits of as many bytes, the next run the bits above
    those, and so on until the bytes are full.
    """

    start: int
    run: int
    width: int

    def bits(self, count: int) -> NDArray[np.int64]:
        runs, place = np.divmod(np.arange(count), self.run)
        full, level = np.divmod(runs, 8 // self.width)
        return np.asarray(8 * (self.start + full * self.run + place) + level * self.width)

    def read(self, blocks: Blocks, count: int) -> Blocks:
        bits = self.bits(count)
        shifted = blocks.take(bits // 8, axis=-1) >> (bits % 8).astype(np.uint8)
        return np.asarray(shifted & (1 << self.width) - 1)


class _Scales(NamedTuple):
    """A tensor's scales, each as [row, block, some]."""

    scales: Array
    minimums: Array | None = None
    scale_factors: Array | None = None
    minimum_factors: Array | None = None


@dataclass(frozen=True)
class _Layout:
    """One block type."""

    dtype: str
    scales: Callable[[Blocks], _Scales]
    low: _Field
    high: _Field | None = None
    scale_type: str = "float"
    # For a type whose numbers the kernels lack: makes a byte of each, in which the fields then lie.
    spread: Callable[[Blocks], Blocks] | None = None


def _half(blocks: Blocks, start: int) -> Array:
    return blocks[..., start : start + 2].view(np.float16).copy()


def _symmetric(blocks: Blocks) -> _Scales:
    return _Scales(_half(blocks, 0))


def _with_minimum(blocks: Blocks) -> _Scales:
    return _Scales(_half(blocks, 0), _half(blocks, 2))


def _q2_k(blocks: Blocks) -> _Scales:
    both = _Field(0, 16, 4).read(blocks, 32).view(np.int8)
    return _Scales(both[..., :16], both[..., 16:], _half(blocks, 80), -_half(blocks, 82))


def _q3_k(blocks: Blocks) -> _Scales:
    scales = _Field(96, 8, 4).read(blocks, 16) | _Field(104, 4, 2).read(blocks, 16) << 4
    return _Scales(scales.astype(np.int8) - 32, scale_factors=_half(blocks, 108))


def _q4_k(blocks: Blocks) -> _Scales:
    """Reads eight scales and eight minimums of 6 bits. Of each, the last four are in two pieces."""

    def eight(own: Array, nibbles: Array) -> Array:
        return np.concatenate([own & 63, nibbles | own >> 6 << 4], -1).view(np.int8)

    scales = eight(blocks[..., 4:8], blocks[..., 12:16] & 15)
    minimums = eight(blocks[..., 8:12], blocks[..., 12:16] >> 4)
    return _Scales(scales, minimums, _half(blocks, 0), -_half(blocks, 2))


def _q6_k(blocks: Blocks) -> _Scales:
    return _Scales(blocks[..., 192:208].astype(np.int8), scale_factors=_half(blocks, 208))


def _iq4_xs(blocks: Blocks) -> _Scales:
    scales = _Field(4, 1, 4).read(blocks, 8) | _Field(2, 1, 2).read(blocks, 8) << 4
    return _Scales(scales.astype(np.int8) - 32, scale_factors=_half(blocks, 0))


def _mxfp4(blocks: Blocks) -> _Scales:
    return _Scales(blocks[..., :1].copy())


def _nvfp4(blocks: Blocks) -> _Scales:
    codes = blocks[..., :4] & 0x7F
    return _Scales(codes * (codes != 0x7F))  # GGML reads the code of NaN as zero.


def _q2_k_numbers(blocks: Blocks) -> Blocks:
    return _Field(16, 32, 2).read(blocks, 256)


def _q3_k_numbers(blocks: Blocks) -> Blocks:
    numbers = _Field(32, 32, 2).read(blocks, 256) | _Field(0, 32, 1).read(blocks, 256) << 2
    return np.asarray(numbers + (32 - 4), np.uint8)


def _q8_0_numbers(blocks: Blocks) -> Blocks:
    return np.asarray(blocks[..., 2:] ^ 0x80, np.uint8)


_BYTES = _Field(0, 1, 8)
_LAYOUTS = {
    "Q4_0": _Layout("int4", _symmetric, _Field(2, 16, 4)),
    "Q4_1": _Layout("int4", _with_minimum, _Field(4, 16, 4)),
    "Q5_0": _Layout("int5", _symmetric, _Field(6, 16, 4), _Field(2, 1, 1)),
    "Q5_1": _Layout("int5", _with_minimum, _Field(8, 16, 4), _Field(4, 1, 1)),
    "Q8_0": _Layout("int8", _symmetric, _BYTES, spread=_q8_0_numbers),
    "Q2_K": _Layout("int4", _q2_k, _BYTES, scale_type="int8", spread=_q2_k_numbers),
    "Q3_K": _Layout("int6", _q3_k, _BYTES, scale_type="int8", spread=_q3_k_numbers),
    "Q4_K": _Layout("int4", _q4_k, _Field(16, 32, 4), scale_type="int8"),
    "Q5_K": _Layout("int5", _q4_k, _Field(48, 32, 4), _Field(16, 32, 1), "int8"),
    "Q6_K": _Layout("int6", _q6_k, _Field(0, 64, 4), _Field(128, 32, 2), "int8"),
    "IQ4_NL": _Layout("nl4", _symmetric, _Field(2, 16, 4)),
    "IQ4_XS": _Layout("nl4", _iq4_xs, _Field(8, 16, 4), scale_type="int8"),
    "MXFP4": _Layout("fp4", _mxfp4, _Field(1, 16, 4), scale_type="e8m0"),
    "NVFP4": _Layout("fp4", _nvfp4, _Field(4, 8, 4), scale_type="e4m3"),
}
PACKED = _LAYOUTS.keys()
# The bits that a weight takes in the two types that are packed wider than they are stored.
WIDENED_BITS = {"Q2_K": 9.125, "Q3_K": 6.5625}


def describe(
    kind: BlockType, shape: tuple[int, ...], read: Callable[[], Blocks] | None
) -> Quantised:
    """Describes a matrix of blocks. With nothing to `read`, only the result's packing is of use."""
    layout, (outputs, inputs) = _LAYOUTS[kind.name], shape
    count = inputs // kind.numbers
    blocks = read() if read else np.zeros((1, count, kind.size), np.uint8)
    own, minimums, of_scales, of_minimums = layout.scales(blocks)
    per_block = own.shape[-1]

    def by_row(grid: Array) -> Array:
        rows = grid.reshape(len(grid), -1)
        return rows if read else np.broadcast_to(rows, (outputs, rows.shape[1]))

    def optional(grid: Array | None) -> Array | None:
        return None if grid is None else by_row(grid)

    def read_data() -> NDArray[np.uint8]:
        return (layout.spread(blocks) if layout.spread else blocks).reshape(-1)

    block_bits = 8 * (kind.numbers if layout.spread else kind.size)

    def bits(field: _Field) -> NDArray[np.int64]:
        return (np.arange(count)[:, None] * block_bits + field.bits(kind.numbers)).reshape(-1)

    low = bits(layout.low)
    high = bits(layout.high) if layout.high else low + 4 if layout.dtype == "int6" else None
    factors = None
    if of_scales is not None:
        factors = Factors(per_block, by_row(of_scales), optional(of_minimums))
    return Quantised(
        layout.dtype,
        read_data,
        np.arange(outputs) * (count * block_bits),
        low,
        np.arange(inputs) // (kind.numbers // per_block),
        by_row(own),
        high_bits=high,
        minimums=optional(minimums),
        scale_type=layout.scale_type,
        factors=factors,
    )


def has_finite_scales(matrix: Quantised) -> bool:
    if matrix.scale_type == "e8m0":
        return bool(matrix.scales.max() < 0xFF)
    grids = (matrix.scales, matrix.minimums, *(matrix.factors[1:] if matrix.factors else ()))
    halves = (grid for grid in grids if grid is not None and grid.dtype == np.float16)
    return all((grid.view(np.uint16) & 0x7FFF).max() < 0x7C00 for grid in halves)
