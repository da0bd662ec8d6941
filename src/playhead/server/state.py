"""Routes that describe the server: its models, its health and its metrics."""

import time

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from playhead.engine.outputs import AdapterInfo
from playhead.server.errors import ApiError
from playhead.server.responses import Json
from playhead.server.service import Service


def state_routes(service: Service) -> APIRouter:
    router, engine, started = APIRouter(), service.engine, int(time.time())

    def card(name: str, adapter: AdapterInfo | None = None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "playhead",
            "root": adapter.path if adapter else engine.model,
            "parent": service.names[0] if adapter else None,
            "max_model_len": engine.loaded.plan.longest_request,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        adapters = (card(name, info) for name, info in engine.adapters.items())
        return {"object": "list", "data": [*map(card, service.names), *adapters]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        adapter = service.adapter_named(name)
        return card(name, engine.registry.find(adapter).info if adapter else None)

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
