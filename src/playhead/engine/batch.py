"""Runs the rows of a Python call, a job for each, with only a few under way at a time."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Generic, Protocol, TypeVar, cast

from playhead.engine.core import EngineCore
from playhead.errors import EngineError, OverloadedError, PlayheadError
from playhead.frontend.dispatcher import Dispatcher, Item, Sink
from playhead.frontend.job import Job, new_share
from playhead.frontend.outputs import Output
from playhead.frontend.prompts import error_of_row
from playhead.frontend.workers import POLL_SECONDS, yield_point
from playhead.progress import Advance, row_bar

T = TypeVar("T")
J = TypeVar("J", bound=Job)
T_co = TypeVar("T_co", covariant=True)

_CANCEL_SECONDS = 1  # How long a cancellation may go unconfirmed, which it does for one step.


class Rows(Protocol[T_co]):
    """What a call asks for, row by row."""

    def __len__(self) -> int: ...

    def check(self, row: int) -> None:
        """Raises what `build` would, and changes nothing."""

    def build(self, row: int) -> Job:
        """Is called once for each row, in order."""

    def read(self, job: Job, outputs: list[Output]) -> T_co: ...


class RunningJobs:
    """Jobs whose outputs one thread waits for. Leaving `with` cancels those that have not ended."""

    def __init__(self, core: EngineCore, dispatcher: Dispatcher) -> None:
        self.requests = 0
        self._core = core
        self._dispatcher = dispatcher
        self._jobs: dict[int, tuple[Job, list[Output]]] = {}
        self._items: SimpleQueue[tuple[int, Item]] = SimpleQueue()

    def start(self, row: int, job: Job) -> None:
        """Raises `OverloadedError` if the queue has no room for it now."""
        with self._core.reserve_now(len(job.requests)):
            self._dispatcher.start(job, Sink(partial(self._put, row)), streamed=False)
        self._jobs[row] = job, []
        self.requests += len(job.requests)

    def wait(self) -> list[tuple[int, Job, list[Output] | EngineError]]:
        """Waits a moment for any output. Returns the jobs that have ended, if any have."""
        ended: list[tuple[int, Job, list[Output] | EngineError]] = []
        items = []
        with suppress(Empty):
            items.append(self._items.get(timeout=POLL_SECONDS))
        items += [self._items.get() for _ in range(self._items.qsize())]
        for row, item in items:
            if row not in self._jobs:  # Each choice of a job that fails reports it.
                continue
            job, outputs = self._jobs[row]
            if isinstance(item, Output):
                outputs.append(item)
                if len(outputs) < len(job.choices):
                    continue
                ended.append((row, job, outputs))
            else:
                ended.append((row, job, item or EngineError("the request was cancelled")))
            del self._jobs[row]
            self.requests -= len(job.requests)
        return ended

    def run_one(self, build: Callable[[], J], read: Callable[[J, list[Output]], T]) -> T:
        """Runs a call that is a single job. Unlike a batch, it does not wait for the queue."""
        with self._core.reserve_now(1):  # An excess costs no encoding.
            job = build()
            self._core.encode_all_media(job)
        if not job.requests:
            return read(job, [])
        with self:
            self.start(0, job)
            while not (ended := self.wait()):
                yield_point()
        [(_, _, outcome)] = ended
        if isinstance(outcome, EngineError):
            raise outcome
        return read(job, outcome)

    def _put(self, row: int, item: Item) -> None:
        self._items.put((row, item))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for job, _ in self._jobs.values():
            self._dispatcher.cancel(job)
        deadline = time.monotonic() + _CANCEL_SECONDS
        while self._jobs and time.monotonic() < deadline:  # The next call should find room.
            self.wait()
        self._jobs.clear()


class Batch(Generic[T]):
    """One call with many rows. Its jobs share one fair share of the engine, and fail alone."""

    def __init__(
        self,
        core: EngineCore,
        dispatcher: Dispatcher,
        rows: Rows[T],
        return_exceptions: bool,
        show_progress: bool | None,
    ) -> None:
        self._core = core
        self._rows = rows
        self._returns_errors = return_exceptions
        self._show_progress = show_progress
        self._running = RunningJobs(core, dispatcher)
        # Enough to fill every seat that a step frees, and to leave others half of a limited queue.
        seats, queue = core.info.max_running_requests, core.info.settings.max_queued_requests
        self._window = seats + (min(seats, queue // 2) if queue else seats)
        self._share = new_share()
        self._next_row = 0
        self._ready: deque[tuple[int, Job]] = deque()  # Built, and not yet started.
        self._results: list[T | PlayheadError | None] = [None] * len(rows)
        self._advance: Advance = lambda amount: None

    def run(self) -> list[T | PlayheadError]:
        """Returns each row's result in order. It blocks, and has yield points."""
        self._core.check_open()
        count = len(self._rows)
        try:
            if not self._returns_errors:
                self._build_more()
                self._check_rest()
            with row_bar("Prompts", count, self._show_progress) as self._advance, self._running:
                while self._next_row < count or self._ready or self._running.requests:
                    self._build_more()
                    self._start_ready()
                    self._collect()
            return cast(list[T | PlayheadError], self._results)
        finally:  # A traceback may keep this object for long.
            del self._results, self._ready, self._rows

    def _check_rest(self) -> None:
        """Finds a bad row before any has run, so that raising for it wastes no work."""
        rest = range(self._next_row, len(self._rows))
        with row_bar("Checking", len(rest), self._show_progress, stays=False) as advance:
            for row in rest:
                yield_point()
                try:
                    self._rows.check(row)
                except Exception as error:
                    self._fail(row, error)
                advance(1)

    def _build_more(self) -> None:
        room = self._window - self._running.requests
        room -= sum(len(job.requests) for _, job in self._ready)
        while room > 0 and self._next_row < len(self._rows):
            yield_point()
            row, self._next_row = self._next_row, self._next_row + 1
            try:
                job = self._rows.build(row)
                self._core.encode_all_media(job)
            except Exception as error:
                self._fail(row, error)
            else:
                job.share = self._share
                self._ready.append((row, job))
                room -= len(job.requests)

    def _start_ready(self) -> None:
        while self._ready:
            row, job = self._ready[0]
            try:
                self._running.start(row, job)
            except OverloadedError:
                return
            except PlayheadError as error:
                self._fail(row, error)
            self._ready.popleft()

    def _collect(self) -> None:
        """Waits for rows to end or, if other callers have filled the queue, to try that again."""
        if self._ready or self._running.requests:
            for row, job, outcome in self._running.wait():
                if isinstance(outcome, EngineError):
                    self._fail(row, outcome)
                else:
                    self._results[row] = self._rows.read(job, outcome)
                    self._advance(1)
        yield_point()

    def _fail(self, row: int, error: Exception) -> None:
        if not isinstance(error, PlayheadError):
            if not self._returns_errors:
                raise error
            error = EngineError(f"the request could not be prepared: {error!r:.300}")
        error = error_of_row(error, row, len(self._rows))
        if not self._returns_errors:
            raise error from None
        self._results[row] = error
        self._advance(1)
