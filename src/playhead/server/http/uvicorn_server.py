"""The HTTP servers. This is the only file that imports uvicorn, since it overrides its internals.

uvicorn has no public way to limit the size of headers under httptools, to run code between a signal
and the closing of its sockets, or to serve a connection that another has accepted. `pyproject.toml`
bounds its version, and `tests/server/http/test_uvicorn_server.py` fails if those internals change.
"""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.server.http.guard import Traffic
from playhead.server.http.limits import MAX_HEAD_BYTES
from playhead.server.http.listening import BACKLOG, Tls
from playhead.server.http.shutdown import GOODBYE_SECONDS, drain

_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep an idle connection, or both may close at once.


class _BoundedHeadProtocol(HttpToolsProtocol):
    """Closes a connection whose headers are too long. httptools would hold any amount."""

    _head_bytes: int | None = None

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.transport.abort()


class _Server(uvicorn.Server):
    """A uvicorn server with Playhead's configuration."""

    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            backlog=BACKLOG,
            log_config=None,
            access_log=False,
            http=_BoundedHeadProtocol,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GOODBYE_SECONDS,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)

    def stop(self) -> None:
        """Asks the server to shut down, from any thread."""
        self.should_exit = True


class DrainingServer(_Server):
    """The server of a single process. It drains on a signal, or once `has_failed` says so.

    While it drains, its probes fail and running requests have `drain_seconds` to finish. It then
    calls `close`, which fails the rest, and only after that closes its connections.
    """

    def __init__(
        self,
        app: ASGIApp,
        traffic: Traffic,
        close: Callable[[], None],
        drain_seconds: float,
        tls: Tls | None = None,
        has_failed: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(app, tls)
        self._traffic = traffic
        self._close = close
        self._drain_seconds = drain_seconds
        self._has_failed = has_failed

    def catch_sigterm(self) -> None:
        """Makes SIGTERM a clean stop. uvicorn raises it again after the drain, which would kill."""
        signal.signal(signal.SIGTERM, self.handle_exit)

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._has_failed()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await drain(self._traffic.drain, self._drain_seconds, lambda: self.force_exit, self._close)
        self.force_exit = False
        await super().shutdown(sockets)


class AdoptingServer(_Server):
    """A server whose subclass accepts the connections, and whose owner stops it."""

    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        super().__init__(app, tls)
        self.config.load()

    def accepting(self) -> AbstractContextManager[None]:
        """Returns a context in which the subclass accepts connections, and calls `adopt`."""
        raise NotImplementedError

    def poll(self) -> None:
        """Called ten times a second while the server runs."""

    @property
    def open_connections(self) -> int:
        return len(self.server_state.connections)

    async def serve_until_stopped(self) -> None:
        await self.serve(sockets=[])

    async def adopt(self, connection: socket.socket) -> None:
        """Starts to serve a connection that has been accepted."""
        protocol: Any = self.config.http_protocol_class
        with suppress(OSError):  # The client has left, or has failed the TLS handshake.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol(self.config, self.server_state, app_state={}),
                connection,
                ssl=self.config.ssl,
            )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ignores signals. A service manager signals every process, but one leads the drain."""

    async def main_loop(self) -> None:
        with self.accepting():
            await super().main_loop()

    async def on_tick(self, counter: int) -> bool:
        self.poll()
        return await super().on_tick(counter)
