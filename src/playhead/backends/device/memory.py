"""The arena and the cache on a device."""

from collections.abc import Mapping

from torch import Tensor

from playhead.backends.contract import Layout
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.graph.ops import Attention, Value
from playhead.step import PAGE_SIZE


class StepMemory:
    """Neither is cleared, since nothing that has not been written reaches a reply."""

    def __init__(self, runtime: Runtime, layout: Layout) -> None:
        runtime.release_spare_memory()  # What loading has left, in pieces too small for these.
        slots = layout.capacity.pages * PAGE_SIZE
        self._places = layout.arena.places
        self.arena = runtime.empty(layout.arena.floats, torch_dtype(layout.dtype))
        self.cache = runtime.empty(
            slots * layout.graph.cached_per_token, torch_dtype(layout.cache_dtype)
        )
        layers = [op for op in layout.graph.body if isinstance(op, Attention)]
        parts = self.cache.split([slots * op.cached_per_token for op in layers])
        self._layers: Mapping[Value, Tensor] = {
            op.outputs[0]: part.view(slots, 2, op.key_heads, op.head_dim)
            for op, part in zip(layers, parts, strict=True)
        }

    def view(self, value: Value) -> Tensor:
        place = self._places[value]
        return self.arena.as_strided((place.rows, place.width), (place.stride, 1), place.offset)

    def layer(self, op: Attention) -> Tensor:
        """[slot, key or value, head, dim]"""
        return self._layers[op.outputs[0]]
