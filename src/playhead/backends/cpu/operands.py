"""The memory that native launches point into: the weights, the arena and the pool of blocks."""

from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from playhead.backends.contract import Exchange, Layout, ReadWeight
from playhead.backends.cpu import _native
from playhead.backends.cpu.blocks import HostBlocks
from playhead.backends.cpu.matrices import pack_weight, takes_bytes, weight_bytes
from playhead.backends.cpu.memory import Region, block_bytes
from playhead.checkpoint.tensors import Floats
from playhead.graph.ops import Attention, Module, Op, Value, Weight


class Operands:
    """What the functions of `lowering.py` take. Each weight is read when it is first asked for."""

    def __init__(
        self, device: _native.Device, layout: Layout, read: ReadWeight, exchange: Exchange | None
    ) -> None:
        self.layout = layout
        self.exchange = exchange
        self._device = device
        self._make_room(read)
        self.integer_layers = _integer_layers(device, layout.ops)
        self.arena = Region(4 * layout.arena.floats).bytes.view(np.float32)
        self.blocks = HostBlocks(layout, block_bytes(layout.blocks.size))

    def with_other_weights(self, read: ReadWeight) -> Self:
        """Returns operands that have this arena and this pool, and have read no weight yet."""
        other = copy(self)
        other._make_room(read)
        return other

    def end_reading(self) -> None:
        """Leaves the matrices' memory to them, so that it is freed once an update swaps them."""
        del self._read, self._matrix_room

    def view(self, value: Value) -> Floats:
        place = self.layout.arena.places[value]
        return self.arena[place.offset : place.end].reshape(place.rows, place.width)

    def module(self, module: Module) -> tuple[str, _native.Matrix, Floats | None]:
        """Returns what C++ reads as a `Module`."""
        bias = self.vector(module.bias) if module.bias else None
        return module.name, self.matrix(module.weight), bias

    def vector(self, weight: Weight) -> Floats:
        """Returns a weight that is not a matrix, as float32 in its own shape."""
        if weight not in self.vectors:
            held = self._vector_room.take(4 * weight.size).view(np.float32).reshape(weight.shape)
            held[:] = self._read(weight).floats()
            self.vectors[weight] = held
        return self.vectors[weight]

    def matrix(self, weight: Weight) -> _native.Matrix:
        if weight not in self.matrices:
            storage = self._matrix_room.take(weight_bytes(self._device, weight))
            self.matrices[weight] = pack_weight(self._device, weight, self._read(weight), storage)
        return self.matrices[weight]

    def _make_room(self, read: ReadWeight) -> None:
        self.matrices: dict[Weight, _native.Matrix] = {}
        self.vectors: dict[Weight, Floats] = {}
        self._read = read
        sizes = {each: weight_bytes(self._device, each) for each in self.layout.weights()}
        of_matrices = sum(size for each, size in sizes.items() if each.is_matrix)
        self._matrix_room = Region(of_matrices)
        self._vector_room = Region(sum(sizes.values()) - of_matrices)


def _integer_layers(device: _native.Device, ops: Sequence[Op]) -> set[str]:
    """Returns the layers whose attention may be in 16-bit integers.

    Those hold a vector's small numbers only as finely as its largest. So they serve only where the
    next linear is far coarser in the same way, and rounds attention's result to 8 bits.
    """
    layers, is_coarse = set(), False
    for op in reversed(ops):
        if matrices := [module.weight for module in op.modules if module.weight.is_matrix]:
            is_coarse = takes_bytes(device, matrices[0])
        elif isinstance(op, Attention) and is_coarse and device.dots_shorts:
            layers.add(op.layer)
    return layers
