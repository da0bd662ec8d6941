"""Looks up each token's row, as its adapter has it."""

import triton
import triton.language as tl

from playhead.backends.triton.kernels.common import (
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
    patch_array,
    wait_for_inputs,
)
from playhead.backends.triton.kernels.quantised import (
    CHUNK_WORDS,
    centred,
    group_terms,
    is_affine,
    output_factors,
    per_word,
)


@triton.jit(do_not_specialize=["context", "site"])
def embed(
    history: tl.tensor,
    token_seats: tl.tensor,
    token_positions: tl.tensor,
    counts: tl.tensor,
    context: tl.tensor,
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    input_scales: tl.tensor,
    pool: tl.tensor,
    adapters: tl.tensor,
    site: tl.tensor,
    ALIAS: tl.constexpr,
    MEANT: tl.constexpr,
    KIND: tl.constexpr,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    DEPTH: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    wait_for_inputs()
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    seat = tl.load(token_seats + token).to(tl.int64)
    at = seat * context + tl.load(token_positions + token)
    id = tl.load(history + at, token < tl.load(counts), other=0).to(tl.int64)
    if ALIAS != MEANT:
        id = tl.where(id == ALIAS, MEANT, id)
    live = column < WIDTH
    held = column < tl.where(id < VOCAB, WIDTH, 0)
    if scales is None:
        values = load_floats(data + id * WIDTH + column, held)
    else:
        place = column.to(tl.int64)
        if places is not None:
            place = tl.load(places + column, live, other=0).to(tl.int64)
        PER: tl.constexpr = per_word(KIND)
        word = place // (CHUNK_WORDS * PER) * CHUNK_WORDS + place % CHUNK_WORDS
        words = tl.load(data + id * (DEPTH // PER) + word, held, other=0).to(tl.int32)
        shift = (place // CHUNK_WORDS % PER * (16 // PER)).to(tl.int32)
        row, group = tl.minimum(id, VOCAB - 1), place // GROUP
        scale, zero, offset = group_terms(scales, 0, row, group, VOCAB, GROUPS, KIND, HAS_ZEROS)
        values = centred(words >> shift & (1 << 16 // PER) - 1, zero, KIND) * scale
        if is_affine(KIND):
            values += offset
        if KIND == "nvfp4":
            values *= output_factors(scales, 0, row, VOCAB, GROUPS)
        values = tl.where(held, values, 0.0)
        if input_scales is not None:
            values *= load_floats(input_scales + column, live)
    if pool is not None:
        adapter, patch = find_patch(pool, adapters, token, site)
        values = _patched(values, adapter, patch, id, column, WIDTH, out.dtype.element_ty)
    tl.store(out + token * WIDTH + column, values, live)


@triton.jit
def _patched(
    values: tl.tensor,
    adapter: tl.tensor,
    patch: tl.tensor,
    id: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    live = column < WIDTH
    row_map = tl.load(patch + ROW_MAP)
    if row_map != 0:
        own = tl.load(patch_array(adapter, row_map, tl.int32) + id).to(tl.int64)
        if own >= 0:
            rows = patch_array(adapter, tl.load(patch + ROWS), DTYPE)
            values = load_floats(rows + own * WIDTH + column, live)

    rank, scale = tl.load(patch + RANK), tl.load(patch + SCALE).to(tl.float32, bitcast=True)
    down = patch_array(adapter, tl.load(patch + DOWN), tl.float16) + id * rank
    up = patch_array(adapter, tl.load(patch + UP), tl.float16) + column[:, None] * rank
    for first in range(0, bound(rank), 16):
        r = first + tl.arange(0, 16)[None, :]
        shrunk = load_floats(down + r, r < rank) * scale
        values += tl.sum(load_floats(up + r, live[:, None] & (r < rank)) * shrunk, 1)

    output_scale = tl.load(patch + OUTPUT_SCALE)
    if output_scale != 0:
        values *= load_floats(patch_array(adapter, output_scale, tl.float32) + column, live)
    return values
