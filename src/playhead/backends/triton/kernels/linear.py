"""Linears that the vendor's library cannot do: quantised ones, and those with float32 results.

Weights have the layout of `device/weights.py`. Quantised numbers enter the product exactly, and
their group's scale multiplies its float32 sum.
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
def tiled_linear(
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
    runs = DEPTH // RUN
    first, end = runs * split // splits, runs * (split + 1) // splits
    x += m * INPUTS
    if scales is None:
        total = float_sums(x, m < rows, n, bound(first), bound(end), data, INPUTS, OUTPUTS, RUN)
    else:
        # fmt: off
        total = quantised_sums(x, m < rows, n, 0, bound(first), bound(end), data, scales, zeros,
                               None, None, KIND, INPUTS, OUTPUTS, DEPTH, GROUP, RUN)
        # fmt: on
    if bias is not None:
        total += load_floats(bias + n, n < tl.where(split == 0, OUTPUTS, 0))
    if splits == 1:
        tl.store(out + m * OUT_STRIDE + n, total, (m < rows) & live)
    else:
        tl.store(partials + (m * splits + split) * OUTPUTS + n, total, (m < rows) & live)


@triton.jit
def float_sums(
    x: tl.tensor,
    live_rows: tl.tensor,
    n: tl.tensor,
    first_run: tl.tensor,
    end_run: tl.tensor,
    data: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Multiplies the rows that start at `x` by outputs `n` of an unquantised matrix."""
    total = tl.zeros((x.shape[0], n.shape[1]), tl.float32)
    for run in range(first_run, end_run):
        k = run * RUN + tl.arange(0, RUN)
        inputs = tl.load(x + k[None, :], live_rows & (k[None, :] < INPUTS), other=0.0)
        live = (n < OUTPUTS) & (k[:, None] < INPUTS)
        total = multiply(inputs, tl.load(data + n * INPUTS + k[:, None], live, other=0.0), total)
    return total


@triton.jit
def quantised_sums(
    x: tl.tensor,
    live_rows: tl.tensor,
    n: tl.tensor,
    member: tl.tensor,
    first_run: tl.tensor,
    end_run: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Of the rows that start at `x`, by outputs `n` of one member of a stack."""
    BYTES: tl.constexpr = RUN // 2 if KIND == "int4" else RUN
    i, live = tl.arange(0, BYTES), n < OUTPUTS
    nothing = tl.zeros((x.shape[0], n.shape[1]), tl.float32)
    total = nothing
    for run in range(first_run, end_run):
        byte = ((member * (DEPTH // RUN) + run) * BYTES + i[:, None]).to(tl.int64)
        numbers = tl.load(data + byte * OUTPUTS + n, live, other=0)
        group = (member * (DEPTH // GROUP) + run // (GROUP // RUN)) * OUTPUTS + n
        points, place = load_zeros(zeros, group, live, KIND), run * RUN + i[None, :]
        inputs = _inputs(x, live_rows, place, member, order, input_scales, INPUTS, DEPTH)
        scale = load_floats(scales + group, live)
        if KIND == "int4":
            # Each half is scaled before the sum, or the compiler would chain the two products.
            low = centred(numbers & 15, points, KIND).to(inputs.dtype)
            total += multiply(inputs, low, nothing) * scale
            numbers, place = numbers >> 4, place + BYTES
            inputs = _inputs(x, live_rows, place, member, order, input_scales, INPUTS, DEPTH)
        total += multiply(inputs, centred(numbers, points, KIND).to(inputs.dtype), nothing) * scale
    return total


@triton.jit
def _inputs(
    x: tl.tensor,
    live_rows: tl.tensor,
    place: tl.tensor,
    member: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    INPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Experts arrange their own, since each may have another order."""
    real = place < INPUTS
    if order is not None:
        place = tl.load(order + member * DEPTH + place)
        real = place >= 0
    inputs = tl.load(x + place, live_rows & real, other=0.0)
    if input_scales is not None:
        factors = load_floats(input_scales + member * INPUTS + place, real)
        inputs = (inputs.to(tl.float32) * factors).to(inputs.dtype)
    return inputs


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
