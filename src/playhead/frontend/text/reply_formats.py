"""How the families of models write their reasoning and their calls of tools: a row for each."""

from dataclasses import replace

from playhead.frontend.text.reply_syntax import (
    BODY,
    NEXT_MESSAGE,
    Channels,
    Literals,
    Tags,
    Thinking,
    ToolFormat,
)
from playhead.frontend.text.tool_calls import CALL_ID

# Arguments as JSON.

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
# For a tokenizer in which Hermes's tags are special tokens, which no message's text can hold.
_OTHER_TAGS = replace(
    HERMES_LIST,
    name="described",
    opener="<function_call>",
    closer="]</function_call>",
    after=("]", "```", "</function_call>"),
)
# What a model whose template has no tools is asked to write: the first that is plain text.
DESCRIBED_FORMATS = (replace(HERMES_LIST, name="described"), _OTHER_TAGS)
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
_BEGIN_ALL, _END_ALL, _BEGIN, _END, _SEPARATE = (
    f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")
    for words in ("calls begin", "calls end", "call begin", "call end", "sep")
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
KIMI_K2 = ToolFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    "",
    before=("<|tool_call_begin|>", "functions."),
    after=("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    again=("<|tool_call_begin|>",),
    closer="<|tool_calls_section_end|>",
    joiners=("<|tool_call_argument_begin|>",),
)

# Arguments between tags.

QWEN3_CODER = ToolFormat(
    "qwen3_coder",
    "<tool_call>",
    "\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
    "\n<tool_call>",
    before=("<function=",),
    after=("</function>", "</tool_call>"),
    joiners=(">",),
    arguments=Tags(
        "<parameter=KEY>VALUE</parameter>\n", ("</function>", "</tool_call>"), padding="\n"
    ),
)
GLM_47 = ToolFormat(
    "glm47",
    "<tool_call>",
    "NAMEARGUMENTS</tool_call>",
    "<tool_call>",
    after=("</tool_call>",),
    arguments=Tags("<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", ("</tool_call>",)),
)
GLM_45 = replace(
    GLM_47,
    name="glm45",
    call="NAME\nARGUMENTS</tool_call>",
    separator="\n<tool_call>",
    arguments=Tags("<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n", ("</tool_call>",)),
)


def _invoking(name: str, block: str, prefix: str = "", is_typed: bool = False) -> ToolFormat:
    """Makes the row for a `block` of `invoke` tags that hold `parameter` tags, all prefixed."""
    invoke, end = f'<{prefix}invoke name="', f"</{prefix}invoke>"
    argument = f'<{prefix}parameter name="KEY"%s>VALUE</{prefix}parameter>\n'
    tags = Tags(argument % "", (end,))
    if is_typed:
        tags = Tags(argument % ' string="false"', (end,), argument % ' string="true"')
    return ToolFormat(
        name,
        f"<{block}>",
        f'{invoke}NAME">\nARGUMENTS{end}\n',
        "",
        before=(invoke,),
        after=(end, f"</{block}>"),
        again=(invoke, f"<{block}>"),
        first="\n",
        closer=f"</{block}>",
        joiners=('">',),
        arguments=tags,
    )


_DSML = "\uff5cDSML\uff5c"
MINIMAX_M2 = _invoking("minimax-m2", "minimax:tool_call")
DEEPSEEK_32 = _invoking("deepseekv32", f"{_DSML}function_calls", _DSML, is_typed=True)
DEEPSEEK_4 = _invoking("deepseekv4", f"{_DSML}tool_calls", _DSML, is_typed=True)

# Arguments as literals.

_GEMMA_THINKING = Thinking("<|channel>thought\n", "<channel|>")
GEMMA_4 = ToolFormat(
    "gemma4",
    "<|tool_call>",
    "call:NAMEARGUMENTS<tool_call|>",
    "<|tool_call>",
    before=("call:",),
    after=("<tool_call|>",),
    arguments=Literals("{", ":", ",", "}", raw_quote='<|"|>', nests=True, sorts_keys=True),
    thinking=_GEMMA_THINKING,
)
PYTHONIC = ToolFormat(
    "pythonic",
    "<|python_start|>",
    "NAMEARGUMENTS",
    ", ",
    before=("[",),
    after=("]", "<|python_end|>"),
    again=(",",),
    first="[",
    closer="]",
    bare=True,
    arguments=Literals("(", "=", ", ", ")"),
)
LFM2 = replace(
    PYTHONIC,
    name="lfm2",
    opener="<|tool_call_start|>",
    after=("]", "<|tool_call_end|>"),
    closer="]<|tool_call_end|>",
    bare=False,
    signs=("<|tool_list_start|>", "List of tools: ["),
)

# Replies in channels.


def _in_channels(channels: Channels) -> Thinking:
    return Thinking(channels.thought + BODY, channels.end, channels)


_HARMONY_THINKING = _in_channels(
    Channels(
        thought="<|channel|>analysis",
        preamble="<|channel|>commentary",
        answers=("<|channel|>final", "<|channel|>final <|constrain|>json"),
        end="<|end|>",
        last_ends=("<|call|>", "<|return|>"),
    )
)
HARMONY = ToolFormat(
    "gpt-oss",
    "",
    "ARGUMENTS",
    None,
    before=("functions.",),
    thinking=_HARMONY_THINKING,
    # As the models write it, and as their template does.
    headers=(
        "<|channel|>commentary to=functions.NAME <|constrain|>json",
        " to=functions.NAME<|channel|>commentary json",
    ),
)
_MUSE_THINKING = _in_channels(
    Channels(" to=self", " to=commentary", (" to=user",), "<|eom|>", ("<|eot|>",))
)
MUSE = replace(
    _invoking("muse", "atem:function_calls", "atem:"),
    call='\n<atem:invoke name="NAME">\nARGUMENTS</atem:invoke>\n</atem:function_calls>',
    separator=f"<|eom|>{NEXT_MESSAGE}",
    first="",
    closer="",
    thinking=_MUSE_THINKING,
    headers=(" to=NAME",),
)

# Where several can read a template's call and none fits it better, the earliest is chosen.
EVERY_FORMAT = (
    *(HERMES, HERMES_LIST, QWEN3_CODER, GLM_47, GLM_45, MISTRAL, MISTRAL_11),
    *(DEEPSEEK_3, DEEPSEEK_31, DEEPSEEK_32, DEEPSEEK_4, KIMI_K2, MINIMAX_M2),
    *(GEMMA_4, LFM2, HARMONY, MUSE, LLAMA3, PYTHONIC),
)

# By the names that SGLang and vLLM give them.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25", "qwen3_json", "granite4"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN3_CODER),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), LLAMA3),
    **dict.fromkeys(("pythonic", "llama4_pythonic"), PYTHONIC),
    "mistral": MISTRAL,
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), DEEPSEEK_3),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), DEEPSEEK_31),
    **dict.fromkeys(("deepseekv32", "deepseek_v32"), DEEPSEEK_32),
    **dict.fromkeys(("deepseekv4", "deepseek_v4"), DEEPSEEK_4),
    **dict.fromkeys(("glm", "glm45"), GLM_45),
    "glm47": GLM_47,
    **dict.fromkeys(("gpt-oss", "openai"), HARMONY),
    "gemma4": GEMMA_4,
    **dict.fromkeys(("minimax-m2", "minimax_m2"), MINIMAX_M2),
    "kimi_k2": KIMI_K2,
    "lfm2": LFM2,
    **dict.fromkeys(("muse", "muse_glimmer"), MUSE),
    "described": DESCRIBED_FORMATS[0],
}
_THINK_TAGS = Thinking("<think>", "</think>")
_WITH_THINK_TAGS = (
    *("qwen3", "qwen3-thinking", "glm45", "glm47", "kimi_k2", "minimax", "minimax_m2"),
    *("deepseek-r1", "deepseek_r1", "deepseek-v3", "deepseek_v3", "deepseek-v4", "deepseek_v4"),
    *("nemotron_3", "nemotron_v3"),
)
# `auto` takes the first whose opener the template holds.
THINKING = {
    **dict.fromkeys(("gpt-oss", "openai_gptoss"), _HARMONY_THINKING),
    **dict.fromkeys(("muse", "muse_glimmer"), _MUSE_THINKING),
    "gemma4": _GEMMA_THINKING,
    **dict.fromkeys(_WITH_THINK_TAGS, _THINK_TAGS),
    **dict.fromkeys(
        ("minimax-append-think", "minimax_m2_append_think"),
        replace(_THINK_TAGS, stays_in_content=True),
    ),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "kimi": Thinking("\u25c1think\u25b7", "\u25c1/think\u25b7"),
}
