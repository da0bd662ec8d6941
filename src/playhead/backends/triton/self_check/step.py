"""Made-up steps that reach each path of an op's kernels, within whatever limits the engine has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from playhead.backends.contract import Layout
from playhead.backends.triton import sparse_sizes
from playhead.backends.triton.recurrent_sizes import SHORTEST_CHUNKED
from playhead.backends.triton.tiles import ABSORBED_SPAN
from playhead.checkpoint.tensors import Array
from playhead.graph import ops
from playhead.graph.ops import Op
from playhead.graph.state import Recurrent
from playhead.step import PAGE_SIZE, Capacity, pages_for
from playhead.step_buffers import StepBuffers

ADAPTER_SLOT = 1

_CACHED_PREFIX = 150  # It ends within a page, and is long enough for its keys to be split.
_WIDEST_WINDOW = 1024  # Of those that a sequence is made long enough to slide.
_READ_OR_WRITE_KEYS = ops.StoreKeys, ops.Select, ops.SparseAttention
_SAMPLERS: list[dict[str, float]] = [
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3, "top_count": 5},
    {"temperature": 0, "repetition_penalty": 4, "top_count": 2, "processed": 1},
    {"temperature": 1, "min_p": 0.02, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"temperature": 0.7, "top_p": 0.95, "bias_count": 2, "listed_count": 2},
    # It scores a token that is given.
    {"temperature": 1, "prompt_length": 1 << 20, "prompt_top_count": 2, "listed_count": 1},
    {"temperature": 0.6, "top_k": 9, "top_count": 2, "processed": 1},
]


class TrialSpan(NamedTuple):
    """The part of the step that is one sequence's. Its seat is its place in the list."""

    first: int  # Among the step's tokens.
    tokens: int
    cached: int  # The positions before them.

    @property
    def length(self) -> int:
        return self.cached + self.tokens


class TrialStep:
    """A made-up step for one op.

    Every token is a row of the head too. Only the first sequence may have an adapter.
    """

    def __init__(
        self, layout: Layout, op: Op, bucket: int, in_head: bool, adapted: bool, seed: int
    ) -> None:
        capacity, random = layout.capacity, np.random.default_rng(seed)
        self.spans = _fitted(_wanted_spans(op, min(bucket, capacity.tokens)), capacity)
        has_state = isinstance(op.state, Recurrent) or isinstance(op, ops.PreviousHidden)
        if has_state:
            del self.spans[(capacity.blocks - 1) // capacity.state_blocks :]
        self.tokens = sum(span.tokens for span in self.spans)
        self.first_page = capacity.blocks  # The last pages are used, whose addresses are largest.
        self.buffers = to = StepBuffers(capacity)
        self._columns = 2 + max(span.length for span in self.spans)  # That the tables use.
        # Only the op's own page table is filled.
        table = (
            layout.blocks.pages[op.layer].table
            if isinstance(op, ops.Attention | ops.FillPages)
            else 0
        )
        self._page_table = to.page_table[table * capacity.seats :]
        token_slots = to.token_slots.reshape(max(1, capacity.tables), -1)[table]

        ids = random.integers(layout.graph.vocab, size=min(self._columns, capacity.context))
        if isinstance(op, ops.Embed) and op.alias:
            ids[::2] = op.alias[0]
        for seat, span in enumerate(self.spans):
            pages, tokens = pages_for(span.length), slice(span.first, span.first + span.tokens)
            self.first_page -= pages
            self._page_table[seat, :pages] = self.first_page + random.permutation(pages)
            to.history[seat, : len(ids)] = ids
            to.sequence_offsets[seat + 1] = tokens.stop
            to.token_seats[tokens] = seat
            to.token_positions[tokens] = range(span.cached, span.length)
            # The middle half of a span looks both ways, in the layers that do.
            two_way = to.token_ahead[tokens][span.tokens // 4 : span.tokens - span.tokens // 4]
            two_way[:] = np.arange(len(two_way))[::-1]
            token_slots[tokens] = self.slots(seat)[span.cached :]
        if isinstance(op, _READ_OR_WRITE_KEYS):  # They may use any table, or two.
            for stacked in (to.page_table, to.token_slots):
                parts = stacked.reshape(capacity.tables, -1)
                parts[1:] = parts[0]
        rows = self.tokens if in_head else 0
        to.counts[:] = self.tokens, len(self.spans), rows
        to.row_tokens[:rows] = np.arange(rows)[:: 1 if isinstance(op, ops.ChoosePath) else -1]
        to.adapter_slot[0] = ADAPTER_SLOT if adapted else 0
        to.long_rope[0] = capacity.short_context > 0
        to.rope_offsets[: self.tokens] = -random.integers(9, size=(self.tokens, capacity.rope_axes))
        to.second_text[0] = self.spans[0].length - self.spans[0].tokens // 2
        to.pool_from[0] = 2
        to.token_supplies[: self.tokens : 2] = isinstance(op, ops.InputEmbeddings)
        to.supplied[0] = random.standard_normal(to.supplied.shape[1])
        if has_state:
            self._place_states(capacity, getattr(op, "lookahead", 0), random)
        if isinstance(op, ops.KeepSelection) or getattr(op, "as_first_draft", False):
            for seat, span in enumerate(self.spans):  # Every other one starts with a later draft.
                to.state_from[seat] = max(0, span.cached - seat % 2)
        if isinstance(op, ops.Sample):
            self._choose_samplers(layout.graph.vocab, random)

    def slots(self, seat: int) -> Array:
        """Returns where the cache holds each position of a sequence."""
        page, within = np.divmod(np.arange(self.spans[seat].length), PAGE_SIZE)
        return np.asarray(self._page_table[seat, page] * PAGE_SIZE + within)

    def copy_to(self, on_device: Mapping[str, Tensor], lists: Mapping[str, Array]) -> None:
        """Copies the step to the device: of the large buffers, only the parts that are used."""
        for name, array in {**self.buffers.arrays, **lists}.items():
            used: tuple[slice, ...] = (slice(None),)
            if name == "page_table":
                used = (slice(None), slice(pages_for(self._columns)))
            elif name in self.buffers.TABLES and name != "state_table":
                used = (slice(len(self.spans)), slice(self._columns))
            elif name in self.buffers.SPARSE:
                used = (slice(1),)
            target = on_device[name][used]
            target.copy_(torch.from_numpy(array[used].copy()).view(target.dtype))

    def _place_states(
        self, capacity: Capacity, lookahead: int, random: np.random.Generator
    ) -> None:
        """A short span's state is as far behind as it can be, before the step and after it."""
        to, seats = self.buffers, len(self.spans)
        blocks = capacity.blocks - 1 - random.permutation(seats * capacity.state_blocks)
        to.state_table[:seats] = blocks.reshape(seats, -1)
        for seat, span in enumerate(self.spans):
            lag = lookahead if span.tokens < SHORTEST_CHUNKED else 0
            to.state_from[seat] = max(0, span.cached - lag)
            to.state_to[seat] = max(0, span.length - lag)

    def _choose_samplers(self, vocab: int, random: np.random.Generator) -> None:
        to = self.buffers
        for seat, settings in enumerate(_SAMPLERS[: len(self.spans)]):
            for name, value in settings.items():
                to.arrays[name][seat] = value
            to.seed[seat] = random.integers(1 << 63)
            to.bias_ids[seat, :2], to.bias_values[seat, :2] = (0, vocab - 1), (-5, 15)
            to.listed_ids[seat, :2] = vocab - 1, 1
        np.minimum(to.top_count, vocab, out=to.top_count)
        if 32 * to.masks.shape[1] >= vocab:  # A draft model has no room for masks.
            to.masks[0] = random.integers(-1 << 31, 1 << 31, to.masks.shape[1])
            to.row_masks[self.tokens // 2] = 1


def _wanted_spans(op: Op, bucket: int) -> list[tuple[int, int]]:
    """Returns the tokens and the cached positions of a prompt's chunk, and of decode beside it."""
    if isinstance(op, ops.PoolRows):  # Whole texts.
        return [(bucket - bucket // 4, 0), (bucket // 4, 0)][: 1 + (bucket >= 4)]
    if isinstance(op, ops.ChoosePath):
        return [(min(bucket, 3), 20), (2, 20)][: 1 + (bucket >= 5)]
    if isinstance(op, ops.Sample):
        return [(1, 20)] * min(bucket, len(_SAMPLERS))
    if (
        isinstance(op, ops.PreviousHidden) and not op.inputs
    ):  # Drafting has one token for each request.
        return [(1, 21), (1, 0)][:bucket]
    if isinstance(op, ops.Select | ops.SparseAttention):
        # Enough keys to select from, and to fill the list of candidates more than once.
        is_select = isinstance(op, ops.Select)
        keys = 6 * op.count + 2 * sparse_sizes.CHUNK if is_select else op.count + _CACHED_PREFIX
        cached = keys * (op.keys.group if isinstance(op, ops.Select) else op.group)
        short = [(1, 0), (2, 21), (1, _CACHED_PREFIX)][: bucket // 4]
        return [(min(bucket - sum(tokens for tokens, _ in short), 6), cached), *short]
    window = 0
    if isinstance(op, ops.Attention):
        window, bucket = min(op.window, _WIDEST_WINDOW), min(bucket, ABSORBED_SPAN)
    short = [(1, 2 * _CACHED_PREFIX + window), (1, 0), (2, 21)][: bucket // 8]
    return [(bucket - sum(tokens for tokens, _ in short), _CACHED_PREFIX), *short]


def _fitted(wanted: Sequence[tuple[int, int]], capacity: Capacity) -> list[TrialSpan]:
    """Cuts them down to the seats, the context and the pages that there are."""
    spans, first, pages = [], 0, capacity.blocks - 1
    for tokens, cached in wanted[: capacity.seats]:
        if room := min(capacity.context - 1, pages * PAGE_SIZE):  # A draw takes one more place.
            tokens = min(tokens, room)
            spans.append(TrialSpan(first, tokens, min(cached, room - tokens)))
            first, pages = first + tokens, pages - pages_for(spans[-1].length)
    return spans
