"""What the requests of Responses and Messages share. Each is another spelling of a chat."""

import base64
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar

from pydantic import Field

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.frontend.text.template import Chat
from playhead.server.apis.chat import Conversation
from playhead.server.apis.openai_base import GenerationRequest
from playhead.server.service import Service

Part = dict[str, Any]
Message = dict[str, Any]

_PACKED = "playhead:"


class TranslatedRequest(GenerationRequest):
    """A request that becomes a chat. It takes the sampling fields of the other routes too."""

    # The chat's fields that this API has under other names.
    spellings: ClassVar[dict[str, str]] = {}

    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def conversation_fields(self) -> dict[str, Any]:
        """Returns the fields of the same conversation in Chat Completions."""
        raise NotImplementedError

    def prompts(self, template_defaults: Mapping[str, Any]) -> Sequence[Chat]:
        if self.n != 1:
            raise UnsupportedFieldError("n", "must be 1; /v1/chat/completions gives more choices")
        fields = {**self.conversation_fields(), "chat_template_kwargs": self.chat_template_kwargs}
        return [Conversation.model_validate(fields).chat(template_defaults)]

    def own_field(self, field: str) -> str:
        if not field.startswith("response_format"):
            field = super().own_field(field)
        first, dot, rest = field.partition(".")
        return self.spellings.get(first, first) + dot + rest


async def count_tokens(service: Service, request: TranslatedRequest) -> int:
    """Returns the length of the prompt that a request would run, even if that is too long."""
    try:
        params, [chat] = await service.engine.off_loop(
            lambda: (request.params(), request.prompts(service.template_defaults))
        )
        adapter = service.pick_adapter(request.model, request.lora_path)
        return await service.engine.count_tokens(chat, params, adapter)
    except RequestError as error:
        raise error.about(request.own_field(error.field)) from None


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def as_content(parts: list[Part]) -> str | list[Part]:
    """Returns a message's content: a string, unless it takes parts to say it."""
    if len(parts) > 1 or (parts and parts[0]["type"] != "text"):
        return parts
    return str(parts[0]["text"]) if parts else ""


def function_tool(name: object, description: object, parameters: object, strict: object) -> Part:
    """Returns a tool as Chat Completions has it. Its keys are in the order that models know."""
    function = {"name": name, "description": description, "parameters": parameters}
    function["strict"] = strict or None
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given}


def tool_call(id: str, name: str, arguments: str) -> Part:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def pack_reasoning(text: str) -> str:
    """Puts reasoning in the opaque field that clients send back, even those that drop its text."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Returns what `pack_reasoning` was given, or nothing for another server's field."""
    with suppress(ValueError):
        if isinstance(packed, str) and packed.startswith(_PACKED):
            return base64.b64decode(packed.removeprefix(_PACKED)).decode()
    return ""


def unreadable(path: str, given: object, needs: Mapping[str, str]) -> RequestError:
    """Makes the error for an item or a part. `needs` says what each supported type must have."""
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(kind, str):
        return RequestError(path, f"must be an object whose type is one of {', '.join(needs)}")
    if kind in needs:
        return RequestError(path, f"the type {kind} needs {needs[kind]}")
    problem = f"the type {kind[:50]!r} is not supported here; send one of {', '.join(needs)}"
    return UnsupportedFieldError(path, problem)


def hosted_tool(path: str, kind: object) -> UnsupportedFieldError:
    return UnsupportedFieldError(
        path,
        f"a tool of the type {kind!r:.50} is not supported, since this server runs no tool and "
        "knows only functions; leave it out, or offer a function that your program runs",
    )
