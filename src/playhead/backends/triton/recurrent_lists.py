"""The lists of work for the recurrent layers' kernels."""

import numpy as np

from playhead.backends.triton import recurrent_sizes
from playhead.backends.triton.recurrent_sizes import CHUNK, CONV_TOKENS, RecurrentSizes
from playhead.checkpoint.tensors import Array
from playhead.step import ranges
from playhead.step_buffers import StepBuffers


class RecurrentLists:
    """A row of zeros is no work, which is what padding gets."""

    def __init__(self, step: StepBuffers, sizes: RecurrentSizes, tokens: int) -> None:
        self._step, self._sizes = step, sizes
        shapes = {
            "conv_tiles": (sizes.conv_tiles(tokens), recurrent_sizes.TILE_WORDS),
            "stepped_spans": (sizes.stepped_spans(tokens), recurrent_sizes.SPAN_WORDS),
            "stepped_count": (1, 1),
            "chunked_spans": (sizes.chunked_spans(tokens), recurrent_sizes.SPAN_WORDS),
            "first_chunks": (sizes.chunked_spans(tokens), 1),  # Of each chunked span.
            "chunks": (sizes.chunks(tokens), 2),  # First token, tokens.
        }
        self.arrays: dict[str, Array] = {
            name: np.zeros((max(1, rows), words), np.int32)
            for name, (rows, words) in shapes.items()
        }

    def update(self) -> None:
        step = self._step
        for array in self.arrays.values():
            array.fill(0)
        offsets = step.sequence_offsets[: step.counts[1] + 1]
        first, tokens = offsets[:-1], np.diff(offsets)
        seats, starts = step.token_seats[first], step.token_positions[first]
        spans = np.stack([first, tokens, seats, starts], 1)

        counts = -(-tokens // CONV_TOKENS)
        skipped = ranges(np.zeros_like(counts), counts) * CONV_TOKENS
        own = np.minimum(tokens.repeat(counts) - skipped, CONV_TOKENS)
        self._write("conv_tiles", np.column_stack([spans.repeat(counts, 0), skipped, own]))

        # The chunked kernels neither read nor write a log.
        is_chunked = (tokens >= recurrent_sizes.SHORTEST_CHUNKED) & self._sizes.is_chunked
        if is_chunked.any():
            is_chunked &= step.state_from[seats] == starts
            is_chunked &= step.state_to[seats] == starts + tokens
            self._list_chunks(spans[is_chunked])
            spans = spans[~is_chunked]
        self._write("stepped_spans", spans)
        self.arrays["stepped_count"].fill(len(spans))

    def _list_chunks(self, spans: Array) -> None:
        """Cuts the spans at the positions that are multiples of `CHUNK`."""
        self._write("chunked_spans", spans)
        first, tokens, _, start = spans.T
        counts = (start + tokens - 1) // CHUNK + 1 - start // CHUNK
        self._write("first_chunks", (counts.cumsum() - counts)[:, None])
        edges = ranges(start // CHUNK, counts) * CHUNK
        begins = np.maximum(edges, start.repeat(counts))
        ends = np.minimum(edges + CHUNK, (start + tokens).repeat(counts))
        self._write("chunks", np.stack([begins + (first - start).repeat(counts), ends - begins], 1))

    def _write(self, name: str, rows: Array) -> None:
        self.arrays[name][: len(rows)] = rows
