"""Accepts a listener's connections, up to a limit, in a way that idle ones cannot keep others out.

asyncio's own server would accept until no file can be opened, and then log each failure.
"""

import asyncio
import logging
import math
import socket
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from typing import Protocol

log = logging.getLogger(__name__)

SPARE = 64  # Connections past the limit. Their probes are answered, and other requests get 503.

_IDLE_SECONDS = 1  # A connection that is newer may only be waiting to be read.
_MOST_AT_ONCE = 128
_RETRY_SECONDS = 0.05
_WARNING_SECONDS = 60  # Between two.


class Connection(Protocol):
    """An open connection."""

    waited: float  # For how long the server has been waiting for its next request, or the rest.

    def drop(self) -> None: ...


# Starts to serve a socket. The second argument says whether it is past the limit, and the third is
# called as it joins the server's connections.
Adopt = Callable[[socket.socket, bool, Callable[[], None]], Coroutine[None, None, None]]


class Acceptor:
    """Hands each connection to `adopt`, from `start` until `close`, on the running event loop."""

    def __init__(self, listener: socket.socket, most: int) -> None:
        self._listener = listener
        self._most = most
        self._opening: dict[asyncio.Task[None], float] = {}  # With when each was accepted.
        self._wait: asyncio.TimerHandle | None = None
        self._warned_at = -math.inf

    def start(self, adopt: Adopt, connections: Collection[Connection]) -> None:
        """`connections` is the server's own collection of those that are open."""
        self._adopt = adopt
        self._connections = connections
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._on_arrival)

    def poll(self) -> None:
        """Called ten times a second while the server runs."""

    def close(self) -> None:
        if self._wait:
            self._wait.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._opening:
            task.cancel()

    @property
    def count(self) -> int:
        return len(self._connections) + len(self._opening)

    def _on_arrival(self) -> None:
        self._accept(_MOST_AT_ONCE)

    def _pause(self, seconds: float, then: Callable[[], None] | None = None) -> None:
        def resume() -> None:
            self._loop.add_reader(self._listener, self._on_arrival)
            if then:
                then()

        self._loop.remove_reader(self._listener)
        self._wait = self._loop.call_later(seconds, resume)

    def _accept(self, most: int) -> None:
        """Accepts up to `most` of those that wait. At the limit, each replaces an idle one."""
        idle = self._idlest_first()
        for _ in range(most):
            drop, is_full = None, self.count >= self._most
            if is_full:
                drop = next(idle, None)
            if not drop and self.count >= self._most + SPARE:
                self._pause(_RETRY_SECONDS)
                return
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:  # Such as too many open files.
                self._warn(f"cannot accept a connection: {error}")
                if drop := drop or next(idle, None):
                    drop()
                self._pause(_RETRY_SECONDS)
                return
            if is_full:
                self._warn(f"{self._most} connections are open (--max-connections)")
            self._open(connection, is_full and not drop)
            if drop:
                drop()
                if self.count >= self._most + SPARE:  # Its file closes in the loop's next round.
                    return

    def _open(self, connection: socket.socket, is_past_limit: bool) -> None:
        def forget(*_: object) -> None:
            self._opening.pop(task, None)

        # The task ends some rounds after the connection has opened. It must not count twice.
        task = self._loop.create_task(self._adopt(connection, is_past_limit, forget))
        self._opening[task] = time.monotonic()
        task.add_done_callback(forget)

    def _idlest_first(self) -> Iterator[Callable[[], object]]:
        """Yields the call that closes each connection which is not being served."""
        long_ago = time.monotonic() - _IDLE_SECONDS
        stalled = [task for task, since in self._opening.items() if since < long_ago]  # In TLS.
        yield from (task.cancel for task in stalled if not task.cancelling())
        idle = [each for each in self._connections if each.waited >= _IDLE_SECONDS]
        for each in sorted(idle, key=lambda each: -each.waited):
            yield each.drop

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("%s; this is logged once a minute", problem)
