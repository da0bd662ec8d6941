"""The lists of work that let a fixed grid serve any step of its bucket."""

import numpy as np

from playhead.backends.contract import Layout
from playhead.backends.device.lists import StepLists
from playhead.backends.triton import tiles
from playhead.checkpoint.tensors import Array
from playhead.step import StepBuffers, ceil_div


class WorkLists(StepLists):
    def __init__(self, buffers: StepBuffers, layout: Layout, vocabs: Array, starts: Array) -> None:
        capacity = layout.capacity
        super().__init__(buffers, capacity, vocabs)
        self._starts = starts  # Of each slot's adapter in the pool.
        self.attention = attention = tiles.AttentionTiles.of(layout.graph, capacity)
        shapes: dict[str, tuple[int, ...]] = {
            "pieces": (attention.pieces(capacity.tokens), tiles.PIECE_WORDS),
            "merges": (attention.merges(capacity.tokens), tiles.MERGE_WORDS),
        }
        for part, rows in (("body", capacity.tokens), ("head", capacity.rows)):
            shapes[f"{part}_adapters"] = (rows,)
            shapes[f"{part}_tiles"] = (tiles.adapter_tiles(rows, capacity), 2)
        self.arrays |= {name: np.zeros(shape, np.int32) for name, shape in shapes.items()}

    def update(self) -> None:
        super().update()
        for name in ("pieces", "merges"):
            self.arrays[name][:] = 0
        if self._step.counts[0]:
            self._list_pieces()
        for part, runs in self.runs.items():
            if not runs:
                continue
            adapters, listed = self.arrays[f"{part}_adapters"], self.arrays[f"{part}_tiles"]
            adapters[:] = listed[:] = 0
            cut = []
            for first, end, slot in runs:
                adapters[first:end] = self._starts[slot]
                starts = range(first, end, tiles.ADAPTER_ROWS)
                cut += [(row, min(tiles.ADAPTER_ROWS, end - row)) for row in starts]
            listed[: len(cut)] = cut

    def _list_pieces(self) -> None:
        """Cuts each sequence into tiles of tokens, then each tile's keys into pieces."""
        step, shape = self._step, self.attention
        offsets = step.sequence_offsets[: step.counts[1] + 1].astype(np.int64)
        sequence, nth = _spread(-(-np.diff(offsets) // shape.tokens))
        first = offsets[sequence] + nth * shape.tokens
        tokens = np.minimum(shape.tokens, offsets[sequence + 1] - first)
        position = step.token_positions[first]
        begin = (position + 1 - shape.window).clip(0) if shape.window else np.zeros_like(position)
        keys = position + tokens - begin

        even_share = ceil_div(int(keys.sum()), shape.wanted)
        length = ceil_div(even_share, tiles.LEAST_KEYS) * tiles.LEAST_KEYS
        counts = -(-keys // length)
        partials = np.where(counts > 1, counts * tokens, 0)
        first_partial = partials.cumsum() - partials

        tile, nth = _spread(counts)
        start = begin[tile] + nth * length
        end = np.minimum(start + length, (position + tokens)[tile])
        partial = np.where(counts[tile] > 1, first_partial[tile] + nth * tokens[tile], -1)
        seat = step.token_seats[first]
        pieces = np.stack(
            [first[tile], tokens[tile], seat[tile], position[tile], start, end, partial]
        )
        # The longest first, so that short ones fill the gaps at the end.
        self.arrays["pieces"][: len(tile), : len(pieces)] = pieces.T[(start - end).argsort()]

        tile, nth = _spread(np.where(counts > 1, tokens, 0))
        merges = first[tile] + nth, counts[tile], first_partial[tile] + nth, tokens[tile]
        self.arrays["merges"][: len(tile)] = np.stack(merges, 1)


def _spread(counts: Array) -> tuple[Array, Array]:
    """For `counts[i]` items of each owner i: every item's owner, and its number within that."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
