"""Turns the items and tools of a request into a chat's messages and tools."""

from collections.abc import Iterator, Sequence
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.text.messages import REASONING_KEYS
from playhead.server.apis.translation import (
    Message,
    Part,
    as_content,
    function_tool,
    hosted_tool,
    image_part,
    text_part,
    tool_call,
    unpack_reasoning,
    unreadable,
)

Item = dict[str, Any]

_MOST_REPEATED = 1 << 22  # Characters of namespaces' names and descriptions.
# As clients send them that keep their history in the form of Chat Completions.
_CHAT_FIELDS = ("name", "tool_calls", "tool_call_id", "function_call", "refusal", *REASONING_KEYS)
_ITEMS = {
    "message": "a role and content",
    "function_call": "a call_id, a name and arguments, as strings",
    "function_call_output": "a call_id and an output",
    "reasoning": "lists of parts as its content and summary",
    "item_reference": "an id",
}
_PARTS = {
    "input_text": "a text",
    "output_text": "a text",
    "refusal": "a refusal",
    "input_image": "an image_url, since there is no store of files",
}


def referred_id(item: Item) -> str | None:
    """Returns the id that an item refers to, if that is all that it is."""
    match item:
        case {"type": "item_reference", "id": str(id)}:
            return id
        case {"id": str(id), **rest} if not any(rest.values()):
            return id
    return None


def as_messages(items: Sequence[Item], earlier: int) -> list[Message]:
    """Translates a conversation's items, of which the first `earlier` come from the store."""
    messages: list[Message] = []
    for index, item in enumerate(items, -earlier):
        message = _as_message(item, f"input[{index}]")
        if message and not (messages and _join(messages[-1], message)):
            messages.append(message)
    return messages


def _as_message(item: Item, path: str) -> Message | None:
    item = {**item, "type": item.get("type") or "message"}
    match item:
        case {"type": "message", "role": str(role), "content": content}:
            message = {"role": role, "content": _content(content, f"{path}.content")}
            return message | {key: item[key] for key in _CHAT_FIELDS if item.get(key)}
        case {"type": "function_call", "call_id": str(id), "name": str(), "arguments": str(text)}:
            name = _full_name(item.get("namespace"), item["name"])
            return {"role": "assistant", "tool_calls": [tool_call(id, name, text)]}
        case {"type": "function_call_output", "call_id": str(id), "output": output}:
            content = _content(output, f"{path}.output")
            return {"role": "tool", "tool_call_id": id, "content": content}
        case {"type": "reasoning"}:
            thought = (
                _texts(item, "content", path)
                or unpack_reasoning(item.get("encrypted_content"))
                or _texts(item, "summary", path)
            )
            return {"role": "assistant", "reasoning_content": thought} if thought else None
    raise unreadable(path, item, _ITEMS)


def _join(last: Message, new: Message) -> bool:
    """Adds to the assistant's last message, if `new` is more of the same reply."""
    calls = last.get("tool_calls", [])
    if not last["role"] == new["role"] == "assistant" or not isinstance(calls, list):
        return False
    if new.keys() == {"role", "tool_calls"}:
        last["tool_calls"] = calls + new["tool_calls"]
    elif last.keys() == new.keys() == {"role", "reasoning_content"}:
        last["reasoning_content"] += f"\n\n{new['reasoning_content']}"
    elif last.keys() & new.keys() == {"role"} and "content" not in last:
        last.update(new)
    elif calls and new.keys() == {"role", "content"}:  # Text on both sides of a call.
        last["content"] = _parts(last["content"]) + _parts(new["content"])
    else:
        return False
    return True


def _parts(content: str | list[Part]) -> list[Part]:
    return [text_part(content)] if isinstance(content, str) else content


def _content(content: object, path: str) -> str | list[Part]:
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise RequestError(path, "must be a string or a list of parts")
    return as_content([_part(part, f"{path}[{i}]") for i, part in enumerate(content)])


def _part(part: object, path: str) -> Part:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url) | {"url": str(url)}}:
            return image_part(url)
    raise unreadable(path, part, _PARTS)


def _texts(item: Item, key: str, path: str) -> str:
    parts = item.get(key) or []
    if not isinstance(parts, list) or not all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts
    ):
        raise RequestError(f"{path}.{key}", "must be a list of parts that have a text")
    return "\n\n".join(part["text"] for part in parts)


def as_tools(tools: Sequence[Item]) -> Iterator[tuple[Part, Item]]:
    """Yields each function as a chat's tool, with the fields by which a call names it."""
    repeated = 0
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "namespace", "name": str(name), "tools": [*members]}:
                repeated += len(members) * len(f"{name}{tool.get('description') or ''}")
                if repeated > _MOST_REPEATED:
                    raise RequestError(
                        f"tools[{index}]",
                        "a namespace's name and description are repeated for each function, and "
                        f"would come to over {_MOST_REPEATED:,} characters; shorten them",
                    )
                for place, member in enumerate(members):
                    yield _as_tool(member, f"tools[{index}].tools[{place}]", tool)
            case _:
                yield _as_tool(tool, f"tools[{index}]", {})


def _as_tool(tool: object, path: str, namespace: Item) -> tuple[Part, Item]:
    match tool:
        case {"type": "function", "name": str(name), **rest}:
            about = rest.get("description")
            if namespace.get("description"):
                about = f"{namespace['description']}\n{about or ''}".strip()
            full_name = _full_name(namespace.get("name"), name)
            function = function_tool(full_name, about, rest.get("parameters"), rest.get("strict"))
            return function, {
                "name": name,
                **({"namespace": namespace["name"]} if namespace else {}),
            }
        case {"type": kind} if kind not in ("function", "namespace"):
            raise hosted_tool(path, kind)
    raise RequestError(path, "must be a function with its name beside its type, or a namespace")


def _full_name(namespace: object, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def as_listed(item: Item, index: int) -> Item:
    """Fills in what a client may leave out of an item, and needs when it reads one."""
    given = {key: value for key, value in item.items() if value is not None}
    listed = {"id": f"item_{index}", "type": "message", "status": "completed", **given}
    if listed["type"] == "reasoning":
        return {"summary": [], **listed}
    if listed["type"] == "message":
        content = listed.get("content", "")
        is_output = listed["role"] == "assistant"
        text = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        listed["content"] = [
            {**part, **text} if "text" in part else {"detail": "auto", **part}
            for part in _parts(content)
        ]
    return listed
