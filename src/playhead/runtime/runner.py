"""Runs steps on a recorded program."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress, pairwise

import numpy as np
from numpy.typing import NDArray

from playhead.backends.contract import Layout, Program, Recording
from playhead.runtime.rope_offsets import RopeOffsets
from playhead.runtime.slots import SlotTable
from playhead.step import (
    BASE_SLOT,
    PAGE_SIZE,
    SPARE_BLOCK,
    Admission,
    BlockCopies,
    Masks,
    ScoredTokens,
    Span,
    Step,
    Supplied,
    ranges,
)
from playhead.step_buffers import Draws

Pending = Callable[[], ScoredTokens]  # Waits for a step to end, and gives each row's next token.
# Called once the body has started, so that a device is not kept idle.
Masking = Callable[[], Masks]


class Runner:
    """Writes each step into the step buffers, and replays the recordings on them."""

    def __init__(self, program: Program, layout: Layout, eager: bool = False) -> None:
        self.program = program
        self.eager = eager
        self.slots = SlotTable(program.adapters, layout.capacity)
        self._buffers = program.buffers
        self._capacity = layout.capacity
        self._vocab = layout.graph.vocab
        self._largest_vocab = layout.graph.largest_vocab
        self._supplied: dict[int, Sequence[Supplied]] = {}  # By seat, until they have been read.
        self._two_way: dict[int, Sequence[range]] = {}  # The same.
        self._copies: list[BlockCopies] = []  # Of the seats that this step's requests take.
        self._rope = RopeOffsets(layout.capacity) if layout.capacity.rope_axes > 1 else None
        self._indices = np.arange(layout.capacity.tokens + 1)
        self._countdown = np.arange(layout.capacity.tokens, dtype=np.int32)[::-1]

    def run(self, step: Step, masking: Masking | None = None) -> Pending:
        """Starts one replay of the body, then one of the head for each block of rows."""
        rows = self._write_tokens(step)
        return self._start(step, rows, self.program.body, self.program.head, masking)

    def draft(self, step: Step) -> Pending:
        """Runs a step with the model's graph for drafting, whose rows are each span's first.

        In its two-way layers, each token sees its whole span.
        """
        rows, offsets = self._write_tokens(step, first_rows=True), self._buffers.sequence_offsets
        if self._buffers.counts[0] > len(step):
            for first, end in pairwise(offsets[: len(step) + 1].tolist()):
                self._look_ahead(first, end - first)
        body, head = self.program.drafting
        return self._start(step, rows, body, head, None)

    def _start(
        self,
        step: Step,
        rows: NDArray[np.intp],
        body: Recording,
        head: Recording,
        masking: Masking | None,
    ) -> Pending:
        program, of, block = self.program, self._buffers, self._capacity.rows
        self._write_rows(rows[:block])
        program.link.send()
        moves = [span for span in step if span.state] if self._capacity.state_blocks else ()
        self._copy_states(moves, saving=False)
        while self._copies:
            program.blocks.copy(*self._copies.pop())
        play(body, self.eager)
        self._copy_states(moves, saving=True)
        of.token_supplies.fill(0)
        of.token_ahead.fill(0)
        masks, fetched = masking() if masking else None, []
        for first in range(0, len(rows), block):
            if first:
                self._write_rows(rows[first : first + block])
                program.link.send()
            if masks:
                self._write_masks(masks, first)
                program.link.send_masks()
            play(head, self.eager)
            fetched.append(program.link.fetch())
        if not fetched:  # Or with nothing to wait for, a prompt's chunks would all be queued.
            fetched.append(program.link.fetch())
        if self._capacity.vector_width:
            return partial(_read_vectors, fetched, len(rows))
        seats = of.token_seats[rows]
        wanted = of.top_count[seats], of.prompt_top_count[seats], of.listed_count[seats]
        return partial(_read_rows, fetched, block, *wanted)

    def close(self) -> None:
        """Lets go of the weights, the adapters and the cache."""
        del self.program, self.slots

    def _write_tokens(self, step: Step, first_rows: bool = False) -> NDArray[np.intp]:
        """Writes the spans, and returns the indices of the tokens that need logits."""
        to, tables, seat_count = self._buffers, self._capacity.tables, self._capacity.seats
        *numbers, _, pages, admissions, drafts, adapters, repeats, moves = zip(*step, strict=True)
        seats, starts, ends, rows = np.array(numbers, np.intp)
        lengths = ends - starts
        offsets = to.sequence_offsets[: len(step) + 1]
        # Most steps have one token in each span. They need no running sum and no repeat, for which
        # NumPy would let go of the GIL, so that the replay would wait for other threads.
        count = sum(numbers[2]) - sum(numbers[1])
        is_flat = count == len(step) and all(numbers[3])
        offsets[1:] = self._indices[1 : count + 1] if is_flat else lengths.cumsum()

        to.adapter_slot[seats] = self.slots.fill(adapters) if any(adapters) else BASE_SLOT
        for span in compress(step, admissions):
            assert span.admission
            self._take_seat(span.seat, span.admission)
        for span in compress(step, pages):
            for table in range(tables):
                blocks = span.changed_pages[table::tables]
                to.edit(
                    "page_table", table * seat_count + span.seat, span.first_changed_page, blocks
                )
        if self._capacity.state_blocks:
            to.state_from[seats], to.state_to[seats] = starts, ends
            for span in compress(step, moves):
                assert span.state
                to.state_from[span.seat], to.state_to[span.seat] = span.state[:2]
                to.edit("state_table", span.seat, 0, span.state.blocks)
        for span in compress(step, drafts):
            to.edit("history", span.seat, span.end - len(span.drafts), span.drafts)
        if self._supplied:
            for span, first_token in zip(step, offsets.tolist(), strict=False):
                if span.seat in self._supplied:
                    self._supply(span, first_token)
        if self._two_way:
            for span, first_token in zip(step, offsets.tolist(), strict=False):
                if span.seat in self._two_way:
                    self._mark_two_way(span, first_token)

        to.counts[:2] = count, len(step)
        to.token_positions[:count] = starts if is_flat else ranges(starts, lengths)
        to.token_seats[:count] = seats if is_flat else seats.repeat(lengths)
        if self._rope:
            self._rope.write(step, to.token_seats[:count], to.rope_offsets)
        page, within = divmod(to.token_positions[:count], PAGE_SIZE)
        slots = to.token_slots.reshape(max(1, tables), -1)
        for table in range(tables):
            page_table = to.page_table[table * seat_count :]
            slots[table, :count] = page_table[to.token_seats[:count], page] * PAGE_SIZE + within
        if any(repeats):
            slots[:, offsets[:-1].compress(repeats)] = SPARE_BLOCK * PAGE_SIZE
        if (padded := self._capacity.padded(count)) > count:
            to.token_positions[count:padded] = to.token_seats[count:padded] = 0
            slots[:, count:padded] = SPARE_BLOCK * PAGE_SIZE
        if is_flat:
            return self._indices[:count]
        return ranges(offsets[1:] - (lengths if first_rows else rows), rows)

    def _copy_states(self, spans: Sequence[Span], saving: bool) -> None:
        """Copies seats' recurrent states to the spans' snapshots, or else from them."""
        own: list[int] = []
        snapshots: list[int] = []
        for span in spans:
            assert span.state
            if blocks := span.state.save if saving else span.state.restore:
                own += self._buffers.state_table[span.seat].tolist()
                snapshots += blocks
        if own:
            self.program.blocks.copy(*((own, snapshots) if saving else (snapshots, own)))

    def _supply(self, span: Span, first_token: int) -> None:
        to = self._buffers
        for each in self._supplied[span.seat]:
            rows = each.rows[max(0, span.start - each.start) : max(0, span.end - each.start)]
            token, used = first_token + max(0, each.start - span.start), to.token_supplies.max()
            to.token_supplies[token : token + len(rows)] = used + 1 + np.arange(len(rows))
            to.supplied[used : used + len(rows)] = rows
        if all(span.end >= each.start + len(each.rows) for each in self._supplied[span.seat]):
            del self._supplied[span.seat]

    def _mark_two_way(self, span: Span, first_token: int) -> None:
        for each in self._two_way[span.seat]:
            start, end = max(each.start, span.start), min(each.stop, span.end)
            if start < end:
                self._look_ahead(first_token + start - span.start, end - start)
        if span.end >= self._two_way[span.seat][-1].stop:
            del self._two_way[span.seat]

    def _look_ahead(self, first_token: int, count: int) -> None:
        """Lets so many consecutive tokens of the step see each other."""
        self._buffers.token_ahead[first_token : first_token + count] = self._countdown[-count:]

    def _take_seat(self, seat: int, admission: Admission) -> None:
        to, sampling = self._buffers, admission.sampling
        self._supplied.pop(seat, None)
        if admission.supplied:
            self._supplied[seat] = admission.supplied
        self._two_way.pop(seat, None)
        if admission.two_way:
            self._two_way[seat] = admission.two_way
        if admission.copies and admission.copies.sources:
            self._copies.append(admission.copies)
        if self._rope:
            self._rope.seat(seat, admission.supplied)
        to.edit("history", seat, 0, admission.tokens)
        to.prompt_length[seat] = admission.prompt_length
        to.long_rope[seat] = admission.long_rope
        if admission.parts:  # It draws nothing.
            to.second_text[seat], to.pool_from[seat] = admission.parts
            return
        to.temperature[seat] = sampling.temperature
        to.top_p[seat] = sampling.top_p
        to.top_k[seat] = min(sampling.top_k, self._largest_vocab)
        to.min_p[seat] = sampling.min_p
        to.presence_penalty[seat] = sampling.presence_penalty
        to.frequency_penalty[seat] = sampling.frequency_penalty
        to.repetition_penalty[seat] = sampling.repetition_penalty
        to.seed[seat] = sampling.seed
        to.top_count[seat] = min(sampling.top_logprobs, self._vocab)
        prompt_tops = -1 if sampling.prompt_logprobs is None else sampling.prompt_logprobs
        to.prompt_top_count[seat] = min(prompt_tops, self._vocab)
        to.processed[seat] = sampling.processed_logprobs
        to.listed_count[seat] = len(sampling.logprob_token_ids)
        to.edit("listed_ids", seat, 0, sampling.logprob_token_ids)
        to.bias_count[seat] = len(sampling.logit_bias)
        to.edit("bias_ids", seat, 0, [token for token, _ in sampling.logit_bias])
        to.edit("bias_values", seat, 0, [bias for _, bias in sampling.logit_bias])

    def _write_rows(self, rows: NDArray[np.intp]) -> None:
        to, count = self._buffers, len(rows)
        to.counts[2] = count
        to.row_tokens[:count] = rows
        to.row_tokens[count : self._capacity.padded_rows(count)] = 0
        to.row_masks.fill(0)

    def _write_masks(self, masks: Masks, first_row: int) -> None:
        start, end = (bisect_left(masks.rows, first_row + n) for n in (0, self._capacity.rows))
        rows = np.array(masks.rows[start:end], np.intp) - first_row
        used, places = np.unique(masks.chosen[start:end], return_inverse=True)
        self._buffers.row_masks[rows] = places + 1
        for place, mask in enumerate(used.tolist()):
            self._buffers.masks[place] = masks.bits[mask]


def play(recording: Recording, eager: bool) -> None:
    if eager:
        for index in range(len(recording)):
            recording.launch(index)
    else:
        recording.replay()


def _read_vectors(fetched: Sequence[Callable[[], Draws]], rows: int) -> ScoredTokens:
    """Returns a pooling model's rows. As for a token, a logprob of NaN marks one that failed."""
    vectors = np.concatenate([wait().vectors for wait in fetched])[:rows]
    logprobs = np.where(np.isfinite(vectors).all(1), np.float32(0), np.float32("nan"))
    zeros = np.zeros(rows, np.int32)
    none = logprobs[:, None]
    return ScoredTokens(zeros, logprobs, zeros, zeros[:, None], none, zeros, none, zeros, vectors)


def _read_rows(
    fetched: Sequence[Callable[[], Draws]],
    block: int,
    top_counts: NDArray[np.int32],
    prompt_top_counts: NDArray[np.int32],
    listed_counts: NDArray[np.int32],
) -> ScoredTokens:
    """Returns the rows of a step. The counts are those of each row's seat."""
    # A step leaves the caches cold, and then each further kind of NumPy call costs dearly.
    most_tops = max([0, *top_counts.tolist(), *prompt_top_counts.tolist()])
    blocks, most_listed = [], max([0, *listed_counts.tolist()])
    for index, wait in enumerate(fetched):
        part, draws = slice(index * block, (index + 1) * block), wait()
        rows = len(top_counts[part])
        blocks.append(
            ScoredTokens(
                draws.sampled_ids[:rows],
                draws.sampled_logprobs[:rows],
                np.where(draws.ranks[:rows], prompt_top_counts[part], top_counts[part]),
                draws.top_ids[:rows, :most_tops],
                draws.top_logprobs[:rows, :most_tops],
                listed_counts[part],
                draws.listed_logprobs[:rows, :most_listed],
                draws.ranks[:rows],
            )
        )
    return ScoredTokens.join(blocks)
