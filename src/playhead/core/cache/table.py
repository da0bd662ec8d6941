"""What one request holds of each group."""

import sys
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from playhead.core.cache.digests import DigestChain
from playhead.core.cache.radix import Entry, Node
from playhead.core.cache.uncut import Uncut
from playhead.step import PAGE_SIZE


@dataclass(eq=False, slots=True)
class WindowPages:
    """A request's pages of one window group."""

    pages: list[Sequence[int]]  # The blocks of each. Those before `first` are no longer its own.
    first: int
    entries: deque[Entry]  # Of the pages from `first` on that belong to the tree.


class Save(NamedTuple):
    """A copy of a state that a step in flight makes, and that may become a snapshot."""

    end: int  # Of that step's span.
    position: int  # That the copied state is at. Its log reaches from there to `end`.
    blocks: Sequence[int]


@dataclass(eq=False, slots=True)
class SeatState:
    """A request's recurrent state."""

    blocks: Sequence[int] = ()
    position: int = 0  # That it is at, once the steps in flight have run.
    started: bool = False  # Whether a span has named its blocks.
    source: Entry | None = None  # The snapshot that it starts from, held until it is copied.
    saves: deque[Save] = field(default_factory=deque)
    anchors: list[Entry] = field(default_factory=list)  # Its source, and its stops' snapshots.
    rolling: deque[Entry] = field(default_factory=deque)  # Its reply's last two snapshots.


@dataclass(eq=False, slots=True)
class BlockTable:
    """One request's blocks. Its first pages belong to the tree, and are never written again."""

    chain: DigestChain
    uncut: Uncut
    shared: list[Node]
    matched: int  # The pages that the tree knew when it was opened. It may resume from fewer.
    pages: list[int]  # Of the full group, if there is one.
    resumed: int  # The pages that it started with.
    windows: list[WindowPages] = field(default_factory=list)
    state: SeatState | None = None
    # Page boundaries from which other requests are likely to resume, rising.
    stops: list[int] = field(default_factory=list)
    ends_at_stops: bool = False  # Spans do, where a state must be copied there.
    covered: int = 0  # The positions that have a page in every group.
    length: int = 0  # The same in pages, or 0 if no group has pages.
    reported: int = 0  # How many of those the seat's page tables have.
    may_fork: bool = False  # Its full pages then go into the tree, even with no prefix cache.
    forked_at: int = 0  # The position from which it goes on, if it began as a fork's copy.
    origin: "Fork | None" = None  # That fork, until the step that copies it has ended.

    def add_stop(self, pages: int) -> None:
        """Adds the last stop that is possible within so many pages, if that is still to come."""
        position = self.uncut.resumable(pages) * PAGE_SIZE
        if position > len(self.shared) * PAGE_SIZE and position not in self.stops:
            insort(self.stops, position)

    def next_stop(self, start: int) -> int:
        """Returns where a span from `start` must end at the latest, for a snapshot to be taken."""
        if self.ends_at_stops and (index := bisect_right(self.stops, start)) < len(self.stops):
            return self.stops[index]
        return sys.maxsize

    def take_changes(self) -> tuple[int, Sequence[int]]:
        """Returns the first page that is new since the last call, and the blocks from it on."""
        first = self.reported
        if first == self.length:
            return first, ()
        self.reported = self.length
        if not self.windows:
            return first, self.pages[first:]
        blocks: list[int] = []
        for index in range(first, self.length):
            blocks += self.pages[index : index + 1]
            for window in self.windows:
                blocks += window.pages[index]
        return first, blocks


@dataclass(eq=False, slots=True)
class Fork:
    """A table that has ended at `position`, and that others will go on from."""

    table: BlockTable
    position: int
    claims: int  # The requests that may yet want it.
    readers: int = 0  # The tables that have it as their origin.
