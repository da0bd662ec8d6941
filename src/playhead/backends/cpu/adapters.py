"""The adapter slots that the native kernels read at replay."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from playhead.adapters.patch import Adapter
from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import pack_beside_steps, plain_shape
from playhead.backends.cpu.memory import Region, aligned
from playhead.checkpoint.tensors import Array, Floats, Tensor
from playhead.graph.ops import Weight


def held_rows(
    weights: Mapping[Weight, _native.Matrix | Floats], weight: Weight, first: int, end: int
) -> Floats:
    """Returns a weight's rows as the kernels compute with them."""
    held = weights[weight]
    if not isinstance(held, _native.Matrix):
        return held[first:end]
    rows = np.empty((end - first, weight.shape[1]), np.float32)
    held.unpack(first, rows)
    return rows


class CpuSlots:
    """The cpu backend's `AdapterSlots`."""

    def __init__(
        self,
        device: _native.Device,
        slots: _native.AdapterSlots,
        weights: Mapping[Weight, _native.Matrix | Floats],
    ) -> None:
        self._device = device
        self._slots = slots
        self._weights = weights

    def base_rows(self, weight: Weight, first: int, end: int) -> Floats:
        return held_rows(self._weights, weight, first, end)

    def prepare(self, adapter: Adapter) -> _native.Adapter:
        device, prepared = self._device, _native.Adapter(adapter.vocab)
        ups = {m: Tensor("float16", p.up) for m, p in adapter.patches.items() if p.up is not None}
        downs = {m: p.down for m, p in adapter.patches.items() if p.down is not None}
        # Tied modules have the same tensor.
        replacements = {patch.weight for patch in adapter.patches.values() if patch.weight}
        sizes = {
            tensor: device.matrix_bytes(plain_shape(device, tensor))
            for tensor in (*ups.values(), *replacements)
        }
        # In one mapping, a step's many short reads of it fall on a few huge pages.
        region = Region(sum(map(aligned, [*sizes.values(), *(d.nbytes for d in downs.values())])))
        packed = {t: pack_beside_steps(device, t, region.take(size)) for t, size in sizes.items()}

        def copied(down: Array) -> NDArray[np.uint16]:
            held = region.take(down.nbytes).view(np.uint16).reshape(down.shape)
            held[:] = down.view(np.uint16)
            return held

        for module, patch in adapter.patches.items():
            prepared.patch(
                module,
                packed[patch.weight] if patch.weight else None,
                patch.row_ids,
                patch.rows,
                copied(downs[module]) if module in downs else None,
                packed[ups[module]] if module in ups else None,
                patch.scale,
                patch.output_scale,
                patch.bias,
            )
        return prepared

    def size(self, prepared: _native.Adapter) -> int:
        """Returns 0, since a prepared adapter has memory of its own."""
        return 0

    def set(self, slot: int, prepared: _native.Adapter | None) -> None:
        self._slots.set(slot, prepared)
