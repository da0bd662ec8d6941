"""A request to Responses or Messages with any one value replaced gets a reply or a 4xx."""

import json
import random

import pytest

from tests.support.apis import MESSAGES, RESPONSES

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA}
TEXT = {"type": "text", "text": "a"}
CHAT_CALL = {"id": "b", "function": {"name": "f", "arguments": "{}"}}
BODIES = {
    RESPONSES: {
        "instructions": "a",
        "input": [
            {"type": "message", "role": "user", "content": [{**TEXT, "type": "input_text"}]},
            {"type": "reasoning", "summary": [TEXT], "encrypted_content": "playhead:YQ=="},
            {"role": "assistant", "content": "a", "name": "n", "tool_calls": [CHAT_CALL]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
            {"type": "function_call_output", "call_id": "a", "output": [TEXT], "id": "i"},
        ],
        "tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [FUNCTION]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []},
        "text": {"format": {"type": "text"}},
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {
                "role": "user",
                "content": [{"type": "document", "source": {"type": "content", "content": [TEXT]}}],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "", "signature": "playhead:YQ=="},
                    {"type": "tool_use", "id": "a", "name": "f", "input": {"a": "b"}},
                ],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}]},
            {"role": "assistant", "content": [TEXT]},
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "context_management": {"edits": [{"type": "clear_thinking", "keep": "all"}]},
    },
}
VALUES = [None, True, 1, "", "x", "\ud800", [], [1], [[]], [{}], {}, {"type": []}, {"type": "text"}]


def places(value, path=()):
    keys = range(len(value)) if isinstance(value, list) else value
    for key in keys if isinstance(value, list | dict) else ():
        yield (*path, key)
        yield from places(value[key], (*path, key))


@pytest.mark.parametrize("route", BODIES)
def test_no_damaged_body_gets_a_5xx(server, route, rounds):
    def post(body):
        content = json.dumps({**body, "max_tokens": 0, "ignore_eos": True})
        return server.http.post(
            route, content=content, headers={"content-type": "application/json"}
        )

    assert post(BODIES[route]).status_code == 200
    damages = [(place, value) for place in places(BODIES[route]) for value in VALUES]
    for (*path, key), value in random.Random(0).sample(damages, min(rounds // 2, len(damages))):
        inner = body = json.loads(json.dumps(BODIES[route]))
        for step in path:
            inner = inner[step]
        inner[key] = value
        response = post(body)
        assert response.status_code < 500, (path, key, value)
        if route == RESPONSES and response.is_success:
            listed = server.http.get(f"{route}/{response.json()['id']}/input_items")
            assert listed.status_code == 200, (path, key, value)
