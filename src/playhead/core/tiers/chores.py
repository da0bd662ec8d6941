"""The copies that other threads need of the loop's, rationed so that no step waits for many."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_T = TypeVar("_T")

_SHARE = 1 / 8  # Of the time since they last ran.
_MOST_SECONDS = 0.05


class Chores:
    """A queue that the loop's thread works off between steps, in order."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.wake = wake
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._last_run = time.monotonic()
        self._closed = False

    def submit(self, chore: Callable[[], _T]) -> Future[_T]:
        """Any thread may call it. The future is cancelled if the loop stops first."""
        future: Future[_T] = Future()
        self._queue.append((chore, future))
        if self._closed:
            future.cancel()
        self.wake()
        return future

    def run(self) -> None:
        """Runs one chore, and more if the last step was long enough to hide them."""
        now = time.monotonic()
        deadline = now + min(_MOST_SECONDS, _SHARE * (now - self._last_run))
        while self._queue:
            chore, future = self._queue[0]
            future.set_result(chore())
            self._queue.popleft()
            if self._queue and time.monotonic() > deadline:
                self.wake()
                break
        self._last_run = time.monotonic()

    def close(self) -> None:
        self._closed = True
        while self._queue:
            self._queue.popleft()[1].cancel()
