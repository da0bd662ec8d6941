"""Puts the routes together."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.middleware.cors import CORSMiddleware

from playhead.server.access import Access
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


def create_app(service: Service, traffic: Traffic) -> FastAPI:
    access = service.access
    for_admins = [adapter_routes(service.engine, service.names, access), control_routes(service)]
    return assemble(for_admins, [routes(service) for routes in _FOR_CLIENTS], access, traffic)


def assemble(
    for_admins: Sequence[APIRouter],
    for_clients: Sequence[APIRouter],
    access: Access,
    traffic: Traffic,
    openapi_url: str | None = "/openapi.json",
) -> FastAPI:
    async def check_admin(request: Request) -> None:
        access.check_admin(request.headers)

    # No pages of docs: they would load scripts from other hosts.
    app = FastAPI(
        title="Playhead",
        version=version("playhead"),
        openapi_url=openapi_url,
        docs_url=None,
        redoc_url=None,
    )
    for router in for_admins:
        app.include_router(router, dependencies=[Depends(check_admin)])
    for router in for_clients:
        app.include_router(router)
    handle_errors(app)
    app.add_middleware(Guard, access=access, traffic=traffic)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        )
    return app
