"""What other threads know of the step loop: whether it is open, has room and is getting on."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from playhead.errors import EngineClosedError, EngineError, OverloadedError, RequestError
from playhead.settings import Settings

CLOSED = "the engine is closed"


class AdmissionQueue:
    def __init__(self, settings: Settings, seats: int) -> None:
        self.closed: str | None = None  # Why.
        self.unfinished = 0
        self._expected = 0
        self._room = settings.max_queued_requests and settings.max_queued_requests + seats
        self._patience = settings.watchdog_timeout
        self._progress_at = time.monotonic()
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def fault(self) -> str | None:
        """A loop that is only busy has none, however long its queue."""
        if self.unfinished and time.monotonic() - self._progress_at > self._patience:
            return self.closed or f"no step has ended for {self._patience:g} s (--watchdog-timeout)"
        return self.closed

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive fork(); open one in the child process")
        if self.closed:
            raise self.error()

    def error(self) -> EngineError:
        """What a request gets once the door is closed."""
        return (EngineClosedError if self.closed == CLOSED else EngineError)(self.closed)

    def check_room(self, requests: int) -> None:
        if self._room and requests > self._room:
            raise RequestError(
                "prompt", f"{requests} choices in all are more than the queue holds ({self._room})"
            )
        if self._room and self.unfinished + self._expected + requests > self._room:
            raise OverloadedError("the queue is full (--max-queued-requests); retry shortly")

    @contextmanager
    def expecting(self, requests: int) -> Iterator[None]:
        """Keeps their places while they are prepared, so that an excess costs no encoding."""
        self.check_open()  # Without the lock, which a fork may have copied while it was held.
        with self._lock:
            self.check_room(requests)
            self._expected += requests
        try:
            yield
        finally:
            with self._lock:
                self._expected -= requests

    def enter(self, requests: int, start: Callable[[], None]) -> None:
        """`start` is called only if the loop will still hear of it."""
        with self._lock:
            self.check_open()
            if not self.unfinished:
                self.note_progress()
            self.unfinished += requests
            start()

    def leave(self, requests: int) -> None:
        with self._lock:
            self.unfinished -= requests

    def close(self, reason: str) -> None:
        """The first reason that is given stays."""
        with self._lock:
            self.closed = self.closed or reason
