"""Turns the content blocks of a request into a chat's messages."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.server.apis.translation import (
    Message,
    Part,
    as_content,
    image_part,
    text_part,
    tool_call,
    unpack_reasoning,
    unreadable,
)

Located = tuple[object, str]  # A block, and its path in the request.

_IN_ANY_CONTENT = {
    "text": "a text",
    "image": "a source with base64 data and its media_type, or with a url",
    "document": "a source of the type text or content, since a PDF cannot be read",
    "search_result": "a source, a title and content",
}
_OF_THE_USER = {**_IN_ANY_CONTENT, "tool_result": "a tool_use_id"}
_OF_THE_ASSISTANT = {
    "text": "a text",
    "thinking": "a thinking",
    "tool_use": "an id, a name and an object as its input",
}


def as_messages(turns: Sequence[tuple[str, object]]) -> list[Message]:
    """Translates turns, each a role and its content. Those of one role in a row are one turn."""
    messages: list[Message] = []
    located = [
        (role, _blocks(content, f"messages[{i}].content"))
        for i, (role, content) in enumerate(turns)
    ]
    for role, run in groupby(located, itemgetter(0)):
        blocks = [block for _, blocks in run for block in blocks]
        messages += [_from_assistant(blocks)] if role == "assistant" else _from_user(role, blocks)
    return messages


def as_parts(content: object, path: str) -> list[Part]:
    """Translates content that can hold only text, images and documents."""
    blocks = _blocks(content, path)
    return [part for block, path in blocks for part in _parts(block, path, _IN_ANY_CONTENT)]


def _blocks(content: object, path: str) -> list[Located]:
    if isinstance(content, str | None):
        return [(text_part(content), path)] if content else []
    if not isinstance(content, list):
        raise RequestError(path, "must be a string or a list of blocks")
    return [(block, f"{path}[{i}]") for i, block in enumerate(content)]


def _from_assistant(blocks: Sequence[Located]) -> Message:
    parts, thoughts, calls = [], [], []
    for block, path in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append(text_part(text))
            case {"type": "thinking", "thinking": str(thought), **rest}:
                thoughts.append(thought or unpack_reasoning(rest.get("signature")))
            case {"type": "redacted_thinking"}:
                pass  # It holds nothing that any other server could read.
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
                calls.append(tool_call(id, name, json.dumps(arguments, ensure_ascii=False)))
            case _:
                raise unreadable(path, block, _OF_THE_ASSISTANT)
    others = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    content = None if calls and not parts else as_content(parts)
    return {"role": "assistant", "content": content, **{k: v for k, v in others.items() if v}}


def _from_user(role: str, blocks: Sequence[Located]) -> Iterator[Message]:
    """Yields a message for each tool's result, which must follow its call, and one for the rest."""
    parts: list[Part] = []
    for block, path in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id), **rest}:
                result = as_parts(rest.get("content"), f"{path}.content")
                if rest.get("is_error"):  # A chat has no such field.
                    result.insert(0, text_part("Error:"))
                yield {"role": "tool", "tool_call_id": id, "content": as_content(result)}
            case _:
                parts += _parts(block, path, _OF_THE_USER)
    if parts or not blocks:
        yield {"role": role, "content": as_content(parts)}


def _parts(block: object, path: str, needs: dict[str, str]) -> list[Part]:
    match block:
        case {"citations": {"enabled": True}}:
            raise UnsupportedFieldError(f"{path}.citations", "are not supported; leave them out")
        case {"type": "text", "text": str(text)}:
            return [text_part(text)]
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            return [image_part(f"data:{kind};base64,{data}")]
        case {"type": "image", "source": {"url": str(url)}}:
            return [image_part(url)]
        case {"type": "document", "source": {"type": "text", "data": str(text)}, **rest}:
            return [*_labels(rest), text_part(text)]
        case {"type": "document", "source": {"type": "content", "content": content}, **rest}:
            return _labels(rest) + as_parts(content, f"{path}.source.content")
        case {"type": "search_result", "content": content, **rest}:
            return _labels(rest) + as_parts(content, f"{path}.content")
    raise unreadable(path, block, needs)


def _labels(block: dict[object, object]) -> list[Part]:
    """Returns a line for each thing that a document says of itself."""
    keys = ("title", "source", "context")
    return [text_part(f"{key.title()}: {block[key]}") for key in keys if block.get(key)]
