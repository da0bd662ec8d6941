"""The arena and the pool of blocks on a device."""

from collections.abc import Mapping

import torch
from torch import Tensor

from playhead.backends.contract import Layout
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.graph.ops import Attention, KeyCache, Value
from playhead.step import PAGE_SIZE


class StepMemory:
    """The arena and the pool. Neither is cleared: nothing that is not written reaches a reply.

    With one group of layers, each layer's part of every block lies together, so that a kernel reads
    from a small range of addresses. With several, whose blocks are cut up differently, each block
    lies together.
    """

    def __init__(self, runtime: Runtime, layout: Layout) -> None:
        runtime.release_spare_memory()  # What loading has left, in pieces too small for these.
        self._places, self.blocks = layout.arena.places, layout.blocks
        self._capacity = layout.capacity
        self._dtypes = layout.cache_dtype, layout.dtype
        self._by_layer = len(self.blocks.groups) == 1 and not self.blocks.state_blocks
        self.arena = runtime.empty(layout.arena.floats, torch_dtype(layout.dtype))
        dtype = torch_dtype(layout.cache_dtype)
        self._block = self.blocks.size // dtype.itemsize
        self.cache = runtime.empty(self._capacity.blocks * self._block, dtype)
        self._pieces = {
            layer: torch.from_numpy(places).to(runtime.device)
            for layer, places in self.blocks.pieces.items()
        }
        # The pool as the recurrent kernels see it: a row of floats for each block.
        self.states = runtime.empty(0, torch.float32).view(self._capacity.blocks, 0)
        if self._pieces:
            self.states = self.cache.view(torch.float32).view(self._capacity.blocks, -1)

    def view(self, value: Value) -> Tensor:
        place = self._places[value]
        return self.arena.as_strided((place.rows, place.width), (place.stride, 1), place.offset)

    def layer(self, op: Attention) -> Tensor:
        """A paged layer as [block, position, number].

        A position has its keys and then its values, or its latent and then the key's rest.
        """
        blocks, numbers = self._capacity.blocks, op.state.numbers
        start = self.blocks.pages[op.layer].offset // self.cache.element_size()
        stride = self._block
        if self._by_layer:
            start, stride = blocks * start, PAGE_SIZE * numbers
        return self.cache.as_strided((blocks, PAGE_SIZE, numbers), (stride, numbers, 1), start)

    def keys(self, cache: KeyCache) -> Tensor:
        """The keys of a `StoreKeys`, as [block, group that ends in it, number]."""
        dtype, blocks = torch_dtype(cache.dtype(*self._dtypes)), self._capacity.blocks
        start, stride = self.blocks.pages[cache.layer].offset, self.blocks.size
        if self._by_layer:
            start, stride = blocks * start, cache.state.page_bytes(dtype.itemsize)
        start, stride = start // dtype.itemsize, stride // dtype.itemsize
        shape = blocks, cache.state.rows, cache.width
        return self.cache.view(dtype).as_strided(shape, (stride, cache.width, 1), start)

    def tables(self, op: Attention | KeyCache, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A paged layer's own part of `page_table` and of `token_slots`."""
        table, tables = self.blocks.pages[op.layer].table, self._capacity.tables
        stacked = {name: buffers[name] for name in ("page_table", "token_slots")}
        return {
            name: whole.narrow(0, table * (len(whole) // tables), len(whole) // tables)
            for name, whole in stacked.items()
        }

    def stripes(self) -> list[Tensor]:
        """Returns the pool as words. A block is its row of each of these, one after the other."""
        words, blocks = self.cache.view(torch.int32), self._capacity.blocks
        places = self.blocks.pages.values() if self._by_layer else ()
        starts = [blocks * place.offset // 4 for place in places]
        return [part.view(blocks, -1) for part in words.tensor_split(starts[1:])]

    def pieces(self, layer: str) -> Tensor:
        """`Blocks.pieces` of a recurrent layer, on the device."""
        return self._pieces[layer]
