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
JSON_CALL = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}'
NAME, TOJSON = "{{ call.name }}", "{{ call.arguments | tojson }}"
TEMPLATE = """{% if tools %}{{ tools | tojson }}INSTRUCTION{% endif %}
{% for message in messages %}{{ message.role }}:{{ message.content }}{{ message.tool_call_id }}
{%- for call in message.tool_calls | map(attribute="function") %}WRITTEN{% endfor %}.{% endfor %}
{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"""


def template(written, instruction=""):
    """A chat template that writes each call so, and ends its list of tools with the instruction."""
    return TEMPLATE.replace("WRITTEN", written).replace("INSTRUCTION", instruction)


XML_CALL = (
    f"<tool_call>\n<function={NAME}>\n{{% for key, value in call.arguments | items %}}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
# By parser: how its chat template writes a call, then the text for CALLS.
WRITTEN = {
    "hermes": (
        f"<tool_call>\n{JSON_CALL}\n</tool_call>",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n</tool_call>\n'
        '<tool_call>\n{"arguments": {}, "name": "get"}\n</tool_call>',
    ),
    "hermes list": (
        f"<tool_call>[{JSON_CALL}]</tool_call>",
        f'<tool_call>[\n{{"name": "get_weather", "arguments": {ARGUMENTS}}},\n'
        '{"name": "get", "arguments": {}}\n]</tool_call>',
    ),
    "qwen3_coder": (
        XML_CALL,
        '<tool_call>\n<function=get_weather>\n<parameter=city>\na "}</tool_call>`\\\n</parameter>\n'
        '<parameter=days>\n[1, {"n": null}]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=get>\n</function>\n</tool_call>",
    ),
    "llama3": (
        JSON_CALL.replace('"arguments"', '"parameters"'),
        f'<|python_tag|>{{"type": "function", "name": "get_weather", "parameters": {ARGUMENTS}}}; '
        '{"name": "get", "parameters": {}}',
    ),
    "mistral": (
        f"[TOOL_CALLS] [{JSON_CALL}]",
        f'[TOOL_CALLS] [{{"name": "get_weather", "arguments": {ARGUMENTS}, "id": "a1b2c3d4e"}}, '
        '{"name": "get"}]',
    ),
    "mistral 11": (
        f"[TOOL_CALLS]{NAME}[ARGS]{TOJSON}",
        f"[TOOL_CALLS]get_weather[ARGS]{ARGUMENTS}[TOOL_CALLS]get[CALL_ID]a1b2c3d4e[ARGS]{{}}",
    ),
    "deepseekv3": (
        f"{ALL}{CALL}function{SEP}{NAME}\n```json\n{TOJSON}\n```{END}{DONE}",
        f"{ALL}{CALL}function{SEP}get_weather\n```json\n{ARGUMENTS}\n```{END}\n"
        f"{CALL}function{SEP}get\n```json\n{{}}\n```{END}{DONE}",
    ),
    "deepseekv31": (
        f"{ALL}{CALL}{NAME}{SEP}{TOJSON}{END}{DONE}",
        f"{ALL}{CALL}get_weather{SEP}{ARGUMENTS}{END}{CALL}get{SEP}{{}}{END}{DONE}",
    ),
}
