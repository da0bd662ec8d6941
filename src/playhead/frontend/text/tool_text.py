"""Tools for a chat template that has no place for them: all is written into the messages' text.

The tools are described in the system message, a call follows the assistant's words, and the
results are the user's next message.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from playhead.frontend.text.messages import Message, joined, with_calls_as_text, with_parts
from playhead.frontend.text.reply_syntax import ToolFormat

# Both wordings were chosen on SmolLM2-1.7B-Instruct. With tags around the results, it writes those
# in place of its calls; with no words after them, it makes the same call again.
_DESCRIPTION = """You have access to the following tools:
<tools>{tools}</tools>

If a tool can help with the question, you MUST call it, in the following format and with no other \
text:
{example}
Otherwise, answer in plain text."""
_AFTER_RESULTS = "Using this, continue. If you have all you need, answer in plain words."
_ONLY_TOOL = "The tool"
_LONGEST_LABEL = 200  # It is copied for each result, and arguments may hold a whole file.
_EXAMPLE = {"argument1": "value1", "argument2": "value2"}


def with_tools_described(
    messages: Sequence[Message], functions: Sequence[Mapping[str, Any]], format: ToolFormat
) -> list[Message]:
    """Lists the functions, and shows how to call one, at the end of the system message."""
    keys = ("name", "description", "parameters")
    tools = [
        {"type": "function", "function": {key: each[key] for key in keys if each.get(key)}}
        for each in functions
    ]
    text = _DESCRIPTION.format(
        tools=json.dumps(tools, ensure_ascii=False, default=str),
        example=format.write([("func_name", format.write_arguments(_EXAMPLE))]),
    )
    description = {"role": "system", "content": text}
    if messages[0]["role"] == "system":
        return [_merged([messages[0], description]), *messages[1:]]
    return [description, *messages]


def with_rounds_as_text(messages: Sequence[Message], format: ToolFormat) -> list[Message]:
    """Writes earlier calls into the assistant's turns, and their results into the user's."""
    result: list[Message] = []
    labels: dict[str, str] = {}
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            reports = [_as_report(each, labels) for each in run]
            result.append(_merged([*reports, {"content": _AFTER_RESULTS}]))
            continue
        for message in run:
            labels |= _labels(message.get("tool_calls") or ())
            result.append(with_calls_as_text(message, format))
    return result


def _labels(calls: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns, by id, what tells the results of several calls apart. They may come in any order."""
    functions = {
        str(call.get("id")): function
        for call in calls
        if isinstance(function := call.get("function"), Mapping)
    }
    if len(functions) < 2:
        return dict.fromkeys(functions, _ONLY_TOOL)
    uses = Counter(str(function.get("name")) for function in functions.values())

    def label(place: int, function: Mapping[str, Any]) -> str:
        name = str(function.get("name"))
        whole = f"{name}({function.get('arguments')})" if uses[name] > 1 else name
        return (
            whole if len(whole) <= _LONGEST_LABEL else f"{whole[:_LONGEST_LABEL]}... (call {place})"
        )

    return {id: label(i, function) for i, (id, function) in enumerate(functions.items(), 1)}


def _as_report(message: Message, labels: Mapping[str, str]) -> Message:
    label = labels.get(str(message.get("tool_call_id")), _ONLY_TOOL)
    return _merged([{"role": "user", "content": f"{label} returned:"}, message], " ")


def with_alternating_turns(messages: Sequence[Message], has_system: bool) -> list[Message]:
    """Merges neighbours of one role, for a template that insists that the roles take turns.

    A system message becomes the user's, unless it is at the start and the template `has_system`.
    """
    leading = next(
        (i for i, each in enumerate(messages) if each["role"] != "system"), len(messages)
    )
    first_turn = leading if has_system else 0
    result: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and index >= first_turn:
            message = {**message, "role": "user"}
        is_more = result and result[-1]["role"] == message["role"] != "tool"
        if is_more and not result[-1].get("tool_calls"):
            message = {**message, **_merged([result.pop(), message])}
        result.append(message)
    return result


def _merged(messages: Sequence[Message], between: str = "\n\n") -> Message:
    """Returns the first message, with the content of them all. Images stay parts of their own."""
    texts = [joined(message).get("content") or "" for message in messages]
    if all(isinstance(text, str) for text in texts):
        return {**messages[0], "content": between.join(filter(None, texts))}
    parts = [
        part for each in messages if each.get("content") for part in with_parts(each)["content"]
    ]
    return {**messages[0], "content": parts}
