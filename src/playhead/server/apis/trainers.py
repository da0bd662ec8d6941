"""What trainers such as TRL ask about a server, and the calls of theirs that it cannot answer."""

from fastapi import APIRouter

from playhead.adapters.config import MAX_RANK
from playhead.server.http.encoding import Json
from playhead.server.http.errors import ApiError
from playhead.server.service import Service

_FROM_DISK = (
    "weights come only from files: save the model and POST /update_weights_from_disk, or train a "
    "LoRA adapter and POST /v1/load_lora_adapter, as TRL does by itself with a peft_config"
)
_UNSERVED = {
    _FROM_DISK: """
        /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
        /update_weights /finish_weight_update /init_weights_update_group /begin_weight_update
        /end_weight_update /destroy_weights_update_group /update_weights_from_distributed
        /update_weights_from_tensor /update_weights_from_ipc /load_lora_adapter_from_tensors
        /init_communicator /update_named_param /close_communicator
    """,
    "the engine keeps its memory; POST /pause frees its cores, and --max-total-tokens leaves a "
    "trainer room": "/sleep /wake_up /release_memory_occupation /resume_memory_occupation",
    "send token ids to /v1/completions, or images to /v1/chat/completions, with "
    "return_token_ids": "/inference/v1/generate /v1/chat/completions/render",
}


def trainer_routes(service: Service) -> APIRouter:
    router = APIRouter()
    engine = service.engine

    @router.get("/is_paused")
    async def is_paused() -> Json:
        return {"is_paused": (await engine.status()).is_paused}

    @router.get("/weight_info")
    @router.get("/get_weight_version")
    async def weight_info() -> Json:
        return {"weight_version": (await engine.status()).weights.version}

    @router.get("/get_world_size")
    async def get_world_size(include_dp: bool = True) -> Json:
        return {"world_size": engine.settings.ranks * (service.replicas if include_dp else 1)}

    for way_out, paths in _UNSERVED.items():
        for path in paths.split():
            _refuse(router, path, way_out)
    return router


def vllm_config(service: Service) -> Json:
    """Returns the parts of vLLM's config that TRL reads to choose how it sends weights."""
    info = service.engine.info
    settings, config = info.settings, info.config
    stored = config.get("quantization_config") or {}
    rounded = settings.quantization if settings.quantization != "auto" else None
    return {
        "model_config": {
            "model": info.name,
            "dtype": f"torch.{config.get('dtype') or config.get('torch_dtype') or 'float32'}",
            "max_model_len": info.longest_request,
            "quantization": stored.get("quant_method") or rounded,
            "logprobs_mode": settings.logprobs_mode,
            "return_sampling_mask": False,
        },
        "lora_config": {"max_lora_rank": MAX_RANK, "max_loras": info.max_step_adapters},
        "parallel_config": {
            "tensor_parallel_size": settings.tp_size,
            "pipeline_parallel_size": settings.pp_size,
            # Above 1, TRL takes it that an adapter reaches only one replica. Here it reaches all.
            "data_parallel_size": 1,
        },
        "weight_transfer_config": None,
    }


def _refuse(router: APIRouter, path: str, way_out: str) -> None:
    async def refuse() -> None:
        raise ApiError(501, f"{path} is not served: {way_out}", code="not_implemented")

    router.add_api_route(path, refuse, methods=["POST"], include_in_schema=False)
