"""Keeps Ctrl-C out of the engine's bookkeeping.

Python raises `KeyboardInterrupt` between any two instructions of the main thread, so nothing that
runs there can be sure to finish, or to clean up. That thread therefore only waits.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import TypeVar

from playhead.frontend.workers import LoneTask

T = TypeVar("T")

_PATIENCE_SECONDS = 1  # For interrupted work to clean up, after which it does so unwatched.
_POLL_SECONDS = 0.1  # A signal that another thread receives does not end the main one's wait.


def shielded(work: Callable[[], T]) -> T:
    """Returns what `work` does. If the caller is interrupted, it stops at its next yield point.

    A result that comes too late is dropped, which cancels it if it is a stream.
    """
    # Other threads get no signals, and no new thread runs once Python is being torn down.
    if threading.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    task, ended = LoneTask(), SimpleQueue[None]()
    outcome = [Future[T]()]  # In a list, so that the frames of a traceback do not keep it.

    def run(holder: list[Future[T]]) -> None:
        task.run(work, holder)
        ended.put(None)

    try:
        if not _start_thread(run, outcome.copy()):
            return work()
        while not _has_ended(ended, _POLL_SECONDS):
            pass
        return outcome.pop().result()
    except BaseException:
        task.is_abandoned = True  # No call comes first, at which a second interrupt could land.
        outcome.clear()
        _has_ended(ended, _PATIENCE_SECONDS)
        raise


def _start_thread(run: Callable[[T], None], argument: T) -> bool:
    """Returns false if Python refuses, as some releases do in `atexit` handlers."""
    with suppress(RuntimeError):
        # One atomic call. `Thread.start` takes locks in Python, which an interrupt can leave held.
        _thread.start_new_thread(copy_context().run, (run, argument))
        return True
    return False


def _has_ended(ended: SimpleQueue[None], seconds: float) -> bool:
    with suppress(Empty):
        ended.put(ended.get(timeout=seconds))
        return True
    return False
