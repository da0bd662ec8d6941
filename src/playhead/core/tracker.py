"""Follows each request from its arrival to its end, for its front end and for the metrics."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from playhead.core.adapter_cache import AdapterCache, CountedAdapter
from playhead.core.admission import AdmissionQueue
from playhead.core.cache.scores import PromptScores, ScoreCache
from playhead.core.handles import HandleTable
from playhead.core.masks import Masker
from playhead.core.matchers import Matcher
from playhead.core.metrics import Metrics
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Progress, Scheduler
from playhead.errors import EngineError, GrammarError
from playhead.messages import (
    Abort,
    Cancel,
    Control,
    CoreRequest,
    End,
    Finish,
    Report,
    StopsChecked,
    Submission,
)
from playhead.step import ScoredTokens

_NOT_FINITE = (
    "the model's output for this request is not finite; "
    "if its keys or values overflow float16, --kv-cache-dtype float32 or bfloat16 helps"
)
_NOTHING = Report()


@dataclass(eq=False, slots=True)
class Client:
    """The loop's record of one front end: its requests, and the report that it will get next."""

    send: Callable[[Report], None]
    entries: "dict[int, _Entry]" = field(default_factory=dict)
    report: Report = field(default_factory=Report)
    # For each report that awaits its check: when its step ended, and who got each watched token.
    unchecked: "deque[tuple[float, list[_Entry]]]" = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class _Entry:
    """A request that has not ended, with what the scheduler need not know of it."""

    request: Request
    client: Client
    id: int
    job: range  # The ids of the requests that fail with it.
    adapter: CountedAdapter | None
    matcher: Matcher | None
    watched: bool
    counted: int  # How many of the request's tokens are known to stay, the prompt's included.
    arrived: float
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    error: EngineError | None = None
    scores: NDArray[np.float32] | None = None  # Of its segments, if it has any.


class RequestTracker:
    """Turns messages into requests, and steps into reports. Only the loop's thread calls it."""

    def __init__(
        self,
        scheduler: Scheduler,
        masker: Masker,
        adapter_cache: AdapterCache,
        metrics: Metrics,
        admission: AdmissionQueue,
        handles: HandleTable,
        urgency: Callable[[int | None], int],
    ) -> None:
        """`urgency` turns a client's priority into the scheduler's."""
        self._urgency = urgency
        self._scheduler = scheduler
        self._masker = masker
        self._adapter_cache = adapter_cache
        self._metrics = metrics
        self._admission = admission
        self._handles = handles
        self._scores = ScoreCache()
        self._clients: list[Client] = []
        self._weight_version: str | None = None  # Until it first changes.
        self._entries: dict[Request, _Entry] = {}

    def connect(self, client: Client) -> None:
        client.report.weight_version = self._weight_version
        self._clients.append(client)

    def disconnect(self, client: Client) -> None:
        self._finish(client, list(client.entries), "cancelled")
        while client.unchecked:
            self._take_check(client, StopsChecked({}))
        self._clients.remove(client)

    def start(self, client: Client, submission: Submission) -> None:
        for id, message in zip(submission.request_ids, submission.requests, strict=True):
            request = self._make_request(message, submission.share)
            request.prefill_hint = message.prefill_hint
            entry = _Entry(
                request=request,
                client=client,
                id=id,
                job=submission.request_ids,
                adapter=self._handles[message.adapter.handle] if message.adapter else None,
                matcher=self._handles[message.matcher] if message.matcher else None,
                watched=message.watched,
                counted=request.prompt_length,
                arrived=submission.arrived,
            )
            self._entries[request] = client.entries[id] = entry
            if entry.adapter:
                self._adapter_cache.hold(entry.adapter.version)
            if request.finish:  # It asks for no token and no score.
                self._settle(entry)
            else:
                self._scheduler.add(request)
                self._masker.add(
                    request, entry.matcher, message.bans, message.spellings, message.allowed
                )

    def apply(self, client: Client, control: Control) -> None:
        match control:
            case StopsChecked():
                self._take_check(client, control)
            case Cancel():
                self._finish(client, control.request_ids, "cancelled")
            case Abort():
                self._finish(client, control.request_ids, "abort")

    def abort(self, is_chosen: Callable[[Request], object]) -> None:
        """Aborts some requests, whichever front ends they came from."""
        for entry in [entry for entry in self._entries.values() if is_chosen(entry.request)]:
            self._finish(entry.client, [entry.id], "abort")

    def score_again(self) -> None:
        """Has each waiting prompt drop the scores that it has, which older weights gave it."""
        for request, entry in self._entries.items():
            is_scoring = request.first_row + 1 < request.prompt_length == len(request.tokens)
            if is_scoring and request in self._scheduler.waiting:
                request.next_row = request.first_row
                if entry.started_at:  # Remembered scores are reported only at a first admission.
                    request.scores = None
                entry.client.report.rescored.append(entry.id)

    def name_weights(self, version: str) -> None:
        """Tells the front ends that all tokens from now on are of these weights."""
        self.send_reports()
        self._weight_version = version
        for client in self._clients:
            client.report.weight_version = version

    def fail_adapter(self, digest: str) -> None:
        """Fails every job that needs an adapter which cannot be read back."""
        jobs = {(e.client, e.job) for e in self._entries.values() if e.request.adapter == digest}
        for client, job in jobs:
            error = EngineError("the adapter cannot be read back from disk; see the log")
            self._finish(client, job, "error", error)

    def note_admission(self, request: Request, now: float) -> None:
        """Records that a request has got a seat, and its prefix cache hit."""
        entry, metrics = self._entries[request.whole or request], self._metrics
        if entry.started_at:  # It had been preempted, or this is a later segment of it.
            return
        entry.started_at = now
        cached = entry.request.cached_tokens = request.cached_tokens or 0
        entry.client.report.cached_tokens[entry.id] = cached
        if request.scores and (recalled := request.scores.take_recalled()):
            entry.client.report.add_prompt_scores(entry.id, recalled)
        metrics.queue_time.observe(now - entry.arrived)
        metrics.prompt_tokens.inc(entry.request.prompt_length)
        metrics.cached_tokens.inc(cached)

    def note_step(self, progress: Progress, result: ScoredTokens, now: float) -> None:
        """Adds a step to the reports, which must be sent before the next one is added."""
        for request, rows in progress.scored:
            entry = self._entries[request.whole or request]
            if request.whole:
                _note_segment(entry, request, result, rows)
            elif result.vectors is None:
                scores = result.pick(rows).narrowed()
                entry.client.report.add_prompt_scores(entry.id, scores)
                if request.scores:
                    request.scores.add(scores)
            else:
                entry.client.report.vectors[entry.id] = result.vectors[rows[0]]

        drawn = [self._entries[request] for request in progress.requests]
        for client, entries, own_rows in self._by_client(drawn, progress.rows):
            client.report.request_ids = [entry.id for entry in entries]
            client.report.tokens = result.pick(own_rows)
            if watched := [entry for entry in entries if entry.watched]:
                client.report.needs_check = True
                client.unchecked.append((now, watched))
        self._count([entry for entry in drawn if not entry.watched], now)

        for entry in [self._entries[request] for request in progress.finished]:
            if entry.watched:
                entry.client.report.closing.append(entry.id)
            if entry.scores is not None:
                entry.client.report.vectors[entry.id] = entry.scores
            self._settle(entry)

    def send_reports(self) -> None:
        for client in self._clients:
            if client.report != _NOTHING:
                report, client.report = client.report, Report()
                client.send(report)

    def fail_all(self) -> None:
        """Sends each client its last report, once the admission queue has closed."""
        self.send_reports()
        for client in self._clients:
            client.send(Report(failure=self._admission.error()))

    def _make_request(self, message: CoreRequest, job: int) -> Request:
        supplied = [
            replace(each, start=start + each.start)
            for start, handle in message.media
            for each in self._handles[handle].supplied
        ]
        request = Request(
            message.prompt,
            message.max_tokens,
            message.sampling,
            message.stop_ids,
            message.cache_salt,
            message.score_prompt,
            message.adapter.digest if message.adapter else None,
            message.vocab,
            supplied,
            message.uncut,
            message.tenant,
            self._urgency(message.priority),
            job,
            message.parts,
            message.score_from,
            segments=message.segments,
        )
        rows = range(request.next_row, request.prompt_length - 1)
        if rows and self._scheduler.cache.could_resume(request.prompt_length):
            request.scores = PromptScores(self._scores, request.sampling, rows, request.end)
        return request

    def _by_client(
        self, entries: list[_Entry], rows: list[int]
    ) -> list[tuple[Client, list[_Entry], list[int]]]:
        """Splits a step's tokens, given as their entries and rows, among the clients."""
        if len(self._clients) == 1:
            return [(self._clients[0], entries, rows)] if entries else []
        shares = {client: (client, list[_Entry](), list[int]()) for client in self._clients}
        for entry, row in zip(entries, rows, strict=True):
            _, own_entries, own_rows = shares[entry.client]
            own_entries.append(entry)
            own_rows.append(row)
        return [share for share in shares.values() if share[1]]

    def _count(self, entries: list[_Entry], drawn_at: float) -> None:
        """Counts a token for each entry, unless a stop has dropped it."""
        metrics, previous = self._metrics, []
        for entry in entries:
            if entry.counted < len(entry.request.tokens):
                entry.counted += 1
                previous.append(entry.last_token_at)
                entry.last_token_at = drawn_at
                if not entry.first_token_at:
                    entry.first_token_at = drawn_at
                    metrics.first_token.observe(drawn_at - entry.arrived)
        metrics.generated_tokens.inc(len(previous))
        # Most got their last token in the same step. An accepted draft has no latency of its own.
        for last, same in groupby(previous):
            if last not in (0, drawn_at):
                metrics.between_tokens.observe(drawn_at - last, len([*same]))

    def _take_check(self, client: Client, checked: StopsChecked) -> None:
        """Ends the requests that a stop string has ended, and counts the tokens that stay."""
        for id, kept in checked.stops.items():
            if entry := client.entries.get(id):
                request = entry.request
                reason: Finish = "length" if id in checked.full else "stop"
                self._scheduler.finish(request, reason)
                request.finish, entry.error = reason, None  # Whatever came of the tokens after it.
                del request.tokens[request.prompt_length + kept :]
        drawn_at, entries = client.unchecked.popleft()
        self._count(entries, drawn_at)
        for entry in entries:
            if entry.request.finish:
                self._settle(entry)

    def _finish(
        self,
        client: Client,
        ids: Iterable[int],
        reason: Finish,
        error: EngineError | None = None,
    ) -> None:
        for entry in filter(None, map(client.entries.get, ids)):
            if not entry.request.finish:
                self._scheduler.finish(entry.request, reason)
                entry.error = error
                self._settle(entry)

    def _settle(self, entry: _Entry) -> None:
        """Ends a finished request, unless it has ended or its client has tokens left to check."""
        request, client = entry.request, entry.client
        if entry.counted < len(request.tokens) or request not in self._entries:
            return
        assert request.finish
        del self._entries[request], client.entries[entry.id]
        is_cornered = self._masker.is_cornered(request)
        self._masker.remove(request)
        self._admission.leave(request.tenant)
        times = entry.arrived, entry.started_at, entry.first_token_at, time.monotonic()
        self._metrics.note_end(request, request.finish, *times)
        if entry.adapter:
            version, counters, _ = entry.adapter
            self._adapter_cache.release(version)
            if counters:
                counters.add(request)
        if request.finish == "error" and not entry.error:  # It is the first of its job to fail.
            entry.error = _error_of(entry.matcher, is_cornered)
            self._finish(client, entry.job, "error", entry.error)
        client.report.ends[entry.id] = End(request.finish, entry.error)


def _note_segment(
    entry: _Entry, request: Request, result: ScoredTokens, rows: Sequence[int]
) -> None:
    """Puts the logprobs of a segment's latest rows in their places among its tree's scores."""
    if entry.scores is None:
        last = entry.request.segments[-1]
        entry.scores = np.zeros(last.first_score + last.rows - 1 + len(last.following), np.float32)
    end = request.score_shift + request.next_row
    entry.scores[end - len(rows) : end] = result.logprobs[rows]
    if request.next_row == request.end:
        others = len(request.sampling.logprob_token_ids)
        entry.scores[end : end + others] = result.listed_logprobs[rows[-1], :others]


def _error_of(matcher: Matcher | None, is_cornered: bool) -> EngineError:
    """Returns why a request could draw no token."""
    if matcher and matcher.error:
        return GrammarError(f"the grammar cannot go on: {matcher.error}")
    if is_cornered:
        return GrammarError(
            "the grammar cannot go on with any of allowed_token_ids; allow more, or loosen it"
        )
    return EngineError(_NOT_FINITE)
