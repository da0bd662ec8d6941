"""Routes for health probes, load balancers and Prometheus."""

import asyncio
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Request, Response

from playhead.errors import PlayheadError
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.frontend import Frontend
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooling import PoolingParams
from playhead.server.apis.peer_metrics import PeerMetrics
from playhead.server.http.encoding import Json
from playhead.server.http.errors import ApiError
from playhead.server.http.exposition import metrics_response
from playhead.server.service import Service


def health_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine
    release = version("playhead")
    peers = PeerMetrics(service)

    @router.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @router.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    @router.get("/ready")
    @router.get("/health")
    async def health() -> Response:
        if fault := (await engine.status()).fault:
            raise ApiError(503, fault)
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """Generates a token if the server is idle. A busy one shows by its steps that it can."""
        status = await engine.status()
        if not (status.unfinished or status.closed or status.is_paused):
            try:
                async with asyncio.timeout(engine.settings.watchdog_timeout):
                    with await _start_probe(engine) as stream:
                        await anext(stream)
            except (PlayheadError, TimeoutError) as error:
                status = await engine.status()  # Requests or a pause may have come meanwhile.
                if not (status.is_paused if isinstance(error, TimeoutError) else status.unfinished):
                    raise ApiError(503, str(error) or "no token came in time") from error
        return await health()

    @router.get("/metrics")
    async def metrics(http: Request) -> Response:
        call = http.scope["call"]
        families = [*await peers.read(call.sees_names), *await service.tenancy.metrics()]
        return await metrics_response(families, call)

    async def load() -> dict[str, Any]:
        status = await engine.status()
        return {
            "dp_rank": 0,
            "num_running_reqs": status.running,
            "num_waiting_reqs": status.waiting,
            "num_used_tokens": status.used_tokens,
            "num_total_tokens": status.used_tokens + status.waiting_tokens,
            "max_total_num_tokens": status.capacity_tokens,
            "max_running_requests": engine.info.max_running_requests,
            "token_usage": status.used_tokens / status.capacity_tokens,
        }

    @router.get("/v1/loads")
    async def loads() -> Json:
        timestamp = datetime.now(UTC).isoformat()
        return {"timestamp": timestamp, "version": release, "loads": [await load()]}

    @router.get("/get_load")
    async def get_load() -> list[Json]:
        now = await load()
        requests = now["num_running_reqs"] + now["num_waiting_reqs"]
        return [now | {"num_reqs": requests, "num_tokens": now["num_total_tokens"]}]

    @router.get("/load")
    async def server_load() -> Json:
        return {"server_load": (await engine.status()).unfinished}

    return router


async def _start_probe(engine: Frontend) -> AsyncStream:
    """Starts the least request that the model can answer."""
    if engine.info.pooling:
        return await engine.submit_pooling(["a"], ["b"], PoolingParams(truncate_prompt_tokens=-1))
    return await engine.submit([[0]], SamplingParams(max_tokens=1, seed=0))
