"""Routes that load and unload LoRA adapters, as SGLang and vLLM each name them."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Protocol

from fastapi import APIRouter, Response

from playhead.errors import ModelError, PlayheadError, RequestError
from playhead.frontend.outputs import AdapterInfo
from playhead.server.apis.fields import Wire
from playhead.server.http.access import Access
from playhead.server.http.errors import as_api_error

# Fields of SGLang's and vLLM's that only repeat what the name or the tensors' shapes say.
_REDUNDANT = ("lora_id", "lora_int_id", "lora_path", "rid", "http_worker_ipc", "is_3d_lora_weight")


class UnloadRequest(Wire):
    lora_name: str

    def refuse_others(self) -> None:
        for field in self.model_extra or {}:
            if field not in _REDUNDANT:
                raise RequestError(field[:100], "is not supported; leave it out")


class LoadRequest(UnloadRequest):
    lora_path: str
    pinned: bool | None = None
    load_inplace: bool = False
    base_model_name: str | None = None


class AdapterHost(Protocol):
    """What loads and unloads adapters: an engine, all the replicas, or `DurableAdapters`."""

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]: ...

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo: ...

    async def unload_adapter(self, name: str) -> None: ...


def adapter_routes(host: AdapterHost, names: Sequence[str], access: Access) -> APIRouter:
    router = APIRouter()

    async def attempt(change: Callable[[], Awaitable[object]]) -> Response:
        status, outcome = 200, {"success": True, "error_message": ""}
        try:
            await change()
        except PlayheadError as error:
            failure = as_api_error(_with_wire_names(error))
            status = failure.status
            outcome = {"success": False, "error_message": str(failure), **failure.body}
        loaded = {name: info.path for name, info in host.adapters.items()}
        body = json.dumps({**outcome, "loaded_adapters": loaded})
        return Response(body, status, media_type="application/json")

    @router.post("/load_lora_adapter")
    @router.post("/v1/load_lora_adapter")
    async def load_adapter(request: LoadRequest) -> Response:
        async def load() -> None:
            request.refuse_others()
            if request.base_model_name not in (None, *names):
                raise RequestError("base_model_name", "is not the model that is served here")
            if request.lora_name in names:
                raise RequestError("lora_name", "is the name of the base model")
            await host.load_adapter(
                request.lora_name,
                access.adapter_path(request.lora_path),
                pinned=request.pinned,
                load_inplace=request.load_inplace,
            )

        return await attempt(load)

    @router.post("/unload_lora_adapter")
    @router.post("/v1/unload_lora_adapter")
    async def unload_adapter(request: UnloadRequest) -> Response:
        async def unload() -> None:
            request.refuse_others()
            await host.unload_adapter(request.lora_name)

        return await attempt(unload)

    return router


def _with_wire_names(error: PlayheadError) -> PlayheadError:
    """Makes an engine's error name the field as the request does."""
    if isinstance(error, ModelError):
        return RequestError("lora_path", str(error))
    if isinstance(error, RequestError) and error.field in ("name", "adapter"):
        return error.about("lora_name")
    return error
