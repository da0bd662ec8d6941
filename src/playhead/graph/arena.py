"""Places every intermediate in one array by lifetime, so a step's memory is known beforehand."""

from collections.abc import Mapping
from dataclasses import dataclass

from playhead.graph.ops import Graph, Value

_ALIGNMENT = 16  # Floats in a cache line.


@dataclass(frozen=True)
class Place:
    """Where a value lives, in floats."""

    offset: int
    rows: int
    width: int

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.width


@dataclass(frozen=True)
class Arena:
    floats: int
    places: Mapping[Value, Place]


def plan_arena(graph: Graph, tokens: int, rows: int) -> Arena:
    """First fit. An op's outputs never overlap its inputs, so no kernel has to work in place."""
    last_use = {value: i for i, op in enumerate(graph.ops) for value in (*op.outputs, *op.inputs)}
    for op in graph.body:
        for value in op.outputs:
            # The head may be replayed many times over one body.
            if last_use[value] >= len(graph.body):
                last_use[value] = len(graph.ops)

    places: dict[Value, Place] = {}
    live: list[Value] = []
    for i, op in enumerate(graph.ops):
        live = [value for value in live if last_use[value] >= i]
        height = tokens if i < len(graph.body) else rows
        for value in op.outputs:
            offset = _first_gap([places[other] for other in live], height * value.width)
            places[value] = Place(offset, height, value.width)
            live.append(value)
    return Arena(max(place.end for place in places.values()), places)


def _first_gap(taken: list[Place], size: int) -> int:
    offset = 0
    for place in sorted(taken, key=lambda place: place.offset):
        if offset + size <= place.offset:
            break
        offset = -(-place.end // _ALIGNMENT) * _ALIGNMENT
    return offset
