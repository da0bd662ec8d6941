"""Routing, and `Grouped`: a row's chosen experts, or one matrix for each of its heads.

An item is one row's use of one matrix: number row * USES + use. `list_items` sorts them by expert
on the device, so a fixed grid reads only the experts in use and the host never learns which.
"""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import (
    BIAS,
    DOWN,
    OUTPUT_SCALE,
    RANK,
    ROW_MAP,
    ROWS,
    SCALE,
    UP,
    bound,
    find_patch,
    largest,
    load_floats,
    patch_array,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.elementwise import softplus
from playhead.backends.triton.kernels.linear import products
from playhead.graph import ops

_ID_BASE = tl.constexpr(ops.ID_BASE)
_TAKEN = tl.constexpr(-float("inf"))
_BARRED = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["context"])
def route(
    logits: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    table: tl.tensor,
    history: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    context: tl.tensor,
    VOCAB: tl.constexpr,
    EXPERTS: tl.constexpr,
    USES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    NORMALISES: tl.constexpr,
    FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    live = expert < EXPERTS
    values = tl.where(live, load_floats(logits + row * EXPERTS + expert, live), _TAKEN)
    if SOFTPLUS:
        scores = tl.sqrt(softplus(values))
    elif SIGMOID:
        scores = 1.0 / (1.0 + tl.exp(-values))
    else:
        odds = tl.exp(values - tl.max(values))
        scores = odds / tl.sum(odds)
    merits = scores
    if bias is not None:
        merits += load_floats(bias + expert, live)
    # A NaN still reaches the weights, but cannot upset the choice.
    merits = tl.where(live, tl.where(merits > _BARRED, merits, _BARRED), _TAKEN)

    if KEPT_GROUPS < GROUPS:
        group, totals = expert // (EXPERTS // GROUPS), tl.full((BLOCK,), _TAKEN, tl.float32)
        for each in range(GROUPS):
            own = tl.where(group == each, merits, _TAKEN)
            total, leader = largest(own, expert)
            if SIGMOID and EXPERTS > GROUPS:
                total += tl.maximum(tl.max(tl.where(expert == leader, _TAKEN, own)), _BARRED)
            totals = tl.where(group == each, total, totals)
        for _ in range(KEPT_GROUPS):
            totals = tl.where(group == largest(totals, group)[1], _TAKEN, totals)
        merits = tl.where(totals == _TAKEN, merits, _BARRED)

    if table is not None:
        seat = tl.load(token_seats + row).to(tl.int64)
        token = tl.load(history + seat * context + tl.load(token_positions + row))
        listed = table + tl.minimum(token, VOCAB - 1) * USES
        for i in tl.static_range(USES):
            merits = tl.where(expert == tl.load(listed + i).to(tl.int32), _TAKEN, merits)
    else:
        for _ in range(USES):
            merits = tl.where(expert == largest(merits, expert)[1], _TAKEN, merits)
    chosen = live & (merits == _TAKEN)
    use = tl.cumsum(chosen.to(tl.int32), 0) - 1
    if NORMALISES:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= load_floats(scales + expert, live)
    tl.store(weights + row * USES + use, scores * FACTOR, chosen)
    tl.store(ids + row * 2 * USES + use, (expert % _ID_BASE).to(tl.float32), chosen)
    tl.store(ids + row * 2 * USES + USES + use, (expert // _ID_BASE).to(tl.float32), chosen)


@triton.jit
def _expert_of(ids: tl.tensor, item: tl.tensor, live: tl.tensor, USES: tl.constexpr) -> tl.tensor:
    digits = ids + item // USES * 2 * USES + item % USES
    return (load_floats(digits, live) + _ID_BASE * load_floats(digits + USES, live)).to(tl.int32)


@triton.jit(do_not_specialize=["room"])
def list_items(
    ids: tl.tensor,
    live_rows: tl.tensor,
    totals: tl.tensor,
    listed: tl.tensor,
    room: tl.tensor,
    USES: tl.constexpr,
    PART: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's items. Padding is left out, and a row uses an expert at most once."""
    wait_for_inputs()
    expert, items = tl.program_id(0), tl.load(live_rows + PART) * USES
    total = tl.zeros((), tl.int32)
    for first in range(0, bound(items), BLOCK):
        item = first + tl.arange(0, BLOCK)
        own = (item < items) & (_expert_of(ids, item, item < items, USES) == expert)
        tl.store(listed + expert * room + total + tl.cumsum(own.to(tl.int32), 0) - 1, item, own)
        total += tl.sum(own.to(tl.int32))
    tl.store(totals + expert, total)


@triton.jit(do_not_specialize=["rows", "room", "first", "groups"])
def grouped_linear(
    x: tl.tensor,
    out: tl.tensor,
    biases: tl.tensor,
    totals: tl.tensor,
    listed: tl.tensor,
    room: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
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
    MATRICES: tl.constexpr,
    USES: tl.constexpr,
    SHARES_INPUT: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Programs that run together have the same items and expert, so those stay in the L2."""
    wait_for_inputs()
    across = (outputs + TILE_OUTPUTS - 1) // TILE_OUTPUTS
    tile, i = tl.program_id(0) // across, tl.arange(0, TILE_ROWS)[None, :]
    if totals is None:
        matrix, i = tile % MATRICES, tile // MATRICES * TILE_ROWS + i
        item, live_rows = i * USES + matrix, i < rows
    else:
        totals += first
        each = tl.arange(0, BLOCK_MATRICES)
        tiles = (tl.load(totals + each, each < MATRICES, other=0) + TILE_ROWS - 1) // TILE_ROWS
        if tile >= tl.sum(tiles):
            return
        before = tl.cumsum(tiles, 0) <= tile
        matrix = tl.sum(before.to(tl.int32))
        i += (tile - tl.sum(tl.where(before, tiles, 0))) * TILE_ROWS
        live_rows = i < tl.load(totals + matrix)
        item = tl.load(listed + (first + matrix) * room + i, live_rows, other=0)

    item = item.to(tl.int64)
    x += (item // USES if SHARES_INPUT else item) * inputs
    n = tl.program_id(0) % across * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[:, None]
    blocks = (depth + TILE_DEPTH - 1) // TILE_DEPTH
    # fmt: off
    total = products(x, live_rows, n, matrix, 0, bound(blocks), data, scales, order, input_scales,
                     inputs, outputs, depth, groups, KIND, GROUP, HAS_ZEROS, RAGGED, TILE_DEPTH)
    # fmt: on
    if biases is not None:
        total += load_floats(biases + matrix * outputs + n, n < outputs)
    tl.store(out + item * outputs + n, total, live_rows & (n < outputs))


@triton.jit(do_not_specialize=["first", "held"])
def clear_item(
    out: tl.tensor,
    ids: tl.tensor,
    first: tl.tensor,
    held: tl.tensor,
    USES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes zeros for one item, if another rank holds its expert."""
    wait_for_inputs()
    item = tl.program_id(0).to(tl.int64)
    matrix = _expert_of(ids, item, item >= 0, USES) - first
    if (matrix < 0) | (matrix >= held):
        for start in range(0, OUTPUTS, BLOCK):
            n = start + tl.arange(0, BLOCK)
            tl.store(out + item * OUTPUTS + n, tl.zeros((BLOCK,), tl.float32), n < OUTPUTS)


@triton.jit(do_not_specialize=["site", "first_held", "held"])
def patch_item(
    x: tl.tensor,
    out: tl.tensor,
    ids: tl.tensor,
    biases: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    first_held: tl.tensor,
    held: tl.tensor,
    USES: tl.constexpr,
    SHARES_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies an adapter to one item. Few items share both their expert and their adapter."""
    wait_for_inputs()
    item = tl.program_id(0).to(tl.int64)
    if tl.load(adapters + item // USES) == 0:
        return
    matrix = (item % USES).to(tl.int32)
    if ids is not None:
        matrix = _expert_of(ids, item, item >= 0, USES) - first_held
    if (matrix < 0) | (matrix >= held):
        return
    adapter, patch = find_patch(pool, adapters, item // USES, site + matrix)
    rank, own_rows = tl.load(patch + RANK), tl.load(patch + ROWS)
    output_scale, bias = tl.load(patch + OUTPUT_SCALE), tl.load(patch + BIAS)
    if (rank | own_rows | output_scale | bias) == 0:
        return
    inputs = x + (item // USES if SHARES_INPUT else item) * INPUTS

    r = tl.arange(0, 16)
    narrow = tl.zeros((16, 16), tl.float32)  # Up to the largest rank, 16 to a row.
    down = patch_array(adapter, tl.load(patch + DOWN), tl.float16)
    for first in range(0, bound(rank), 16):
        some = _dots(inputs, down, first + r, first + r < rank, INPUTS, BLOCK)
        narrow = tl.where(r[:, None] == first // 16, some[None, :], narrow)
    narrow *= tl.load(patch + SCALE).to(tl.float32, bitcast=True)

    up = patch_array(adapter, tl.load(patch + UP), tl.float16)
    for start in range(0, OUTPUTS, BLOCK):
        n = start + tl.arange(0, BLOCK)
        live = n < OUTPUTS
        y = load_floats(out + item * OUTPUTS + n, live)
        offsets = tl.zeros((BLOCK,), tl.float32)
        if biases is not None:
            offsets = load_floats(biases + matrix * OUTPUTS + n, live)
            y -= offsets
        if own_rows != 0:
            row_map = patch_array(adapter, tl.load(patch + ROW_MAP), tl.int32)
            own, rows = (
                tl.load(row_map + n, live, other=-1),
                patch_array(adapter, own_rows, x.dtype.element_ty),
            )
            y = tl.where(own >= 0, _dots(inputs, rows, own, own >= 0, INPUTS, 32), y)
        for first in range(0, bound(rank), 16):
            ranks = first + r[None, :]
            weights = load_floats(up + n[:, None] * rank + ranks, live[:, None] & (ranks < rank))
            factors = tl.sum(tl.where(r[:, None] == first // 16, narrow, 0.0), 0)
            y += tl.sum(weights * factors[None, :], 1)
        if output_scale != 0:
            y *= load_floats(patch_array(adapter, output_scale, tl.float32) + n, live)
        if bias != 0:
            offsets = load_floats(patch_array(adapter, bias, tl.float32) + n, live)
        tl.debug_barrier()  # In place, and several threads may read each output.
        tl.store(out + item * OUTPUTS + n, y + offsets, live)


@triton.jit
def _dots(
    inputs: tl.tensor,
    matrix: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    products = tl.zeros((rows.shape[0], BLOCK), tl.float32)
    for first in range(0, INPUTS, BLOCK):
        k = first + tl.arange(0, BLOCK)[None, :]
        weights = load_floats(matrix + rows[:, None] * INPUTS + k, live[:, None] & (k < INPUTS))
        products += weights * load_floats(inputs + k, k < INPUTS)
    return tl.sum(products, 1)


@triton.jit
def combine(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    USES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for use in range(USES):
        part = load_floats(x + (row * USES + use) * WIDTH + column, column < WIDTH)
        total += part * tl.load(weights + row * USES + use).to(tl.float32)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
