"""A pool of threads that works until it is closed, and that the process's exit does not wait for.

Python closes a `ThreadPoolExecutor` when the main thread ends, before an engine that is still open
has stopped, and then joins its threads however long they hang.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], Future[Any]]


class DaemonThreads:
    """Starts work in the order that it was submitted. Any thread may call it."""

    def __init__(self, count: int, name: str) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._closed = False
        self._threads = [
            threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:  # Now, since Python may start none during its exit.
            thread.start()

    def submit(self, work: Callable[[], _T]) -> Future[_T]:
        """The future is cancelled if the pool is closed before the work starts."""
        future: Future[_T] = Future()
        self._jobs.put((work, future))
        if self._closed:
            future.cancel()
        return future

    def close(self, wait: bool = False) -> None:
        """Ends each thread after its present work."""
        self._closed = True
        with suppress(Empty):
            while True:
                if job := self._jobs.get_nowait():
                    job[1].cancel()
        for _ in self._threads:
            self._jobs.put(None)
        if wait:
            for thread in self._threads:
                thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            _run(*job)
            del job  # An idle thread keeps no work's memory.


def _run(work: Callable[[], _T], future: Future[_T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
