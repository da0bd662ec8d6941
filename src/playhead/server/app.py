"""Puts the routes together, and serves them."""

import socket
from collections.abc import Sequence
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI

from playhead.engine.engine import AsyncEngine
from playhead.errors import SettingsError
from playhead.server.chat import chat_routes
from playhead.server.completions import completion_routes
from playhead.server.errors import handle_errors
from playhead.server.guard import Guard
from playhead.server.service import Service
from playhead.server.state import state_routes

_BACKLOG = 2048
_DRAIN_SECONDS = 10


def create_app(engine: AsyncEngine, names: Sequence[str], api_key: str | None = None) -> FastAPI:
    # No pages of docs: they would load scripts from other hosts.
    app = FastAPI(title="Playhead", version=version("playhead"), docs_url=None, redoc_url=None)
    service = Service(engine, names)
    for routes in (chat_routes, completion_routes, state_routes):
        app.include_router(routes(service))
    handle_errors(app)
    app.add_middleware(Guard, api_key=api_key)
    return app


def reserve_address(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a port in use is reported before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError, UnicodeError) as error:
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


def create_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        backlog=_BACKLOG,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        server_header=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(config)
