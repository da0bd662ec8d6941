"""Sends jobs to the step loop, and turns its reports into each job's stream of outputs."""

import asyncio
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

from playhead.errors import EngineError
from playhead.frontend.choice import Choice
from playhead.frontend.core_client import CoreConnection
from playhead.frontend.job import Job
from playhead.frontend.outputs import Output
from playhead.messages import (
    FIRST_WEIGHT_VERSION,
    Abort,
    Cancel,
    End,
    Report,
    StopsChecked,
    Submission,
)

Item = Output | EngineError | None  # None: the job was cancelled.

_LONGEST_BURST = 16


@dataclass(frozen=True)
class Sink:
    """Where a job's outputs go. With an event loop, `put` is called on that loop."""

    put: Callable[[Item], None]
    loop: asyncio.AbstractEventLoop | None = None


class _Route(NamedTuple):
    choice: Choice
    sink: Sink
    streamed: bool


_Batch = list[tuple[Sink, Item]]


class Dispatcher:
    """The front end's side of a connection to the step loop.

    Any thread may start, cancel or abort a job. One at a time may call `receive`.
    """

    def __init__(self, connection: CoreConnection) -> None:
        self._connection = connection
        self._routes: dict[int, _Route] = {}
        self._unsent: defaultdict[asyncio.AbstractEventLoop | None, _Batch] = defaultdict(list)
        self._id_lock = threading.Lock()
        self._next_id = 0
        self._busy_since: float | None = None  # With a report.
        self._weight_version = FIRST_WEIGHT_VERSION

    def start(self, job: Job, sink: Sink, streamed: bool) -> None:
        with self._id_lock:
            job.request_ids = range(self._next_id, self._next_id + len(job.requests))
            self._next_id = job.request_ids.stop
            for id, choice in zip(job.request_ids, job.choices, strict=True):
                choice.note_weights(self._weight_version)
                self._routes[id] = _Route(choice, sink, streamed)
        try:
            submission = Submission(job.request_ids, job.arrived, job.requests, job.share)
            self._connection.submit(submission)
        except Exception:
            for id in job.request_ids:
                self._routes.pop(id, None)
            raise

    def cancel(self, job: Job) -> None:
        """Ends a job, with no further output."""
        self._connection.tell(Cancel(job.request_ids))

    def abort(self, job: Job) -> None:
        """Ends a job, with a last output for each choice."""
        self._connection.tell(Abort(job.request_ids))

    def fault(self, timeout: float) -> str | None:
        """Says if one report has taken too long. The steps may go on, but no reply comes."""
        since = self._busy_since
        if since is not None and time.monotonic() - since > timeout:
            return "the thread that turns tokens into text is stuck (--watchdog-timeout)"
        return None

    def receive(self, report: Report) -> None:
        """Detokenises a report. It must get each in order, whether or not anyone is reading."""
        self._busy_since = time.monotonic()
        try:
            self._route(report)
        finally:
            self._busy_since = None

    def _route(self, report: Report) -> None:
        routes = self._routes
        if report.weight_version:
            self._note_weights(report.weight_version)
        for id, cached in report.cached_tokens.items():
            routes[id].choice.cached_tokens = cached
        for id in report.rescored:
            routes[id].choice.drop_scores()
        for id, scores in report.prompt_scores.items():
            routes[id].choice.add_scores(scores)
        for id, vector in report.vectors.items():
            routes[id].choice.vector = vector
        if report.tokens:
            for id, token in zip(report.request_ids, report.tokens, strict=True):
                routes[id].choice.add(token)
            self._stream_new_text(report)
        for id, end in report.ends.items():
            self._end(routes[id], end)
            del routes[id]  # Only now, so that the last report finds it if that has failed.
        if report.failure:
            for sink in {route.sink for route in routes.copy().values()}:
                self._unsent[sink.loop].append((sink, report.failure))
            routes.clear()
        self._send()

    def _note_weights(self, version: str) -> None:
        with self._id_lock:  # So that a job which starts now gets the version one way or the other.
            self._weight_version = version
            for route in [*self._routes.values()]:
                route.choice.note_weights(version)

    def _stream_new_text(self, report: Report) -> None:
        """Makes the outputs of a step and reports its stops. A last output waits for its `End`."""
        for id in report.closing:
            self._routes[id].choice.flush()
        stops, full = {}, []
        ending = {*report.closing, *report.ends}
        for id in dict.fromkeys(report.request_ids):
            choice, sink, streamed = self._routes[id]
            if choice.stopped:
                stops[id] = choice.generated
                full += [id] * choice.is_full
            elif streamed and id not in ending:
                self._unsent[sink.loop].append((sink, choice.take_output()))
        if report.needs_check:
            self._connection.tell(StopsChecked(stops, full))

    def _end(self, route: _Route, end: End) -> None:
        choice, sink, _ = route
        last: Item
        if end.reason in ("cancelled", "error"):
            last = end.error
        else:
            choice.flush()
            own = "length" if choice.is_full else "stop"
            last = choice.take_output(own if choice.stopped else end.reason)
        self._unsent[sink.loop].append((sink, last))

    def _send(self) -> None:
        """Wakes each event loop once a step, not once a token: every wake hands the GIL over."""
        while self._unsent:
            loop, batch = self._unsent.popitem()
            if loop is None:
                _put_all(batch)
            else:
                with suppress(RuntimeError):  # The loop has closed: nobody is reading.
                    loop.call_soon_threadsafe(_put_all, batch)


def _put_all(batch: _Batch) -> None:
    for sink, item in batch:
        sink.put(item)


class _StreamBase:
    """Starts a job, and cancels it if it is closed or dropped before the job's end."""

    def __init__(
        self, job: Job, streamed: bool, dispatcher: Dispatcher, engine: object, sink: Sink
    ) -> None:
        self.job = job
        self._dispatcher = dispatcher
        self._engine = engine  # It would close if it were collected.
        self._cancel: Callable[[], None] = partial(dispatcher.cancel, job)
        self._open_choices = 0
        dispatcher.start(job, sink, streamed)
        self._open_choices = len(job.choices)

    def close(self) -> None:
        """Cancels the job. Another thread or task may be waiting for the next output."""
        if self._open_choices:
            self._cancel()  # First, so that a close that is interrupted can be done again.
            self._open_choices = 0

    def drop_job(self) -> None:
        """Lets go of the tokenizer and all else of an engine that has closed. Outputs stay."""
        self._cancel = lambda: None
        vars(self).pop("job", None)

    def _output_or_raise(self, item: Item, end: type[Exception]) -> Output:
        if not isinstance(item, Output):
            self._open_choices = 0
            raise item or end
        if item.finish_reason and self._open_choices:
            self._open_choices -= 1
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Stream(_StreamBase):
    """An iterator over a job's outputs. Unless `streamed`, each choice has just one."""

    def __init__(self, job: Job, streamed: bool, dispatcher: Dispatcher, engine: object) -> None:
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        super().__init__(job, streamed, dispatcher, engine, Sink(self._items.put))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Output:
        try:
            if not self._open_choices:
                raise StopIteration
            return self._output_or_raise(self._items.get(), StopIteration)
        except BaseException:  # As a generator would. Ctrl-C's traceback may keep this for long.
            self.close()
            raise


class AsyncStream(_StreamBase):
    """A `Stream` for the running event loop."""

    def __init__(self, job: Job, streamed: bool, dispatcher: Dispatcher, engine: object) -> None:
        self._items: asyncio.Queue[Item] = asyncio.Queue()
        self._burst = 0  # Outputs that were read without a wait.
        sink = Sink(self._items.put_nowait, asyncio.get_running_loop())
        super().__init__(job, streamed, dispatcher, engine, sink)

    @property
    def is_open(self) -> bool:
        return self._open_choices > 0

    @property
    def unread(self) -> int:
        return self._items.qsize()

    def abort(self) -> None:
        """Stops the work. Unlike a closed stream, this one gets a last output for each choice."""
        self._dispatcher.abort(self.job)

    def abandon(self, error: EngineError) -> None:
        """Stops the work and drops what is unread. The reader gets `error` next."""
        self._dispatcher.cancel(self.job)
        while not self._items.empty():
            self._items.get_nowait()
        self._items.put_nowait(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if not self._open_choices:
            raise StopAsyncIteration
        if self._items.empty():
            self._burst = 0
        else:  # A reader that has fallen behind would keep the event loop until it had caught up.
            self._burst += 1
            if not self._burst % _LONGEST_BURST:
                await asyncio.sleep(0)
        return self._output_or_raise(await self._items.get(), StopAsyncIteration)
