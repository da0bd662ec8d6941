"""Linears whose weights are 4-bit or 8-bit integers, or FP8, in the layout of `device/weights.py`.

The small numbers enter the product exactly, and their group's scale multiplies its float32 sum.
"""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import (
    bound,
    centred,
    load_floats,
    load_zeros,
    multiply,
)


@triton.jit
def arrange_inputs(
    x: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = place
    if order is not None:
        source = tl.load(order + place, place < DEPTH, other=-1)
    real = (source >= 0) & (source < INPUTS)
    values = load_floats(x + row * INPUTS + source, real)
    if input_scales is not None:
        values *= load_floats(input_scales + source, real)
    tl.store(out + row * DEPTH + place, values, place < DEPTH)


@triton.jit(do_not_specialize=["rows", "splits"])
def quantised_linear(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
) -> None:
    """With few rows there are too few tiles to fill a device, so the inputs are split as well."""
    m = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    n = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    split, live = tl.program_id(2), n < OUTPUTS
    BYTES: tl.constexpr = RUN // 2 if KIND == "int4" else RUN
    i = tl.arange(0, BYTES)
    nothing = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    total = nothing
    runs = DEPTH // RUN
    for run in range(bound(runs * split // splits), bound(runs * (split + 1) // splits)):
        at = data + (run * BYTES + i[:, None]).to(tl.int64) * OUTPUTS + n
        numbers = tl.load(at, live, other=0)
        group = run // (GROUP // RUN) * OUTPUTS + n
        points = load_zeros(zeros, group, live, KIND)
        k = run * RUN + i[None, :]
        inputs = tl.load(x + m * INPUTS + k, (m < rows) & (k < INPUTS), other=0.0)
        if KIND == "int4":
            sums = multiply(inputs, centred(numbers & 15, points, KIND).to(inputs.dtype), nothing)
            k += BYTES
            inputs = tl.load(x + m * INPUTS + k, (m < rows) & (k < INPUTS), other=0.0)
            sums = multiply(inputs, centred(numbers >> 4, points, KIND).to(inputs.dtype), sums)
        else:
            sums = multiply(inputs, centred(numbers, points, KIND).to(inputs.dtype), nothing)
        total += sums * load_floats(scales + group, live)

    if bias is not None:
        total += load_floats(bias + n, n < tl.where(split == 0, OUTPUTS, 0))
    if splits == 1:
        tl.store(out + m * OUT_STRIDE + n, total, (m < rows) & live)
    else:
        tl.store(partials + (m * splits + split) * OUTPUTS + n, total, (m < rows) & live)


@triton.jit(do_not_specialize=["splits"])
def sum_splits(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """In a fixed order, where atomic adds would give other bits on every run."""
    row, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    split = tl.arange(0, MOST_SPLITS)[:, None]
    at = partials + (row * splits + split) * OUTPUTS + n[None, :]
    parts = load_floats(at, (split < splits) & (n[None, :] < OUTPUTS))
    tl.store(out + row * OUT_STRIDE + n, tl.sum(parts, 0), n < OUTPUTS)
