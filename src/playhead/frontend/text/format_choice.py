"""Chooses a model's formats for tool calls and reasoning, by their names or by its template."""

import json
import re
from collections.abc import Callable

from playhead.errors import RequestError
from playhead.frontend.text.messages import with_numbered_calls
from playhead.frontend.text.reply_formats import (
    DESCRIBED_FORMATS,
    EVERY_FORMAT,
    HERMES,
    THINKING,
    TOOL_FORMATS,
)
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.reply_syntax import ReplyFormats, ToolFormat
from playhead.frontend.text.template import Chat, ChatTemplate, Message
from playhead.frontend.text.tool_calls import CALL_ID

# A conversation from which a template's way of writing calls is learnt.
_ID, _NAME, _ARGUMENTS = "c12345678", "look_up_tide", {"port": "Brest"}
_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "When is high water?"}
_CALL = {
    "id": _ID,
    "type": "function",
    "function": {"name": _NAME, "arguments": json.dumps(_ARGUMENTS)},
}
_ANSWER = {"role": "assistant", "tool_calls": [_CALL]}
_TOOL = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "Gives the next tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A port's name."}},
            "required": ["port"],
        },
    },
}


def choose_formats(
    tool_call_parser: str | None,
    reasoning_parser: str | None,
    template: ChatTemplate,
    has_special_token: Callable[[ToolFormat], bool] = lambda format: False,
) -> ReplyFormats:
    """Applies the two flags. Channels frame both calls and reasoning, so either flag sets both."""
    thinking = THINKING.get(reasoning_parser or "")
    if reasoning_parser == "auto":
        source = template.source or ""
        thinking = next((each for each in THINKING.values() if each.opener.strip() in source), None)
    if thinking and thinking.channels:
        return ReplyFormats(next(f for f in EVERY_FORMAT if f.thinking == thinking), thinking)
    format = choose_tool_format(tool_call_parser, template)
    if format and (format.headers or not thinking):
        thinking = format.thinking
    if format and format.headers:
        return ReplyFormats(format, thinking)

    plain = next((each for each in DESCRIBED_FORMATS if not has_special_token(each)), None)
    own = format if format and not has_special_token(format) else None
    if tool_call_parser == "described":
        return ReplyFormats(plain, thinking, plain, bool(plain), rewrites_rounds=True)
    if template.source is None or _shows_tools(template):
        return ReplyFormats(format, thinking, own if format else plain)
    if _format_of(template):  # DeepSeek-V3's writes calls and results, and lists no tools.
        return ReplyFormats(format, thinking, own, describes_tools=True)
    asked = own if own and own is not HERMES else plain
    return ReplyFormats(asked, thinking, asked, bool(asked), rewrites_rounds=True)


def _shows_tools(template: ChatTemplate) -> bool:
    return _NAME in _render(template, _QUESTION) or _NAME in _render(template, _SYSTEM, _QUESTION)


def choose_tool_format(name: str | None, template: ChatTemplate) -> ToolFormat | None:
    """Returns the named format in the template's own variant, or with no name, the template's."""
    named, found = TOOL_FORMATS.get(name or ""), _format_of(template)
    if named and found and found.name == named.name:
        return found
    return named or found


def _format_of(template: ChatTemplate) -> ToolFormat | None:
    """Returns the format in which a template writes a call, or else the one that it describes."""
    prompt, answered = _render(template, _QUESTION), _render(template, _QUESTION, _ANSWER)
    if _ARGUMENTS["port"] not in answered:
        return next((format for format in EVERY_FORMAT if _describes(prompt, format)), None)
    if _ID in answered:
        # Kimi's templates write the id where the name belongs.
        answered += _render(template, *with_numbered_calls([_QUESTION, _ANSWER]))
    # Some templates print the arguments as Python does.
    prompt, answered = prompt.replace("'", '"'), answered.replace("'", '"')
    pairs = enumerate(zip(prompt, answered, strict=False))
    first_difference = next((i for i, (a, b) in pairs if a != b), len(prompt))

    def can_read(format: ToolFormat) -> bool:
        if format.bare or format.headers:
            return _holds_the_call(answered[first_difference:], format)
        # An unfinished example in the instructions may hide the call.
        from_last = answered[answered.rfind(format.opener) :]
        return _holds_the_call(answered, format) or _holds_the_call(from_last, format)

    def likeness(format: ToolFormat) -> tuple[bool, bool]:
        is_exact = format.write([(_NAME, format.write_arguments(_ARGUMENTS))]) in answered
        return is_exact, _shows(answered, format, _NAME)

    # A family's variants can read each other's calls.
    return max(filter(can_read, EVERY_FORMAT), key=likeness, default=None)


def _render(template: ChatTemplate, *messages: Message) -> str:
    """Returns the text of a conversation with the tool, or "" if the template refuses it."""
    asks = messages[-1]["role"] == "user"
    try:
        return template.render(Chat(messages, asks, tools=[_TOOL], tool_choice="required"))
    except RequestError:
        return ""


def _holds_the_call(text: str, format: ToolFormat) -> bool:
    thinking = format.thinking if format.headers else None
    shape = ReplyShape(thinking, format=format, functions={_NAME: {}})
    pieces = ReplyParser(shape, streamed=False).add(text, "stop")
    names = [piece.text for piece in pieces if piece.kind == "name"]
    arguments = [json.loads(piece.text) for piece in pieces if piece.kind == "arguments"]
    return (_NAME, _ARGUMENTS) in zip(names, arguments, strict=True)


def _describes(prompt: str, format: ToolFormat) -> bool:
    if any(sign in prompt for sign in format.signs):
        return True
    return bool(format.opener) and not format.bare and _shows(prompt, format, name="")


def _shows(text: str, format: ToolFormat, name: str) -> bool:
    """Returns whether a text has a format's start of a call to this name, or to any name."""
    start = format.opener + format.first + format.call.partition("ARGUMENTS")[0]
    if format.arguments and not format.joiners:  # Nothing else would mark the name's end.
        start += format.arguments.opening
    start = start.replace("INDEX", "0")
    before, _, after = (re.escape(re.sub(r'[\s"]', "", each)) for each in start.partition("NAME"))
    call_id = rf"(?:{re.escape(CALL_ID)}\w+)?"
    pattern = before + (name or r"\{?[^,{]{1,40}?") + call_id + after
    return bool(re.search(pattern, re.sub(r"""[\s"']""", "", text)))
