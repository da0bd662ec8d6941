"""Finds the pieces of a conversation that a chat template leaves out, and makes room for some.

Many templates pass over what they do not expect, without a word. So the chat is rendered once more
with a numbered tag in place of each piece, and a tag that does not come out shows a loss. What a
template cuts from within a text, such as earlier reasoning, it cuts on purpose.
"""

import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from playhead.frontend.text.messages import IMAGE_PART, Message, joined

# Digits come through every filter unchanged.
_NONCE = str(10**15 + secrets.randbelow(10**15))
# A template that expects a string prints a list of parts as Python does, which is a loss too.
_TAG = re.compile(rf"""(?P<printed>'(?:text|thinking)': ['"])?{_NONCE}(?P<number>\d{{8}})""")
_NEXT_DIGIT = str.maketrans("0123456789", "1234567890")

Kind = Literal["text", "preamble", "parts", "call"]


@dataclass(frozen=True)
class Loss:
    """A piece of the message at `index` that a template leaves out. Its tag has the `number`."""

    number: int
    index: int
    role: str
    kind: Kind

    def __str__(self) -> str:
        if self.kind == "call":
            return "an earlier tool call"
        if self.kind == "preamble":
            return "the text beside an earlier tool call"
        return f"{'a part of ' if self.kind == 'parts' else ''}a message of the role {self.role!r}"


def tag(number: int) -> str:
    """Returns a text that stands in for a piece, and that no real message holds."""
    return f"{_NONCE}{number:08}"


def find_losses(
    messages: Sequence[Message],
    leaves_open: bool,
    reads_content: bool,
    render: Callable[[list[Message]], str | None],
) -> list[Loss]:
    """Lists the pieces that no way of tagging shows. `render` gives None if the template refuses.

    A template that refuses a tagged chat has read what was tagged.
    """
    tagged, pieces = _tagged(messages, leaves_open)
    text = render(tagged)
    losses = pieces if text is None else _missing(text, pieces)
    if not losses:
        return []
    gentle_text = render(_tagged(messages, leaves_open, gently=True)[0])
    if gentle_text is not None:
        losses = _missing(gentle_text, losses)
    elif text is None:
        return []
    if losses == pieces and not reads_content:
        return []  # Such a template is given its text in chat_template_kwargs.
    if text is None:
        return losses

    # A template that slices a text breaks its tag, but writes something else for another tag.
    for group in {(loss.role, loss.kind) for loss in losses if loss.kind != "parts"}:
        numbers = {loss.number for loss in losses if (loss.role, loss.kind) == group}
        if render(_tagged(messages, leaves_open, altered=numbers)[0]) not in (text, None):
            losses = [loss for loss in losses if loss.number not in numbers]
    return losses


def _tagged(
    messages: Sequence[Message],
    leaves_open: bool,
    gently: bool = False,
    altered: Collection[int] = (),
) -> tuple[list[Message], list[Loss]]:
    """Tags every piece. The list has what would be lost with each tag.

    `gently` keeps what a template may look up or branch on: strings, names and empty lists.
    The tags whose numbers are in `altered` differ in every digit.
    """
    pieces: list[Loss] = []

    def next_tag(index: int, kind: Kind) -> str:
        number = len(pieces)
        pieces.append(Loss(number, index, messages[index]["role"], kind))
        return tag(number).translate(_NEXT_DIGIT) if number in altered else tag(number)

    tagged: list[Message] = []
    for index, given in enumerate(messages):
        message, content, calls = dict(given), given.get("content"), given.get("tool_calls")
        if isinstance(content, list):
            parts = content or [{"type": "text"}]
            parts = [  # An image has no text to tag, and is counted among the prompt's ids.
                part if part is IMAGE_PART else {**part, part["type"]: next_tag(index, "parts")}
                for part in parts
            ]
            message["content"] = parts if content or not gently else []
        elif (content or "").strip() or not (calls or given["role"] == "system"):
            # Even a blank turn tells the model something, unless it is the system's.
            kept = content if content and gently else ""
            message["content"] = kept + next_tag(index, "preamble" if calls else "text")
        tagged.append(message)
        if leaves_open and index == len(messages) - 1:
            break  # What follows the open text is cut off at the client's wish.
        if calls:
            message["tool_calls"] = [
                _tagged_call(c, next_tag(index, "call"), gently) for c in calls
            ]
        if isinstance(call := given.get("function_call"), Mapping):
            message["function_call"] = _tagged_call(call, next_tag(index, "call"), gently)
    return tagged, pieces


def tagged_tools(tools: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Tags the first tool's name with the number 0."""
    first, *others = tools
    if isinstance(function := first.get("function"), Mapping):
        first = {**first, "function": {**function, "name": f"{function.get('name')}{tag(0)}"}}
    return [first, *others]


def _missing(text: str, pieces: Sequence[Loss]) -> list[Loss]:
    """Lists the pieces whose tags the rendered text lacks."""
    found, printed = set[int](), set[int]()
    for match in _TAG.finditer(text):
        (printed if match["printed"] else found).add(int(match["number"]))
    return [
        piece
        for piece in pieces
        if (piece.kind == "parts" if piece.number in printed else piece.number not in found)
    ]


def repaired(messages: Sequence[Message], losses: Sequence[Loss]) -> list[Message] | None:
    """Rearranges the messages so that the template may take more of them, if there is a way."""
    with_parts = {loss.index for loss in losses if loss.kind == "parts"}
    result = [joined(m) if index in with_parts else m for index, m in enumerate(messages)]
    if result == messages:
        result = _rearranged(messages, {loss.index for loss in losses})
    return None if result == messages else result


def _rearranged(messages: Sequence[Message], harmed: set[int]) -> list[Message]:
    """Gives a call's preamble a message of its own, and a system text to the next message."""
    result: list[Message] = []
    carried: list[str] = []
    for index, message in enumerate(messages):
        role, content = message["role"], joined(message).get("content")
        if index in harmed and role == "system" and _takes_system_text(messages, index + 1):
            if isinstance(content, str):
                carried.append(content)
                continue
        elif index in harmed and content and message.get("tool_calls"):
            result.append({key: value for key, value in message.items() if key != "tool_calls"})
            result.append({"role": role, "tool_calls": message["tool_calls"]})
            continue
        if carried:
            message = {**message, "content": "\n\n".join(filter(None, [*carried, content]))}
            carried.clear()
        result.append(message)
    return result


def _takes_system_text(messages: Sequence[Message], index: int) -> bool:
    if index == len(messages) or messages[index]["role"] not in ("system", "user"):
        return False
    message = joined(messages[index])
    return isinstance(message.get("content"), str) and not message.get("tool_calls")


def _tagged_call(call: Mapping[str, Any], mark: str, gently: bool) -> Mapping[str, Any]:
    """Tags a call's name and its arguments. It counts as written if either is."""
    inner = call.get("function")
    function = dict(inner if isinstance(inner, Mapping) else call)
    arguments = function.get("arguments")
    if arguments is None or isinstance(arguments, Mapping):
        function["arguments"] = {**(arguments or {}), mark: mark}
        function["name"] = function.get("name") if gently else mark
    else:  # A template may write the name, and pass over arguments that are no object.
        function["arguments"] = mark
    return {**call, "function": function} if isinstance(inner, Mapping) else function
