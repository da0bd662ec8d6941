"""Builds the FastAPI app from the routes and the middleware."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from playhead.server.apis.adapters import AdapterHost, adapter_routes
from playhead.server.apis.chat import chat_routes
from playhead.server.apis.choose import choose_routes
from playhead.server.apis.completions import completion_routes
from playhead.server.apis.control import Abort, control_routes
from playhead.server.apis.disaggregation import PrefillCopyError, router_fields, send_receipt
from playhead.server.apis.generate import generate_routes
from playhead.server.apis.health import health_routes
from playhead.server.apis.info import info_routes
from playhead.server.apis.llama_cpp import llama_cpp_routes
from playhead.server.apis.messages.routes import message_routes
from playhead.server.apis.page import page_routes
from playhead.server.apis.pooling import pooling_routes
from playhead.server.apis.responses.routes import response_routes
from playhead.server.apis.tokens import token_routes
from playhead.server.apis.trainers import trainer_routes
from playhead.server.apis.transcriptions import transcription_routes
from playhead.server.apis.weights import weight_routes
from playhead.server.http.access import SCHEMA_PATH, Access
from playhead.server.http.autoloading import Autoloading
from playhead.server.http.errors import handle_errors
from playhead.server.http.guard import Guard, Traffic
from playhead.server.http.not_found import suggest_routes
from playhead.server.http.routes import RouteNames
from playhead.server.http.tenancy import Tenancy
from playhead.server.service import Service

_FOR_CLIENTS = (
    chat_routes,
    response_routes,
    message_routes,
    completion_routes,
    choose_routes,
    generate_routes,
    llama_cpp_routes,
    pooling_routes,
    token_routes,
    transcription_routes,
    info_routes,
    trainer_routes,
    health_routes,
    page_routes,
)


def create_app(
    service: Service,
    traffic: Traffic,
    adapters: AdapterHost | None = None,
    abort: Abort | None = None,
) -> FastAPI:
    """Returns one engine's app.

    If given, `adapters` takes the loads and unloads in place of the engine, and `abort` the aborts.
    """
    access = service.access
    for_admins = [
        adapter_routes(adapters or service.engine, service.names, access),
        control_routes(service.engine, abort or service.abort),
        weight_routes(service.engine.run_command, access),
    ]
    for_clients = [routes(service) for routes in _FOR_CLIENTS]
    first = [Depends(router_fields(service))]
    app = assemble(
        for_admins, for_clients, access, traffic, service.tenancy, service.names[0], first=first
    )
    app.add_exception_handler(PrefillCopyError, send_receipt)
    traffic.is_paused = service.is_paused
    app.state.off_loop = service.engine.off_loop
    return app


def assemble(
    for_admins: Sequence[APIRouter],
    for_clients: Sequence[APIRouter],
    access: Access,
    traffic: Traffic,
    tenancy: Tenancy,
    model: str,
    forwarded: RouteNames | None = None,
    first: Sequence[Any] = (),
) -> FastAPI:
    """Returns an app with these routes behind the guard, and the admins' behind their check.

    `forwarded` are the routes of the replicas, if this app only passes requests on to those.
    `first` are dependencies of all the clients' routes.
    """

    async def check_admin(request: Request) -> None:
        access.check_admin(request.scope)

    # No pages of docs: they would load scripts from other hosts.
    app = FastAPI(
        title="Playhead",
        version=version("playhead"),
        openapi_url=None if forwarded else SCHEMA_PATH,
        docs_url=None,
        redoc_url=None,
    )
    for router in for_admins:
        app.include_router(router, dependencies=[Depends(check_admin)])
    for router in for_clients:
        app.include_router(router, dependencies=first)
    handle_errors(app)
    suggest_routes(app, [*for_clients, *for_admins])
    routes = (route for router in (*for_admins, *for_clients) for route in router.routes)
    paths = [SCHEMA_PATH, *(route.path for route in routes if isinstance(route, Route))]
    app.state.routes = forwarded or RouteNames(paths)
    if tenancy.autoload:
        app.add_middleware(Autoloading, tenancy.autoload)
    app.add_middleware(Guard, access, traffic, tenancy.ledger, app.state.routes, model)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=access.page_methods,
            allow_headers=access.page_headers,
            allow_credentials=access.page_credentials,
            expose_headers=["x-request-id", "retry-after"],
        )
    return app
