"""Routes that describe the server: its models and its settings."""

import time
from importlib.metadata import version

from fastapi import APIRouter, Request

from playhead.frontend.outputs import AdapterInfo
from playhead.server.apis.trainers import vllm_config
from playhead.server.http.encoding import Json
from playhead.server.service import Service
from playhead.step import PAGE_SIZE


def info_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine, info = service.engine, service.engine.info
    started = int(time.time())
    release = version("playhead")

    def card(name: str, adapter: AdapterInfo | None = None) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "playhead",
            "root": adapter.path if adapter else engine.model,
            "parent": service.names[0] if adapter else None,
            "max_model_len": info.longest_request,
        }

    @router.get("/v1/models")
    async def list_models(http: Request) -> Json:
        adapters = (card(name, adapter) for name, adapter in engine.adapters.items())
        bases = service.names if http.scope["call"].key.base_model else ()
        return {"object": "list", "data": [*map(card, bases), *adapters]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        adapter = service.adapter_named(name)
        return card(name, engine.find_adapter(adapter) if adapter else None)

    @router.get("/version")
    async def get_version() -> Json:
        return {"version": release}

    @router.get("/model_info")
    @router.get("/get_model_info")
    async def model_info() -> Json:
        served_model, config = engine.served_model(), info.config
        weights = (await engine.status()).weights
        return {
            "model_path": weights.path or engine.model,
            "served_model_name": service.names[0],
            "tokenizer_path": served_model.folder.name,
            "is_generation": not info.pooling,
            "pooling_task": info.pooling and info.pooling.task,
            "model_type": config.get("model_type"),
            "architectures": config.get("architectures"),
            "has_image_understanding": not info.why_no_images,
            "has_audio_understanding": bool(info.media),
            "weight_version": weights.version,
            "tool_call_parser": served_model.tool_format and served_model.tool_format.name,
            "reasoning_parser": engine.settings.reasoning_parser,
        }

    @router.get("/server_info")
    @router.get("/get_server_info")
    async def server_info() -> Json:
        limits = {
            "context_length": info.context,
            "max_req_input_len": info.longest_request - 1,
            "max_running_requests": info.max_running_requests,
            "chunked_prefill_size": info.max_step_tokens,
            "max_total_num_tokens": info.cache_tokens,
            "max_loras_per_batch": info.max_step_adapters,
        }
        return {
            **vars(engine.settings),
            **await model_info(),
            **limits,
            "device": info.device,
            "backend": info.backend,
            "page_size": PAGE_SIZE,
            "dcp_size": engine.settings.dcp_size,
            "disaggregation_problems": list((await engine.status()).split_problems),
            "dp_size": service.replicas,
            "version": release,
            "internal_states": [limits],
            "vllm_config": vllm_config(service),
        }

    return router
