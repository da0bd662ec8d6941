"""Continuous batching. A step closes some of the gap between tokens known and tokens computed.

`schedule` and `commit` are separate calls, so a step can be scheduled while others are in flight.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from playhead.core.cache.cache import BlockCache
from playhead.core.cache.table import BlockTable
from playhead.core.scheduler.request import NO_TOKEN, Request
from playhead.core.scheduler.rotation import AdapterRotation
from playhead.core.scheduler.running import Running
from playhead.messages import Finish
from playhead.step import PAGE_SIZE, Admission, Capacity, Span, Step

# How far into the queue a step looks for requests that can start, past those that must wait.
_LOOK_AHEAD = 128


@dataclass(slots=True)
class Progress:
    """What one step added to the requests, as places among its rows."""

    requests: list[Request] = field(default_factory=list)  # One for each token that was drawn,
    rows: list[int] = field(default_factory=list)  # and the row that drew it.
    scored: list[tuple[Request, Sequence[int]]] = field(default_factory=list)  # Within prompts.
    finished: list[Request] = field(default_factory=list)

    def add(self, request: Request, first_row: int, scored: int, drawn: int) -> None:
        if scored:
            self.scored.append((request, range(first_row, first_row + scored)))
        self.requests += [request] * drawn
        self.rows += range(first_row + scored, first_row + scored + drawn)
        if request.finish:
            self.finished.append(request)


@dataclass(slots=True)
class _Claim:
    """A request's share of the step that is being scheduled."""

    running: Running
    tokens: int  # The drafts included.
    drafts: tuple[int, ...]


@dataclass(slots=True)
class _Flight:
    """A step that is being scheduled, or that has been and is not yet committed."""

    spans: list[Span]
    tokens: int
    claims: list[_Claim] = field(default_factory=list)  # Spans whose lengths are not final yet.
    afterwards: list[Callable[[], None]] = field(default_factory=list)


class Scheduler:
    """Chooses each step's spans, and admits and preempts requests."""

    def __init__(
        self,
        capacity: Capacity,
        cache: BlockCache,
        adapter_ready: Callable[[str], bool],
        adapter_size: Callable[[str], int] = lambda adapter: 0,
    ) -> None:
        self.cache = cache
        self.rotation = AdapterRotation(capacity, adapter_ready, adapter_size)
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, Running] = {}  # Oldest first.
        self.seated: dict[int, Running] = {}  # By seat, until no step in flight uses it.
        self.preemptions = 0
        self._capacity = capacity
        # A device scans token by token in a span that starts by folding in a snapshot's log.
        self._folds_slowly = capacity.takes_snapshots and bool(capacity.buckets)
        self._free_seats = list(reversed(range(capacity.seats)))
        self._flights: deque[_Flight] = deque()

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._flights)

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def reserve(self, running: Running, drafts: int) -> bool:
        """Gives a request pages for its drafts, unless that could cost another request its own."""
        positions = running.known + drafts
        return self.cache.extend(running.table, positions, positions, len(self.running) - 1)

    def add(self, request: Request) -> None:
        """Queues a request. It must fit the context, and the pool when it is alone."""
        self.waiting[request] = None

    def finish(self, request: Request, reason: Finish) -> None:
        request.finish = request.finish or reason
        self.waiting.pop(request, None)
        if running := self.running.pop(request, None):
            self._after_flights(partial(self._release, running))

    def schedule(self) -> Step:
        """Returns the next step, which is empty if all wait for a commit or for an adapter."""
        if not self._make_room():
            return ()
        # Streams go first, so that a long prompt never stalls them.
        streams, others = [], []
        for running in self._runnable():
            if running.gap == 1 and not (running.admission or running.request.drafts):
                streams.append(running.take_token())
            elif running.gap:
                others.append(running)
        flight = _Flight(streams, len(streams))
        decoding = [running for running in others if running.gap == 1]
        for place, running in enumerate(decoding, 1):
            self._claim(flight, running, keep=len(decoding) - place)
        for running in others:
            if running.gap > 1:
                self._claim(flight, running)
        if self.waiting:
            self._admit(flight)
        if not flight.tokens:
            return ()
        self._cut(flight.claims, flight.tokens - self._capacity.landed(flight.tokens))
        flight.spans += [each.running.take_span(each.tokens, each.drafts) for each in flight.claims]
        if self._capacity.state_blocks:
            flight.spans = [self._with_state(span) for span in flight.spans]
        if self.rotation.holders:
            self.rotation.count_step([span.adapter for span in flight.spans])
            # Kernels read an adapter's weights once for each run of its tokens.
            flight.spans.sort(key=lambda span: span.adapter or "")
        self._flights.append(flight)
        return flight.spans

    def commit(self, ids: Sequence[int]) -> Progress:
        """Takes the token that follows each row of the oldest step in flight."""
        flight, progress, next_row = self._flights.popleft(), Progress(), 0
        for span in flight.spans:
            running, end, rows = self.seated[span.seat], span.end, span.rows
            request, row = running.request, next_row
            next_row += rows
            if request.finish:
                continue
            if (
                rows == end - span.start == 1
                and request.prompt_length < end < running.end
                and end % PAGE_SIZE
                and (id := ids[row]) != NO_TOKEN
                and id not in request.stop_ids
            ):  # As most spans: a stream's token that neither ends it nor fills a page.
                request.tokens.append(id)
                request.next_row = end
                progress.requests.append(request)
                progress.rows.append(row)
            else:
                scored, drawn = request.accept(ids[row:next_row], span.drafts)
                progress.add(request, row, scored, drawn)
                self._move_on(running, span)
        for release in flight.afterwards:
            release()
        return progress

    def _with_state(self, span: Span) -> Span:
        """Returns a span with what it does to its recurrent state, which drafts never advance."""
        running, start, end = self.seated[span.seat], span.start, span.end
        state = running.table.state
        assert state
        if state.position == start == end - 1 and end % PAGE_SIZE and state.started:
            state.position = end  # As most spans: a stream's token within a page.
            return span
        settled, replying = end - len(span.drafts), end >= len(running.request.tokens)
        move = self.cache.move_state(
            running.table, start, end, settled, replying, len(self.running)
        )
        return span._replace(state=move)

    def _move_on(self, running: Running, span: Span) -> None:
        """Brings the seat and its pages up to what the request has taken from a span."""
        request = running.request
        computed = min(span.end, len(request.tokens) - 1)
        if span.drafts:
            running.move_to(computed, computed + 1)
        if displaced := self.cache.commit(running.table, span.end, computed):
            self._after_flights(partial(self.cache.pool.give_back, displaced))
        if request.finish:
            self.finish(request, request.finish)
        elif request.next_row == running.end:
            # LongRoPE's long frequencies now apply to every position, the past ones included.
            self._start_again(request)

    def _runnable(self) -> Iterable[Running]:
        """Returns the running requests whose adapters may be in the next step."""
        adapters = dict.fromkeys([request.adapter for request in self.running])
        self.rotation.rotate(adapters)
        waiting = {adapter for adapter in adapters if not self.rotation.may_run(adapter)}
        if not waiting:
            return self.running.values()
        return [each for each in self.running.values() if each.request.adapter not in waiting]

    def _make_room(self) -> bool:
        """Gives each running request the pages for its gap, preempting the youngest if need be."""
        all_running = self.running.values()
        short = [r for r in all_running if r.scheduled + r.gap > r.table.covered]
        for running in short:
            request, positions = running.request, running.scheduled + running.gap
            table, start = running.table, running.scheduled
            while request in self.running and not self.cache.extend(table, positions, start):
                if self._flights:
                    return False  # They may free pages, and a victim must be in none of them.
                self._preempt()
        return True

    def _preempt(self) -> None:
        self._start_again(next(reversed(self.running)))
        self.preemptions += 1

    def _start_again(self, request: Request) -> None:
        """Sends a request that is in no step in flight back to the head of the queue."""
        self._release(self.running.pop(request))
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _admit(self, flight: _Flight) -> None:
        if not self._has_room(flight):
            return
        cache = self.cache
        on_the_way = {  # By the digest of the next page that each will share.
            cache.next_to_share(r.table, r.scheduled + r.gap): r for r in self.running.values()
        }
        for request in list(islice(self.waiting, _LOOK_AHEAD)):
            long_rope = self._capacity.takes_long_rope(len(request.tokens))
            table = cache.open(request.chain(cache.version, long_rope), request.next_row)
            if ahead := self._computing_prefix(table, request.next_row, on_the_way):
                cache.close(table)  # It waits for that prefix.
                cache.expect_fork(ahead.table, table.chain, request.next_row)
                self._end_at_stop(flight, ahead)
                continue
            # A page to spare for each running request keeps this one from being preempted at once.
            positions, cached = min(len(request.tokens), request.end), len(table.shared) * PAGE_SIZE
            if not cache.extend(table, positions, cached, spare=len(self.running)):
                cache.close(table)
                return
            # It takes its seat even if its adapter must wait, so that none can overtake it.
            running = self._seat(request, table)
            if self.rotation.may_run(request.adapter):
                self._claim(flight, running)
            on_the_way[cache.next_to_share(table, positions)] = running
            if not self._has_room(flight):
                return

    @staticmethod
    def _computing_prefix(
        table: BlockTable, limit: int, on_the_way: Mapping[bytes | None, Running]
    ) -> Running | None:
        """Returns a request that is computing more of a new table's prefix than is cached."""
        for page in range(len(table.shared), min(table.matched + 1, limit // PAGE_SIZE)):
            if running := on_the_way.get(table.chain[page]):
                return running
        return None

    @staticmethod
    def _end_at_stop(flight: _Flight, running: Running) -> None:
        """Shortens a request's claim to a stop that it has been given since."""
        for claim in flight.claims:
            if claim.running is running and not claim.drafts:
                tokens = running.next_tokens(claim.tokens)
                flight.tokens -= claim.tokens - tokens
                claim.tokens = tokens

    def _has_room(self, flight: _Flight) -> bool:
        return bool(self._free_seats) and flight.tokens < self._capacity.tokens

    def _seat(self, request: Request, table: BlockTable) -> Running:
        cached = len(table.shared) * PAGE_SIZE
        if request.cached_tokens is None:
            request.cached_tokens = cached
        capacity, known = self._capacity, len(request.tokens)
        admission = Admission(
            tuple(request.tokens),
            request.prompt_length,
            request.sampling,
            request.supplied,
            capacity.takes_long_rope(known),
        )
        start, end = max(0, cached - capacity.recalls), min(request.end, capacity.reach(known))
        running = Running(request, self._free_seats.pop(), table, start, known, end, admission)
        del self.waiting[request]
        self.running[request] = running
        self.seated[running.seat] = running
        return running

    def _claim(self, flight: _Flight, running: Running, keep: int = 0) -> None:
        """Claims as much of the request's gap as fits, leaving `keep` tokens for other requests."""
        room = self._capacity.tokens - flight.tokens - keep
        state = running.table.state
        if state and self._folds_slowly and state.position < running.scheduled and running.gap > 1:
            room = min(room, PAGE_SIZE)
        if room > 0:
            drafts = self._take_drafts(running, room - 1) if running.request.drafts else ()
            flight.claims.append(_Claim(running, running.next_tokens(room) + len(drafts), drafts))
            flight.tokens += flight.claims[-1].tokens

    @staticmethod
    def _cut(claims: list[_Claim], excess: int) -> None:
        """Cuts `excess` tokens from the youngest prompts, then drafts. Each claim keeps one."""
        for claim in reversed(claims):
            if not excess:
                return
            cut = min(excess, claim.tokens - 1)
            claim.tokens -= cut
            claim.drafts = claim.drafts[: claim.tokens - 1]
            excess -= cut

    def _take_drafts(self, running: Running, room: int) -> tuple[int, ...]:
        """Returns the request's drafts that fit, if they follow its last committed token."""
        request, known = running.request, running.known
        drafts, request.drafts = tuple(request.drafts[: max(0, min(room, running.end - known))]), ()
        follow_on = running.scheduled == request.next_row == len(request.tokens) - 1
        return drafts if follow_on and self.reserve(running, len(drafts)) else ()

    def _after_flights(self, release: Callable[[], None]) -> None:
        if self._flights:
            self._flights[-1].afterwards.append(release)
        else:
            release()

    def _release(self, running: Running) -> None:
        self.cache.close(running.table)
        del self.seated[running.seat]
        self._free_seats.append(running.seat)
