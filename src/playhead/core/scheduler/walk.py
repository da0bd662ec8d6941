"""Scores trees of continuations. Each segment of a tree runs as a request of its own.

A segment starts when its parent has ended, from a fork of that one's table. The fork only saves
work: without it, a segment resumes from the prefix cache as any request would.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from playhead.core.cache.forks import Forks
from playhead.core.cache.table import Fork
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.seating import Seating


class _Due(NamedTuple):
    """A segment that can start, with its parent's request and fork unless it is a root."""

    segment: int
    parent: Request | None = None
    fork: Fork | None = None


@dataclass(eq=False, slots=True)
class _Walk:
    """How far one tree has come."""

    children: dict[int, list[int]]
    due: list[_Due]  # A stack, so that few forks are open at once.
    active: dict[Request, int] = field(default_factory=dict)  # With each one's segment.


class Walks:
    """Runs the requests that have segments. They never queue or take a seat themselves."""

    def __init__(
        self,
        seating: Seating,
        forks: Forks,
        most: int,
        after_flights: Callable[[Callable[[], None]], None],
    ) -> None:
        """Up to `most` of a tree's segments are requests at once, since each copies the prompt."""
        self._seating = seating
        self._forks = forks
        self._most = most
        self._after_flights = after_flights
        self._walks: dict[Request, _Walk] = {}

    def start(self, whole: Request) -> None:
        children, ends = defaultdict[int, list[int]](list), {-1: 0}
        for index, segment in enumerate(whole.segments):
            children[segment.parent].append(index)
            ends[index] = ends[segment.parent] + len(segment.tokens)
        whole.longest = max(ends.values()) + 1
        self._walks[whole] = _Walk(dict(children), [*map(_Due, children[-1])])
        for request in self._take_due(whole):
            self._seating.add(request)

    def stop(self, whole: Request) -> None:
        """Ends a tree's segments, and gives up its forks."""
        if walk := self._walks.pop(whole, None):
            for due in walk.due:
                self._forks.give_up(due.fork)
            for request in walk.active:
                request.finish = request.finish or "cancelled"
                self._leave(request)

    def restart(self) -> None:
        """Starts each tree that has begun again, so that all its scores are of the same weights."""
        for whole, walk in list(self._walks.items()):
            if any(request.cached_tokens is not None for request in walk.active):
                self.stop(whole)
                self.start(whole)

    def end_segment(self, running: Running) -> Request | None:
        """Follows a segment's last step. Returns its tree's request, if that ends with it."""
        request, whole = running.request, running.request.whole
        if not whole or whole not in self._walks:  # Another of its segments has failed.
            return None
        walk = self._walks[whole]
        if request.finish == "length":
            children = walk.children.get(walk.active.pop(request), [])
            self._leave(request, keeps_table=bool(children))
            if children:
                fork = self._forks.keep(running.table, request.end, len(children))
                walk.due += [_Due(child, request, fork) for child in children]
            for following in self._take_due(whole):  # Ahead of other jobs, to free the fork soon.
                self._seating.waiting.add(following, first=True)
            if walk.active:
                return None
        whole.finish = request.finish
        self.stop(whole)
        return whole

    def _take_due(self, whole: Request) -> Iterator[Request]:
        walk = self._walks[whole]
        while walk.due and len(walk.active) < self._most:
            index, parent, fork = walk.due.pop()
            request = whole.for_segment(whole.segments[index], parent, fork)
            walk.active[request] = index
            yield request

    def _leave(self, request: Request, keeps_table: bool = False) -> None:
        self._forks.give_up(request.fork)
        if release := self._seating.leave(request, keeps_table):
            self._after_flights(release)
