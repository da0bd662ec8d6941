"""Routes that describe the server: its models, its health and its metrics."""

import time

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from playhead.server.errors import ApiError
from playhead.server.responses import Json
from playhead.server.service import Service


def state_routes(service: Service) -> APIRouter:
    router, engine, started = APIRouter(), service.engine, int(time.time())

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "playhead",
            "root": engine.model,
            "parent": None,
            "max_model_len": engine.loaded.plan.longest_request,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [*map(card, service.names)]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return card(service.check_model(name))

    @router.head("/health", include_in_schema=False)
    @router.get("/health")
    async def health() -> Response:
        if not engine.loop.healthy:
            raise ApiError(503, "the step loop has stopped; see the server's log")
        return Response()

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(
            generate_latest(engine.loop.metrics.registry), media_type=CONTENT_TYPE_LATEST
        )

    return router
