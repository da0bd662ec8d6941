"""Chat templates, rendered in Jinja's sandbox with the settings that Transformers uses."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError, RequestError
from playhead.text.tokenizer import Tokenizer

Message = Mapping[str, Any]

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    """A prompt that is a conversation: messages with a `role` and a `content` each."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)


class ChatTemplate:
    def __init__(self, source: str | None, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens
        self._template = None if source is None else _compile(source)

    def render(self, chat: Chat) -> str:
        if self._template is None:
            raise RequestError("messages", "this model has no chat template; send a plain prompt")
        messages = list(chat.messages)
        if not messages or not all(isinstance(message, Mapping) for message in messages):
            raise RequestError("messages", "must be a list of one or more messages")
        variables = {
            **chat.chat_template_kwargs,
            **self._named_tokens,
            "messages": [{**_plain(message), "role": self._role(message)} for message in messages],
            "add_generation_prompt": chat.add_generation_prompt,
            "tools": None,
            "documents": None,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, and can raise anything.
            raise RequestError("messages", f"the chat template refused them: {error}") from error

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
    if folder.find("chat_template.jinja"):
        source = folder.read_text("chat_template.jinja")
    try:
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        return ChatTemplate(source, tokenizer.named_tokens)
    except (TemplateError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{folder.name}: the chat template is not valid: {error}") from error


def _plain(message: Message) -> dict[str, Any]:
    """Templates test for a key's presence, and most of them expect the content as a string."""
    plain = {key: value for key, value in message.items() if value is not None}
    if "content" not in plain and plain.get("role") != "assistant":
        raise RequestError("messages", "only an assistant's message may have no content")
    content = plain.setdefault("content", "")
    if not isinstance(content, str):
        if not isinstance(content, Sequence) or not all(map(_is_text_part, content)):
            raise RequestError("messages", "content must be a string or a list of text parts")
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
