"""The lists of work that let a fixed grid serve any step of its bucket."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from playhead.backends.contract import Layout
from playhead.backends.device.lists import StepLists
from playhead.backends.triton import tiles
from playhead.backends.triton.recurrent_lists import RecurrentLists
from playhead.backends.triton.recurrent_sizes import RecurrentSizes
from playhead.checkpoint.tensors import Array
from playhead.step import ceil_div
from playhead.step_buffers import StepBuffers


class _Spans(NamedTuple):
    first: Array  # Among the step's tokens.
    tokens: Array

    def where(self, chosen: Array) -> "_Spans":
        return _Spans(self.first[chosen], self.tokens[chosen])

    def cut(self, most: int) -> tuple[Array, "_Spans"]:
        """Returns parts of up to `most` tokens, and the span that each is of."""
        span, nth = _spread(-(-self.tokens // most))
        skipped = nth * most
        return span, _Spans(
            self.first[span] + skipped, np.minimum(most, self.tokens[span] - skipped)
        )


class WorkLists(StepLists):
    """The lists from which the Triton kernels take their work, written for each step."""

    def __init__(
        self,
        buffers: StepBuffers,
        layout: Layout,
        vocabs: Array,
        starts: Array,
        stays_absorbed: Callable[[int], bool],
        deterministic: bool,
    ) -> None:
        """`starts` has the place of each slot's adapter in the pool.

        `stays_absorbed` says whether a slot's adapter changes the weights that would expand MLA.
        """
        capacity = self._capacity = layout.capacity
        super().__init__(buffers, capacity, vocabs)
        self._starts, self._stays_absorbed = starts, stays_absorbed
        self._deterministic = deterministic
        self.attention = attention = tiles.AttentionTiles.of(layout, deterministic)
        shapes: dict[str, tuple[int, ...]] = {
            "merges": (max(1, attention.merges(capacity.tokens)), tiles.MERGE_WORDS),
            "merge_count": (1,),
        }
        lists = attention.lists
        if expansion := attention.expansion:
            lists.append(expansion.pieces)
            spans = tiles.power_of_two(expansion.pieces.spans(capacity.tokens))
            shapes |= {"expansion": (2,), "expanded_spans": (spans, tiles.SPAN_WORDS)}
        for each in lists:
            shapes[each.name] = (max(1, each.pieces(capacity.tokens)), tiles.PIECE_WORDS)
        self._of_attention = [*shapes]
        for part, rows in (("body", capacity.tokens), ("head", capacity.rows)):
            shapes[f"{part}_adapters"] = (rows,)
            shapes[f"{part}_tiles"] = (
                tiles.adapter_tiles(rows, capacity),
                tiles.ADAPTER_TILE_WORDS,
            )
        self.arrays |= {name: np.zeros(shape, np.int32) for name, shape in shapes.items()}
        self.recurrent = sizes = RecurrentSizes.of(layout, deterministic)
        self._recurrent_lists = sizes and RecurrentLists(buffers, sizes, capacity.tokens)
        if self._recurrent_lists:
            self.arrays |= self._recurrent_lists.arrays

    def update(self) -> None:
        super().update()
        for name in self._of_attention:
            self.arrays[name].fill(0)
        tokens, _, rows = self._step.counts.tolist()
        if tokens:
            self._list_attention()
        if self._recurrent_lists:
            self._recurrent_lists.update()
        if self.runs["body"]:
            self._list_adapters("body", self._capacity.padded(tokens))
        if self.runs["head"]:
            self._list_adapters("head", self._capacity.padded_rows(rows))

    def _list_adapters(self, part: str, bucket: int) -> None:
        adapters, listed = self.arrays[f"{part}_adapters"], self.arrays[f"{part}_tiles"]
        adapters[:] = listed[:] = 0
        most, cut = tiles.adapter_rows(bucket, self._deterministic), []
        for first, end, slot in self.runs[part]:
            start = adapters[first:end] = int(self._starts[slot])
            cut += [(row, min(most, end - row), start) for row in range(first, end, most)]
        listed[: len(cut)] = cut

    def _list_attention(self) -> None:
        step, shape = self._step, self.attention
        tokens, sequences, _ = step.counts.tolist()
        if tokens == sequences and self._list_whole_decodes(tokens, shape.lists[0]):
            return
        offsets = step.sequence_offsets[: step.counts[1] + 1].astype(np.int64)
        spans = _Spans(offsets[:-1], np.diff(offsets))
        if shape.expansion and spans.tokens.max() >= shape.expansion.pieces.shortest:
            spans = self._expand_some(spans, shape.expansion)
        first_partial = 0
        for each in shape.lists:
            own = (spans.tokens >= each.shortest) & (spans.tokens <= each.longest)
            if own.any():
                self._list_pieces(spans.where(own), each, first_partial)
            first_partial += each.partials

    def _list_whole_decodes(self, tokens: int, shape: tiles.PieceList) -> bool:
        """Lists a step of one-token spans as a piece each, unless some should be split.

        It is what `_list_pieces` gives for most steps of a large batch, in a fraction of the time.
        """
        step, window = self._step, self.attention.window
        position = step.token_positions[:tokens]
        keys = np.minimum(position + 1, window) if window else position + 1
        if shape.wanted and keys.max() > _whole_blocks(ceil_div(int(keys.sum()), shape.wanted)):
            return False
        first = (-keys).argsort(kind="stable")
        pieces, own = self.arrays[shape.name][:tokens].T, position[first]
        pieces[0], pieces[1], pieces[2], pieces[3] = first, 1, step.token_seats[first], own
        pieces[4], pieces[5], pieces[6] = own + 1 - keys[first], own + 1, -1
        return True

    def _list_pieces(self, spans: _Spans, shape: tiles.PieceList, first_partial: int) -> None:
        """Cuts each span into tiles of tokens, then each tile's keys into pieces."""
        step, window = self._step, self.attention.window
        _, (first, tokens) = spans.cut(shape.tokens)
        position = step.token_positions[first]
        begin = (position + 1 - window).clip(0) if window else np.zeros_like(position)
        keys = position + tokens - begin

        longest = ceil_div(int(keys.sum()), shape.wanted) if shape.wanted else int(keys.max())
        counts = -(-keys // _whole_blocks(longest))
        length = _whole_blocks(-(-keys // counts))
        counts = -(-keys // length)
        partials = np.where(counts > 1, counts * tokens, 0)
        partials = first_partial + partials.cumsum() - partials

        tile, nth = _spread(counts)
        start = begin[tile] + nth * length[tile]
        end = np.minimum(start + length[tile], (position + tokens)[tile])
        partial = np.where(counts[tile] > 1, partials[tile] + nth * tokens[tile], -1)
        seat = step.token_seats[first]
        self._write(
            shape, first[tile], tokens[tile], seat[tile], position[tile], start, end, partial
        )

        if len(tile) > len(counts):
            tile, nth = _spread(np.where(counts > 1, tokens, 0))
            merges = first[tile] + nth, counts[tile], partials[tile] + nth, tokens[tile]
            listed = self.arrays["merge_count"]
            self.arrays["merges"][listed[0] :][: len(tile)] = np.stack(merges, 1)
            listed += len(tile)

    def _expand_some(self, spans: _Spans, expansion: tiles.Expansion) -> _Spans:
        """Lists the long spans that there is room to expand, and returns the others."""
        step, listed, blocks = self._step, self.arrays["expanded_spans"], 0
        chosen: list[int] = []
        for span in np.flatnonzero(spans.tokens >= expansion.pieces.shortest).tolist():
            first = spans.first[span]
            seat, keys = step.token_seats[first], step.token_positions[first] + spans.tokens[span]
            end = blocks + ceil_div(keys, tiles.EXPANDED_BLOCK)
            if end <= expansion.most_blocks and not self._stays_absorbed(step.adapter_slot[seat]):
                listed[len(chosen)] = seat, keys, blocks, end
                chosen.append(span)
                blocks = end
        if chosen:
            self.arrays["expansion"][:] = min(expansion.heads, expansion.blocks // blocks), blocks
            self._list_expanded(spans.where(np.array(chosen)), expansion.pieces)
        return spans.where(np.delete(np.arange(len(spans.first)), chosen))

    def _list_expanded(self, spans: _Spans, shape: tiles.PieceList) -> None:
        span, (first, tokens) = spans.cut(shape.tokens)
        position, zeros = self._step.token_positions[first], np.zeros_like(first)
        block, end = self.arrays["expanded_spans"][span, 2], position + tokens
        self._write(shape, first, tokens, block, position, zeros, end, zeros - 1)

    def _write(self, shape: tiles.PieceList, *columns: Array) -> None:
        """Writes the longest pieces first, so that short ones fill the gaps at the end."""
        pieces = np.stack(columns, 1)
        order = (pieces[:, 4] - pieces[:, 5]).argsort(kind="stable")
        self.arrays[shape.name][: len(pieces), : len(columns)] = pieces[order]


def _whole_blocks(keys: Array | int) -> Array:
    return np.asarray(keys + -keys % tiles.LEAST_KEYS)


def _spread(counts: Array) -> tuple[Array, Array]:
    """Returns each item's owner and its number within that, for `counts[i]` items of owner i."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
