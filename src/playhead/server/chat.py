"""POST /v1/chat/completions"""

from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from playhead.engine.job import Job
from playhead.engine.outputs import Output
from playhead.errors import RequestError
from playhead.server.responses import Json
from playhead.server.service import Service
from playhead.server.wire import GenerationRequest, Wire, described
from playhead.step import ScoredToken
from playhead.text.template import Chat


class ChatMessage(Wire):
    role: str
    content: Annotated[
        str | list[dict[str, Any]] | None, described("a string or a list of parts")
    ] = None


class ChatRequest(GenerationRequest):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    messages: list[ChatMessage]
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


def chat_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest) -> Response:
        params = request.sampling_params(None, request.top_logprobs)
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        messages = [dict(message) for message in request.messages]
        chat = Chat(messages, request.add_generation_prompt, request.chat_template_kwargs)
        return await service.respond(request, [chat], params, lambda job: _Writer(job, request))

    return router


class _Writer:
    def __init__(self, job: Job, request: ChatRequest) -> None:
        self._tokenizer = job.served.tokenizer
        self._request = request
        self._begun: set[int] = set()

    def __call__(self, output: Output) -> Iterator[Json]:
        blank = {"index": output.choice, "logprobs": None, "finish_reason": None}
        choice: dict[str, object] = {**blank, "finish_reason": output.finish_reason}
        if self._request.logprobs:
            choice["logprobs"] = {"content": [*map(self._scored, output.tokens)]}
        if not self._request.stream:
            yield {**choice, "message": {"role": "assistant", "content": output.text}}
            return
        if output.choice not in self._begun:
            # A chunk of its own: the official client counts a first chunk's logprobs twice.
            self._begun.add(output.choice)
            yield {**blank, "delta": {"role": "assistant", "content": ""}}
        yield {**choice, "delta": {"content": output.text}}

    def _scored(self, token: ScoredToken) -> Json:
        tops = [self._entry(id, logprob) for id, logprob in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": tops}

    def _entry(self, id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(id)
        return {"token": self._tokenizer.token_text(id), "logprob": logprob, "bytes": list(piece)}
