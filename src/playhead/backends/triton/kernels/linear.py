"""Playhead's own linears, and the kernels that ready a quantised one for the vendor's library.

Products are transposed: weights times inputs. A tensor core takes its left operand from registers,
where quantised weights are unpacked, and its right one may be as narrow as a decode step.
"""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import (
    bound,
    has_sm,
    load_floats,
    multiply,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.quantised import (
    CHUNK_WORDS,
    load_values,
    output_factors,
    per_word,
)

_BAND = tl.constexpr(8)  # Tiles of rows that run together, so that their inputs stay in the L2.
_LARGEST_FP8 = tl.constexpr(448.0)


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
    wait_for_inputs()
    row, place = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = place
    if order is not None:
        source = tl.load(order + place, place < DEPTH, other=-1)
    real = (source >= 0) & (source < INPUTS)
    values = load_floats(x + row * INPUTS + source, real)
    if input_scales is not None:
        values *= load_floats(input_scales + source, real)
    tl.store(out + row * DEPTH + place, values, place < DEPTH)


@triton.jit(do_not_specialize=["rows", "splits", "groups"])
def tiled_linear(
    x: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    groups: tl.tensor,
    out_stride: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    RAGGED: tl.constexpr,
    PREFETCH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of a linear.

    With few rows there are too few tiles to fill a device, so the inputs are split as well.
    """
    tile, split = tl.program_id(0), tl.program_id(1)
    across = (outputs + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    band, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = tl.minimum(_BAND, (rows + TILE_ROWS - 1) // TILE_ROWS - band)
    m = (band + within % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)[None, :]
    n = within // height * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    blocks = (depth + TILE_DEPTH - 1) // TILE_DEPTH
    first, end = blocks * split // splits, blocks * (split + 1) // splits
    if PREFETCH and has_sm(90):
        PER: tl.constexpr = per_word(KIND)
        start = (
            data
            + tl.minimum(n, outputs - 1).to(tl.int64) * (depth // PER)
            + first * (TILE_DEPTH // PER)
        )
        size = tl.minimum(PREFETCH, (end - first) * (2 * TILE_DEPTH // PER))
        PTX: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(PTX, "=r,l,r", [start, size], tl.int32, False, 1)
    wait_for_inputs()

    x += m.to(tl.int64) * inputs
    # fmt: off
    total = products(x, m < rows, n, 0, bound(first), bound(end), data, scales, None, None,
                     inputs, outputs, depth, groups, KIND, GROUP, HAS_ZEROS, RAGGED, TILE_DEPTH)
    # fmt: on
    if partials is not None:
        # The last split to arrive adds them all up. Atomic adds would give other bits on each run.
        SIZE: tl.constexpr = TILE_ROWS * TILE_OUTPUTS
        partials += tile * splits * SIZE + tl.arange(0, TILE_OUTPUTS)[:, None]
        partials += tl.arange(0, TILE_ROWS)[None, :] * TILE_OUTPUTS
        tl.store(partials + split * SIZE, total, m < rows)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(arrivals + tile, 0)
        total = tl.zeros_like(total)
        AT_ONCE: tl.constexpr = 4 if SIZE <= 64 * 64 else 1  # Their loads overlap, in registers.
        for some in range(0, bound(splits), AT_ONCE):
            for i in tl.static_range(AT_ONCE):
                live = m < tl.where(some + i < splits, rows, 0)
                total += tl.load(partials + (some + i) * SIZE, live, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += load_floats(bias + n, n < outputs)
    tl.store(out + m.to(tl.int64) * out_stride + n, total, (m < rows) & (n < outputs))


@triton.jit
def products(
    x: tl.tensor,
    live_rows: tl.tensor,
    n: tl.tensor,
    member: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    input_scales: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Returns [output, row]: outputs `n` of one member of a stack, times the rows from `x`.

    `RAGGED` says that the inputs end within a block. Experts bring their own `order`.
    """
    total = tl.zeros((n.shape[0], x.shape[1]), tl.float32)
    n = tl.minimum(n, outputs - 1)
    for block in range(first_block, end_block):
        place, live = block * BLOCK + tl.arange(0, BLOCK), live_rows
        if scales is None:
            at = data + (member * outputs + n).to(tl.int64) * inputs + place[None, :]
            weights = tl.load(at, place[None, :] < inputs, other=0.0) if RAGGED else tl.load(at)
        else:
            # fmt: off
            weights = load_values(data, scales, member, n, block * BLOCK, outputs, depth,
                                  groups, KIND, GROUP, HAS_ZEROS, BLOCK, x.dtype.element_ty)
            # fmt: on
        if order is not None:
            place = tl.load(order + member * depth + place)
            live = live & (place >= 0)[:, None]
        elif RAGGED:
            live = live & (place < inputs)[:, None]
        given = tl.load(x + place[:, None], live, other=0.0)
        if input_scales is not None:
            real = (place >= 0) & (place < inputs)
            factors = load_floats(input_scales + member * inputs + place, real)
            given = (given.to(tl.float32) * factors[:, None]).to(given.dtype)
        total = multiply(weights, given, total)
    if KIND == "nvfp4":
        total *= output_factors(scales, member, n, outputs, groups)
    return total


@triton.jit(do_not_specialize=["groups"])
def unpack(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first_output: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    groups: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Writes a quantised matrix's values as [output, place], from one of its outputs on."""
    first = tl.program_id(0) * TILE_DEPTH
    n = first_output + tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    # fmt: off
    values = load_values(data, scales, 0, tl.minimum(n, outputs - 1), first, outputs, depth,
                         groups, KIND, GROUP, HAS_ZEROS, TILE_DEPTH, out.dtype.element_ty)
    # fmt: on
    if KIND == "nvfp4":
        values *= output_factors(scales, 0, tl.minimum(n, outputs - 1), outputs, groups)
    wait_for_inputs()
    place = first + tl.arange(0, TILE_DEPTH)[None, :]
    tl.store(out + (n - first_output).to(tl.int64) * depth + place, values, n < outputs)


@triton.jit(do_not_specialize=["rows"])
def round_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Rounds a group of some rows to e4m3, in the order of a matrix's bytes.

    `scales` is [group, row]. No scale is shared between rows, since padding may hold NaN.
    """
    wait_for_inputs()
    group, i = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    at, live = row.to(tl.int64) * INPUTS + group * GROUP + i, (row < rows) & (i < GROUP)
    values = load_floats(x + at, live)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-12) / _LARGEST_FP8
    tl.store(scales + group * rows + row, scale, row < rows)
    chunks = tl.reshape(
        values * (1.0 / scale), (BLOCK_ROWS, BLOCK // 2 // CHUNK_WORDS, 2, CHUNK_WORDS)
    )
    by_word = tl.reshape(tl.permute(chunks, (0, 1, 3, 2)), (BLOCK_ROWS, BLOCK))
    tl.store(out + at, by_word.to(out.dtype.element_ty), live)
