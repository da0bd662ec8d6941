"""POST /v1/chat/completions"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field

from playhead.engine.job import Job
from playhead.engine.outputs import Output
from playhead.engine.params import SamplingParams
from playhead.errors import RequestError
from playhead.server.fields import Wire, described
from playhead.server.reply import start_reply
from playhead.server.responses import Json
from playhead.server.service import Service
from playhead.server.wire import GenerationRequest, WriteChoice
from playhead.step import ScoredToken
from playhead.text.reply_parser import Piece, ReplyParser
from playhead.text.reply_shape import ReplyShape
from playhead.text.template import Chat

Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class ChatMessage(Wire):
    role: str
    content: Annotated[str | Objects | None, described("a string or a list of parts")] = None


class Conversation(Wire):
    messages: Annotated[list[ChatMessage], Field(fail_fast=True)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    tools: Objects = []
    tool_choice: Annotated[str | dict[str, Any], described("a string or an object")] = "auto"
    parallel_tool_calls: bool = True

    def chat(self, template_defaults: Mapping[str, Any]) -> Chat:
        effort: dict[str, Any] = {}
        if self.reasoning_effort:
            thinks = self.reasoning_effort != "none"
            effort = {"reasoning_effort": self.reasoning_effort, "enable_thinking": thinks}
        return Chat(
            [dict(message) for message in self.messages],
            self.add_generation_prompt,
            {**template_defaults, **effort, **self.chat_template_kwargs},
            self.continue_final_message,
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
        )


class ChatRequest(GenerationRequest, Conversation):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    inert: ClassVar[dict[str, list[Any]]] = {"add_special_tokens": [False]}

    messages: Annotated[list[ChatMessage], Field(fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    include_reasoning: bool = True

    def prompts(self, template_defaults: Mapping[str, Any]) -> Sequence[Chat]:
        return [self.chat(template_defaults)]

    def params(self) -> SamplingParams:
        params = self.sampling_params(self.longest_reply(None), self.top_logprobs, False, self.salt)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return params

    def writer(self, job: Job) -> WriteChoice:
        return _Writer(job, self)


def chat_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest, http: Request) -> Response:
        return (await start_reply(service, request, http.scope["call"])).response()

    return router


class _Message:
    """Turns one choice's text into the fields of its message, or of its next delta."""

    def __init__(self, shape: ReplyShape, request: ChatRequest) -> None:
        self.calls = 0
        self._request = request
        shape = shape if request.separate_reasoning else shape.without_thinking()
        self._parser = ReplyParser(shape) if shape.markers else None

    def add(self, text: str, last: bool) -> dict[str, Any]:
        if not self._parser:
            return {"content": text}
        pieces, fields = self._parser.add(text, last), dict[str, Any]()
        content, thought = (
            "".join(piece.text for piece in pieces if piece.kind == kind)
            for kind in ("content", "reasoning")
        )
        if thought and self._request.include_reasoning:  # SGLang's name, and vLLM's.
            fields |= {"reasoning_content": thought, "reasoning": thought}
        if calls := self._calls(pieces):
            fields["tool_calls"] = calls
        return {"content": content or (None if fields or self.calls else ""), **fields}

    def _calls(self, pieces: Sequence[Piece]) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for kind, text in pieces:
            if kind == "name":
                # Mistral's templates refuse an id that is not nine letters and digits.
                call = {"id": f"c{secrets.token_hex(4)}", "type": "function"}
                place = {"index": self.calls} if self._request.stream else {}
                calls.append({**place, **call, "function": {"name": text, "arguments": ""}})
                self.calls += 1
            elif kind == "arguments":
                calls = calls or [{"index": self.calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return calls


class _Writer:
    def __init__(self, job: Job, request: ChatRequest) -> None:
        self._tokenizer = job.served.tokenizer
        self._shape = job.shapes[0]
        self._request = request
        self._messages: dict[int, _Message] = {}

    def __call__(self, output: Output) -> Iterator[Json]:
        blank = {"index": output.choice, "logprobs": None, "finish_reason": None}
        if output.choice not in self._messages:
            self._messages[output.choice] = _Message(self._shape, self._request)
            if self._request.stream:
                # A chunk of its own: the official client counts a first chunk's logprobs twice.
                yield {**blank, "delta": {"role": "assistant", "content": ""}}
        message, finish = self._messages[output.choice], output.finish_reason
        fields = message.add(output.text, last=bool(finish))
        finish = "tool_calls" if finish == "stop" and message.calls else finish
        choice: dict[str, object] = {**blank, "finish_reason": finish}
        if self._request.logprobs:
            choice["logprobs"] = {"content": [*map(self._scored, output.tokens)]}
        if self._request.stream:
            yield {**choice, "delta": fields}
        else:
            yield {**choice, "message": {"role": "assistant", **fields}}

    def _scored(self, token: ScoredToken) -> Json:
        tops = [self._entry(id, logprob) for id, logprob in token.top]
        return {**self._entry(token.id, token.logprob), "top_logprobs": tops}

    def _entry(self, id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(id)
        return {"token": self._tokenizer.token_text(id), "logprob": logprob, "bytes": list(piece)}
