"""Puts the routes together, and serves them."""

import asyncio
import logging
import socket
import time
from collections.abc import Sequence
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.server.adapters import adapter_routes
from playhead.server.chat import chat_routes
from playhead.server.completions import completion_routes
from playhead.server.errors import handle_errors
from playhead.server.guard import Guard
from playhead.server.service import Service
from playhead.server.state import state_routes

log = logging.getLogger(__name__)

_BACKLOG = 2048
_DRAIN_SECONDS = 10
_GOODBYE_SECONDS = 2  # For the last replies to be written.


def create_app(engine: AsyncEngine, names: Sequence[str], api_key: str | None = None) -> FastAPI:
    # No pages of docs: they would load scripts from other hosts.
    app = FastAPI(title="Playhead", version=version("playhead"), docs_url=None, redoc_url=None)
    service = Service(engine, names)
    for routes in (chat_routes, completion_routes, adapter_routes, state_routes):
        app.include_router(routes(service))
    handle_errors(app)
    app.add_middleware(Guard, api_key=api_key)
    return app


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


def start_listening(listener: socket.socket) -> str:
    """Returns the server's URL. Connections wait from now on, until the server runs."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(_BACKLOG)
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from error
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On a signal it lets requests finish for a while, and then fails the rest properly."""

    def __init__(self, app: FastAPI, engine: AsyncEngine) -> None:
        config = uvicorn.Config(
            app,
            backlog=_BACKLOG,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=_GOODBYE_SECONDS,
        )
        super().__init__(config)
        self._engine = engine

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        loop, deadline = self._engine.loop, time.monotonic() + _DRAIN_SECONDS
        if loop.unfinished:
            log.warning("finishing %d requests; Ctrl-C stops them now", loop.unfinished)
        while loop.unfinished and not self.force_exit and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(self._engine.close)
        self.force_exit = False
        await super().shutdown(sockets)
