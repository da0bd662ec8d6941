"""Applies each row's adapter to the outputs of a linear, as `adapters/patch.py` defines it.

Both kernels walk a list of tiles, each some consecutive rows that have one adapter. The grid also
runs over the op's modules. Ranks are read from the pool, so any mix runs in one launch.
"""

import triton
import triton.language as tl

from playhead.adapters import config
from playhead.backends.triton import tiles as geometry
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
    load_floats,
    multiply,
    patch_array,
    wait_for_inputs,
)

_TILE_WORDS = tl.constexpr(geometry.ADAPTER_TILE_WORDS)
_MAX_RANK = tl.constexpr(config.MAX_RANK)
_RANKS = tl.constexpr(16)  # At a time: the least that a product can take.


@triton.jit(do_not_specialize=["site"])
def shrink(
    x: tl.tensor,
    shrunk: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    site: tl.tensor,
    INPUTS: tl.constexpr,
    MODULES: tl.constexpr,
    SPLITS: tl.constexpr,
    BESIDE_BASE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """shrunk[row, split, module, :rank] = down . x[row], over one split of the inputs.

    With `BESIDE_BASE`, the kernel before is the base's linear, which has waited for x itself.
    """
    if not BESIDE_BASE:
        wait_for_inputs()
    module, split = tl.program_id(0), tl.program_id(1)
    tile = tiles + tl.program_id(2) * _TILE_WORDS
    first_row, count = tl.load(tile), tl.load(tile + 1)
    adapter, patch = find_patch(pool, tile, 2, site + module)
    rank = tl.load(patch + RANK)  # An unused tile has the base's table, in which it is 0.
    down = patch_array(adapter, tl.load(patch + DOWN), tl.float16)
    m = (first_row + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    live = m < first_row + count
    blocks = (INPUTS + BLOCK - 1) // BLOCK
    for first in range(0, bound(rank), _RANKS):
        r = first + tl.arange(0, _RANKS)[None, :]
        total = tl.zeros((TILE_ROWS, _RANKS), tl.float32)
        for block in range(bound(blocks * split // SPLITS), bound(blocks * (split + 1) // SPLITS)):
            k = block * BLOCK + tl.arange(0, BLOCK)
            inputs = tl.load(x + m * INPUTS + k[None, :], live & (k[None, :] < INPUTS), other=0.0)
            held = (r < rank) & (k[:, None] < INPUTS)
            weights = tl.load(down + r * INPUTS + k[:, None], held, other=0.0)
            if inputs.dtype != tl.float16:
                weights = weights.to(tl.float32).to(inputs.dtype)
            total = multiply(inputs, weights, total)
        tl.store(shrunk + ((m * SPLITS + split) * MODULES + module) * _MAX_RANK + r, total, live)
    if BESIDE_BASE:
        wait_for_inputs()


@triton.jit(do_not_specialize=["site"])
def expand(
    x: tl.tensor,
    shrunk: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    edges: tl.tensor,
    tiles: tl.tensor,
    pool: tl.tensor,
    site: tl.tensor,
    INPUTS: tl.constexpr,
    MODULES: tl.constexpr,
    SPLITS: tl.constexpr,
    WRITTEN: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Applies each row's patch to the base's results.

    `out` holds the base's results up to column `WRITTEN`, and `edges` each module's columns.
    """
    module, tile = tl.program_id(1), tiles + tl.program_id(2) * _TILE_WORDS
    first_row, count = tl.load(tile), tl.load(tile + 1)
    # They are multiples already. This tells the compiler, which then uses wide loads.
    edge = tl.load(edges + module) // ALIGNMENT * ALIGNMENT
    width = tl.load(edges + module + 1) // ALIGNMENT * ALIGNMENT - edge
    adapter, patch = find_patch(pool, tile, 2, site + module)
    rank, scale = tl.load(patch + RANK), tl.load(patch + SCALE).to(tl.float32, bitcast=True)
    up = patch_array(adapter, tl.load(patch + UP), tl.float16)
    row_map = tl.load(patch + ROW_MAP)
    output_scale, own_bias = tl.load(patch + OUTPUT_SCALE), tl.load(patch + BIAS)
    wait_for_inputs()  # No kernel writes the above.
    if (tl.program_id(0) * BLOCK >= width) | ((rank | row_map | output_scale | own_bias) == 0):
        return

    m = (first_row + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live_rows, live = m < first_row + count, n < width
    written = live & (edge + n < WRITTEN)
    offsets = tl.zeros((1, BLOCK), tl.float32)
    if bias is not None:
        offsets = load_floats(bias + edge + n, written)
    y = load_floats(out + m * OUT_STRIDE + edge + n, live_rows & written) - offsets

    if row_map != 0:
        own = tl.load(patch_array(adapter, row_map, tl.int32) + n, live, other=-1)
        if tl.max(own) >= 0:
            rows = patch_array(adapter, tl.load(patch + ROWS), x.dtype.element_ty)
            y = tl.where(own >= 0, _by_own_rows(x, m, live_rows, rows, own, INPUTS, BLOCK), y)

    # In float32, where the scale cannot make them overflow or vanish.
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32"
    for first in tl.range(0, bound(rank), _RANKS, num_stages=1):
        r = first + tl.arange(0, _RANKS)
        narrow = tl.zeros((TILE_ROWS, _RANKS), tl.float32)
        for split in tl.static_range(SPLITS):
            at = ((m * SPLITS + split) * MODULES + module) * _MAX_RANK + r[None, :]
            narrow += load_floats(shrunk + at, live_rows)
        if rank % 8 == 0:  # The same load, but one that the compiler knows to be aligned.
            weights = _load_up(up, n, live, r, rank // 8 * 8)
        else:
            weights = _load_up(up, n, live, r, rank)
        y = tl.dot(narrow * scale, weights.to(tl.float32), y, input_precision=PRECISION)

    if output_scale != 0:
        y *= load_floats(patch_array(adapter, output_scale, tl.float32) + n, live)
    if own_bias != 0:
        offsets = load_floats(patch_array(adapter, own_bias, tl.float32) + n, live)
        if x.dtype.element_ty == tl.float16:  # A bias that masks a token must stay finite.
            offsets = tl.maximum(offsets, -60000.0)
    tl.store(out + m * OUT_STRIDE + edge + n, y + offsets, live_rows & live)


@triton.jit
def _load_up(
    up: tl.tensor, n: tl.tensor, live: tl.tensor, r: tl.tensor, rank: tl.tensor
) -> tl.tensor:
    return tl.load(up + n * rank + r[:, None], live & (r[:, None] < rank), other=0.0)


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
    total = tl.zeros((m.shape[0], BLOCK), tl.float32)
    for first in tl.range(0, INPUTS, 32, num_stages=1):
        k = first + tl.arange(0, 32)
        inputs = tl.load(x + m * INPUTS + k[None, :], live_rows & (k[None, :] < INPUTS), other=0.0)
        at = rows + own.to(tl.int64) * INPUTS + k[:, None]
        total = multiply(inputs, tl.load(at, (own >= 0) & (k[:, None] < INPUTS), other=0.0), total)
    return total
