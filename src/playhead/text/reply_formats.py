"""How the families of models write their reasoning and their calls of tools."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from playhead.text.template import ChatTemplate


class Thinking(NamedTuple):
    opener: str
    closer: str


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opener, first, call, separator, call, closer.

    A reader is more forgiving. It takes whichever of `before` and `after` are there, in their
    order, and looks for another call only after one of `again`, or a new opener.
    """

    name: str
    opener: str
    call: str  # With NAME and ARGUMENTS in their places.
    separator: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    again: tuple[str, ...] = ()
    first: str = ""
    closer: str = ""
    joiners: tuple[str, ...] = ()  # If a call may be a bare name and then its arguments: between.
    bare: bool = False  # The opener may be left out, so calls can only start a reply.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, *self.before, *self.after, *self.joiners)


CALL_ID = "[CALL_ID]"  # One of Mistral's joiners, which an id follows.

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
    after=("</tool_call>",),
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

# By the names that SGLang and vLLM give them.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3_json"), HERMES),
    **dict.fromkeys(("llama3", "llama3_json"), LLAMA3),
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


def choose_tool_format(name: str | None, template: ChatTemplate) -> ToolFormat | None:
    """Without a name, it is the one in which the chat template writes earlier calls."""
    found = TOOL_FORMATS.get(name or "") or _found_in(template.for_tools)
    return MISTRAL_11 if found is MISTRAL and "[ARGS]" in template.for_tools else found


def choose_thinking(name: str | None, template: str) -> Thinking | None:
    if name == "auto":
        return next((each for each in THINKING.values() if each.opener in template), None)
    return THINKING.get(name or "")


def _found_in(template: str) -> ToolFormat | None:
    if MISTRAL.opener in template:
        return MISTRAL
    if _BEGIN in template:
        return DEEPSEEK_3 if "```json" in template else DEEPSEEK_31
    if HERMES.opener in template:  # Some write XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None
