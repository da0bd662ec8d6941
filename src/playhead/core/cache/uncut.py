"""The ranges of a prompt that must be computed in one step, since their tokens attend both ways."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from playhead.step import PAGE_SIZE


@dataclass(frozen=True, slots=True)
class Uncut:
    """Ranges as (start, end), rising and not overlapping, such as images or an encoder's text."""

    ranges: Sequence[tuple[int, int]] = ()

    def last_cut(self, position: int) -> int:
        """Returns the last place up to `position` at which a span may end."""
        start, end = self._last_before(position)
        return start if position < end else position

    def next_cut(self, start: int) -> int:
        """Returns the first place after `start` at which a span may end."""
        return max(start + 1, self._last_before(start + 1)[1])

    def resumable(self, pages: int) -> int:
        """Returns the most pages, up to `pages`, after which a request may resume.

        A range's very end will not do, since a drafter computes the last cached token again.
        """
        while pages and (last := self._last_before(pages * PAGE_SIZE))[1] >= pages * PAGE_SIZE:
            pages = last[0] // PAGE_SIZE
        return pages

    def _last_before(self, position: int) -> tuple[int, int]:
        count = bisect_left(self.ranges, (position, 0))
        return self.ranges[count - 1] if count else (0, 0)
