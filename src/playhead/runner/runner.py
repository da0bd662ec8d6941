"""Runs steps on a recorded program."""

from playhead.backends.contract import Layout, Program, Recording
from playhead.runner.slots import SlotTable
from playhead.step import PAGE_SIZE, SPARE_PAGE, Admission, ScoredToken, Step, StepResult


class Runner:
    def __init__(self, program: Program, layout: Layout, eager: bool = False) -> None:
        self.program = program
        self.eager = eager
        self.slots = SlotTable(program.adapters, layout.capacity.adapters)
        self._buffers = program.buffers
        self._capacity = layout.capacity
        self._vocab = layout.graph.vocab
        self._largest_vocab = layout.graph.largest_vocab

    def run(self, step: Step) -> StepResult:
        """One replay of the body, then one of the head for each block of rows."""
        rows = self._write_tokens(step)
        self._play(self.program.body)
        result: list[ScoredToken] = []
        for first in range(0, len(rows), self._capacity.rows):
            block = rows[first : first + self._capacity.rows]
            self._write_rows(block)
            self._play(self.program.head)
            result += self._read_rows(len(block))
        return result

    def close(self) -> None:
        """Lets go of the weights, the adapters and the cache."""
        del self.program, self.slots

    def _play(self, recording: Recording) -> None:
        if self.eager:
            for index in range(len(recording)):
                recording.launch(index)
        else:
            recording.replay()

    def _write_tokens(self, step: Step) -> list[int]:
        """Returns the indices of the tokens that need logits."""
        to = self._buffers
        positions: list[int] = []
        seats: list[int] = []
        rows: list[int] = []
        offsets = [0]
        slots = self.slots.fill(span.adapter for span in step)
        for span, slot in zip(step, slots, strict=True):
            seat, start, end, span_rows, first_page, pages, admission, drafts, _ = span
            to.adapter_slot[seat] = slot
            if admission:
                self._take_seat(seat, admission)
            if pages:
                to.page_table[seat, first_page : first_page + len(pages)] = pages
            if drafts:
                to.history[seat, end - len(drafts) : end] = drafts
            positions += range(start, end)
            seats += [seat] * (end - start)
            rows += range(len(seats) - span_rows, len(seats))
            offsets.append(len(seats))

        count = len(seats)
        to.counts[:2] = count, len(step)
        to.sequence_offsets[: len(offsets)] = offsets
        to.token_positions[:count] = positions
        to.token_seats[:count] = seats
        page, within = divmod(to.token_positions[:count], PAGE_SIZE)
        to.token_slots[:count] = to.page_table[to.token_seats[:count], page] * PAGE_SIZE + within
        if (padded := self._capacity.padded(count)) > count:
            to.token_positions[count:padded] = to.token_seats[count:padded] = 0
            to.token_slots[count:padded] = SPARE_PAGE * PAGE_SIZE
        return rows

    def _take_seat(self, seat: int, admission: Admission) -> None:
        to, sampling = self._buffers, admission.sampling
        to.history[seat, : len(admission.tokens)] = admission.tokens
        to.prompt_length[seat] = admission.prompt_length
        to.temperature[seat] = sampling.temperature
        to.top_p[seat] = sampling.top_p
        to.top_k[seat] = min(sampling.top_k, self._largest_vocab)
        to.min_p[seat] = sampling.min_p
        to.presence_penalty[seat] = sampling.presence_penalty
        to.frequency_penalty[seat] = sampling.frequency_penalty
        to.repetition_penalty[seat] = sampling.repetition_penalty
        to.seed[seat] = sampling.seed
        to.top_count[seat] = min(sampling.top_logprobs, self._vocab)
        to.bias_count[seat] = len(sampling.logit_bias)
        for i, (token, bias) in enumerate(sampling.logit_bias):
            to.bias_ids[seat, i], to.bias_values[seat, i] = token, bias

    def _write_rows(self, rows: list[int]) -> None:
        padded = self._capacity.padded(len(rows))
        self._buffers.counts[2] = len(rows)
        self._buffers.row_tokens[:padded] = rows + [0] * (padded - len(rows))

    def _read_rows(self, count: int) -> list[ScoredToken]:
        of = self._buffers
        ids, logprobs = of.sampled_ids[:count].tolist(), of.sampled_logprobs[:count].tolist()
        top_counts = of.top_count[of.token_seats[of.row_tokens[:count]]].tolist()
        tops = [self._read_top(row, top) if top else () for row, top in enumerate(top_counts)]
        return list(map(ScoredToken, ids, logprobs, tops))

    def _read_top(self, row: int, count: int) -> tuple[tuple[int, float], ...]:
        ids, logprobs = self._buffers.top_ids[row, :count], self._buffers.top_logprobs[row, :count]
        return tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))
