"""The arena and the cache on a device."""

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
        self._slots, self._offsets = slots, layout.graph.cache_offsets()
        rows, width = layout.kept
        self.kept = runtime.zeros(rows * width, self.arena.dtype).view(rows, width)

    def view(self, value: Value) -> Tensor:
        place = self._places[value]
        return self.arena.as_strided((place.rows, place.width), (place.stride, 1), place.offset)

    def layer(self, op: Attention) -> Tensor:
        """For each slot: its keys and then its values, or its latent and then the key's rest."""
        start, size = self._slots * self._offsets[op.layer], self._slots * op.state.numbers
        return self.cache.narrow(0, start, size).view(self._slots, -1)
