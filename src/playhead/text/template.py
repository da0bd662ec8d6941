"""Chat templates, rendered in Jinja's sandbox with the settings that Transformers uses."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError, RequestError
from playhead.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")

_ROLES = ("system", "user", "assistant", "tool")
_TESTS_FOR_NO_CONTENT = re.compile(r"""content['"]?\]? is none""")


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation: messages with a `role` and a `content` each."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    # As the HTTP API has them.
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True


class ChatTemplate:
    def __init__(
        self, source: str | None, named_tokens: Mapping[str, str], for_tools: str | None = None
    ) -> None:
        self.source = source
        self.for_tools = for_tools or source or ""
        self._named_tokens = named_tokens
        self._compiled = {text: _compile(text) for text in {source, for_tools} if text is not None}

    def render(self, chat: Chat) -> str:
        source = self.for_tools if chat.tools and self.for_tools else self.source
        if source is None:
            raise RequestError("messages", "this model has no chat template; send a plain prompt")
        if chat.tools and chat.tool_choice == "auto" and "tools" not in source:
            raise RequestError(
                "tools",
                "this model's chat template has no place for them; name one in tool_choice, or "
                "start the server with --chat-template",
            )
        messages = list(chat.messages)
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise RequestError("messages", "must be a list of one or more messages")
        messages = [
            {**_plain(message, source), "role": self._role(message)} for message in messages
        ]
        try:
            text = self._run(source, chat, [*map(_with_parsed_arguments, messages)])
        except RequestError:
            if not any("tool_calls" in message for message in messages):
                raise
            text = self._run(source, chat, messages)  # A few templates want arguments as text.
        return (
            _left_open(text, messages[-1]["content"] or "") if chat.continue_final_message else text
        )

    def _run(self, source: str, chat: Chat, messages: Sequence[Message]) -> str:
        variables = {
            "documents": None,
            **chat.chat_template_kwargs,
            **self._named_tokens,
            "messages": messages,
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
            "tools": list(chat.tools) or None,
        }
        try:
            return self._compiled[source].render(variables)
        except Exception as error:  # A template is a program, and can raise anything.
            problem = f"the chat template refused them: {error!s:.500}"
            raise RequestError("messages", problem) from error

    def _role(self, message: Message) -> str:
        """Many templates drop a message whose role they do not know."""
        role, source = str(message.get("role")), self.source or ""
        if role in _ROLES or f"'{role}'" in source or f'"{role}"' in source:
            return role
        if role == "developer":  # OpenAI's newer name for it.
            return "system"
        raise RequestError("messages", f"the role {role[:50]!r} is not one of {', '.join(_ROLES)}")


def read_chat_template(folder: Folder, tokenizer: Tokenizer) -> ChatTemplate:
    source = folder.read_json("tokenizer_config.json", optional=True).get("chat_template")
    own, for_tools = (
        folder.read_text(file) if folder.find(file) else None for file in TEMPLATE_FILES
    )
    source = source if own is None else own
    with _valid(folder.name):
        if isinstance(source, list):
            named = {entry["name"]: entry["template"] for entry in source}
            source, for_tools = named.get("default"), named.get("tool_use")
        return ChatTemplate(source, tokenizer.named_tokens, for_tools)


def given_chat_template(given: str, tokenizer: Tokenizer) -> ChatTemplate:
    """From a file, or from the text itself."""
    if "{{" not in given and "{%" not in given:
        path = Path(given).expanduser()
        given = Folder("--chat-template", path.parent).read_text(path.name)
    with _valid("--chat-template"):
        return ChatTemplate(given, tokenizer.named_tokens)


@contextmanager
def _valid(origin: str) -> Iterator[None]:
    try:
        yield
    except (TemplateError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{origin}: the chat template is not valid: {error}") from error


def _left_open(text: str, content: str) -> str:
    """Cuts what the template has written after the last message's content."""
    words = content.strip()
    if not words or (start := text.rfind(words)) < 0:
        raise RequestError("continue_final_message", "the last message is not in the chat's text")
    whole = content.lstrip()
    return text[:start] + (whole if text.startswith(whole, start) else words)


def _with_parsed_arguments(message: Message) -> Message:
    """The API gives a call's arguments as text, and templates expect an object."""

    def parsed(call: Any) -> object:
        match call:
            case {"function": {"arguments": str(text)} as function}:
                with suppress(ValueError, RecursionError):
                    return {**call, "function": {**function, "arguments": json.loads(text or "{}")}}
        return call

    calls = message.get("tool_calls")
    return {**message, "tool_calls": [*map(parsed, calls)]} if isinstance(calls, list) else message


def _plain(message: Message, source: str) -> dict[str, Any]:
    """Templates test for a key's presence, and most of them expect the content as a string."""
    plain = {key: value for key, value in message.items() if value is not None}
    if not plain.get("tool_calls"):
        plain.pop("tool_calls", None)
    elif not plain.get("content") and _TESTS_FOR_NO_CONTENT.search(source):
        return {**plain, "content": None}
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if "content" not in plain and plain.get("role") != "assistant":
        raise RequestError("messages", "only an assistant's message may have no content")
    content = plain.setdefault("content", "")
    if not isinstance(content, str):
        if not isinstance(content, Sequence) or not all(map(_is_text_part, content)):
            raise RequestError("messages", "this model takes a string, or a list of text parts")
        plain["content"] = "\n".join(part["text"] for part in content)
    return plain


def _is_text_part(part: object) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


class _GenerationBlock(Extension):
    """`{% generation %}` marks text for training. Here it renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    helpers = {
        "raise_exception": _refuse,
        "strftime_now": lambda form: datetime.now().strftime(form),
    }
    return environment.from_string(source, globals=helpers)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own, it leaves HTML characters and the order of keys alone."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
