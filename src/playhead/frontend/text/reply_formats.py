"""How the families of models write their reasoning and their calls of tools."""

import json
import re
from dataclasses import replace
from typing import NamedTuple

from playhead.errors import RequestError
from playhead.frontend.text.template import Chat, ChatTemplate, Message
from playhead.frontend.text.tool_calls import CALL_ID, ToolFormat, find_calls


class Thinking(NamedTuple):
    """The tags around a model's reasoning."""

    opener: str
    closer: str


_BEGIN_ALL, _END_ALL, _BEGIN, _END, _SEPARATE = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'

HERMES = ToolFormat(
    "hermes",
    "<tool_call>",
    f"\n{_JSON_CALL}\n</tool_call>",
    "\n<tool_call>",
    before=("```json", "```", "["),
    after=("]", "```", "</tool_call>"),
    again=(",",),
)
HERMES_LIST = replace(HERMES, call=_JSON_CALL, separator=", ", first="[", closer="]</tool_call>")
QWEN3_CODER = ToolFormat(
    "qwen3_coder",
    "<tool_call>",
    "\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    "\n<tool_call>",
    before=("<function=",),
    after=("</function>", "</tool_call>"),
    xml=True,
)
LLAMA3 = ToolFormat(
    "llama3",
    "<|python_tag|>",
    '{"name": "NAME", "parameters": ARGUMENTS}',
    "; ",
    again=(";",),
    bare=True,
)
MISTRAL = ToolFormat(
    "mistral",
    "[TOOL_CALLS]",
    _JSON_CALL,
    ", ",
    before=("[",),
    after=("]",),
    again=(",",),
    first="[",
    closer="]",
    joiners=(CALL_ID, "[ARGS]"),
)
MISTRAL_11 = replace(
    MISTRAL, call="NAME[ARGS]ARGUMENTS", separator="[TOOL_CALLS]", first="", closer=""
)
DEEPSEEK_3 = ToolFormat(
    "deepseekv3",
    _BEGIN_ALL,
    f"{_BEGIN}function{_SEPARATE}NAME\n```json\nARGUMENTS\n```{_END}",
    "\n",
    before=(_BEGIN, f"function{_SEPARATE}"),
    after=("```", _END, _END_ALL),
    again=(_BEGIN,),
    closer=_END_ALL,
    joiners=(_SEPARATE, "```json"),
)
DEEPSEEK_31 = replace(
    DEEPSEEK_3,
    name="deepseekv31",
    call=f"{_BEGIN}NAME{_SEPARATE}ARGUMENTS{_END}",
    separator="",
    before=(_BEGIN,),
)

_EVERY_FORMAT = (
    *(HERMES, HERMES_LIST, QWEN3_CODER, MISTRAL, MISTRAL_11),
    *(DEEPSEEK_3, DEEPSEEK_31, LLAMA3),
)
# By the names that SGLang and vLLM give them.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3_json"), HERMES),
    **dict.fromkeys(("llama3", "llama3_json"), LLAMA3),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN3_CODER),
    "mistral": MISTRAL,
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), DEEPSEEK_3),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), DEEPSEEK_31),
}
_WITH_THINK_TAGS = (
    *("qwen3", "qwen3-thinking", "glm45", "glm47"),
    *("deepseek-r1", "deepseek_r1", "deepseek-v3", "deepseek_v3"),
)
THINKING = {
    **dict.fromkeys(_WITH_THINK_TAGS, Thinking("<think>", "</think>")),
    "mistral": Thinking("[THINK]", "[/THINK]"),
}

# A conversation from which a template's way of writing calls is learnt.
_NAME, _ARGUMENTS = "look_up_tide", {"port": "Brest"}
_QUESTION = {"role": "user", "content": "When is high water?"}
_CALL = {
    "id": "c12345678",
    "type": "function",
    "function": {"name": _NAME, "arguments": json.dumps(_ARGUMENTS)},
}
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


def choose_tool_format(name: str | None, template: ChatTemplate) -> ToolFormat | None:
    """Returns the named format in the template's own variant, or with no name, the template's."""
    named, found = TOOL_FORMATS.get(name or ""), _format_of(template)
    if named and found and found.name == named.name:
        return found
    return named or found


def choose_thinking(name: str | None, template: str) -> Thinking | None:
    """Returns the named reasoning tags, or for "auto", those that the template holds."""
    if name == "auto":
        return next((each for each in THINKING.values() if each.opener in template), None)
    return THINKING.get(name or "")


def _format_of(template: ChatTemplate) -> ToolFormat | None:
    """Returns the format in which a template writes a call, or else the one that it describes."""
    prompt = _render(template, _QUESTION)
    answered = _render(template, _QUESTION, {"role": "assistant", "tool_calls": [_CALL]})
    if _ARGUMENTS["port"] not in answered:
        marked = (format for format in _EVERY_FORMAT if not format.bare)
        return next((format for format in marked if _shows(prompt, format, name="")), None)
    # Some templates print the arguments as Python does.
    prompt, answered = prompt.replace("'", '"'), answered.replace("'", '"')
    pairs = enumerate(zip(prompt, answered, strict=False))
    first_difference = next((i for i, (a, b) in pairs if a != b), len(prompt))
    answer = answered[first_difference:]
    readable = [
        format
        for format in _EVERY_FORMAT
        for name, arguments in find_calls(answer if format.bare else answered, format, {_NAME: {}})
        if (name, json.loads(arguments)) == (_NAME, _ARGUMENTS)
    ]
    # A family's variants can read each other's calls.
    return max(readable, key=lambda format: _shows(answered, format, _NAME), default=None)


def _render(template: ChatTemplate, *messages: Message) -> str:
    """Returns the text of a conversation with the tool, or "" if the template refuses it."""
    asks = messages[-1]["role"] == "user"
    try:
        return template.render(Chat(messages, asks, tools=[_TOOL], tool_choice="required"))
    except RequestError:
        return ""


def _shows(text: str, format: ToolFormat, name: str) -> bool:
    """Returns whether a text has a format's start of a call to this name, or to any name."""
    start = format.opener + format.first + format.call.partition("ARGUMENTS")[0]
    before, _, after = (re.escape(re.sub(r'[\s"]', "", each)) for each in start.partition("NAME"))
    call_id = rf"(?:{re.escape(CALL_ID)}\w+)?"
    pattern = before + (name or r"[^,{]{1,40}?") + call_id + after
    return bool(re.search(pattern, re.sub(r"""[\s"']""", "", text)))
