"""Routes for probes, routers and Prometheus."""

import asyncio
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST

from playhead.engine.params import SamplingParams
from playhead.errors import PlayheadError
from playhead.server.errors import ApiError
from playhead.server.peer_metrics import PeerMetrics, exposition
from playhead.server.responses import Json
from playhead.server.service import Service
from playhead.step import PAGE_SIZE


def health_routes(service: Service) -> APIRouter:
    router, engine, release = APIRouter(), service.engine, version("playhead")
    door, scheduler = engine.loop.door, engine.loop.scheduler
    peers = PeerMetrics(engine.loop.metrics.registry)
    # A name that was chosen for clients is no secret. The default is a path, or a repository.
    public_name = None if service.names[0] == engine.model else service.names[0]

    @router.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    @router.get("/ready")
    @router.get("/health")
    async def health() -> Response:
        if fault := door.fault:
            raise ApiError(503, fault)
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """A busy server shows by its steps that it can generate."""
        if not (door.unfinished or door.closed):
            try:
                async with asyncio.timeout(engine.settings.watchdog_timeout):
                    await engine.generate([0], SamplingParams(max_tokens=1, seed=0))
            except (PlayheadError, TimeoutError) as error:
                if not door.unfinished or isinstance(error, TimeoutError):
                    raise ApiError(503, str(error) or "no token came in time") from error
        return await health()

    @router.get("/metrics")
    async def metrics(http: Request) -> Response:
        sees_names = http.scope["call"].sees_names
        families = peers.read(service.names[0] if sees_names else public_name, sees_names)
        return Response(exposition(families), media_type=CONTENT_TYPE_LATEST)

    def load() -> dict[str, Any]:
        cache, waiting = scheduler.cache, list(scheduler.waiting)
        used = (cache.size - cache.available) * PAGE_SIZE
        return {
            "dp_rank": 0,
            "num_running_reqs": len(scheduler.running),
            "num_waiting_reqs": len(waiting),
            "num_used_tokens": used,
            "num_total_tokens": used + sum(len(request.tokens) for request in waiting),
            "max_total_num_tokens": cache.size * PAGE_SIZE,
            "max_running_requests": engine.loaded.plan.layout.capacity.seats,
            "token_usage": 1 - cache.available / cache.size,
        }

    @router.get("/v1/loads")
    async def loads() -> Json:
        return {"timestamp": datetime.now(UTC).isoformat(), "version": release, "loads": [load()]}

    @router.get("/get_load")
    async def get_load() -> list[Json]:
        now = load()
        requests = now["num_running_reqs"] + now["num_waiting_reqs"]
        return [now | {"num_reqs": requests, "num_tokens": now["num_total_tokens"]}]

    @router.get("/load")
    async def server_load() -> Json:
        return {"server_load": door.unfinished}

    return router
