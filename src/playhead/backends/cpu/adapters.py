"""The adapter slots that the native kernels read at replay."""

from collections.abc import Mapping

import numpy as np

from playhead.adapters.patch import Adapter
from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import pack_beside_steps
from playhead.checkpoint.tensors import Floats, Tensor
from playhead.graph.ops import Weight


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
        held = self._weights[weight]
        if not isinstance(held, _native.Matrix):
            return held[first:end]
        rows = np.empty((end - first, weight.shape[1]), np.float32)
        held.unpack(first, rows)
        return rows

    def prepare(self, adapter: Adapter) -> _native.Adapter:
        device, prepared = self._device, _native.Adapter(adapter.vocab)
        # Tied modules have the same tensor.
        replacements = {patch.weight for patch in adapter.patches.values() if patch.weight}
        packed = {tensor: pack_beside_steps(device, tensor) for tensor in replacements}
        for module, patch in adapter.patches.items():
            prepared.patch(
                module,
                packed[patch.weight] if patch.weight else None,
                patch.row_ids,
                patch.rows,
                None if patch.down is None else patch.down.view(np.uint16),
                None
                if patch.up is None
                else pack_beside_steps(device, Tensor("float16", patch.up)),
                patch.scale,
                patch.output_scale,
                patch.bias,
            )
        return prepared

    def size(self, prepared: _native.Adapter) -> int:
        """Returns 0, since a slot points at the adapter where it is."""
        return 0

    def set(self, slot: int, prepared: _native.Adapter | None) -> None:
        self._slots.set(slot, prepared)
