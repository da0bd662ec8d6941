"""Adapter slots, and the ops that patches change, as `adapters/patch.py` defines them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from playhead.adapters.patch import Adapter, Patch
from playhead.checkpoint.tensors import Array, Floats
from playhead.graph.ops import Weight

_UNCHANGED = Patch()


class TorchSlots:
    def __init__(self, vocab: int, weights: Mapping[Weight, Tensor]) -> None:
        self._weights = weights
        self._adapters: dict[int, Adapter | None] = {0: Adapter(vocab, {})}

    def base_rows(self, weight: Weight, first: int, end: int) -> Floats:
        return self._weights[weight][first:end].numpy()

    def prepare(self, adapter: Adapter) -> Adapter:
        return adapter

    def set(self, slot: int, prepared: Adapter | None) -> None:
        self._adapters[slot] = prepared

    def __getitem__(self, slot: int) -> Adapter:
        # A row of padding may name a slot that has been emptied.
        return self._adapters.get(slot) or self[0]

    def by_slot(
        self, module: str, slots: Array, x: Tensor, kernel: Callable[[Patch, Tensor], Tensor]
    ) -> Tensor:
        """Runs the rows of each slot with that slot's patch."""
        used, of_row = sorted(set(slots.tolist())), torch.from_numpy(slots)
        parts = [kernel(self[s].patches.get(module, _UNCHANGED), x[of_row == s]) for s in used]
        return torch.cat(parts)[of_row.argsort(stable=True).argsort()]


def embed(table: Tensor, patch: Patch, ids: Tensor) -> Tensor:
    weight = _weight(table, patch, int(ids.max()) + 1)
    y = weight[ids]
    if patch.down is not None:
        shrunk = patch.down.take(ids.numpy(), 0, mode="clip")  # Padding may hold any id.
        y = y + patch.scale * linear(_floats(shrunk), _floats(patch.up))
    return y if patch.output_scale is None else y * _floats(patch.output_scale)


def project(weight: Tensor, bias: Tensor | None, width: int, patch: Patch, x: Tensor) -> Tensor:
    y = _widened(linear(x, _weight(weight, patch, 0)), width)
    if patch.down is not None:
        y = y + patch.scale * linear(linear(x, _floats(patch.down)), _floats(patch.up))
    if patch.output_scale is not None:
        y = y * _floats(patch.output_scale)
    bias = bias if patch.bias is None else _floats(patch.bias)
    return y if bias is None else y + _widened(bias, width)


def norm_weight(weight: Tensor, patch: Patch) -> Tensor:
    return weight if patch.output_scale is None else _floats(patch.output_scale)


def _weight(base: Tensor, patch: Patch, least_rows: int) -> Tensor:
    weight = torch.from_numpy(patch.weight.floats()) if patch.weight else base
    if patch.row_ids is None and least_rows <= len(weight):
        return weight
    ids = [] if patch.row_ids is None else patch.row_ids.tolist()
    rows = max(len(weight), least_rows, *(id + 1 for id in ids))
    weight = torch.cat([weight, weight.new_zeros(rows - len(weight), weight.shape[1])])
    if ids:
        weight[ids] = _floats(patch.rows)
    return weight


def _widened(x: Tensor, width: int) -> Tensor:
    return pad(x, (0, width - x.shape[-1]))


def _floats(array: Array | None) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
