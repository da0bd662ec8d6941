"""Chat templates with the constructs that published ones use, and conversations of every shape."""
# ruff: noqa: E501

import json

SPECIAL = ["<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"]
SPECIAL += ["[INST]", "[/INST]", "[CALLS]"]
USER, BOT, RESULT = (f"<\uff5c{name}\uff5c>" for name in ("User", "Bot", "result▁end"))
PLAIN = ["<think>", "</think>", "<tool_call>", "<tool_response>", USER, BOT, RESULT]

# Takes strings only, and writes any role and no calls.
STRINGS = """{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# Reads parts and their extra keys, drops earlier reasoning, and writes keys between brackets.
PARTS = """{% macro text(content) %}
  {% if content is string %}{{ content | trim }}{% elif content is iterable %}
    {% for part in content if part.type == 'text' %}{{ part.text | trim }}{{ part.into }}{% endfor %}
  {% endif %}
{% endmacro %}
{% set closer = '</think>' %}
{% set ns = namespace(query=-1) %}
{% for m in messages if m.role == 'user' and not text(m.content).startswith('<tool_response>') %}
  {% set ns.query = loop.index0 %}
{% endfor %}
{{ bos_token }}{{ note }}
{% for tool in tools or [] %}
  {% for key, value in tool.function | items %}{{ '<' ~ key ~ '>' ~ value ~ '</' ~ key ~ '>' }}{% endfor %}
{% endfor %}
{% for m in messages %}
  {% set content = text(m.content) | replace('/quiet', '') %}
  {% if m.role == 'assistant' and closer in content %}
    {% set content = content.split(closer)[-1].lstrip() %}
  {% endif %}
<|im_start|>{{ m.role }}{{ m.name }}
  {% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{ content }}{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

# Builds its tokens from pieces, and prints whatever content it is given.
BUILT = """{% if tools %}{{ '<|%s|>' % 'tool' }}{{ tools | tojson(indent=1) }}{% endif %}
{% for m in messages %}{{ '<|' + m.role + '|>' }}{{ m.content }}{% for call in m.tool_calls %}
{{ '[CALLS]{}({})'.format(call.function.name, call.function.arguments) }}{% endfor %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}<|{{ 'assistant' }}|>{% endif %}"""

# Has the system text only in a last user's turn, and either a message's calls or its text.
EITHER = """{{ bos_token }}{% if tools %}{{ tools | tojson(ensure_ascii=True) }}{% endif %}
{% for m in messages %}
  {% if m.role == 'user' %}
    {% set first = messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' %}
    {{- ('[INST] ' + first + m.content + ' [/INST]') | trim }}
  {%- elif 'tool_calls' in m %}[CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>
  {% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}
{% endfor %}"""

# Keeps the last system text, wants null beside calls and their arguments as text.
UNMARKED = f"""{{% set ns = namespace(system='') %}}
{{% for m in messages if m.role == 'system' %}}{{% set ns.system = m.content %}}{{% endfor %}}
{{{{ bos_token + ns.system }}}}{{{{ tools or '' }}}}
{{% for m in messages %}}
  {{% if m.role == 'user' %}}{{{{ '{USER}' + m.content }}}}
  {{% elif m.role == 'tool' %}}{{{{ m.content + '{RESULT}' }}}}
  {{% elif m.role == 'assistant' and m['content'] is none %}}{BOT}
    {{% for call in m.tool_calls %}}{{{{ call.function.name + call.function.arguments }}}}{{% endfor %}}
  {{% elif m.role == 'assistant' %}}{{{{ '{BOT}' + m.content + eos_token }}}}{{% endif %}}
{{% endfor %}}{{% if add_generation_prompt %}}{BOT}<think>{{% endif %}}"""

TEMPLATES = {
    "strings": STRINGS,
    "parts": PARTS,
    "built": BUILT,
    "either": EITHER,
    "unmarked": UNMARKED,
}
ORDINARY = ["", " ", "\n", "a", "u", "user", "| ", "<", "end", "é 世", "it's", "{{ 1 }}", "[", "s"]


def random_chat(chance, words=ORDINARY):
    """Gives messages, the other arguments of a chat, and a word that is in each piece alone."""
    clues = []

    def text(clue=True):
        around = ["".join(chance.choices(words, k=chance.randint(0, 2))) for _ in range(2)]
        if not clue or chance.random() < 0.15:
            return around[0]
        clues.append(f"clue{len(clues)}x")
        return clues[-1].join(around)

    def content():
        if chance.random() < 0.7:
            return text()
        extra = {"into": text(False)} if chance.random() < 0.3 else {}
        return [{"type": "text", "text": text(), **extra} for _ in range(chance.randint(0, 3))]

    def call():
        function = {"name": "f" + text(), "arguments": {text(False): text()}}
        return {"id": "a", "type": "function", "function": function}

    messages = []
    for _ in range(chance.randint(1, 4)):
        role = chance.choice(["user", "user", "assistant", "assistant", "system", "tool"])
        message = {"role": role, "content": None if chance.random() < 0.05 else content()}
        if chance.random() < 0.1:
            message["name"] = text(False)
        if role == "assistant" and chance.random() < 0.2:
            message[chance.choice(["reasoning", "reasoning_content"])] = text(False)
        if role == "assistant" and chance.random() < 0.2:
            message["tool_calls"] = [call() for _ in range(chance.randint(0, 2))]
        messages.append(message)
        if role == "assistant" and chance.random() < 0.2:
            messages.append({"role": role, "content": chance.choice([None, ""])})
            messages[-1]["tool_calls"] = [call()]
    options = {"add_generation_prompt": chance.random() < 0.7}
    if chance.random() < 0.2 and "tool_calls" not in messages[-1]:
        options = {"add_generation_prompt": False, "continue_final_message": True}
    if chance.random() < 0.2:
        function = {"name": "f" + text(), "description": text(False), "x" + text(False): "a"}
        options["tools"] = [{"type": "function", "function": function}]
    return messages, options, clues


def as_sent(messages):
    """The API has a call's arguments as text."""

    def sent(call):
        arguments = json.dumps(call["function"]["arguments"])
        return {**call, "function": {**call["function"], "arguments": arguments}}

    return [
        {**m, "tool_calls": [*map(sent, m["tool_calls"])]} if "tool_calls" in m else m
        for m in messages
    ]
