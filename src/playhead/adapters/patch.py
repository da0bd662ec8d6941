"""An adapter as backends apply it: one small, uniform patch for each module that it changes."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from playhead.adapters.peft import PeftAdapter, Trained
from playhead.adapters.sites import Site, list_sites
from playhead.checkpoint.tensors import Array, Floats, Tensor
from playhead.errors import ModelError
from playhead.graph.ops import BLOCK_INPUTS, Graph, Weight

# A weight's rows from `first` to `end`, as the backend computes with them.
BaseRows = Callable[[Weight, int, int], Floats]

_MOST_REPLACED_ROWS = 1024
_ROWS_AT_A_TIME = 256
_MASKED = -1e30  # Finite, so that a penalty or a temperature cannot make it NaN.


@dataclass(frozen=True)
class Patch:
    """What an adapter does to one module.

    y = (W x + scale * up (down x)) * output_scale + bias

    W is `weight` or the base's, with `rows` in place of its rows `row_ids`, and zeros past its end.
    `bias` replaces the base's. An embedding's x is one-hot, and its `down` is transposed. A norm's
    `output_scale` replaces its weight. `up` and the vectors are as long as the op's output.
    """

    weight: Tensor | None = None
    row_ids: NDArray[np.int32] | None = None  # Rising.
    rows: Floats | None = None
    down: NDArray[np.float16] | None = None
    up: NDArray[np.float16] | None = None
    scale: float = 1.0
    output_scale: Floats | None = None
    bias: Floats | None = None


@dataclass(frozen=True)
class Adapter:
    """An adapter's patches by module, and the size of its vocabulary."""

    vocab: int
    patches: Mapping[str, Patch]


def make_patches(source: str, adapter: PeftAdapter, graph: Graph, base: BaseRows) -> Adapter:
    patches: dict[str, Patch] = {}
    for name, site in list_sites(graph).items():
        trained = adapter.modules.get(name, Trained())
        with np.errstate(all="ignore"):
            rows = partial(_joined_rows, site, base) if site.parts else base
            patch = _patch(site, trained, rows, adapter.vocab)
        vectors = [vector for vector in (patch.output_scale, patch.bias) if vector is not None]
        if abs(patch.scale) > 1e30 or not all(np.isfinite(vector).all() for vector in vectors):
            raise ModelError(f"{source}: the update to {name} is not finite")
        if any(value is not None for field, value in vars(patch).items() if field != "scale"):
            patches |= _cut_patches(site, patch, rows) if site.parts else {name: patch}
    return Adapter(adapter.vocab, patches)


def _patch(site: Site, trained: Trained, base: BaseRows, vocab: int) -> Patch:
    if site.kind == "norm":
        offset = site.module.weight.offset
        return Patch(output_scale=trained.weight.floats() + offset if trained.weight else None)
    patch = replace(_replacement(site, trained, base), bias=_bias(site, trained, base, vocab))
    if not (trained.down and trained.up):
        return patch
    down, up = trained.down.floats(), trained.up.floats()
    if trained.magnitude:
        norms = _updated_norms(site, trained, base, down, up)
        patch = replace(patch, output_scale=_padded(trained.magnitude.floats() / norms, site.width))
    (halved_down, a), (halved_up, b) = halved(down), halved(up)
    return replace(
        patch,
        down=np.ascontiguousarray(halved_down.T) if site.kind == "embedding" else halved_down,
        up=_padded(halved_up, site.width),
        scale=trained.scale * a * b,
    )


def _joined_rows(site: Site, base: BaseRows, whole: Weight, first: int, end: int) -> Floats:
    found = np.empty((end - first, whole.shape[1]), np.float32)
    for weight in (part.weight for part in site.parts):
        assert weight.cut
        start = weight.cut.first
        low, high = max(first, start), min(end, start + weight.shape[weight.cut.transposed])
        if low < high:
            held = base(weight, 0, weight.shape[0])
            rows = held.T if weight.cut.transposed else held
            found[low - first : high - first] = rows[low - start : high - start]
    return found


def _cut_patches(site: Site, patch: Patch, base: BaseRows) -> dict[str, Patch]:
    """Cuts a patch as its weight is cut. A bias on keys adds alike to all scores, so it goes."""
    merged = None
    # Neither a scale on what becomes an input nor a replaced column is a low-rank update.
    if patch.weight or patch.rows is not None or patch.output_scale is not None:
        merged = patch.weight.floats() if patch.weight else base(site.module.weight, 0, site.width)
        if patch.rows is not None:
            merged[patch.row_ids] = patch.rows
        if patch.down is not None and patch.up is not None:
            merged += patch.scale * patch.up.astype(np.float64) @ patch.down
        if patch.output_scale is not None:
            merged *= patch.output_scale[:, None]

    def cut_patch(weight: Weight) -> Patch:
        assert weight.cut
        transposed = weight.cut.transposed
        rows = slice(weight.cut.first, weight.cut.first + weight.shape[transposed])
        bias = None if transposed or patch.bias is None else patch.bias[rows]
        if merged is not None:
            own = merged[rows].T.copy() if transposed else merged[rows]
            return Patch(Tensor("float32", own), bias=bias)
        if patch.down is None or patch.up is None:
            return Patch(bias=bias)
        if transposed:
            return Patch(down=patch.up[rows].T.copy(), up=patch.down.T.copy(), scale=patch.scale)
        return Patch(down=patch.down, up=patch.up[rows], scale=patch.scale, bias=bias)

    return {part.name: cut_patch(part.weight) for part in site.parts}


def _replacement(site: Site, trained: Trained, base: BaseRows) -> Patch:
    """Patches a saved weight, keeping only the rows that differ: PEFT saves whole tables."""
    rows: dict[int, Floats] = {}
    weight = trained.weight
    changed = _changed_rows(site.module.weight, weight, base) if weight else None
    if weight and changed is not None:
        rows = dict(zip(changed, weight.floats(changed), strict=True))
        weight = None
    if trained.token_rows:
        rows |= dict(zip(trained.token_ids, trained.token_rows.floats(), strict=True))
    if not rows:
        return Patch(weight)
    ids = sorted(rows)
    return Patch(weight, np.array(ids, np.int32), np.stack([rows[id] for id in ids]))


def _changed_rows(held: Weight, saved: Tensor, base: BaseRows) -> list[int] | None:
    """Lists the saved rows that differ from the base's, or None if they are too many."""
    shared = min(held.shape[0], len(saved.raw))
    changed = list(range(shared, len(saved.raw)))
    for first, end in _runs(shared):
        differs = _differs(saved.floats(slice(first, end)), base(held, first, end), held.dtype)
        changed += (first + differs.nonzero()[0]).tolist()
        if len(changed) > min(_MOST_REPLACED_ROWS, shared // 4):
            return None
    return changed


def _differs(saved: Floats, held: Floats, dtype: str) -> Array:
    """Marks the rows that differ by more than the base's own rounding would explain."""
    blocks = np.arange(0, saved.shape[1], BLOCK_INPUTS)
    gaps = np.maximum.reduceat(np.abs(saved - held), blocks, 1)
    if dtype == "int8":
        return np.asarray((gaps > np.maximum.reduceat(np.abs(saved), blocks, 1) / 127).any(1))
    return np.asarray((gaps > (2.0**-25 if dtype == "float16" else 0)).any(1))


def _bias(site: Site, trained: Trained, base: BaseRows, vocab: int) -> Floats | None:
    rows = trained.rows(site)
    unwritten = site.kind == "head" and rows < vocab  # Tokens that it can read and not write.
    if not (trained.bias or trained.up_bias or unwritten):
        return None
    bias = np.zeros(site.width, np.float32)
    if trained.bias:
        bias[:rows] = trained.bias.floats()
    elif held := site.module.bias:
        bias[: held.size] = base(held, 0, held.size)
    if trained.up_bias:
        bias[:rows] += trained.scale * trained.up_bias.floats()
    bias[rows:] = _MASKED
    return bias


def _updated_norms(
    site: Site, trained: Trained, base: BaseRows, down: Floats, up: Floats
) -> Floats:
    """Computes DoRA's norm of each output of W + sBA, in float64 so that no BLAS's order shows."""
    table = site.kind == "embedding"
    left, right = (down.T, up.T) if table else (up, down)
    scaled = trained.scale * right.astype(np.float64)
    squares = np.zeros(len(up))
    for first, end in _runs(trained.rows(site)):
        updated = left[first:end] @ scaled
        if trained.weight:
            updated += trained.weight.floats(slice(first, end))
        else:
            updated += base(site.module.weight, first, end)
        if table:
            squares += np.einsum("nk,nk->k", updated, updated)
        else:
            squares[first:end] = np.einsum("nk,nk->n", updated, updated)
    return np.sqrt(squares).astype(np.float32)


def halved(matrix: Floats) -> tuple[NDArray[np.float16], float]:
    """Converts to float16, and returns the power of two taken out to keep it in range."""
    exponent = math.frexp(max(matrix.max(), -matrix.min()))[1] - 8
    return np.ldexp(matrix, -exponent).astype(np.float16), 2.0**exponent


def _padded(array: Array, rows: int) -> Array:
    padding = [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1)
    return array if len(array) == rows else np.pad(array, padding)


def _runs(rows: int) -> Iterator[tuple[int, int]]:
    return ((i, min(rows, i + _ROWS_AT_A_TIME)) for i in range(0, rows, _ROWS_AT_A_TIME))
