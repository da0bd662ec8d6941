"""The buffers through which the runner gives a recording its step, and reads the result."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.step import (
    MAX_LISTED_IDS,
    MAX_LOGIT_BIASES,
    MAX_TOP_LOGPROBS,
    Capacity,
    pages_for,
    round_up,
)


class Edit(NamedTuple):
    """Places in one seat's row of a table that the host has written."""

    table: str
    seat: int
    first: int
    end: int


class Draws(NamedTuple):
    """A copy of what the head has written."""

    sampled_ids: NDArray[np.int32]
    sampled_logprobs: NDArray[np.float32]
    top_ids: NDArray[np.int32]
    top_logprobs: NDArray[np.float32]
    vectors: NDArray[np.float32]
    ranks: NDArray[np.int32]
    listed_logprobs: NDArray[np.float32]  # Large and seldom wanted, so a device may leave it out.


class StepBuffers:
    """Everything that varies between steps, at fixed addresses. Backends read these by name."""

    # Written through `edit`.
    TABLES = ("page_table", "state_table", "history", "bias_ids", "bias_values", "listed_ids")
    # Large and seldom used. The array after each counts from 1 through its rows, and 0 is none.
    SPARSE: ClassVar[dict[str, str]] = {"masks": "row_masks", "supplied": "token_supplies"}

    def __init__(self, capacity: Capacity) -> None:
        tokens, rows, seats = capacity.tokens, capacity.rows, capacity.seats
        # `token_slots` and `page_table` have a part for each page table, one after the other.
        tables = max(1, capacity.tables)
        unit = 4 if tables > 1 else 1  # So that every part is as well aligned as the first.

        # Written for each step.
        self.counts = np.zeros(3, np.int32)  # Tokens, sequences and rows, without padding.
        self.token_positions = np.zeros(tokens, np.int32)
        self.token_slots = np.zeros(tables * round_up(tokens, unit), np.int32)
        self.token_seats = np.zeros(tokens, np.int32)
        self.token_ahead = np.zeros(tokens, np.int32)  # The later tokens that it may attend to.
        self.rope_offsets = np.zeros((tokens, capacity.rope_axes), np.int32)  # From its position.
        self.sequence_offsets = np.zeros(seats + 1, np.int32)
        self.token_supplies = np.zeros(tokens, np.int32)
        self.supplied = np.zeros((tokens, capacity.supplied_width or 1), np.float32)
        self.row_tokens = np.zeros(rows, np.int32)
        self.row_masks = np.zeros(rows, np.int32)
        self.masks = np.zeros((rows, capacity.mask_words), np.int32)

        # Kept for each seat.
        pages = round_up(pages_for(capacity.context), unit)
        self.page_table = np.zeros((tables * seats, pages), np.int32)
        self.state_table = np.zeros((seats, max(1, capacity.state_blocks)), np.int32)
        self.state_from = np.zeros(seats, np.int32)  # As in `StateMove`, for this step.
        self.state_to = np.zeros(seats, np.int32)
        self.history = np.zeros((seats, capacity.context), np.int32)
        self.adapter_slot = np.zeros(seats, np.int32)
        self.prompt_length = np.zeros(seats, np.int32)  # Rows inside the prompt score its tokens.
        self.long_rope = np.zeros(seats, np.int32)  # 1 for LongRoPE's long frequencies, or 0.
        self.second_text = np.zeros(seats, np.int32)  # As in `TextParts`.
        self.pool_from = np.zeros(seats, np.int32)
        self.temperature = np.zeros(seats, np.float32)
        self.top_p = np.ones(seats, np.float32)
        self.top_k = np.zeros(seats, np.int32)
        self.min_p = np.zeros(seats, np.float32)
        self.presence_penalty = np.zeros(seats, np.float32)
        self.frequency_penalty = np.zeros(seats, np.float32)
        self.repetition_penalty = np.ones(seats, np.float32)
        self.bias_count = np.zeros(seats, np.int32)
        self.bias_ids = np.zeros((seats, MAX_LOGIT_BIASES), np.int32)
        self.bias_values = np.zeros((seats, MAX_LOGIT_BIASES), np.float32)
        self.seed = np.zeros(seats, np.uint64)
        self.top_count = np.zeros(seats, np.int32)
        self.prompt_top_count = np.full(seats, -1, np.int32)  # `prompt_logprobs`, or -1 for None.
        self.listed_count = np.zeros(seats, np.int32)
        self.listed_ids = np.zeros((seats, MAX_LISTED_IDS), np.int32)
        self.processed = np.zeros(seats, np.int32)

        # Written by the head. A logprob is NaN when the row's logits were not finite.
        self.sampled_ids = np.zeros(rows, np.int32)
        self.sampled_logprobs = np.zeros(rows, np.float32)
        self.top_ids = np.zeros((rows, MAX_TOP_LOGPROBS), np.int32)
        self.top_logprobs = np.zeros((rows, MAX_TOP_LOGPROBS), np.float32)
        self.ranks = np.zeros(rows, np.int32)  # 0 where none is wanted.
        self.listed_logprobs = np.zeros((rows, MAX_LISTED_IDS), np.float32)
        width = capacity.vector_width
        self.vectors = np.zeros((rows, width) if width else (0, 1), np.float32)

        self.arrays: dict[str, NDArray[Any]] = dict(vars(self))
        self.edits: list[Edit] = []
        # What the host writes whole.
        self.small = [
            n for n in self.arrays if n not in (*self.TABLES, *self.SPARSE, *Draws._fields)
        ]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def edit(self, table: str, seat: int, first: int, values: Sequence[float]) -> None:
        if values:
            self.arrays[table][seat, first : first + len(values)] = values
            self.edits.append(Edit(table, seat, first, first + len(values)))

    def sparse_rows(self) -> dict[str, NDArray[Any]]:
        """Returns the rows of each sparse buffer that this step uses."""
        counts = {name: self.arrays[index].max() for name, index in self.SPARSE.items()}
        return {name: self.arrays[name][:count] for name, count in counts.items() if count}

    def take_edits(self) -> list[Edit]:
        edits, self.edits = self.edits, []
        return edits
