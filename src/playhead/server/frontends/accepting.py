"""Spreads the connections of one listening socket evenly over the front ends.

Left to the kernel, whichever process wakes first takes a whole burst, and keeps it for as long as
those connections last. So a front end that has more than the others lets them go first. It never
waits for long, since they may be stuck.
"""

import mmap
import os
import socket
import tempfile
from functools import partial
from typing import IO, NamedTuple

from starlette.types import ASGIApp

from playhead.server.http.acceptor import Acceptor
from playhead.server.http.connections import ConnectionLimits
from playhead.server.http.listening import Tls
from playhead.server.http.uvicorn_server import FrontEndServer

_LEAD = 4  # Connections that one may have beyond the fewest, and that it takes after a wait.
_WAIT_SECONDS = 0.005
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


class SharingServer(FrontEndServer):
    """A server that accepts its share of a listener's connections."""

    def __init__(
        self, app: ASGIApp, tls: Tls | None, limits: ConnectionLimits, share: Share
    ) -> None:
        super().__init__(app, tls, limits)
        self._share = share

    def make_acceptor(self, listener: socket.socket) -> Acceptor:
        return _SharingAcceptor(self._share, self._limits.most)

    async def serve_until_stopped(self) -> None:
        await self.serve([self._share.listener])


class _SharingAcceptor(Acceptor):
    """Lets the other front ends go first while this one has the most connections."""

    def __init__(self, share: Share, most: int) -> None:
        super().__init__(share.listener, most)
        self._counts = memoryview(mmap.mmap(share.counts_fd, 0)).cast("i")
        self._place = share.place

    def poll(self) -> None:
        self._counts[self._place] = self.count

    def _on_arrival(self) -> None:
        self.poll()
        room = min(self._counts) + _LEAD - self.count
        if room > 0:
            self._accept(room)
        else:
            self._pause(_WAIT_SECONDS, then=partial(self._accept, _LEAD))
