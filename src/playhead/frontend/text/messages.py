"""A chat's messages, in the forms that chat templates take them in."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.text.reply_syntax import ToolFormat

Message = Mapping[str, Any]

# What a template gets in place of an image. It is known by identity, so no request can forge it.
IMAGE_PART: Mapping[str, Any] = {"type": "image", "image": ""}

_ROLES = ("system", "user", "assistant", "tool")
_ADDRESS = {"role", "name", "tool_call_id"}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Other APIs' kinds of text part, and where each has its text.
_TEXT_PARTS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}
_TESTS_FOR_NO_CONTENT = re.compile(r"""content['"]?\]? is (not )?none""")


def read_messages(messages: Sequence[Message], source: str) -> list[Message]:
    """Checks the messages, and gives them as Transformers gives them to the template `source`."""
    listed = list(messages)
    if not listed or not all(isinstance(message, Mapping) for message in listed):
        raise RequestError("messages", "must be a list of one or more messages")
    return [_read_message(message, source) for message in listed]


def _read_message(given: Message, source: str) -> Message:
    message = {key: value for key, value in given.items() if value is not None}
    message["role"] = _read_role(str(message.get("role")), source)
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    match message.get("content"):
        case None if message["role"] != "assistant" and message.keys() - _ADDRESS:
            field = min(map(str, message.keys() - _ADDRESS))
            raise RequestError("messages", f"one has {field[:50]!r} and no content")
        case list(parts) | tuple(parts):
            message["content"] = [_read_part(part) for part in parts]
        case None | str():
            pass
        case _:
            raise _not_text()
    if calls := message.get("tool_calls"):
        if not isinstance(calls, list | tuple) or not all(isinstance(c, Mapping) for c in calls):
            raise RequestError("messages", "tool_calls must be a list of objects")
        message["tool_calls"] = list(calls)
    for name in REASONING_KEYS:
        if name in message:
            return {"thinking": message[name], **message, "reasoning_content": message[name]}
    return message


def names_role(source: str, role: str) -> bool:
    return f"'{role}'" in source or f'"{role}"' in source


def _read_role(role: str, source: str) -> str:
    if role in _ROLES or names_role(source, role):
        return role
    if role == "developer":  # OpenAI's newer name for it.
        return "system"
    raise RequestError("messages", f"the role {role[:50]!r} is not one of {', '.join(_ROLES)}")


def _read_part(part: object) -> Mapping[str, Any]:
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise _not_text()
    if part is IMAGE_PART:
        return part
    if "video" in kind:
        raise RequestError("messages", "video is not served; send its frames as images")
    if "image" in kind:
        raise RequestError("messages", "an image is a part of the type image_url")
    if kind in _TEXT_PARTS:
        part = {"type": "text", "text": part.get(_TEXT_PARTS[kind])}
    if part["type"] not in ("text", "thinking") or not isinstance(part.get(part["type"]), str):
        raise _not_text()
    return dict(part)


def _not_text() -> RequestError:
    return RequestError("messages", "this model takes a string, or a list of text parts")


@dataclass(frozen=True)
class Form:
    """One way to hand messages to a template. Templates differ in which they can read."""

    joined_roles: frozenset[str]  # Their text parts become one string.
    parses_arguments: bool  # The API gives a call's arguments as text; most templates want objects.
    fills_blanks: bool  # Absent content is spelled out, and an empty list of calls is left out.
    content_beside_calls: str | None  # What is spelled out for a message that has only calls.

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        return [self._shape(message) for message in messages]

    def _shape(self, message: Message) -> Message:
        shaped = dict(joined(message) if message["role"] in self.joined_roles else message)
        calls = shaped.get("tool_calls")
        if calls:
            shaped["tool_calls"] = [_with_arguments(call, self.parses_arguments) for call in calls]
        if self.fills_blanks and not calls:
            shaped.pop("tool_calls", None)
            shaped.setdefault("content", "")
        elif self.fills_blanks and not shaped.get("content"):
            shaped["content"] = self.content_beside_calls
        return shaped


def forms(messages: Sequence[Message], source: str) -> Iterator[Form]:
    """Yields the forms that differ for these messages, starting with Transformers' own."""
    have_parts = frozenset(m["role"] for m in messages if isinstance(m.get("content"), list))
    joinings = dict.fromkeys([frozenset[str](), have_parts - {"user"}, have_parts])
    has_calls = any("tool_calls" in message for message in messages)
    has_blanks = has_calls or any("content" not in message for message in messages)
    beside_calls = None if has_calls and _TESTS_FOR_NO_CONTENT.search(source) else ""
    parsings = (True, False) if has_calls else (True,)
    fillings = (False, True) if has_blanks else (False,)
    for parses, roles, fills in product(parsings, joinings, fillings):
        yield Form(roles, parses, fills, beside_calls)


def joined(message: Message) -> Message:
    """Makes one string of the message's parts, if they are all text."""
    parts = message.get("content")
    if not isinstance(parts, list) or any(part["type"] != "text" for part in parts):
        return message
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def with_parts(message: Message) -> Message:
    """Makes one text part of the message's string."""
    text = message.get("content", "")
    if not isinstance(text, str):
        return message
    return {**message, "content": [{"type": "text", "text": text}]}


def with_one_text_a_turn(messages: Sequence[Message]) -> list[Message]:
    """Moves each text beside a call to the start of the assistant's next text in the same turn.

    Mistral's older templates write no text beside a call, and allow a turn only one other.
    """
    result = list(messages)
    earlier: int | None = None  # The place of a message with calls and text, in this turn.
    for index, message in enumerate(messages):
        text = joined(message).get("content")
        if message["role"] == "user":
            earlier = None
        elif message["role"] == "assistant" and isinstance(text, str) and text.strip():
            if earlier is not None:
                source = dict(joined(result[earlier]))
                result[index] = {**message, "content": f"{source.pop('content')}\n\n{text}"}
                result[earlier] = source
            earlier = index if message.get("tool_calls") else None
    return result


def with_preambles_apart(messages: Sequence[Message]) -> list[Message]:
    """Gives the text beside a call a message of its own, if the call has reasoning too.

    gpt-oss writes all three in one reply, and its template refuses them in one message.
    """
    result: list[Message] = []
    for message in messages:
        if all(map(message.get, ("content", "thinking", "tool_calls"))):
            result.append({"role": message["role"], "content": message["content"]})
            message = {key: value for key, value in message.items() if key != "content"}
        result.append(message)
    return result


def with_calls_as_text(message: Message, format: ToolFormat) -> Message:
    """Writes the message's calls after its text, as the model itself writes them."""
    text = joined(message).get("content") or ""
    if not message.get("tool_calls") or not isinstance(text, str):
        return message
    calls = []
    for call in message["tool_calls"]:
        match _with_arguments(call, parsed=True):
            case {"function": {"name": str(name), "arguments": dict(values)}}:
                calls.append((name, format.write_arguments(values)))
            case {"function": {"name": str(name), "arguments": other}} if not format.arguments:
                calls.append((name, str(other or "{}")))  # A model once wrote no JSON object.
            case _:
                return message
    written = format.write(calls)
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": f"{text}\n{written}" if text else written}


def with_numbered_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives each call the id `functions.NAME:N`, and its result the same.

    Kimi's templates write a call's id in the place of its name, and the model copies what it sees.
    """
    result: list[Message] = []
    ids: dict[str, str] = {}
    numbers = count()

    def numbered(call: object) -> object:
        match call:
            case {"function": {"name": str(name)} as function, **rest}:
                id = ids[str(rest.get("id"))] = f"functions.{name}:{next(numbers)}"
                return {**rest, "function": function, "id": id}
        return call

    for message in messages:
        match message:
            case {"tool_calls": [*calls]}:
                message = {**message, "tool_calls": [*map(numbered, calls)]}
            case {"tool_call_id": str(id)} if id in ids:
                message = {**message, "tool_call_id": ids[id]}
        result.append(message)
    return result


def last_text(message: Message) -> str:
    content = message["content"] or ""
    return str(content if isinstance(content, str) else content[-1][content[-1]["type"]])


def with_ending(message: Message, ending: str) -> Message:
    """Adds to the end of the message's last text."""
    content, text = message["content"], last_text(message) + ending
    if not isinstance(content, list):
        return {**message, "content": text}
    *earlier, last = content or [{"type": "text"}]
    return {**message, "content": [*earlier, {**last, last["type"]: text}]}


def _with_arguments(call: Mapping[str, Any], parsed: bool) -> Mapping[str, Any]:
    function = call.get("function")
    if not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments")
    with suppress(TypeError, ValueError, RecursionError):
        if parsed and isinstance(arguments, str):
            return {**call, "function": {**function, "arguments": json.loads(arguments or "{}")}}
        if not parsed and isinstance(arguments, Mapping):
            text = json.dumps(arguments, ensure_ascii=False)
            return {**call, "function": {**function, "arguments": text}}
    return call
