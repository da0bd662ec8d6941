"""Puts the routes together."""

from importlib.metadata import version

from fastapi import Depends, FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from playhead.server.adapters import adapter_routes
from playhead.server.chat import chat_routes
from playhead.server.completions import completion_routes
from playhead.server.control import control_routes
from playhead.server.errors import handle_errors
from playhead.server.generate import generate_routes
from playhead.server.guard import Guard, Traffic
from playhead.server.health import health_routes
from playhead.server.service import Service
from playhead.server.state import state_routes
from playhead.server.tokens import token_routes
from playhead.server.transcriptions import transcription_routes

_FOR_CLIENTS = (
    chat_routes,
    completion_routes,
    generate_routes,
    token_routes,
    transcription_routes,
    state_routes,
    health_routes,
)
_FOR_ADMINS = (adapter_routes, control_routes)


def create_app(service: Service, traffic: Traffic) -> FastAPI:
    async def check_admin(request: Request) -> None:
        service.access.check_admin(request.headers)

    # No pages of docs: they would load scripts from other hosts.
    app = FastAPI(title="Playhead", version=version("playhead"), docs_url=None, redoc_url=None)
    for routes in _FOR_CLIENTS:
        app.include_router(routes(service))
    for routes in _FOR_ADMINS:
        app.include_router(routes(service), dependencies=[Depends(check_admin)])
    handle_errors(app)
    app.add_middleware(Guard, access=service.access, traffic=traffic)
    if origins := service.access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        )
    return app
