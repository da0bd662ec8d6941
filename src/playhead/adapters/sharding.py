"""One rank's share of an adapter, cut as the weights that it patches are."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from playhead.adapters.patch import Adapter, Patch
from playhead.checkpoint.tensors import Array, Tensor
from playhead.graph import ops
from playhead.graph.ops import Op, Shard


def shard_adapter(adapter: Adapter, listed: Iterable[Op]) -> Adapter:
    patches = {}
    for op in listed:
        for module in op.modules:
            if patch := adapter.patches.get(module.name):
                part = module.weight.shard
                patches[module.name] = _shard(patch, part, op) if part else patch
    return Adapter(adapter.vocab, patches)


def _shard(patch: Patch, part: Shard, op: Op) -> Patch:
    kept, is_table = part.indices, isinstance(op, ops.Embed)
    if isinstance(op, ops.Linear) and part.axis == 0:  # The last rank has the ids that it adds.
        spare = sum(v.width for v in op.outputs) - sum(m.weight.shape[0] for m in op.modules)
        kept += range(part.whole[0], part.whole[0] + spare)

    def cut(array: Array | None, axis: int) -> Array | None:
        return None if array is None else array.take(kept, axis)

    if weight := patch.weight:
        # An adapter's head may end before this rank's rows do. The rest are zeros.
        held = [index for index in kept if index < weight.raw.shape[part.axis]]
        raw = weight.raw.take(held, part.axis) if held else np.zeros_like(weight.raw[:1])
        patch = replace(patch, weight=Tensor(weight.dtype, raw))
    if part.axis == 1:
        patch = replace(patch, rows=cut(patch.rows, 1))
    elif patch.row_ids is not None and patch.rows is not None:
        own = np.isin(patch.row_ids, kept)
        ids = np.searchsorted(kept, patch.row_ids[own]).astype(np.int32)
        patch = replace(patch, row_ids=ids, rows=patch.rows[own])
        patch = patch if own.any() else replace(patch, row_ids=None, rows=None)

    if part.axis == 1 and not is_table:  # An embedding's columns are its outputs.
        bias = patch.bias if kept[0] == 0 else None  # One of the partial sums has it.
        return replace(patch, down=cut(patch.down, 1), bias=bias)
    scale, bias = cut(patch.output_scale, 0), cut(patch.bias, 0)
    return replace(patch, up=cut(patch.up, 0), output_scale=scale, bias=bias)
