"""Scores a tree of continuations. Each of its segments runs as a request of its own.

A segment starts when its parent has ended, from a fork of that one's table. The fork only saves
work: without it, a segment resumes from the prefix cache as any request would.
"""

from collections import defaultdict
from collections.abc import Iterator

from playhead.core.cache.forks import Forks
from playhead.core.cache.table import BlockTable, Fork
from playhead.core.scheduler.request import Request


class Walk:
    """How far a request that has segments has come."""

    def __init__(self, whole: Request, forks: Forks, most: int) -> None:
        """Up to `most` segments are requests at a time, since each holds a copy of the prompt."""
        self.active: dict[Request, int] = {}  # With the index of each one's segment.
        self._whole = whole
        self._forks = forks
        self._most = most
        self._children: defaultdict[int, list[int]] = defaultdict(list)
        ends: dict[int, int] = {-1: 0}
        for index, segment in enumerate(whole.segments):
            self._children[segment.parent].append(index)
            ends[index] = ends[segment.parent] + len(segment.tokens)
        whole.longest = max(ends.values()) + 1
        # A stack of segments with their parents, so that few forks are open at once.
        self._due: list[tuple[int, Request | None, Fork | None]] = []
        self._due += [(index, None, None) for index in self._children[-1]]

    def start_due(self) -> Iterator[Request]:
        """Yields the requests of the segments that can start."""
        while self._due and len(self.active) < self._most:
            index, parent, fork = self._due.pop()
            request = self._whole.for_segment(self._whole.segments[index], parent, fork)
            self.active[request] = index
            yield request

    def is_parent(self, request: Request) -> bool:
        return self.active[request] in self._children

    def end(self, request: Request, table: BlockTable | None = None) -> None:
        """Notes that a segment has ended. Given its `table`, its children go on from that."""
        index = self.active.pop(request)
        if request.fork:
            self._forks.give_up(request.fork)
        if table:
            children = self._children[index]
            fork = self._forks.keep(table, request.end, len(children))
            self._due += [(child, request, fork) for child in children]

    def abandon(self) -> None:
        """Forgets the segments that have not started."""
        while self._due:
            if fork := self._due.pop()[2]:
                self._forks.give_up(fork)
