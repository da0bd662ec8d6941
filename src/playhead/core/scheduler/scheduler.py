"""Continuous batching. A step closes some of the gap between tokens known and tokens computed.

`schedule` and `commit` are separate calls, so a step can be scheduled while others are in flight.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

from playhead.core.cache.cache import BlockCache
from playhead.core.cache.transfer import Transfers
from playhead.core.scheduler.prompts import PromptQueue
from playhead.core.scheduler.request import NO_TOKEN, Branch, Request
from playhead.core.scheduler.rotation import AdapterRotation
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.seating import Seating
from playhead.core.scheduler.seats import JOB
from playhead.core.scheduler.walk import Walks
from playhead.messages import Finish
from playhead.step import PAGE_SIZE, Capacity, Span, Step, ceil_div

# A stream gets one token a step, so a prompt that needs over this many steps runs beside other
# jobs' streams in steps that are this many times shorter, but not under `_SHORTEST_STEP` tokens.
_LONG = 4
_SHORTEST_STEP = 32  # A shorter one would spend most of its time on reading the weights.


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
        if request.finish and not request.whole:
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
    """Chooses each step's spans, and takes in their results."""

    def __init__(
        self,
        capacity: Capacity,
        cache: BlockCache,
        adapter_ready: Callable[[str], bool],
        adapter_size: Callable[[str], int] = lambda adapter: 0,
        preemption_threshold: int | None = None,
        transfers: Transfers | None = None,
    ) -> None:
        self.cache = cache
        self.rotation = AdapterRotation(capacity, adapter_ready, adapter_size)
        self._seating = seating = Seating(capacity, cache, preemption_threshold, transfers)
        self.waiting, self.running, self.seated = seating.waiting, seating.running, seating.seated
        self._prompts = PromptQueue(capacity.tokens)
        self._paused_streams = False  # In the last step, for a range that could not be cut.
        self._capacity = capacity
        # A device scans token by token in a span that starts by folding in a snapshot's log.
        self._folds_slowly = capacity.takes_snapshots and bool(capacity.buckets)
        self._flights: deque[_Flight] = deque()
        self.walks = Walks(seating, cache.forks, capacity.seats, self._after_flights)

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running or self._flights)

    @property
    def preemptions(self) -> int:
        return self._seating.preemptions

    @property
    def in_flight(self) -> int:
        return len(self._flights)

    def reserve(self, running: Running, drafts: int) -> bool:
        """Gives a request pages for its drafts, unless that could cost another request its own."""
        positions = running.known + drafts
        return self.cache.extend(running.table, positions, positions, len(self.running) - 1)

    def add(self, request: Request) -> None:
        """Queues a request. It must fit the context, and the pool when it is alone.

        Each range that may not be cut must fit in a step, and in the positions that it computes.
        """
        if request.segments:
            self.walks.start(request)
        else:
            self._seating.add(request)

    def finish(self, request: Request, reason: Finish) -> None:
        request.finish = request.finish or reason
        if request.segments:
            self.walks.stop(request)
        elif release := self._seating.leave(request):
            self._after_flights(release)

    def retract(self) -> None:
        """Sends every running request back to the queue. No step may be in flight."""
        for request in reversed([*self.running]):
            self._seating.start_again(request)
        while self.cache.forks.drop():
            pass

    def schedule(self, held: Collection[Request] = (), shares: int = 0) -> Step:
        """Returns the next step, without the `held` requests. It is empty if none can run yet.

        A pipeline gives the number of steps, or `shares`, among which to divide the streams.
        """
        if not (self._make_room() and self._seating.admit(may_preempt=not self._flights)):
            return ()
        decoding, prompts = [], []
        for running in (runnable := self._runnable(held)):
            if running.gap == 1:
                decoding.append(running)
            elif running.gap:
                prompts.append(running)
        if shares:
            decoding = self._next_in_turn(decoding, ceil_div(len(runnable) - len(prompts), shares))
        if prompts:
            prompts = self._prompts.order(prompts, self._tokens_left(prompts))
        # Streams go first, so that a long prompt never stalls them.
        decoding = self._leave_room(decoding, prompts)
        streams, others = [], []
        for running in decoding:
            if running.admission or running.request.drafts:
                others.append(running)
            else:
                streams.append(running.take_token())
        flight = _Flight(streams, len(streams))
        needed = prompts[0].fewest_tokens if prompts else 0
        for place, running in enumerate(others, 1):
            self._claim(flight, running, self._capacity.tokens - len(others) + place - needed)
        if prompts:
            self._claim_prompts(flight, prompts, decoding)
        if not flight.tokens:
            return ()
        if not self._capacity.pads:
            self._cut(flight.claims, flight.tokens - self._capacity.landed(flight.tokens))
        if prompts:
            self._prompts.charge({claim.running: claim.tokens for claim in flight.claims})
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
        segments: list[Running] = []  # That have ended.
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
                if request.whole and request.finish:
                    segments.append(running)
        # Only now, since one that has failed unseats the others.
        progress.finished += filter(None, map(self.walks.end_segment, segments))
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
        if request.whole:  # Its walk ends it.
            return
        if request.finish:
            self.finish(request, request.finish)
        elif request.next_row == running.end:
            # LongRoPE's long frequencies now apply to every position, the past ones included.
            self._seating.start_again(request)

    def _runnable(self, held: Collection[Request]) -> Collection[Running]:
        """Returns the running requests that are not held, and whose adapters may be in the step."""
        adapters = dict.fromkeys([request.adapter for request in self.running])
        self.rotation.rotate(adapters)
        waiting = {adapter for adapter in adapters if not self.rotation.may_run(adapter)}
        if not (waiting or held):
            return self.running.values()
        return [
            running
            for request, running in self.running.items()
            if request.adapter not in waiting and request not in held
        ]

    @staticmethod
    def _next_in_turn(decoding: list[Running], most: int) -> list[Running]:
        """Returns the streams that have waited longest, of those whose last token is committed.

        A pipeline's first stage learns a token only from the host.
        """
        ready = [running for running in decoding if running.scheduled < len(running.request.tokens)]
        ready.sort(key=lambda running: running.last_turn)
        del ready[most:]
        turn = 1 + max((running.last_turn for running in decoding), default=0)
        for running in ready:
            running.last_turn = turn
        return ready

    def _make_room(self) -> bool:
        """Gives each running request the pages for its gap, preempting others if need be."""
        all_running = self.running.values()
        short = [r for r in all_running if r.scheduled + r.gap > r.table.covered]
        for running in short:
            request, positions = running.request, running.scheduled + running.gap
            table, start = running.table, running.scheduled
            while request in self.running and not self.cache.extend(table, positions, start):
                if self._flights:
                    return False  # They may free pages, and a victim must be in none of them.
                if not self.cache.forks.drop():
                    self._seating.preempt()
        return True

    def _tokens_left(self, prompts: list[Running]) -> Counter[Branch]:
        """Returns about how many tokens each job lacks, or fewer for one that another awaits."""
        left: Counter[Branch] = Counter()
        for running in prompts:
            request = running.request
            job = request.branches[JOB]
            if job not in left:
                each = running.gap if request.fork else request.prompt_length
                left[job] = self.waiting.waiting_in(job) * each
            left[job] += running.gap
        for job, tokens in self._seating.awaited.items():
            left[job] = min(left[job], tokens)
        return left

    def _leave_room(self, decoding: list[Running], prompts: list[Running]) -> list[Running]:
        """Returns the streams for this step. Some miss every other step if a range needs it all."""
        needed = prompts[0].fewest_tokens if prompts else 0
        room = self._capacity.tokens - needed
        self._paused_streams = needed > 1 and room < len(decoding) and not self._paused_streams
        return decoding[:room] if self._paused_streams else decoding

    def _claim_prompts(
        self, flight: _Flight, prompts: list[Running], decoding: list[Running]
    ) -> None:
        most = self._capacity.tokens
        short_step = min(most, max(_SHORTEST_STEP, most // _LONG, _LONG * flight.tokens))
        streaming = {running.request.branches[JOB] for running in decoding}
        for running in prompts:
            if flight.tokens == most:
                return
            limit = most
            if running.gap > _LONG * most and streaming - {running.request.branches[JOB]}:
                limit = short_step
                if running is prompts[0]:
                    limit = min(most, max(limit, flight.tokens + running.fewest_tokens))
            self._claim(flight, running, limit)

    def _claim(self, flight: _Flight, running: Running, limit: int) -> None:
        """Claims as much of a request's gap as keeps the step within `limit` tokens."""
        room = max(limit - flight.tokens, running.gap == 1)
        state = running.table.state
        if state and self._folds_slowly and state.position < running.scheduled and running.gap > 1:
            room = min(room, max(PAGE_SIZE, running.fewest_tokens))
        if tokens := running.next_tokens(room):
            drafts = self._take_drafts(running, room - 1) if running.request.drafts else ()
            flight.claims.append(_Claim(running, tokens + len(drafts), drafts))
            flight.tokens += flight.claims[-1].tokens

    @staticmethod
    def _cut(claims: list[_Claim], excess: int) -> None:
        """Cuts `excess` tokens from the last prompts, then drafts. Each claim keeps one.

        A claim with a range that may not be cut stays whole, and the step is then padded.
        """
        for claim in reversed(claims):
            if not excess:
                return
            start, cut = claim.running.scheduled, min(excess, claim.tokens - 1)
            end = start + claim.tokens - cut
            if claim.running.request.uncut.last_cut(end) == end:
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
