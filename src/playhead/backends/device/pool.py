"""Adapter slots on a device: one planned pool, in which each adapter is a single block."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from playhead.adapters.patch import Adapter, Patch
from playhead.adapters.sites import list_sites
from playhead.backends.contract import Layout
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.sizes import PATCH_FIELDS, POOL_UNIT, table_bytes
from playhead.backends.device.weights import DeviceWeights
from playhead.step import BASE_SLOT, round_up

_UNIT_WORDS = POOL_UNIT // 4
_STAGED_WORDS = 1 << 20  # Pinned memory comes in powers of two, and is never given back.


@dataclass(frozen=True)
class _Part:
    start: int  # In bytes, from the start of its block.
    size: int
    dtype: torch.dtype
    shape: torch.Size


@dataclass(frozen=True)
class Block:
    """An adapter as the pool holds it: a table of `PATCH_FIELDS`, then the arrays that it names.

    A replaced weight and replaced rows have one form here. `row_map` gives each output, or each id
    of an embedding, its place in `rows`, or -1 if the base's row stands.
    """

    vocab: int
    words: Tensor
    parts: Mapping[int, Mapping[str, _Part]]  # By site and field.
    scales: Mapping[int, float]


class AdapterPool:
    """A device's `AdapterSlots`: the adapters of a step, in one tensor."""

    def __init__(self, runtime: Runtime, layout: Layout, weights: DeviceWeights) -> None:
        graph, slots = layout.graph, layout.capacity.adapters + 1
        self.base_rows = weights.base_rows
        self._runtime = runtime
        self._dtype = torch_dtype(layout.dtype)
        self._table_bytes = table_bytes(layout)
        self._mapped_rows = {module.name: module.weight.shape[0] for module in layout.modules()}
        for name, site in list_sites(graph).items():
            if site.has_vocab_rows:  # A rank may have only some of the head's.
                self._mapped_rows[name] = site.width if site.kind == "head" else graph.largest_vocab
        self._blocks: dict[int, Block] = {}
        self.sites = {module.name: i for i, module in enumerate(layout.modules())}
        self.starts = np.zeros(slots, np.int32)  # In units. The base's empty table is at 0.
        self.vocabs = np.full(slots, graph.vocab, np.int32)
        size = self._table_bytes + layout.capacity.adapter_bytes
        self.words = runtime.empty(size // 4, torch.int32)
        self.words[: self._table_bytes // 4] = 0

    def prepare(self, adapter: Adapter) -> Block:
        table = np.zeros((len(self.sites), len(PATCH_FIELDS)), np.int32)
        arrays, parts, scales, end = [(0, torch.from_numpy(table))], {}, {}, self._table_bytes
        for module, patch in adapter.patches.items():
            site = self.sites[module]
            own: dict[str, _Part] = {}
            parts[site], scales[site] = own, patch.scale
            if patch.up is not None:
                table[site, :2] = patch.up.shape[1], np.float32(patch.scale).view(np.int32)
            for field, array in self._arrays(patch, self._mapped_rows[module]):
                table[site, PATCH_FIELDS.index(field)] = end // POOL_UNIT
                own[field] = _Part(end, array.nbytes, array.dtype, array.shape)
                arrays.append((end, array))
                end += round_up(array.nbytes, POOL_UNIT)
        words = torch.empty(end // 4, dtype=torch.int32, device="cpu")
        for start, array in arrays:
            words.view(torch.uint8)[start : start + array.nbytes] = array.flatten().view(
                torch.uint8
            )
        return Block(adapter.vocab, words, parts, scales)

    def size(self, prepared: Block) -> int:
        return prepared.words.nbytes

    def set(self, slot: int, prepared: Block | None) -> None:
        """Copies run in order with the steps, so those in flight still read what was there."""
        self._blocks.pop(slot, None)
        if prepared is None:
            return
        self.vocabs[slot] = prepared.vocab
        start = self._first_gap(len(prepared.words))
        if start + len(prepared.words) <= len(self.words):
            self._put(slot, prepared, start)
            return
        blocks, self._blocks = self._blocks | {slot: prepared}, {}
        for each, block in blocks.items():  # The room is there, in pieces.
            self._put(each, block, self._first_gap(len(block.words)))

    def patched(self, slot: int, sites: Iterable[int]) -> list[int]:
        return [*filter(self._blocks[slot].parts.__contains__, sites)]

    def patch(self, slot: int, site: int) -> tuple[float, dict[str, Tensor]]:
        """Returns a patch's scale, and views of its arrays in the pool."""
        block, pool = self._blocks[slot], self.words.view(torch.uint8)
        start = int(self.starts[slot]) * POOL_UNIT
        return block.scales.get(site, 0), {
            field: pool.narrow(0, start + part.start, part.size).view(part.dtype).view(part.shape)
            for field, part in block.parts.get(site, {}).items()
        }

    def _first_gap(self, words: int) -> int:
        at = self._table_bytes // 4
        for slot in sorted(self._blocks, key=lambda slot: int(self.starts[slot])):
            start = int(self.starts[slot]) * _UNIT_WORDS
            if at + words <= start:
                break
            at = start + len(self._blocks[slot].words)
        return at

    def _put(self, slot: int, block: Block, start: int) -> None:
        assert slot != BASE_SLOT
        self._blocks[slot], self.starts[slot] = block, start // _UNIT_WORDS
        with self._runtime.selected():
            for part in block.words.split(_STAGED_WORDS):
                target = self.words.narrow(0, start, len(part))
                self._runtime.copy(self._runtime.staged(part), target)
                start += len(part)

    def _arrays(self, patch: Patch, mapped: int) -> Iterator[tuple[str, Tensor]]:
        for field in ("down", "up", "output_scale", "bias"):
            if (array := getattr(patch, field)) is not None:
                yield field, torch.from_numpy(array)
        row_map, rows = np.full(mapped, -1, np.int32), []
        if patch.weight:
            weight = patch.weight.floats()
            row_map[:] = np.arange(mapped).clip(max=len(weight))
            rows += [weight, np.zeros_like(weight[:1])]
        if patch.row_ids is not None and patch.rows is not None:
            row_map[patch.row_ids] = sum(map(len, rows)) + np.arange(len(patch.rows))
            rows.append(patch.rows)
        if rows:
            yield "row_map", torch.from_numpy(row_map)
            yield "rows", torch.cat([torch.from_numpy(some).to(self._dtype) for some in rows])
