"""The body of a request to `/v1/responses`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import PrivateAttr, model_validator

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.frontend.params import SamplingParams
from playhead.server.apis.chat import Objects, ToolChoice
from playhead.server.apis.constraints import ResponseFormat
from playhead.server.apis.fields import Texts, Wire, described
from playhead.server.apis.responses.items import Item, as_messages, as_tools
from playhead.server.apis.translation import TranslatedRequest

PACKED_REASONING = "reasoning.encrypted_content"

_LOGPROBS = "message.output_text.logprobs"
# The others that `include` may name are parts of items that no reply here has.
_INCLUDABLE = ("reasoning.", "message.", "file_search_", "web_search_", "computer_", "code_")


class Reasoning(Wire):
    inert: ClassVar[dict[str, list[Any]]] = {"mode": ["standard"]}

    effort: str | None = None
    # Hints: the reasoning comes whole, and the chat template chooses which earlier ones it shows.
    summary: str | None = None
    generate_summary: str | None = None
    context: str | None = None


class TextOptions(Wire):
    format: ResponseFormat | None = None
    verbosity: str | None = None


class ResponseRequest(TranslatedRequest):
    id_prefix = "resp"
    inert: ClassVar[dict[str, list[Any]]] = {"context_management": [[]]}
    spellings: ClassVar[dict[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    input: Annotated[str | Objects, described("a string or a list of items")] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Objects = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: TextOptions = TextOptions()
    include: Texts = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    # These change no reply.
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    user: str | None = None
    max_tool_calls: int | None = None  # Of hosted tools.

    _items: list[Item] = PrivateAttr()

    @model_validator(mode="after")
    def _respell(self) -> Self:
        self.response_format = self.text.format or self.response_format
        if isinstance(self.input, str):
            self.input = [{"role": "user", "content": self.input}]
        self._items = self.input
        return self

    @property
    def items(self) -> list[Item]:
        """The conversation: `input`, until the items in the store have been put in their places."""
        return self._items

    def recall(self, items: list[Item]) -> None:
        self._items = items

    @property
    def wants_logprobs(self) -> bool:
        return _LOGPROBS in self.include or self.top_logprobs > 0

    def conversation_fields(self) -> dict[str, Any]:
        self.reasoning.refuse_unknown("reasoning.")
        self.text.refuse_unknown("text.")
        messages = as_messages(self.items, len(self.items) - len(self.input))
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise RequestError("input", "must be a string, or a list with a message in it")
        return {
            "messages": messages,
            "tools": [function for function, _ in as_tools(self.tools)],
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "verbosity": self.text.verbosity,
        }

    def params(self) -> SamplingParams:
        for name in self.include:
            if not name.startswith(_INCLUDABLE):
                raise UnsupportedFieldError("include", f"{name[:100]!r} is not supported")
        longest = self.longest_reply(self.max_output_tokens)
        return self.sampling_params(longest, self.top_logprobs, False, self.salt)
