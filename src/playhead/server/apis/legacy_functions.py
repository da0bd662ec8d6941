"""OpenAI's older form of tool calls, with `function_call` and the role `function`."""

from collections.abc import Iterable, Iterator
from typing import Any


def with_tool_calls(messages: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yields the messages in today's form, which is the one that chat templates know."""
    calls = 0
    for message in messages:
        function = message.pop("function_call", None)
        if function and not message.get("tool_calls"):
            calls += 1
            call = {"id": _call_id(calls), "type": "function", "function": function}
            message["tool_calls"] = [call]
        if message["role"] == "function":
            content = message["content"] or ""
            message |= {"role": "tool", "content": content, "tool_call_id": _call_id(calls)}
        yield message


def _call_id(number: int) -> str:
    """Returns a call's id: the same in each turn, for the prefix cache, and 9 long, for Mistral."""
    return f"c{number:08}"
