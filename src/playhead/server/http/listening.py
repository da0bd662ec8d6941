"""The socket, and the server's life on it."""

import asyncio
import logging
import os
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from playhead.errors import SettingsError
from playhead.server.http.guard import Traffic
from playhead.server.http.limits import MAX_HEAD_BYTES

log = logging.getLogger(__name__)

_BACKLOG = 2048
GOODBYE_SECONDS = 2  # For the last replies to be written.
_LAST_STEP_SECONDS = 20  # After the drain. A step that takes longer is taken to be stuck.
_KEEP_ALIVE_SECONDS = 75  # Longer than proxies keep an idle connection, or both may close at once.


@dataclass(frozen=True)
class Tls:
    certificate: str
    key: str | None

    def check(self) -> None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, "")
        except OSError as error:
            raise SettingsError(f"--ssl-certfile and --ssl-keyfile: {error}") from error


def reserve_address(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a port in use is reported before the model loads."""
    if not 0 <= port < 1 << 16:
        raise SettingsError(f"--port {port}: must be from 0 to 65535")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def start_listening(listener: socket.socket, tls: Tls | None = None) -> str:
    """Returns the server's URL. Connections wait from now on, until the server runs."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from error
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{host}:{port}"


class _Http(HttpToolsProtocol):
    """httptools would hold a request's headers whatever their size."""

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


def configure(app: ASGIApp, tls: Tls | None) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        http=_Http,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GOODBYE_SECONDS,
        ssl_certfile=tls.certificate if tls else None,
        ssl_keyfile=tls.key if tls else None,
    )


class Server(uvicorn.Server):
    """On a signal it fails its probes, lets requests finish for a while, then fails the rest."""

    def __init__(
        self,
        app: ASGIApp,
        traffic: Traffic,
        close: Callable[[], None],
        drain_seconds: float,
        tls: Tls | None = None,
    ) -> None:
        super().__init__(configure(app, tls))
        self.has_failed: Callable[[], bool] = lambda: False  # Then it stops by itself.
        self._traffic = traffic
        self._close = close
        self._drain_seconds = drain_seconds

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self.has_failed()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await drain(self._traffic.drain, self._drain_seconds, lambda: self.force_exit, self._close)
        self.force_exit = False
        await super().shutdown(sockets)


async def drain(
    count_active: Callable[[], Awaitable[int]],
    seconds: float,
    is_forced: Callable[[], bool],
    close: Callable[[], None],
) -> None:
    """Waits a while for the requests that are active, and then closes the engine."""
    deadline = time.monotonic() + seconds
    if active := await count_active():
        log.warning("finishing %d requests; Ctrl-C stops them now", active)
    while active and not is_forced() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
        active = await count_active()
    last_resort = threading.Timer(_LAST_STEP_SECONDS, _give_up)
    last_resort.start()
    try:
        await asyncio.to_thread(close)
    finally:
        last_resort.cancel()


def _give_up() -> None:
    log.error("the last step has not ended after %d s; exiting without it", _LAST_STEP_SECONDS)
    os._exit(1)
