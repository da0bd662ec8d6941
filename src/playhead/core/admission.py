"""Admission control: the limit on queued requests, the watchdog, and whether the engine is open."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from playhead.errors import EngineClosedError, EngineError, OverloadedError, RequestError
from playhead.settings import Settings

CLOSED = "the engine is closed"
_TEXTS_A_PLACE = 16  # Texts to embed come by the thousand, and each is gone after one step.


class AdmissionQueue:
    """Counts the requests that have been let in and have not ended. Any thread may call it."""

    def __init__(self, settings: Settings, seats: int, pools: bool = False) -> None:
        self.closed: str | None = None  # The reason, once it has closed.
        self.unfinished = 0
        self.is_paused = False  # Then no step is due, however long requests wait.
        self._places: Counter[str] = Counter()  # By tenant, with those that are only reserved.
        queued = (settings.max_queued_requests or 0) * (_TEXTS_A_PLACE if pools else 1)
        self._limit = queued + seats if queued else None
        self._timeout = settings.watchdog_timeout
        self._progress_at = time.monotonic()
        self._lock = threading.Lock()
        self._pid = os.getpid()

    @property
    def fault(self) -> str | None:
        """Why the loop is unhealthy, or None. One that is only busy is healthy."""
        is_busy = self.unfinished and not self.is_paused
        if is_busy and time.monotonic() - self._progress_at > self._timeout:
            return self.closed or f"no step has ended for {self._timeout:g} s (--watchdog-timeout)"
        return self.closed

    def note_progress(self) -> None:
        self._progress_at = time.monotonic()

    def set_paused(self, is_paused: bool) -> None:
        self.note_progress()
        self.is_paused = is_paused

    def check_open(self) -> None:
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive fork(); open one in the child process")
        if self.closed:
            raise self.error()

    def error(self) -> EngineError:
        """Returns the error that a request gets once the queue has closed."""
        if self.closed == CLOSED:
            return EngineClosedError(CLOSED)
        return EngineError(self.closed)

    def _check_room(self, requests: int, tenant: str) -> None:
        """A tenant may hold no more places than would stay free of twice the limit.

        So one alone gets the limit, and those that take all that they can leave room for others.
        """
        if not self._limit:
            return
        if requests > self._limit:
            raise RequestError(
                "prompt", f"{requests} choices in all are more than the queue holds ({self._limit})"
            )
        free = 2 * self._limit - self._places.total() - requests
        if self._places[tenant] + requests > free:
            raise OverloadedError("the queue is full (--max-queued-requests); retry shortly")

    @contextmanager
    def reserve(self, requests: int, tenant: str) -> Iterator[None]:
        """Keeps places for requests while they are prepared, so an excess costs no encoding."""
        self.check_open()  # Without the lock, which a fork may have copied while it was held.
        with self._lock:
            self._check_room(requests, tenant)
            self._count(tenant, requests)
        try:
            yield
        finally:
            with self._lock:
                self._count(tenant, -requests)

    def enter(self, requests: int, tenant: str, start: Callable[[], None]) -> None:
        """Counts requests in, and calls `start` only if the loop is sure to hear of it."""
        with self._lock:
            self.check_open()
            if not self.unfinished:
                self.note_progress()
            self.unfinished += requests
            self._count(tenant, requests)
            start()

    def leave(self, tenant: str) -> None:
        with self._lock:
            self.unfinished -= 1
            self._count(tenant, -1)

    def _count(self, tenant: str, places: int) -> None:
        self._places[tenant] += places
        if not self._places[tenant]:
            del self._places[tenant]

    def close(self, reason: str) -> None:
        """Refuses all later requests. The first reason that is given stays."""
        with self._lock:
            self.closed = self.closed or reason
