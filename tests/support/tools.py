"""Tools, and replies that call them, written out as each family's models write them."""

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "東京"]},
        "days": {"type": "integer", "maximum": 9, "minimum": 1},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "get"}},
]
ARGUMENTS = '{"city": "a \\"}</tool_call>`\\\\", "days": [1, {"n": null}]}'
CALLS = [("get_weather", ARGUMENTS), ("get", "{}")]

ALL, CALL, SEP, END, DONE = (
    f"<\uff5ctool\u2581{name}\uff5c>"
    for name in ("calls\u2581begin", "call\u2581begin", "sep", "call\u2581end", "calls\u2581end")
)
# By parser: a word of its chat template, then the text for CALLS.
WRITTEN = {
    "hermes": (
        "<tool_call>",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"arguments": {}, "name": "get"}\n</tool_call>',
    ),
    "llama3": (
        'ipython "parameters"',
        f'<|python_tag|>{{"type": "function", "name": "get_weather", "parameters": {ARGUMENTS}}}; '
        '{"name": "get", "parameters": {}}',
    ),
    "mistral": (
        "[TOOL_CALLS]",
        f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {ARGUMENTS}, "id": "a1b2c3d4e"}}, '
        '{"name": "get"}]',
    ),
    "mistral 11": (
        "[TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{{}}",
    ),
    "deepseekv3": (
        f"{CALL} ```json",
        f"{ALL}{CALL}function{SEP}get_weather\n```json\n{ARGUMENTS}\n```{END}\n"
        f"{CALL}function{SEP}get\n```json\n{{}}\n```{END}{DONE}",
    ),
    "deepseekv31": (
        CALL,
        f"{ALL}{CALL}get_weather{SEP}{ARGUMENTS}{END}{CALL}get{SEP}{{}}{END}{DONE}",
    ),
}
