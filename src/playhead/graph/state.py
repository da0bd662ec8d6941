"""The kinds of state that an op can keep for a sequence between steps."""

from dataclasses import dataclass

from playhead.step import PAGE_SIZE, ceil_div, round_up


@dataclass(frozen=True)
class Paged:
    """So many numbers for each token, or for each `group` of them, in the KV cache's type."""

    numbers: int
    window: int = 0  # Only this many of the last tokens are read; 0 for all.
    group: int = 1
    least_item_bytes: int = 1  # It takes a wider type than the cache's, if that is narrower.

    @property
    def rows(self) -> int:
        """The most groups that end in one page."""
        return ceil_div(PAGE_SIZE, self.group)

    def page_bytes(self, item_bytes: int) -> int:
        return round_up(self.rows * self.numbers * max(item_bytes, self.least_item_bytes), 16)


@dataclass(frozen=True)
class Recurrent:
    """So many pieces of so many float32s for each sequence. A piece is contiguous."""

    pieces: int
    floats: int


State = Paged | Recurrent
