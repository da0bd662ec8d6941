"""POST /v1/chat/completions: OpenAI's Chat Completions API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from playhead.errors import RequestError
from playhead.frontend.job import Job
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.cursor import SpecialTokens
from playhead.frontend.text.reply_parser import Piece, ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.template import Chat
from playhead.server.apis.blocks import new_call_id
from playhead.server.apis.fields import Wire, described
from playhead.server.apis.legacy_functions import with_tool_calls
from playhead.server.apis.logprobs import TokenFields
from playhead.server.apis.openai_base import GenerationRequest, WriteChoice, start_reply
from playhead.server.http.client_routes import client_router
from playhead.server.http.encoding import Json, mapped
from playhead.server.service import Service

Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
ToolChoice = Annotated[str | dict[str, Any], described("a string or an object")]


class ChatMessage(Wire):
    role: str
    content: Annotated[str | Objects | None, described("a string or a list of parts")] = None


class ReasoningOptions(Wire):
    """The options for reasoning, as OpenRouter spells them."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False
    summary: str | None = None  # A hint: the reasoning comes whole.


class ThinkingOptions(Wire):
    """The options for reasoning, as DeepSeek and Anthropic spell them."""

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"


class Conversation(Wire):
    """The fields that go through the chat template. `/tokenize` takes them too."""

    messages: Annotated[list[ChatMessage], Field(fail_fast=True)] = []
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: ThinkingOptions = ThinkingOptions()
    enable_thinking: bool | None = None
    verbosity: str | None = None
    tools: Objects = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: Objects = []
    function_call: ToolChoice | None = None

    def chat(self, template_defaults: Mapping[str, Any]) -> Chat:
        if self.functions and self.tools:
            raise RequestError("functions", "cannot be combined with tools; list them all there")
        return Chat(
            [*with_tool_calls(map(dict, self.messages))],
            self.add_generation_prompt,
            {**template_defaults, **self._template_variables(), **self.chat_template_kwargs},
            self.continue_final_message,
            self.tools or [{"type": "function", "function": each} for each in self.functions],
            self.function_call or self.tool_choice,
            self.parallel_tool_calls and not self.functions,
        )

    def _template_variables(self) -> dict[str, Any]:
        self.reasoning.refuse_unknown("reasoning.")
        self.thinking.refuse_unknown("thinking.")
        variables: dict[str, Any] = {"verbosity": self.verbosity} if self.verbosity else {}
        if effort := self.reasoning_effort or self.reasoning.effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        by_type = {"enabled": True, "disabled": False}.get(self.thinking.type)
        for thinks in (by_type, self.reasoning.enabled, self.enable_thinking):
            if thinks is not None:  # Qwen's templates read the first, and DeepSeek's the second.
                variables |= {"enable_thinking": thinks, "thinking": thinks}
        return variables


class ChatRequest(GenerationRequest, Conversation, TokenFields):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    inert: ClassVar[dict[str, list[Any]]] = {"add_special_tokens": [False]}

    messages: Annotated[list[ChatMessage], Field(fail_fast=True)]
    logprobs: bool = False
    top_logprobs: int = 0
    separate_reasoning: bool = True
    include_reasoning: bool = True
    stream_reasoning: bool = True

    def prompts(self, template_defaults: Mapping[str, Any]) -> Sequence[Chat]:
        return [self.chat(template_defaults)]

    def params(self) -> SamplingParams:
        params = self.sampling_params(self.longest_reply(None), self.top_logprobs, False, self.salt)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        return self.with_token_fields(params, self.logprobs)

    @property
    def repeats_prompt(self) -> bool:
        return self.return_token_ids or self.prompt_logprobs is not None

    def reply_fields(self, job: Job, first: Output) -> Json:
        return self.prompt_fields(job, first.choice, first.prompt_scores)

    def writer(self, job: Job) -> WriteChoice:
        return _ChoiceWriter(job, self)

    def own_field(self, field: str) -> str:
        if self.functions and field.startswith("tools"):
            return field.replace("tools", "functions", 1)
        if self.function_call and field == "tool_choice":
            return "function_call"
        return super().own_field(field)


def chat_routes(service: Service) -> APIRouter:
    router = client_router()

    @router.post("/v1/chat/completions")
    async def create_chat_completion(request: ChatRequest, http: Request) -> Response:
        reply = await start_reply(service, request, http.scope["call"])
        return reply.response()

    return router


class _MessageBuilder:
    """Turns one choice's text into the fields of its message, or of its next delta."""

    def __init__(self, shape: ReplyShape, special: SpecialTokens, request: ChatRequest) -> None:
        self.calls = 0
        self._request = request
        self._thought = ""  # Not yet sent.
        self._shows_thought = request.include_reasoning and not request.reasoning.exclude
        self._parser = None
        if shape.markers:
            self._parser = ReplyParser(shape, request.stream, request.separate_reasoning, special)

    def add(self, text: str, finish_reason: str | None) -> dict[str, Any]:
        if not self._parser:
            return {"content": text}
        pieces = self._parser.add(text, finish_reason)
        content = "".join(piece.text for piece in pieces if piece.kind == "content")
        calls = self._calls(pieces)
        if self._shows_thought:
            self._thought += "".join(piece.text for piece in pieces if piece.kind == "reasoning")
        fields: dict[str, Any] = {}
        if self._thought and (self._request.stream_reasoning or content or calls or finish_reason):
            # SGLang's name, and vLLM's.
            fields |= {"reasoning_content": self._thought, "reasoning": self._thought}
            self._thought = ""
        if calls and self._request.functions:
            fields["function_call"] = calls[0]["function"]
        elif calls:
            fields["tool_calls"] = calls
        if not content and (fields or self.calls):
            return {"content": None, **fields}
        return {"content": content, **fields}

    def finish_reason(self, reason: str | None) -> str | None:
        if reason == "stop" and self._parser and self._parser.has_whole_calls:
            return "function_call" if self._request.functions else "tool_calls"
        return reason

    def _calls(self, pieces: Sequence[Piece]) -> list[dict[str, Any]]:
        calls: list[dict[str, Any]] = []
        for kind, text in pieces:
            if kind == "name":
                call = {"id": new_call_id(), "type": "function"}
                place = {"index": self.calls} if self._request.stream else {}
                calls.append({**place, **call, "function": {"name": text, "arguments": ""}})
                self.calls += 1
            elif kind == "arguments":
                calls = calls or [{"index": self.calls - 1, "function": {"arguments": ""}}]
                calls[-1]["function"]["arguments"] += text
        return calls


class _ChoiceWriter:
    """Turns the engine's outputs into a chat's choices, or into their deltas."""

    def __init__(self, job: Job, request: ChatRequest) -> None:
        self._logprobs = request.logprob_writer(job)
        self._shape = job.shapes[0]
        self._marker_tokens = job.marker_tokens
        self._request = request
        self._messages: dict[int, _MessageBuilder] = {}

    def __call__(self, output: Output) -> Iterator[Json]:
        blank = {"index": output.choice, "logprobs": None, "finish_reason": None}
        # The official client needs choices to begin in order, though outputs may come in any.
        for index in range(len(self._messages), output.choice + 1):
            special = self._marker_tokens[index]
            self._messages[index] = _MessageBuilder(self._shape, special, self._request)
            if self._request.stream:
                # A chunk of its own: that client counts a first chunk's logprobs twice.
                yield {**blank, "index": index, "delta": {"role": "assistant", "content": ""}}
        message = self._messages[output.choice]
        fields = message.add(output.text, output.finish_reason)
        finish = message.finish_reason(output.finish_reason)
        choice: dict[str, object] = {**blank, "finish_reason": finish}
        if self._request.logprobs:
            choice["logprobs"] = {"content": mapped(self._logprobs.chat_entry, output.tokens)}
        if self._request.return_token_ids:
            choice["token_ids"] = output.token_ids
        if self._request.stream:
            yield {**choice, "delta": fields}
        else:
            yield {**choice, "message": {"role": "assistant", **fields}}
