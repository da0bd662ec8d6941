"""Makes grammars' masks beside the step loop, so that a slow one holds up only its own request."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from playhead.core.matchers import MaskMaker, MaskRequest, Matcher

# How long a step waits for its masks. A usual one takes under a millisecond, and a longer one than
# this is slow.
PATIENCE_SECONDS = 0.01


@dataclass(eq=False, slots=True)
class MaskTask:
    """The masks for one request's next token, and after each of its drafts."""

    matcher: Matcher
    tokens: Sequence[int]  # Those that the matcher has yet to follow.
    position: int  # Of the token that the first mask is for.
    drafts: tuple[int, ...]
    started: float = 0.0
    is_cancelled: bool = False
    outcome: NDArray[np.int32] | BaseException | None = None

    def masks(self) -> NDArray[np.int32]:
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


class MaskThreads:
    """Runs tasks in two lanes. The slow one has few threads, which leaves the steps their cores."""

    def __init__(self, words: int, threads: int, seats: int, wake: Callable[[], None]) -> None:
        """`wake` is called when masks are ready outside a call of `run`."""
        self._maker = MaskMaker(words, threads=1)
        self._threads = threads
        self._wake = wake
        self._quick_pool = ThreadPoolExecutor(threads + seats, "playhead-masks")
        self._slow_pool = ThreadPoolExecutor(max(1, threads // 2), "playhead-slow-masks")
        self._slow: list[MaskTask] = []
        self._lock = threading.Lock()
        self._is_awaited = False

    def run(self, tasks: Sequence[MaskTask]) -> None:
        """Starts the tasks, and waits a short while for those that are expected to be quick."""
        quick: deque[MaskTask] = deque()
        for task in tasks:
            (self._put_slow if task.matcher.pace.is_slow else quick.append)(task)
        count, drain = min(self._threads, len(quick)), partial(self._drain, quick)
        self._is_awaited = True
        drains = [_start(self._quick_pool, drain) for _ in range(count)]
        wait(drains, PATIENCE_SECONDS)
        self._is_awaited = False
        long_ago = time.monotonic() - PATIENCE_SECONDS / 2
        for task in tasks:
            if task.outcome is None and 0 < task.started < long_ago:
                task.matcher.pace.is_slow = True  # Its job's other choices will be so too.
        for _ in range(len(quick)):  # Any of the rest may be the next to stick.
            _start(self._quick_pool, drain)

    def _drain(self, quick: deque[MaskTask]) -> None:
        while True:
            try:
                task = quick.popleft()
            except IndexError:
                return
            (self._put_slow if task.matcher.pace.is_slow else self._make)(task)

    def _put_slow(self, task: MaskTask) -> None:
        with self._lock:
            self._slow.append(task)
        _start(self._slow_pool, self._make_next_slow)

    def _make_next_slow(self) -> None:
        """Serves the job whose masks have taken the least time so far."""
        with self._lock:
            task = min(self._slow, key=lambda task: task.matcher.pace.seconds)
            self._slow.remove(task)
        self._make(task)

    def _make(self, task: MaskTask) -> None:
        if task.is_cancelled:
            return
        task.started, before = time.monotonic(), time.thread_time()
        outcome: NDArray[np.int32] | BaseException
        try:
            task.matcher.follow(task.tokens)
            outcome = self._maker.make([MaskRequest(task.matcher, task.drafts)])
        except BaseException as error:  # Rust's panics are not an `Exception`.
            outcome = error
        pace, seconds = task.matcher.pace, time.thread_time() - before
        pace.seconds += seconds
        pace.is_slow = seconds > PATIENCE_SECONDS
        task.outcome = outcome
        if not self._is_awaited:
            self._wake()


def _start(pool: ThreadPoolExecutor, work: Callable[[], None]) -> Future[None]:
    """Starts work in a pool, or does it here if Python has closed the pools.

    It does so when the main thread ends, while a program's other threads may still be generating.
    """
    try:
        return pool.submit(work)
    except RuntimeError:
        work()
        done = Future[None]()
        done.set_result(None)
        return done
