"""The HTTP servers. This is the only file that imports uvicorn, since it overrides its internals.

uvicorn has no public way to limit the size of headers under httptools or the time to send them, to
run code between a signal and the closing of its sockets, or to serve a connection that another has
accepted. `pyproject.toml` bounds its version, and `tests/server/http/test_uvicorn_server.py` fails
if those internals change.
"""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.server.http.acceptor import Acceptor
from playhead.server.http.connections import ConnectionLimits, raw_error, serve_only_probes
from playhead.server.http.delivery import MAX_BLOCKED_SECONDS
from playhead.server.http.errors import ApiError
from playhead.server.http.guard import Traffic
from playhead.server.http.limits import MAX_HEAD_BYTES, give_back_large_blocks
from playhead.server.http.listening import Tls
from playhead.server.http.shutdown import GOODBYE_SECONDS, drain

_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep an idle connection, or both may close at once.
_UNREAD_SECONDS = 2 * MAX_BLOCKED_SECONDS  # A stream has been given its error by then.
# Connections age by the server's ticks, so a pause of the process counts against no client.
_TICK_SECONDS = 0.1
_TICKS_TO_AGE = 5
_DEFAULT_LIMITS = ConnectionLimits()


class _BoundedProtocol(HttpToolsProtocol):
    """Closes a connection whose headers are too long, or whose client is too slow."""

    on_open: Callable[[], None]
    waited = 0.0
    _head_bytes: int | None = None
    _is_arriving = False  # A request has begun, and is not whole.
    _unsent = 0
    _unread_for = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.on_open()

    def on_message_begin(self) -> None:
        self._head_bytes, self._is_arriving, self.waited = 0, True, 0.0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_arriving, self.waited = False, 0.0
        super().on_message_complete()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.drop()

    def age(self, seconds: float, read_seconds: float) -> None:
        """Counts `seconds` against the client, if the server is waiting for it."""
        unsent, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        self._unread_for = self._unread_for + seconds if 0 < unsent == self._unsent else 0
        has_headers = self._is_arriving and self._head_bytes is None
        is_answering = self.cycle and not self.cycle.response_complete and not has_headers
        if self._unread_for > _UNREAD_SECONDS:
            self.drop()
        elif not (is_answering or self.pipeline or self._unsent):
            self.waited += seconds
            is_between = self.cycle and not self._is_arriving
            if self.waited > (_KEEP_ALIVE_SECONDS if is_between else read_seconds):
                if self._is_arriving and not (has_headers and self.cycle.response_started):
                    problem = f"the request has not come within {read_seconds:g} s (--read-timeout)"
                    self.transport.write(raw_error(ApiError(408, problem)))
                self.drop()

    def drop(self) -> None:
        self.waited = 0.0
        self.transport.abort()


class _Server(uvicorn.Server):
    """A uvicorn server with Playhead's configuration, which accepts its connections itself."""

    def __init__(self, app: ASGIApp, tls: Tls | None, limits: ConnectionLimits) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            http=_BoundedProtocol,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GOODBYE_SECONDS,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        self._limits = limits
        self._connections: Any = self.server_state.connections

    def stop(self) -> None:
        """Asks the server to shut down, from any thread."""
        self.should_exit = True

    def make_acceptor(self, listener: socket.socket) -> Acceptor:
        return Acceptor(listener, self._limits.most)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [listener] = sockets or []
        give_back_large_blocks()
        await super().startup(sockets=[])
        self._acceptor = self.make_acceptor(listener)
        self._acceptor.start(self._adopt, self._connections)

    async def on_tick(self, counter: int) -> bool:
        self._acceptor.poll()
        if not counter % _TICKS_TO_AGE:
            for connection in list(self._connections):
                connection.age(_TICKS_TO_AGE * _TICK_SECONDS, self._limits.read_seconds)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._acceptor.close()
        await super().shutdown()

    async def _adopt(
        self, connection: socket.socket, is_past_limit: bool, on_open: Callable[[], None]
    ) -> None:
        protocol = _BoundedProtocol(self.config, self.server_state, app_state={})
        protocol.on_open = on_open
        if is_past_limit:
            protocol.app = partial(serve_only_probes, protocol.app)
        with suppress(OSError):  # The client has left, or has failed the TLS handshake.
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                connection,
                ssl=self.config.ssl,
                ssl_handshake_timeout=self._limits.read_seconds if self.config.ssl else None,
            )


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
        limits: ConnectionLimits = _DEFAULT_LIMITS,
    ) -> None:
        super().__init__(app, tls, limits)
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


class FrontEndServer(_Server):
    """The server of one of several processes that share a listener. Its owner stops it."""

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ignores signals. A service manager signals every process, but one leads the drain."""
