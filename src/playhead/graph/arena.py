"""Places every intermediate in one array by lifetime, so a step's memory is known beforehand."""

from collections.abc import Mapping
from dataclasses import dataclass

from playhead.graph.ops import Graph, Linear, Value

_ALIGNMENT = 16  # Floats in a cache line.


@dataclass(frozen=True)
class Place:
    """Where a value lives, in floats."""

    offset: int
    rows: int
    width: int
    stride: int  # From one row to the next.

    @property
    def end(self) -> int:
        return self.offset + (self.rows - 1) * self.stride + self.width


@dataclass(frozen=True)
class Arena:
    """The size of the array of intermediates, and each value's place in it."""

    floats: int
    places: Mapping[Value, Place]


def plan_arena(graph: Graph, tokens: int, rows: int, side_by_side: bool = False) -> Arena:
    """Places values by first fit. An op's outputs never overlap its inputs.

    With `side_by_side`, a linear's outputs are the columns of one matrix.
    """
    last_use = {value: i for i, op in enumerate(graph.ops) for value in (*op.outputs, *op.inputs)}
    last_use |= dict.fromkeys(graph.sent, len(graph.ops))
    for value in (*graph.received, *(value for op in graph.body for value in op.outputs)):
        # The head may be replayed many times over one body.
        if last_use[value] >= len(graph.body):
            last_use[value] = len(graph.ops)

    places: dict[Value, Place] = {}
    for value in graph.received:
        offset = _first_gap([*places.values()], tokens * value.width)
        places[value] = Place(offset, tokens, value.width, value.width)
    live = [*graph.received]
    for i, op in enumerate(graph.ops):
        live = [value for value in live if last_use[value] >= i]
        height = tokens if i < len(graph.body) else rows
        joined = side_by_side and isinstance(op, Linear)
        for values in [op.outputs] if joined else [(value,) for value in op.outputs]:
            stride = sum(value.width for value in values)
            offset = _first_gap([places[other] for other in live], height * stride)
            for value in values:
                places[value] = Place(offset, height, value.width, stride)
                offset += value.width
            live += values
    return Arena(max(place.end for place in places.values()), places)


def _first_gap(taken: list[Place], size: int) -> int:
    offset = 0
    for place in sorted(taken, key=lambda place: place.offset):
        if offset + size <= place.offset:
            break
        offset = -(-place.end // _ALIGNMENT) * _ALIGNMENT
    return offset
