"""Lays every layer's state out in blocks of one size, so that all of it draws on one pool.

Paged layers with one window form a group. A page of a group is a block in each of the group's page
tables, and the first group has one table: it sets the block size. The recurrent layers form the
last group, whose pieces fill the blocks that a seat's row of the state table names.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.graph.state import Paged, Recurrent, State
from playhead.step import Capacity, round_up

_FLOAT_BYTES = 4
_PIECE_ALIGNMENT = 64  # Bytes in a cache line.
_PAGE_ALIGNMENT = 16  # As `Paged.page_bytes` rounds.
USUAL_PAGES = 128  # Of a request, to weigh its pages against its recurrent state.


class PagePlace(NamedTuple):
    """Where a paged layer's 16 positions are."""

    table: int
    offset: int  # Bytes into the block that the table names.


class Group(NamedTuple):
    """Layers that keep the same kind of state. Sizes are of one page, or of one recurrent state."""

    kind: str  # "full", "window" or "recurrent".
    window: int
    layers: int
    blocks: int
    used_bytes: int


@dataclass(frozen=True, eq=False)
class Blocks:
    """The layout of the pool's blocks."""

    size: int  # Bytes in a block, before any padding that a backend adds.
    groups: tuple[Group, ...]
    pages: Mapping[str, PagePlace]  # By layer.
    # By layer, a row for each piece: its column of the state table, and its offset in floats.
    pieces: Mapping[str, NDArray[np.int32]]

    @property
    def windows(self) -> tuple[int, ...]:
        """The window of each page table."""
        paged = (group for group in self.groups if group.kind != "recurrent")
        return tuple(group.window for group in paged for _ in range(group.blocks))

    @property
    def state_blocks(self) -> int:
        return sum(group.blocks for group in self.groups if group.kind == "recurrent")

    def fit(self, capacity: Capacity) -> Capacity:
        """Returns the capacity with the tables that these blocks need."""
        return replace(capacity, windows=self.windows, state_blocks=self.state_blocks)


def lay_out_blocks(states: Mapping[str, State], item_bytes: int) -> Blocks:
    """`states` has each layer's, in the model's order. `item_bytes` is of the KV cache's type."""
    paged, recurrent = _by_kind(states, item_bytes)
    # The group that a long request holds most pages of comes first, and so wastes least.
    paged = dict(sorted(paged.items(), key=lambda item: (item[0] > 0, -item[0])))

    if not paged:
        whole = sum(state.pieces * _piece_bytes(state) for state in recurrent.values())
        return _fill(max(whole, _PIECE_ALIGNMENT), paged, recurrent)
    first, *_ = paged.values()
    size = max(sum(first.values()), *(max(layers.values()) for layers in paged.values()))
    if not recurrent:
        return _fill(size, paged, recurrent)
    piece = max(map(_piece_bytes, recurrent.values()))
    sizes = round_up(max(size, piece), _PIECE_ALIGNMENT), round_up(size, piece)
    return min((_fill(each, paged, recurrent) for each in sizes), key=_usual_bytes)


def lay_out_stage(whole: Blocks, states: Mapping[str, State], item_bytes: int) -> Blocks:
    """Lays some of a model's layers out in the `whole` model's tables, in the smallest blocks.

    So a block's number means the same in every stage of a pipeline, and one scheduler serves all.
    """
    own, recurrent = _by_kind(states, item_bytes)
    paged = {g.window: own.get(g.window, {}) for g in whole.groups if g.kind != "recurrent"}
    unit = _PIECE_ALIGNMENT if whole.state_blocks else _PAGE_ALIGNMENT
    items = [size for layers in paged.values() for size in layers.values()]
    least = round_up(max([unit, *items, *map(_piece_bytes, recurrent.values())]), unit)
    counts = [group.blocks for group in whole.groups]

    def fits(size: int) -> bool:
        filled = _fill(size, paged, recurrent).groups
        return all(group.blocks <= most for group, most in zip(filled, counts, strict=False))

    sizes = range(least, 2 * whole.size + unit, unit)
    blocks = _fill(sizes[bisect_left(sizes, True, key=fits)], paged, recurrent, counts)
    empty = (group._replace(layers=0, used_bytes=0) for group in whole.groups[len(blocks.groups) :])
    return replace(blocks, groups=(*blocks.groups, *empty))


def _by_kind(
    states: Mapping[str, State], item_bytes: int
) -> tuple[dict[int, dict[str, int]], dict[str, Recurrent]]:
    """Returns each paged layer's bytes in a page, by window, and the recurrent layers."""
    paged: dict[int, dict[str, int]] = {}
    recurrent: dict[str, Recurrent] = {}
    for layer, state in states.items():
        if isinstance(state, Paged):
            paged.setdefault(state.window, {})[layer] = state.page_bytes(item_bytes)
        else:
            recurrent[layer] = state
    return paged, recurrent


def _usual_bytes(blocks: Blocks) -> int:
    return blocks.size * (USUAL_PAGES * len(blocks.windows) + blocks.state_blocks)


def _piece_bytes(state: Recurrent) -> int:
    return round_up(state.floats * _FLOAT_BYTES, _PIECE_ALIGNMENT)


def _fill(
    size: int,
    paged: Mapping[int, Mapping[str, int]],
    recurrent: Mapping[str, Recurrent],
    counts: Sequence[int] = (),
) -> Blocks:
    """Each group takes the blocks that it needs, or at least its number in `counts`."""
    groups, pages, tables, least = [], {}, 0, iter(counts)
    for window, layers in paged.items():
        filled = [0] * next(least, 0)
        for layer, needed in layers.items():
            [(table, offset)] = _first_fit(filled, size, needed, 1)
            pages[layer] = PagePlace(tables + table, offset)
        kind = "window" if window else "full"
        groups.append(Group(kind, window, len(layers), len(filled), sum(filled)))
        tables += len(filled)

    pieces, filled = {}, [0] * next(least, 0)
    # The largest first, so that the small ones fill the gaps.
    for layer, state in sorted(recurrent.items(), key=lambda item: -item[1].floats):
        places = _first_fit(filled, size, _piece_bytes(state), state.pieces)
        pieces[layer] = np.array([(c, offset // _FLOAT_BYTES) for c, offset in places], np.int32)
    if recurrent:
        groups.append(Group("recurrent", 0, len(recurrent), len(filled), sum(filled)))
    return Blocks(size, tuple(groups), pages, pieces)


def _first_fit(filled: list[int], size: int, needed: int, count: int) -> list[tuple[int, int]]:
    """Returns the block and the offset of `count` items, and adds them to each block's `filled`."""
    places: list[tuple[int, int]] = []
    block = 0
    while len(places) < count:
        if block == len(filled):
            filled.append(0)
        if filled[block] + needed > size:
            block += 1
            continue
        places.append((block, filled[block]))
        filled[block] += needed
    return places
