"""Shares the seats fairly: who starts next, and who gives way.

Requests form a tree with the levels of `Request.branches`: tenant, priority, adapter and job. A
seat goes to the branch that holds the fewest, and to equal branches in turn. Priorities are the
exception: the most urgent goes first, but not for ever.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from playhead.core.scheduler.request import Branch, Request

TENANT, PRIORITY, ADAPTER, JOB = range(4)
# Of a tenant's requests, the most that may start ahead of a less urgent one that has waited longer.
MOST_OVERTAKES = 8
_PARTS = 8  # Jobs whose seats differ by less than one such part of all seats count as equal.


@dataclass(eq=False, slots=True)
class _Node:
    """A branch that has waiting requests."""

    waiting: int = 0
    children: OrderedDict[Branch, None] = field(default_factory=OrderedDict)  # Next turn first.
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)  # Of a job.
    streak: int = 0  # A tenant's overtakes in a row, or the seats that a job has had in its turn.


class SeatQueue:
    """The waiting requests, and a count of the seats that each branch holds."""

    def __init__(self, seats: int, preemption_threshold: int | None) -> None:
        """A request takes the seat of one that is less urgent by the threshold, if there is one."""
        self._all: dict[Request, None] = {}
        self._nodes: dict[Branch, _Node] = {(): _Node()}
        self._held: Counter[Branch] = Counter()
        self._threshold = preemption_threshold
        # Small jobs start whole and in order, so that their choices read one prompt together.
        self._grain = max(1, seats // _PARTS)

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._all))  # A copy, since other threads read the queue.

    def __contains__(self, request: Request) -> bool:
        return request in self._all

    def waiting_in(self, branch: Branch) -> int:
        return self._nodes[branch].waiting if branch in self._nodes else 0

    def add(self, request: Request, first: bool = False) -> None:
        """Queues a request behind the others of its adapter, or ahead of them."""
        self._all[request] = None
        parent = node = self._nodes[()]
        node.waiting += 1
        for branch in request.branches:
            parent, node = node, self._nodes.get(branch) or self._nodes.setdefault(branch, _Node())
            parent.children[branch] = None
            node.waiting += 1
        node.requests[request] = None
        if first:
            parent.children.move_to_end(request.branches[JOB], last=False)
            node.requests.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self._all[request], self._nodes[request.branches[JOB]].requests[request]
        parent = self._nodes[()]
        parent.waiting -= 1
        for branch in request.branches:
            node = self._nodes[branch]
            node.waiting -= 1
            if not node.waiting:
                del self._nodes[branch], parent.children[branch]
            parent = node

    def seat(self, request: Request) -> None:
        """Takes a request out of the queue, counts its seat, and passes the turn on."""
        branches = request.branches
        tenant, job = self._nodes[branches[TENANT]], self._nodes[branches[JOB]]
        is_longest_waiting = next(iter(tenant.children)) == branches[PRIORITY]
        tenant.streak = 0 if is_longest_waiting else tenant.streak + 1
        if branches[PRIORITY] != min(tenant.children):
            request.yields = 0  # It has aged, and no priority takes this seat from it.
        job.streak += 1
        # A fork holds memory until its last request has run, so those keep their job's place.
        is_done = job.streak % self._grain == 0 and not request.fork
        for branch in branches if is_done else branches[:JOB]:
            self._nodes[branch[:-1]].children.move_to_end(branch)
        self.remove(request)
        self._held.update(branches)

    def unseat(self, request: Request) -> None:
        for branch in request.branches:
            self._held[branch] -= 1
            if not self._held[branch]:
                del self._held[branch]

    def next(self, passed: Mapping[Branch, int], within: Branch = ()) -> Request | None:
        """Returns the request whose turn it is. `passed` counts those of each branch to skip."""

        def is_open(branch: Branch) -> bool:
            return self.waiting_in(branch) > passed.get(branch, 0)

        if not is_open(within):
            return None
        branch = within
        for level in range(len(within), JOB + 1):
            node = self._nodes[branch]
            choices = filter(is_open, node.children)
            if level != PRIORITY:
                branch = self._poorest(choices, self._grain if level == JOB else 1)
            else:
                branch = next(choices) if node.streak >= MOST_OVERTAKES else min(choices)
        return next(islice(self._nodes[branch].requests, passed.get(branch, 0), None))

    def richest(self, running: Iterable[Request]) -> Request | None:
        """Returns the request that should give way: the last of the branch with the most seats."""
        held = self._held

        def wealth(request: Request) -> tuple[int, bool, int, int, int]:
            tenant, _, adapter, job = request.branches
            priority = request.priority if request.yields else 0
            return held[tenant], bool(request.yields), priority, held[adapter], held[job]

        return max(reversed(list(running)), key=wealth, default=None)

    def outranks(self, request: Request, seated: Request) -> bool:
        """Whether a waiting request has a better right to a seat than the one that holds it."""
        for level, (own, other) in enumerate(zip(request.branches, seated.branches, strict=True)):
            if own == other:
                continue
            if level == PRIORITY:
                if self._threshold is None or not seated.yields:
                    return False
                return seated.priority - request.priority >= max(1, self._threshold)
            return self._held[other] > self._held[own] + (self._grain if level == JOB else 1)
        return False

    def _poorest(self, branches: Iterator[Branch], grain: int) -> Branch:
        """Returns the first branch that holds the fewest seats, counted in grains."""
        shares: dict[Branch, int] = {}
        for branch in branches:
            shares[branch] = self._held[branch] // grain
            if not shares[branch]:
                return branch
        return min(shares, key=shares.__getitem__)
