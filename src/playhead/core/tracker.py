"""Follows each request from its arrival to its end, for its reader and for the metrics."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from playhead.core.adapter_cache import AdapterCache, Version
from playhead.core.admission import AdmissionQueue
from playhead.core.masks import Masker
from playhead.core.metrics import AdapterCounters, Metrics
from playhead.core.scheduler.request import Finish, Request
from playhead.core.scheduler.scheduler import Progress, Scheduler
from playhead.errors import EngineError, GrammarError
from playhead.frontend.text.matching import Matcher
from playhead.messages import Abort, Cancel, Checked, Control, End, Report, Submission
from playhead.step import ScoredTokens

_NOT_FINITE = (
    "the model's output for this request is not finite; "
    "if its keys or values overflow float16, --kv-cache-dtype float32 or bfloat16 helps"
)
_NOTHING = Report()


class Attachment(NamedTuple):
    """What an order needs that exists only in the engine's process."""

    matcher: Matcher | None = None  # Of its grammar, for it alone.
    version: Version | None = None  # Of its adapter.
    counters: AdapterCounters | None = None


@dataclass(eq=False, slots=True)
class Reader:
    """The loop's record of one connection."""

    send: Callable[[Report], None]
    entries: "dict[int, _Entry]" = field(default_factory=dict)
    report: Report = field(default_factory=Report)
    # For each report that awaits its check: when its step ended, and who got each watched token.
    unchecked: "deque[tuple[float, list[_Entry]]]" = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class _Entry:
    request: Request
    reader: Reader
    number: int
    job: range  # The numbers of the requests that fail with it.
    attachment: Attachment
    watched: bool
    counted: int  # How many of the request's tokens are known to stay, the prompt's included.
    arrived: float
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    error: EngineError | None = None


class RequestTracker:
    """Only the step loop's thread calls it."""

    def __init__(
        self,
        scheduler: Scheduler,
        masker: Masker,
        residents: AdapterCache,
        metrics: Metrics,
        door: AdmissionQueue,
    ) -> None:
        self._scheduler = scheduler
        self._masker = masker
        self._residents = residents
        self._metrics = metrics
        self._door = door
        self._readers: list[Reader] = []
        self._entries: dict[Request, _Entry] = {}

    def connect(self, reader: Reader) -> None:
        self._readers.append(reader)

    def disconnect(self, reader: Reader) -> None:
        self._finish(reader, list(reader.entries), "cancelled")
        while reader.unchecked:
            self._take_check(reader, Checked({}))
        self._readers.remove(reader)

    def start(
        self, reader: Reader, submission: Submission, attachments: Sequence[Attachment]
    ) -> None:
        numbers, arrived, orders = submission
        for number, order, attachment in zip(numbers, orders, attachments, strict=True):
            request = Request(
                order.prompt,
                order.max_tokens,
                order.sampling,
                order.stop_ids,
                order.cache_salt,
                order.score_prompt,
                order.adapter,
                order.vocab,
                order.supplied,
            )
            counted = request.prompt_length
            entry = _Entry(
                request, reader, number, numbers, attachment, order.watched, counted, arrived
            )
            self._entries[request] = reader.entries[number] = entry
            if attachment.version:
                self._residents.hold(attachment.version)
            if request.finish:  # It asks for no token and no score.
                self._settle(entry)
            else:
                self._scheduler.add(request)
                self._masker.add(request, attachment.matcher, order.bans)

    def obey(self, reader: Reader, control: Control) -> None:
        match control:
            case Checked():
                self._take_check(reader, control)
            case Cancel():
                self._finish(reader, control.numbers, "cancelled")
            case Abort():
                self._finish(reader, control.numbers, "abort")

    def fail_adapter(self, digest: str) -> None:
        jobs = {(e.reader, e.job) for e in self._entries.values() if e.request.adapter == digest}
        for reader, job in jobs:
            error = EngineError("the adapter cannot be read back from disk; see the log")
            self._finish(reader, job, "error", error)

    def note_admission(self, request: Request, now: float) -> None:
        entry, metrics = self._entries[request], self._metrics
        if entry.started_at:  # It had been preempted.
            return
        entry.started_at = now
        entry.reader.report.cached_tokens[entry.number] = cached = request.cached_tokens or 0
        metrics.queue_time.observe(now - entry.arrived)
        metrics.prompt_tokens.inc(request.prompt_length)
        metrics.cached_tokens.inc(cached)

    def note_step(self, progress: Progress, result: ScoredTokens, now: float) -> None:
        """Adds a step to the reports, which must be sent before the next one is added."""
        for request, rows in progress.scored:
            entry = self._entries[request]
            entry.reader.report.prompt_scores[entry.number] = result.pick(rows)

        drawn = [self._entries[request] for request in progress.requests]
        for reader, entries, own_rows in self._by_reader(drawn, progress.rows):
            reader.report.numbers = [entry.number for entry in entries]
            reader.report.tokens = result.pick(own_rows)
            if watched := [entry for entry in entries if entry.watched]:
                reader.report.needs_check = True
                reader.unchecked.append((now, watched))
        self._count([entry for entry in drawn if not entry.watched], now)

        for entry in [self._entries[request] for request in progress.finished]:
            if entry.watched:
                entry.reader.report.closing.append(entry.number)
            self._settle(entry)

    def send_reports(self) -> None:
        for reader in self._readers:
            if reader.report != _NOTHING:
                report, reader.report = reader.report, Report()
                reader.send(report)

    def fail_all(self) -> None:
        """Sends each reader its last report, once the door has closed."""
        self.send_reports()
        for reader in self._readers:
            reader.send(Report(failure=self._door.error()))

    def _by_reader(
        self, entries: list[_Entry], rows: list[int]
    ) -> list[tuple[Reader, list[_Entry], list[int]]]:
        shares = {reader: (reader, list[_Entry](), list[int]()) for reader in self._readers}
        for entry, row in zip(entries, rows, strict=True):
            _, own_entries, own_rows = shares[entry.reader]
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
        for last, requests in Counter(previous).items():
            if last not in (0, drawn_at):
                metrics.between_tokens.observe(drawn_at - last, requests)

    def _take_check(self, reader: Reader, checked: Checked) -> None:
        for number, kept in checked.stops.items():
            if entry := reader.entries.get(number):
                request = entry.request
                self._scheduler.finish(request, "stop")
                request.finish, entry.error = "stop", None  # Whatever came of the tokens after it.
                del request.tokens[request.prompt_length + kept :]
        drawn_at, entries = reader.unchecked.popleft()
        self._count(entries, drawn_at)
        for entry in entries:
            if entry.request.finish:
                self._settle(entry)

    def _finish(
        self,
        reader: Reader,
        numbers: Iterable[int],
        reason: Finish,
        error: EngineError | None = None,
    ) -> None:
        for entry in filter(None, map(reader.entries.get, numbers)):
            if not entry.request.finish:
                self._scheduler.finish(entry.request, reason)
                entry.error = error
                self._settle(entry)

    def _settle(self, entry: _Entry) -> None:
        """Ends a finished request, unless it has ended or its reader has tokens left to check."""
        request, reader = entry.request, entry.reader
        if entry.counted < len(request.tokens) or request not in self._entries:
            return
        assert request.finish
        del self._entries[request], reader.entries[entry.number]
        self._masker.remove(request)
        self._door.leave(1)
        times = entry.arrived, entry.started_at, entry.first_token_at, time.monotonic()
        self._metrics.note_end(request, request.finish, *times)
        matcher, version, counters = entry.attachment
        if version:
            self._residents.release(version)
        if counters:
            counters.add(request)
        if request.finish == "error" and not entry.error:  # It is the first of its job to fail.
            entry.error = _error_of(matcher)
            self._finish(reader, entry.job, "error", entry.error)
        reader.report.ends[entry.number] = End(request.finish, entry.error)


def _error_of(matcher: Matcher | None) -> EngineError:
    """Why a request could draw no token."""
    if matcher and matcher.error:
        return GrammarError(f"the grammar cannot go on: {matcher.error}")
    return EngineError(_NOT_FINITE)
