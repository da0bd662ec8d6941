"""Routes that update the weights and pause the engine, as SGLang and vLLM each name them."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from playhead.errors import ModelError, PlayheadError, RequestError
from playhead.frontend.weight_commands import (
    ForgetMedia,
    Outcome,
    RenameWeights,
    Resume,
    UpdateWeights,
    WeightCommand,
    pause_for,
)
from playhead.server.apis.fields import Wire
from playhead.server.http.access import Access
from playhead.server.http.encoding import Json
from playhead.server.http.errors import as_api_error

_JSON = "application/json"

# Runs a command on an engine, or on all the replicas.
RunCommand = Callable[[WeightCommand], Awaitable[Outcome]]


class _Command(Wire):
    """A body with SGLang's fields that change nothing here."""

    rid: Any = None
    control_id: Any = None
    http_worker_ipc: Any = None
    torch_empty_cache: bool = False


class UpdateRequest(_Command):
    inert: ClassVar[dict[str, list[Any]]] = {"load_format": ["auto", "safetensors", "gguf", "hf"]}

    model_path: str
    weight_version: str | int | None = None
    abort_all_requests: bool = False
    flush_cache: bool = True
    # None of these has work to do: a pause lasts until it is ended, and graphs stay valid.
    keep_pause: bool = False
    is_async: bool = False
    recapture_cuda_graph: bool = False
    token_step: int = 0


class VersionRequest(_Command):
    new_version: str | int
    abort_all_requests: bool = False


class PauseRequest(_Command):
    mode: str = "abort"
    clear_cache: bool = True


def weight_routes(run: RunCommand, access: Access) -> APIRouter:
    router = APIRouter()

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(request: UpdateRequest) -> Response:
        try:
            request.refuse_unknown()
            version = None if request.weight_version is None else str(request.weight_version)
            path = access.model_path(request.model_path)
            outcome = await run(
                UpdateWeights(path, version, request.abort_all_requests, request.flush_cache)
            )
        except PlayheadError as error:
            is_folder = isinstance(error, ModelError)
            failure = as_api_error(RequestError("model_path", str(error)) if is_folder else error)
            body = {"success": False, "message": str(failure), "num_paused_requests": 0}
            return Response(json.dumps(body | failure.body), failure.status, None, _JSON)
        message = f"The weights are updated, to version {outcome.weight_version}."
        if outcome.converted:
            message += " They were converted to the type of floats that is served."
        body = {
            "success": True,
            "message": message,
            "num_paused_requests": outcome.paused_requests,
            "weight_version": outcome.weight_version,
        }
        return Response(json.dumps(body), media_type=_JSON)

    @router.post("/update_weight_version")
    async def update_weight_version(request: VersionRequest) -> Json:
        request.refuse_unknown()
        version = str(request.new_version)
        await run(RenameWeights(version, request.abort_all_requests))
        message = f"The weights' version is now {version}."
        return {"success": True, "message": message, "new_version": version}

    # The pauses are not in the schema, or a tool that tries all its routes would stall itself.
    @router.post("/pause_generation", include_in_schema=False)
    async def pause_generation(request: PauseRequest | None = None) -> Json:
        request = request or PauseRequest()
        request.refuse_unknown()
        await run(pause_for(request.mode, request.clear_cache))
        return {"message": "Generation is paused.", "status": "ok"}

    @router.post("/continue_generation")
    async def continue_generation() -> Json:
        await run(Resume())
        return {"message": "Generation continues.", "status": "ok"}

    @router.post("/pause", include_in_schema=False)
    async def pause(
        request: PauseRequest | None = None,
        mode: str = "",
        clear_cache: bool | None = None,
        wait_for_inflight_requests: bool = False,
    ) -> Json:
        """Takes vLLM's query. A mode in the body counts too, or it would abort by mistake."""
        request = request or PauseRequest()
        request.refuse_unknown()
        mode = mode or ("wait" if wait_for_inflight_requests else request.mode)
        await run(pause_for(mode, request.clear_cache if clear_cache is None else clear_cache))
        return {"status": "paused"}

    @router.post("/resume")
    async def resume() -> Json:
        await run(Resume())
        return {"status": "resumed"}

    @router.post("/reset_encoder_cache")
    @router.post("/reset_mm_cache")
    async def reset_encoder_cache() -> Json:
        await run(ForgetMedia())
        return {"success": True}

    return router
