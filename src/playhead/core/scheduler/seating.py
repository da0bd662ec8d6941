"""Gives waiting requests seats and pages, and takes them back from those that must give way."""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto

from playhead.core.cache.cache import BlockCache
from playhead.core.cache.forks import first_copies
from playhead.core.cache.table import BlockTable
from playhead.core.cache.transfer import Import, Transfers
from playhead.core.scheduler.request import Branch, Request
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.seats import ADAPTER, JOB, TENANT, SeatQueue
from playhead.step import PAGE_SIZE, Admission, Capacity

# How many requests a step may find unable to start before it looks only at the first of each flow,
# and after as many again only at the first of each tenant.
_LOOK_AHEAD = 128
# How many may start ahead of a request that lacks only pages, or fail after it in one step.
PATIENCE = 16


class _Outcome(Enum):
    """What has come of an attempt to start a request."""

    SEATED = auto()
    AWAITS_PREFIX = auto()
    LACKS_SEAT = auto()
    LACKS_PAGES = auto()


class Seating:
    """Moves requests between the queue and the seats."""

    def __init__(
        self,
        capacity: Capacity,
        cache: BlockCache,
        preemption_threshold: int | None,
        transfers: Transfers | None,
    ) -> None:
        self.waiting = SeatQueue(capacity.seats, preemption_threshold)
        self.running: dict[Request, Running] = {}  # Oldest first.
        self.seated: dict[int, Running] = {}  # By seat, until no step in flight uses it.
        self.preemptions = 0
        # For a job whose prefix others wait for, the fewest tokens that one of those needs.
        self.awaited: dict[Branch, int] = {}
        self._capacity = capacity
        self._cache = cache
        self._transfers = transfers
        self._imports: dict[Request, Import] = {}  # Of the waiting requests that have had one.
        self._free_seats = list(reversed(range(capacity.seats)))
        self._arrivals: dict[Branch, None] = {}  # The flows that may yet take a seat from another.
        self._starved: Request | None = None  # The first that could not start for lack of pages.
        self._overtakes = 0  # Of that one.
        # While requests are admitted: who computes each next page, and each job's seated prompts.
        self._on_the_way: dict[bytes | None, Running] = {}
        self._backlog: Counter[Branch] = Counter()
        # And the open imports of each job, and the blocks that each tenant's have set aside.
        self._job_imports: Counter[Branch] = Counter()
        self._import_blocks: Counter[Branch] = Counter()

    def add(self, request: Request) -> None:
        self.waiting.add(request)
        self._arrivals[request.branches[ADAPTER]] = None

    def leave(self, request: Request, keeps_table: bool = False) -> Callable[[], None] | None:
        """Takes a request out. If it has a seat, returns the call that frees that and its pages."""
        if request in self.waiting:
            self.waiting.remove(request)
        if arriving := self._imports.pop(request, None):
            arriving.end()
        running = self.running.pop(request, None)
        if not running:
            return None
        self.waiting.unseat(request)

        def release() -> None:
            if not keeps_table:
                self._cache.close(running.table)
            del self.seated[running.seat]
            self._free_seats.append(running.seat)

        return release

    def start_again(self, request: Request) -> None:
        """Sends a running request that is in no step in flight back to the head of its queue."""
        running = self.running[request]
        if running.is_first_seat and running.admission:
            request.cached_tokens = None  # It has computed nothing, so it starts afresh.
        release = self.leave(request)
        assert release
        release()
        self.waiting.add(request, first=True)

    def preempt(self, request: Request | None = None) -> None:
        """Takes the seat and pages of a request, by default of the one that should give way."""
        request = request or self.waiting.richest(self.running)
        assert request
        self.start_again(request)
        if request.cached_tokens is not None:  # It has lost some work.
            self.preemptions += 1
            request.yields = max(0, request.yields - 1)

    def admit(self, may_preempt: bool) -> bool:
        """Starts what can start. Returns false if it would preempt a request, and may not yet."""
        self.awaited.clear()
        if not (self.waiting and (self._free_seats or self._arrivals)):
            return True
        self._survey()
        self._fill_seats()
        # With nothing running, no other blocks will ever come free.
        while self.waiting and not self.seated and self._cache.forks.drop():
            self._fill_seats()
        return all(self._take_share(flow, may_preempt) for flow in list(self._arrivals))

    def _survey(self) -> None:
        self._on_the_way, self._backlog = {}, Counter()
        for running in self.running.values():
            if running.scheduled + 1 < running.request.prompt_length or running.admission:
                self._backlog[running.request.branches[JOB]] += running.gap
            digest = self._cache.next_to_share(running.table, running.scheduled + running.gap)
            self._on_the_way[digest] = running
        self._job_imports, self._import_blocks = Counter(), Counter()
        for request, arriving in self._imports.items():
            if arriving.is_open:
                self._count_import(request, arriving)

    def _count_import(self, request: Request, arriving: Import) -> None:
        self._job_imports[request.branches[JOB]] += 1
        self._import_blocks[request.branches[TENANT]] += len(arriving.blocks)

    def _fill_seats(self) -> None:
        """Gives the free seats out in turn, past the requests that must wait."""
        waiting, passed = self.waiting, Counter[Branch]()
        if self._starved and self._starved not in waiting:
            self._starved = None
        looks = lacks = 0
        outcome: _Outcome | None
        while self._free_seats and lacks < PATIENCE:
            if self._starved and self._overtakes >= PATIENCE:
                outcome = self._start(self._starved)
                # A fork's segments wait for it too, so they would never give those pages back.
                if outcome is _Outcome.LACKS_PAGES and self._cache.forks.drop():
                    continue
                if self._starved:
                    return
                passed.clear()
                continue
            if not (request := waiting.next(passed)):
                return
            job = request.branches[JOB]
            outcome = None if self._has_enough(job) else self._start(request)
            if outcome is _Outcome.SEATED:
                continue
            looks += 1
            if outcome is _Outcome.LACKS_PAGES:
                lacks += 1
                if not self._starved:
                    self._starved, self._overtakes = request, 0
            level = JOB if looks < _LOOK_AHEAD else ADAPTER if looks < 2 * _LOOK_AHEAD else TENANT
            if level == JOB and outcome is _Outcome.AWAITS_PREFIX:
                passed.update(((), *request.branches))  # The job's next may have another prompt.
            else:
                self._pass_over(request.branches[level], passed)

    def _pass_over(self, branch: Branch, passed: Counter[Branch]) -> None:
        """Adds the rest of a branch's waiting requests to those that are skipped."""
        rest = self.waiting.waiting_in(branch) - passed[branch]
        for length in range(len(branch) + 1):
            passed[branch[:length]] += rest

    def _take_share(self, flow: Branch, may_preempt: bool) -> bool:
        """Lets a flow that has new work take seats from those that hold more than their share.

        Only arrivals do that, so no two requests take a seat from each other over and over.
        """
        waiting, passed = self.waiting, Counter[Branch]()
        while request := waiting.next(passed, flow):
            if self._has_enough(request.branches[JOB]):
                self._pass_over(request.branches[JOB], passed)
                continue
            if not any(waiting.outranks(request, each) for each in self.running):
                break
            outcome = self._start(request)
            while victim := self._victim(request, outcome):
                if not may_preempt:
                    return False
                self.preempt(victim)
                self._survey()
                outcome = self._start(request)
            if outcome is _Outcome.AWAITS_PREFIX:
                return True
            if outcome is not _Outcome.SEATED:
                self._fill_seats()  # With whatever it has freed in vain.
                break
        del self._arrivals[flow]
        return True

    def _victim(self, request: Request, outcome: _Outcome) -> Request | None:
        """Returns the running request that should give way to one that could not start."""
        if outcome in (_Outcome.SEATED, _Outcome.AWAITS_PREFIX):
            return None
        # Many short requests do not give up their pages for a long one.
        shortest = len(request.tokens) if outcome is _Outcome.LACKS_PAGES else 0
        rivals = (each for each in self.running if len(each.tokens) >= shortest)
        return self.waiting.richest(each for each in rivals if self.waiting.outranks(request, each))

    def _has_enough(self, job: Branch) -> bool:
        """Whether a job's seated prompts fill a step, so that more would only hold pages idle."""
        return self._backlog[job] >= self._capacity.tokens

    def _start(self, request: Request) -> _Outcome:
        cache = self._cache
        asked = self._imports.get(request)
        if asked and asked.is_open:
            return _Outcome.AWAITS_PREFIX
        transfers, turn = self._transfers, asked.turn + 1 if asked else 0
        version = transfers.version_for(request.branches[JOB]) if transfers else cache.version
        chain = request.chain(version, self._capacity.takes_long_rope(request.rope_length))
        scores = request.scores if request.cached_tokens is None else None
        if scores:
            request.next_row = scores.recall(chain)
        if request.fork and request.fork in cache.forks.open:
            table, limit = cache.open_fork(request.fork, chain), 0  # It needs no other prefix.
        else:
            limit = request.uncut.resumable(request.next_row // PAGE_SIZE) * PAGE_SIZE
            table = cache.open(chain, limit, request.uncut)
        table.may_fork = bool(request.whole)
        if scores:  # Others are likely to score another tail after the same tokens.
            cache.expect_fork(table, chain, limit)
        positions = min(len(request.tokens), request.end)
        cached = table.forked_at or len(table.shared) * PAGE_SIZE
        ahead, fork = self._computing_prefix(table, limit), limit
        if scores and (scorer := ahead or self._on_the_way.get(scores.awaited_page() or b"")):
            shared = scores.shared_with(scorer.request.scores)
            if shared > request.next_row:  # It will have those scores too, if it waits.
                ahead, fork = scorer, shared
        if ahead:
            cache.expect_fork(ahead.table, table.chain, fork)
            job, needed = ahead.request.branches[JOB], positions - cached
            self.awaited[job] = min(needed, self.awaited.get(job, needed))
            outcome = _Outcome.AWAITS_PREFIX
        elif transfers and transfers.could_import(table, limit, turn):
            cache.close(table)
            return self._ask_source(request, table, limit, turn)
        elif not self._free_seats:
            outcome = _Outcome.LACKS_SEAT
        # A page to spare for each running request keeps this one from being preempted at once.
        elif not cache.extend(table, positions, cached, spare=len(self.running)):
            outcome = _Outcome.LACKS_PAGES
        else:
            # It takes its seat even if its adapter must wait, so that none can overtake it.
            running = self._seat(request, table)
            self._on_the_way[cache.next_to_share(table, positions)] = running
            self._backlog[request.branches[JOB]] += running.gap
            return _Outcome.SEATED
        cache.close(table)
        return outcome

    def _ask_source(self, request: Request, table: BlockTable, limit: int, turn: int) -> _Outcome:
        """Has a source fetch a request's prefix, as soon as there is room for that."""
        assert self._transfers
        imports = self._transfers.imports
        if request is not self._starved and self._has_enough_imports(request, len(imports)):
            return _Outcome.AWAITS_PREFIX
        arriving = Import(self._transfers, table, limit // PAGE_SIZE, request, turn)
        if arriving.first in imports:
            return _Outcome.AWAITS_PREFIX
        if arriving.reserve(spare=len(self.running)):
            self._transfers.sources[turn](arriving)
        elif self._cache.available < self._cache.size:
            return _Outcome.LACKS_PAGES
        self._imports[request] = arriving
        if arriving.is_open:
            self._count_import(request, arriving)
            if request is self._starved:  # It has its pages, and others need not wait for a source.
                self._starved = None
        return self._start(request)  # At once, if even the whole pool is too small for the import.

    def _has_enough_imports(self, request: Request, imports: int) -> bool:
        """Whether a request must let one of its tenant's imports end before it opens its own.

        More than there are seats for would lie in the pool unheld, and might be evicted unused. No
        import can be preempted, so a job leaves half of those places, and a tenant half of the
        free blocks. A tenant that has none may always open one.
        """
        blocks = self._import_blocks[request.branches[TENANT]]
        has_its_places = self._job_imports[request.branches[JOB]] >= len(self._free_seats) - imports
        return blocks > 0 and (has_its_places or blocks >= self._cache.available)

    def _computing_prefix(self, table: BlockTable, limit: int) -> Running | None:
        """Returns a request that is computing more of a new table's prefix than is cached."""
        for page in range(len(table.shared), min(table.matched + 1, limit // PAGE_SIZE)):
            if running := self._on_the_way.get(table.chain[page]):
                return running
        return None

    def _seat(self, request: Request, table: BlockTable) -> Running:
        capacity, known = self._capacity, len(request.tokens)
        cached, is_first = len(table.shared) * PAGE_SIZE, request.cached_tokens is None
        imported = self._imports.pop(request, None)
        if is_first:
            request.cached_tokens = min(cached, imported.hit_tokens) if imported else cached
        admission = Admission(
            tuple(request.tokens),
            request.prompt_length,
            request.sampling,
            request.supplied,
            capacity.takes_long_rope(request.rope_length),
            [range(start, end) for start, end in request.uncut.ranges],
            request.parts,
            first_copies(table),
        )
        start = table.forked_at or max(0, cached - capacity.recalls)
        end = min(request.end, capacity.reach(request.rope_length))
        seat = self._free_seats.pop()
        running = Running(request, seat, table, start, known, end, admission, is_first)
        self.waiting.seat(request)
        self.running[request] = self.seated[seat] = running
        self._overtakes += not table.forked_at  # A fork's requests are one that began earlier.
        if request is self._starved:
            self._starved = None
        return running
