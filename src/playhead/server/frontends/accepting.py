"""Spreads the connections of one listening socket evenly over the front ends.

Left to the kernel, whichever process wakes first takes a whole burst, and keeps it for as long as
those connections last. So a front end that has more than the others lets them go first. It never
waits for long, since they may be stuck.
"""

import asyncio
import logging
import mmap
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from starlette.types import ASGIApp

from playhead.server.http.listening import Tls
from playhead.server.http.uvicorn_server import AdoptingServer

log = logging.getLogger(__name__)

_LEAD = 4  # Connections that one may have beyond the fewest, and that it takes after a wait.
_WAIT_SECONDS = 0.005
_RETRY_SECONDS = 1
_MOST_AT_ONCE = 128
_COUNT_BYTES = 4


class Share(NamedTuple):
    """What a front end needs to take its part of the connections."""

    listener: socket.socket
    counts_fd: int  # Of the file from `make_counts`.
    place: int  # Its own index there.


def make_counts(front_ends: int) -> IO[bytes]:
    """Returns a file with no name, in which each front end keeps its number of connections."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    os.ftruncate(file.fileno(), front_ends * _COUNT_BYTES)
    return file


class SharingServer(AdoptingServer):
    """A server that accepts its share of a listener's connections."""

    def __init__(self, app: ASGIApp, tls: Tls | None, share: Share) -> None:
        super().__init__(app, tls)
        self._listener = share.listener
        self._counts = memoryview(mmap.mmap(share.counts_fd, 0)).cast("i")
        self._place = share.place
        self._opening: set[asyncio.Task[None]] = set()
        self._wait: asyncio.TimerHandle | None = None

    @contextmanager
    def accepting(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._on_arrival)
        try:
            yield
        finally:
            if self._wait:
                self._wait.cancel()
            self._loop.remove_reader(self._listener)
            self._listener.close()

    def poll(self) -> None:
        self._publish_count()  # Connections have closed meanwhile.

    def _publish_count(self) -> int:
        count = self.open_connections + len(self._opening)
        self._counts[self._place] = count
        return count

    def _is_ahead(self) -> bool:
        return self._publish_count() >= min(self._counts) + _LEAD

    def _on_arrival(self) -> None:
        for _ in range(_MOST_AT_ONCE):
            if self._is_ahead():
                self._pause(_WAIT_SECONDS)
                return
            if not self._accept():
                return

    def _pause(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener)
        self._wait = self._loop.call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._on_arrival)
        for _ in range(_LEAD):
            if not self._accept():
                return

    def _accept(self) -> bool:
        """Returns whether another may be waiting."""
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError as error:  # Such as too many open files. The other front ends may have room.
            log.error("front-end process %d cannot accept a connection: %s", os.getpid(), error)
            self._pause(_RETRY_SECONDS)
            return False
        task = self._loop.create_task(self.adopt(connection))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)
        return True
