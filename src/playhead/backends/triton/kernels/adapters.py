"""Applies each row's adapter to the outputs of a linear, as `adapters/patch.py` defines it.

Both kernels walk a list of tiles, each some consecutive rows that have one adapter. The third
axis of the grid is the op's module. Ranks are read from the pool, so any mix runs in one launch.
"""

import triton
import triton.language as tl

from playhead.adapters import config
from playhead.backends.triton import tiles as geometry
from playhead.backends.triton.kernels.common import (
    BIAS,
    DOWN,
    FIELDS,
    OUTPUT_SCALE,
    RANK,
    ROW_MAP,
    ROWS,
    SCALE,
    UP,
    bound,
    find_patch,
    load_floats,
    multiply,
    patch_array,
)

_TILE_ROWS = tl.constexpr(geometry.ADAPTER_ROWS)
_MAX_RANK = tl.constexpr(config.MAX_RANK)
_RANKS = tl.constexpr(16)  # At a time: the least that a product can take.


@triton.jit(do_not_specialize=["site", "splits"])
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    splits: tl.tensor,
    INPUTS: tl.constexpr,
    MODULES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """shrunk[row, split, module, :rank] = down . x[row], over one split of the inputs."""
    first_row, count = (
        tl.load(tiles + 2 * tl.program_id(0)),
        tl.load(tiles + 2 * tl.program_id(0) + 1),
    )
    if count == 0:
        return
    split, module = tl.program_id(1), tl.program_id(2)
    adapter, patch = find_patch(pool, adapters, first_row, site + module)
    rank = tl.load(patch + RANK)
    down = patch_array(adapter, tl.load(patch + DOWN), tl.float16)
    m = (first_row + tl.arange(0, _TILE_ROWS)[:, None]).to(tl.int64)
    live = m < first_row + count
    blocks = (INPUTS + BLOCK - 1) // BLOCK
    for first in range(0, bound(rank), _RANKS):
        r = first + tl.arange(0, _RANKS)[None, :]
        total = tl.zeros((_TILE_ROWS, _RANKS), tl.float32)
        for block in range(bound(blocks * split // splits), bound(blocks * (split + 1) // splits)):
            k = block * BLOCK + tl.arange(0, BLOCK)
            inputs = tl.load(x + m * INPUTS + k[None, :], live & (k[None, :] < INPUTS), other=0.0)
            weights = load_floats(
                down + r * INPUTS + k[:, None], (r < rank) & (k[:, None] < INPUTS)
            )
            total = multiply(inputs, weights.to(inputs.dtype), total)
        tl.store(shrunk + ((m * splits + split) * MODULES + module) * _MAX_RANK + r, total, live)


@triton.jit(do_not_specialize=["site", "splits"])
def expand(
    x: tl.tensor,
    shrunk: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    edges: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    splits: tl.tensor,
    INPUTS: tl.constexpr,
    MODULES: tl.constexpr,
    WRITTEN: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`out` holds the base's results up to column `WRITTEN`, and `edges` each module's columns."""
    first_row, count = (
        tl.load(tiles + 2 * tl.program_id(0)),
        tl.load(tiles + 2 * tl.program_id(0) + 1),
    )
    module = tl.program_id(2)
    edge = tl.load(edges + module)
    width = tl.load(edges + module + 1) - edge
    if (count == 0) | (tl.program_id(1) * BLOCK >= width):
        return
    adapter, patch = find_patch(pool, adapters, first_row, site + module)
    if tl.max((tl.load(patch + tl.arange(0, FIELDS)) != 0).to(tl.int32)) == 0:
        return

    m = (first_row + tl.arange(0, _TILE_ROWS)[:, None]).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live_rows, live = m < first_row + count, n < width
    written = live & (edge + n < WRITTEN)
    offsets = tl.zeros((1, BLOCK), tl.float32)
    if bias is not None:
        offsets = load_floats(bias + edge + n, written)
    y = load_floats(out + m * OUT_STRIDE + edge + n, live_rows & written) - offsets

    row_map = tl.load(patch + ROW_MAP)
    if row_map != 0:
        own = tl.load(patch_array(adapter, row_map, tl.int32) + n, live, other=-1)
        if tl.max(own) >= 0:
            rows = patch_array(adapter, tl.load(patch + ROWS), x.dtype.element_ty)
            y = tl.where(own >= 0, _by_own_rows(x, m, live_rows, rows, own, INPUTS, BLOCK), y)

    rank, scale = tl.load(patch + RANK), tl.load(patch + SCALE).to(tl.float32, bitcast=True)
    up = patch_array(adapter, tl.load(patch + UP), tl.float16)
    # In float32, where the scale cannot make them overflow or vanish.
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32"
    for first in range(0, bound(rank), _RANKS):
        r = first + tl.arange(0, _RANKS)
        narrow = tl.zeros((_TILE_ROWS, _RANKS), tl.float32)
        for split in range(bound(splits)):
            at = ((m * splits + split) * MODULES + module) * _MAX_RANK + r[None, :]
            narrow += load_floats(shrunk + at, live_rows)
        weights = load_floats(up + n * rank + r[:, None], live & (r[:, None] < rank))
        y = tl.dot(narrow * scale, weights, y, input_precision=PRECISION)

    output_scale, own_bias = tl.load(patch + OUTPUT_SCALE), tl.load(patch + BIAS)
    if output_scale != 0:
        y *= load_floats(patch_array(adapter, output_scale, tl.float32) + n, live)
    if own_bias != 0:
        offsets = load_floats(patch_array(adapter, own_bias, tl.float32) + n, live)
        if x.dtype.element_ty == tl.float16:  # A bias that masks a token must stay finite.
            offsets = tl.maximum(offsets, -60000.0)
    tl.store(out + m * OUT_STRIDE + edge + n, y + offsets, live_rows & live)


@triton.jit
def _by_own_rows(
    x: tl.tensor,
    m: tl.tensor,
    live_rows: tl.tensor,
    rows: tl.tensor,
    own: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((_TILE_ROWS, BLOCK), tl.float32)
    for first in range(0, INPUTS, 32):
        k = first + tl.arange(0, 32)
        inputs = tl.load(x + m * INPUTS + k[None, :], live_rows & (k[None, :] < INPUTS), other=0.0)
        at = rows + own.to(tl.int64) * INPUTS + k[:, None]
        total = multiply(inputs, tl.load(at, (own >= 0) & (k[:, None] < INPUTS), other=0.0), total)
    return total
