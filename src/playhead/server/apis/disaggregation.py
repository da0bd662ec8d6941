"""What a server does with the fields that a router for split prefill and decode adds to a request.

Such a router sends each request to both sides. The decode server answers it, and orders the
prompt's blocks itself. So the prefill server's copy needs no work, and no side waits for the other
to hear from the router.
"""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel

from playhead.errors import UnsupportedFieldError
from playhead.messages import PrefillHint
from playhead.server.apis.generate import NO_MODEL
from playhead.server.http.encoding import json_response
from playhead.server.service import Service

_ROUTED_PATHS = ("/generate", "/v1/completions", "/v1/chat/completions", "/v1/rerank")
_LONGEST_HOST = 255
# SGLang's routers put the prefill server's logprobs before the decode server's, which are whole
# already. To do so, the one in Rust reads that reply's floats inexactly and writes them again. But
# it passes the reply on untouched if it cannot read the receipt, and it cannot read 1e999.
_SGLANG_RECEIPT = b'{"meta_info":{"input_token_logprobs":[]},"leave_unmerged":1e999}'
_VLLM_RECEIPT = b'{"choices":[]}'


class PrefillCopyError(Exception):
    """Ends a request that is the prefill server's copy, before its route starts any work."""

    def __init__(self, receipt: bytes, streamed: bool) -> None:
        self.receipt = receipt
        self.streamed = streamed


async def send_receipt(request: Request, error: Exception) -> Response:
    assert isinstance(error, PrefillCopyError)
    if error.streamed:
        return Response(b"data: %b\n\n" % error.receipt, media_type="text/event-stream")
    return json_response(error.receipt)


def router_fields(service: Service) -> Callable[[Request], Awaitable[None]]:
    """Returns a dependency for the clients' routes. It runs once the body has been parsed."""
    mode = service.engine.settings.disaggregation_mode

    async def follow(request: Request) -> None:
        if request.scope["path"] not in _ROUTED_PATHS or not await request.body():
            return
        body = await request.json()
        fields = dict(body) if isinstance(body, dict | BaseModel) else {}
        has_room = fields.get("bootstrap_room") is not None
        if mode == "prefill" and (has_room or _asks_for_remote_decode(fields)):
            _have_adapter_loaded(service, fields)
            receipt = _SGLANG_RECEIPT if has_room else _VLLM_RECEIPT
            raise PrefillCopyError(receipt, fields.get("stream") is True)
        if has_room and not mode:
            problem = "is for a server that was started with --disaggregation-mode"
            raise UnsupportedFieldError("bootstrap_room", problem)
        if has_room:
            request.scope["call"].meter.prefill_hint = _hint(fields)

    return follow


def _asks_for_remote_decode(fields: Mapping[str, Any]) -> bool:
    """Whether it is the call that a proxy for vLLM makes before it calls the decode server."""
    params = fields.get("kv_transfer_params")
    return isinstance(params, dict) and params.get("do_remote_decode") is True


def _have_adapter_loaded(service: Service, fields: Mapping[str, Any]) -> None:
    """Raises the 404 on which `--lora-autoload` loads an adapter, so that orders find it."""
    if not service.tenancy.autoload:
        return
    model, given = fields.get("model"), fields.get("lora_path")
    listed = given if isinstance(given, list) else [given]  # A batch may have one for each prompt.
    paths = dict.fromkeys(path for path in listed if path and isinstance(path, str))
    for path in paths:
        service.engine.find_adapter(path)
    if not paths and isinstance(model, str) and model != NO_MODEL:
        service.adapter_named(model)


def _hint(fields: Mapping[str, Any]) -> PrefillHint | None:
    """Returns the router's choice of a prefill server. It only picks among the peers."""
    host, port = _first(fields.get("bootstrap_host")), _first(fields.get("bootstrap_port"))
    if not isinstance(host, str):
        return None
    return host[:_LONGEST_HOST], port if isinstance(port, int) else None


def _first(value: object) -> object:
    """Reads a field that a batch has as a list, with the same value for each prompt."""
    return value[0] if isinstance(value, list) and value else value
