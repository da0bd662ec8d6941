"""RoPE's positions where they differ from the cache's, as they do in and after Qwen's images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from playhead.step import Capacity, Span, Supplied


class RopeOffsets:
    """For each seat, what RoPE adds to a token's position on each axis.

    Supplied embeddings may have positions of their own, such as an image's rows and columns. The
    text after them goes on from the highest of those, so all its axes have one offset.
    """

    def __init__(self, capacity: Capacity) -> None:
        self._axes = capacity.rope_axes
        self._last = np.zeros(capacity.seats, np.int32)  # Of the text after the last image.
        self._earlier: dict[int, NDArray[np.int32]] = {}  # [position, axis], until it is read.

    def seat(self, seat: int, supplied: Sequence[Supplied]) -> None:
        parts, end, offset = [], 0, 0
        for each in supplied:
            if each.positions is not None:
                count = len(each.positions)
                parts.append(np.full((each.start - end, self._axes), offset))
                parts.append(offset + each.positions - np.arange(count)[:, None])
                end, offset = each.start + count, offset + each.positions.max() + 1 - count
        self._last[seat] = offset
        self._earlier.pop(seat, None)
        if parts:
            self._earlier[seat] = np.concatenate(parts, dtype=np.int32)

    def write(self, step: Sequence[Span], seats: NDArray[np.int32], to: NDArray[np.int32]) -> None:
        """Writes the offsets of a step's tokens, whose `seats` are given."""
        to[: len(seats)] = self._last[seats, None]
        first = 0
        for span in step if self._earlier else ():
            if (earlier := self._earlier.get(span.seat)) is not None:
                own = earlier[span.start : span.end]
                to[first : first + len(own)] = own
                if span.end >= len(earlier):
                    del self._earlier[span.seat]
            first += span.end - span.start
