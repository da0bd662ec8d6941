"""POST /v1/choose: the likeliest of some labels after a prompt or a chat, and each one's share."""

import time
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request
from starlette.responses import Response

from playhead.errors import RequestError
from playhead.frontend.choosing import ChoosingJob
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Prompt
from playhead.server.apis.chat import Conversation
from playhead.server.apis.fields import Ids, RequestId, Texts, described
from playhead.server.apis.sampling import Salted, for_tenant
from playhead.server.apis.tokens import refuse_chat_fields
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import WholeResponse
from playhead.server.http.encoding import Json
from playhead.server.http.guard import Call
from playhead.server.service import Service


class ChooseRequest(Conversation, Salted):
    inert: ClassVar[dict[str, list[object]]] = {"stream": [False]}

    choices: Texts
    prompt: Annotated[str | Ids | None, described("a string or token ids")] = None
    model: str | None = None
    lora_path: str | None = None
    rid: RequestId | None = None
    request_id: RequestId | None = None
    priority: int | None = None

    def read(self, service: Service, tenant: str) -> tuple[Prompt, SamplingParams]:
        self.refuse_unknown()
        params = for_tenant(SamplingParams(cache_salt=self.salt, priority=self.priority), tenant)
        if (self.prompt is None) == (not self.messages):
            raise RequestError("prompt", "give either prompt or messages")
        if self.prompt is None:
            return self.chat(service.template_defaults), params
        refuse_chat_fields(self)
        return self.prompt, params


def choose_routes(service: Service) -> APIRouter:
    router = client_router()

    @router.post("/v1/choose")
    async def choose(request: ChooseRequest, http: Request) -> Response:
        reply = await start_choosing(service, request, http.scope["call"])
        return WholeResponse([reply.stream], reply.whole)

    return router


async def start_choosing(service: Service, request: ChooseRequest, call: Call) -> "ChoosingReply":
    """Submits a request to the engine."""
    call.id = request.rid or request.request_id or call.id
    engine = service.engine
    try:
        prompt, params = await engine.off_loop(lambda: request.read(service, call.tenant))
        adapter = service.pick_adapter(request.model, request.lora_path)
        stream = await engine.submit_choosing(prompt, request.choices, params, adapter=adapter)
    except RequestError as error:
        named_in = "lora_path" if request.lora_path else "model"
        raise error.about(named_in if error.field == "adapter" else error.field) from None
    id = request.rid or f"choose-{call.id}"
    service.running[stream] = call.id, id
    return ChoosingReply(stream, id, request.model or service.names[0])


class ChoosingReply:
    """A running request's reply: its decision, wrapped with an id, the model and the usage."""

    def __init__(self, stream: AsyncStream, id: str, model: str) -> None:
        assert isinstance(stream.job, ChoosingJob)
        self.stream, self._job = stream, stream.job
        self._envelope = {"id": id, "object": "choice", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        """Waits for the reply, and returns it as JSON values."""
        async for _ in self.stream:
            pass
        decision = self._job.result()
        return {
            **self._envelope,
            "system_fingerprint": decision.system_fingerprint,
            **self._job.updated,
            "choice": decision.choice,
            "probabilities": decision.probabilities,
            "logprobs": decision.logprobs,
            "usage": {
                "prompt_tokens": decision.prompt_tokens,
                "completion_tokens": decision.label_tokens,
                "total_tokens": decision.prompt_tokens + decision.label_tokens,
                "prompt_tokens_details": {"cached_tokens": decision.cached_tokens},
            },
        }
