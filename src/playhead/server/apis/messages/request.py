"""The body of a request to `/v1/messages`, and the chat that it stands for."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.frontend.params import SamplingParams
from playhead.server.apis.chat import Objects
from playhead.server.apis.constraints import ResponseFormat
from playhead.server.apis.fields import Texts, Wire, described
from playhead.server.apis.messages.content import as_messages, as_parts
from playhead.server.apis.translation import (
    Part,
    TranslatedRequest,
    as_content,
    function_tool,
    hosted_tool,
)

Content = Annotated[str | Objects, described("a string or a list of blocks")]

# Claude Code's first system block. It differs in each request, so no prefix would ever be cached.
_BILLING = re.compile(r"x-anthropic-billing-header:( ?\w+=[^;\s]*;)+\s*")


class Turn(Wire):
    role: Literal["user", "assistant", "system"]
    content: Content


class Thinking(Wire):
    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: int | None = None  # A hint, which the API requires. `max_tokens` is the limit.


class ToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Wire):
    effort: str | None = None
    format: ResponseFormat | None = None


class ContextManagement(Wire):
    edits: Objects = []


class CountRequest(TranslatedRequest):
    """A request's conversation and options. To count its tokens, it needs no `max_tokens`."""

    id_prefix = "msg"
    inert: ClassVar[dict[str, list[Any]]] = {"mcp_servers": [[]]}
    spellings: ClassVar[dict[str, str]] = {
        "stop": "stop_sequences",
        "response_format": "output_config.format",
        "continue_final_message": "messages",
    }

    messages: Annotated[list[Turn], Field(fail_fast=True, min_length=1)]
    system: Content = ""
    stop_sequences: Texts = []
    tools: Objects = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # The older name of `output_config.format`.
    context_management: ContextManagement = ContextManagement()
    # These change no reply.
    cache_control: dict[str, Any] = {}
    inference_geo: str | None = None
    speed: str | None = None
    anthropic_version: str | None = None
    anthropic_beta: Texts = []

    @model_validator(mode="after")
    def _respell(self) -> Self:
        format = self.output_config.format or self.output_format
        self.response_format = format or self.response_format
        self.stop = self.stop_sequences or self.stop
        return self

    def conversation_fields(self) -> dict[str, Any]:
        for name in ("thinking", "tool_choice", "output_config", "context_management"):
            getattr(self, name).refuse_unknown(f"{name}.")
        if not all(map(_keeps_everything, self.context_management.edits)):
            problem = "this server edits no conversation; shorten it, or send truncation: auto"
            raise UnsupportedFieldError("context_management.edits", problem)
        for i, turn in enumerate(self.messages):
            turn.refuse_unknown(f"messages[{i}].")
        messages = as_messages([(turn.role, turn.content) for turn in self.messages])
        last = messages[-1]
        is_begun = last["role"] == "assistant" and "tool_calls" not in last
        if is_begun and not last["content"] and "reasoning_content" not in last:
            messages, is_begun = messages[:-1], False
        parts = as_parts(self.system, "system")
        if system := as_content([p for p in parts if not _BILLING.fullmatch(p.get("text", ""))]):
            messages.insert(0, {"role": "system", "content": system})
        choice = self.tool_choice
        return {
            "messages": messages,
            "continue_final_message": is_begun,
            "tools": [*self._functions()],
            "tool_choice": {"name": choice.name} if choice.type == "tool" else choice.type,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "thinking": {"type": self.thinking.type},
            "reasoning_effort": self.output_config.effort,
        }

    def params(self) -> SamplingParams:
        params = self.sampling_params(self.longest_reply(None), 0, False, self.salt)
        # This API requires `max_tokens`, so clients send a large one, whatever the context.
        return replace(params, clamp_max_tokens=True)

    def _functions(self) -> Iterator[Part]:
        for index, tool in enumerate(self.tools):
            if (kind := tool.get("type")) not in (None, "custom"):
                raise hosted_tool(f"tools[{index}]", kind)
            if not isinstance(schema := tool.get("input_schema"), dict):
                raise RequestError(f"tools[{index}].input_schema", "must be a JSON schema")
            about = tool.get("description")
            if examples := tool.get("input_examples"):
                listed = json.dumps(examples, ensure_ascii=False)
                about = f"{about or ''}\nExamples of its arguments: {listed}".strip()
            yield function_tool(tool.get("name"), about, schema, tool.get("strict"))


class MessageRequest(CountRequest):
    max_tokens: int = Field()


def _keeps_everything(edit: Part) -> bool:
    """Returns whether an edit of the context asks for no change, as Claude Code's does."""
    is_of_thinking = str(edit.get("type")).startswith("clear_thinking")
    return is_of_thinking and edit.get("keep") in ("all", {"type": "all"})
