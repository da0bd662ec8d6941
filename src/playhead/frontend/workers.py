"""The threads that prepare requests and write large replies, shared fairly between tenants.

A task starts in the quick lane. Code that may run for long calls `yield_point` often. There a task
stops if its caller has gone, and once it has had a slice of time it moves to the long lane, whose
tasks take turns. Work that cannot be sliced has lanes of its own, which it enters with `in_lane`.
Outside a task, both calls do nothing.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from enum import Enum
from functools import partial
from typing import NamedTuple, TypeVar

T = TypeVar("T")

POLL_SECONDS = 0.05  # How long a task may block between two yield points.

_SLICE_SECONDS = 0.02  # Of CPU time. Most requests are prepared in a millisecond or two.
_GIL_SECONDS = 0.0005  # Python itself would keep the steps waiting for 5 ms each time.
# A task that waits for a slower lane keeps its thread, so only the number of callers bounds them.
_MOST_THREADS = 1 << 16
_LONGEST_CALL_SECONDS = 60  # A lane of one place is for single calls that take long.


class Lane(Enum):
    """A kind of work, and how many tasks may do it at once.

    As many places again are kept for adapters that have none, and as many for tenants that have
    none, so that neither can fill a lane.
    """

    QUICK = "quick work", 4
    LONG = "long work", 2
    LONG_TEXTS = "long texts", 1
    GRAMMARS = "new grammars", 2
    SLOW_GRAMMARS = "slow grammars", 1
    MEDIA = "media", 2
    ENCODER = "the encoder of images or audio", 1
    IDLE = "another process", _MOST_THREADS

    def __init__(self, label: str, width: int) -> None:
        self.label = label
        self.width = width


class Owner(NamedTuple):
    """Whom a task is for."""

    tenant: str = ""
    adapter: str | None = None


class Abandoned(BaseException):
    """Ends a task whose caller has gone. As with asyncio's, `except Exception` lets it pass."""


class _Queue:
    """The tasks that are in one lane, and those that wait for it."""

    def __init__(self, width: int) -> None:
        self.progress_at = time.monotonic()
        # By owner, the longest unserved first. Each task has the call that sets it going.
        self._waiting: dict[Owner, dict[_Task, Callable[[], object]]] = {}
        self._inside: set[_Task] = set()
        self._width = width
        self._lock = threading.Lock()

    @property
    def is_full(self) -> bool:
        return len(self._inside) >= self._width

    def join(self, task: "_Task", start: Callable[[], object]) -> None:
        """Calls `start` when the task has a place. One that has a place gives it up first."""
        with self._lock:
            self._inside.discard(task)
            self._waiting.setdefault(task.owner, {})[task] = start
            self._admit()

    def leave(self, task: "_Task") -> None:
        with self._lock:
            self._inside.discard(task)
            self._admit()

    def withdraw(self, task: "_Task") -> None:
        """Sets an abandoned task going without a place, if it is waiting, so that it can end."""
        with self._lock:
            if task in self._waiting.get(task.owner, ()):
                self._start(task)

    def _admit(self) -> None:
        while self._waiting:
            owner = min(self._waiting, key=self._places)
            widths = 1 + self._places(owner).count(0)
            if len(self._inside) >= self._width * widths:
                return
            task = min(self._waiting[owner], key=lambda task: task.slices)
            self._inside.add(task)
            self.progress_at = time.monotonic()
            self._start(task)

    def _places(self, owner: Owner) -> tuple[int, int]:
        """Returns how many places an owner's tenant has, and how many are for its adapter."""
        owners = [task.owner for task in self._inside if task.owner.tenant == owner.tenant]
        return len(owners), owners.count(owner)

    def _start(self, task: "_Task") -> None:
        tasks = self._waiting.pop(task.owner)
        start = tasks.pop(task)
        if tasks:
            self._waiting[task.owner] = tasks
        start()


class _Task:
    """One call of `Workers.run`. But for `abandon`, only its own thread calls it."""

    def __init__(self, queues: dict[Lane, _Queue], owner: Owner, lane: Lane) -> None:
        self.owner = owner
        self.lane = lane
        self.slices = 0  # Of an owner's tasks, the one that has had the fewest goes next.
        self._queues = queues
        self.is_abandoned = False
        self._slice_end = 0.0
        self._next_look = 0.0

    def run(self, work: Callable[[], T], holder: list[Future[T]]) -> None:
        """Takes the future out of `holder`, and sets it.

        An error's traceback holds every frame of this thread. If one of those held the future too,
        the cycle would keep the whole request until the next full collection.
        """
        result = holder.pop()
        _current.set(self)
        self._slice_end = time.thread_time() + _SLICE_SECONDS
        self._next_look = time.monotonic() + _GIL_SECONDS
        try:
            if result.set_running_or_notify_cancel():
                result.set_result(work())
        except BaseException as error:
            result.set_exception(error)
        finally:
            self._queues[self.lane].leave(self)
            del result

    def abandon(self) -> None:
        self.is_abandoned = True
        self._queues[self.lane].withdraw(self)

    def yield_point(self) -> None:
        if self.is_abandoned:
            raise Abandoned
        now = time.monotonic()
        if now < self._next_look:
            return
        self._queues[self.lane].progress_at = now
        if self.lane in (Lane.QUICK, Lane.LONG) and time.thread_time() > self._slice_end:
            self.slices += 1
            self.move_to(Lane.LONG)
            self._slice_end = time.thread_time() + _SLICE_SECONDS
        time.sleep(0)  # Hands over the GIL.
        self._next_look = time.monotonic() + _GIL_SECONDS

    def move_to(self, lane: Lane) -> None:
        if lane is not self.lane:
            self._queues[self.lane].leave(self)
            self.lane = lane
        has_place = threading.Event()
        self._queues[lane].join(self, has_place.set)
        if self.is_abandoned:
            self._queues[lane].withdraw(self)
        has_place.wait()
        if self.is_abandoned:
            raise Abandoned


class LoneTask(_Task):
    """A task with lanes of its own, so it waits for no other. Set `is_abandoned` to end it."""

    def __init__(self) -> None:
        super().__init__({lane: _Queue(lane.width) for lane in Lane}, Owner(), Lane.IDLE)


_current: ContextVar[_Task | None] = ContextVar("task", default=None)


class Workers:
    """Runs blocking work for an event loop."""

    def __init__(self) -> None:
        self._queues = {lane: _Queue(lane.width) for lane in Lane}
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "playhead-work")

    async def run(self, owner: Owner, work: Callable[[], T], lane: Lane = Lane.QUICK) -> T:
        """Returns what `work` does. If this is cancelled, it stops at its next yield point."""
        task, result = _Task(self._queues, owner, lane), Future[T]()
        start = partial(self._threads.submit, copy_context().run, task.run, work, [result])
        self._queues[lane].join(task, start)
        try:
            return await asyncio.wrap_future(result)
        finally:
            task.abandon()
            del result  # As in `_Task.run`.

    def fault(self, timeout: float) -> str | None:
        """Says if a lane is full of tasks of which none has reached a yield point for too long."""
        for lane, queue in self._queues.items():
            patience = timeout if lane.width > 1 else max(timeout, _LONGEST_CALL_SECONDS)
            if queue.is_full and time.monotonic() - queue.progress_at > patience:
                return f"the threads for {lane.label} are stuck (--watchdog-timeout)"
        return None


def yield_point() -> None:
    """Lets other tasks have their turn, and raises `Abandoned` if this one's caller has gone."""
    if task := _current.get():
        task.yield_point()


@contextmanager
def in_lane(lane: Lane) -> Iterator[None]:
    """Waits for a place in a lane, and gives up the task's present one meanwhile."""
    task = _current.get()
    if task is None or task.lane is lane:
        yield
        return
    before = task.lane
    task.move_to(lane)
    try:
        yield
    finally:
        task.move_to(before)


def current_owner() -> Owner:
    task = _current.get()
    return task.owner if task else Owner()
