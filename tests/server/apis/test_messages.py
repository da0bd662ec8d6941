"""`/v1/messages`, through Anthropic's client."""

import json

import anthropic
import jsonschema
import pytest
from anthropic import types

from playhead.errors import EngineError
from playhead.frontend.frontend import Frontend
from playhead.server.apis.blocks import BlockReader
from tests.support.apis import CALL, MESSAGES, checked, named_events, script, serving_an_agent
from tests.support.engines import assert_nothing_held
from tests.support.tools import TOOLS, WEATHER

TOOL = {"name": "get_weather", "input_schema": WEATHER}
ASK = {"role": "user", "content": "the weather?"}
CACHED = {"cache_control": {"type": "ephemeral"}}


def client_of(server, key="key"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def agent(tiny, tmp_path_factory):
    with serving_an_agent(tiny, tmp_path_factory.mktemp("messages"), api_key="key") as server:
        server.anthropic = client_of(server)
        yield server
        assert_nothing_held(server.engine)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def prompt_tokens(usage):
    return usage["input_tokens"] + usage["cache_read_input_tokens"]


def send(server, **fields):
    """A whole message, once the client has been seen to build the same from a stream."""

    def essence(message):
        content = [
            {key: value for key, value in block.items() if key != "id" and value is not None}
            for block in message["content"]
        ]
        usage = prompt_tokens(message["usage"]), message["usage"]["output_tokens"]
        return content, message["stop_reason"], message["stop_sequence"], usage

    fields = {"model": "tiny", "messages": [ASK], "max_tokens": 200, "seed": 1, **fields}
    whole = checked(types.Message, server.post(MESSAGES, **fields).json())
    events = named_events(server, MESSAGES, **fields)
    kinds = [checked(types.RawMessageStreamEvent, each)["type"] for each in events]
    blocks = ["content_block_start", "content_block_stop"] * len(whole["content"])
    outline = ["message_start", *blocks, "message_delta", "message_stop"]
    assert [kind for kind in kinds if kind != "content_block_delta"] == outline
    required = {name: fields.pop(name) for name in ("model", "messages", "max_tokens")}
    with server.anthropic.messages.stream(**required, extra_body=fields) as stream:
        assert essence(stream.get_final_message().model_dump()) == essence(whole)
    return whole


def assert_same_prompt(server, monkeypatch, chat, **fields):
    """Checks that a request runs the ids of a chat, counts them, and gives its greedy text."""
    prompts, submit = [], Frontend.submit

    async def noting(*arguments, **options):
        stream = await submit(*arguments, **options)
        prompts.append(stream.job.prompts[0])
        return stream

    monkeypatch.setattr(Frontend, "submit", noting)
    greedy = {"temperature": 0, "max_tokens": 12}
    message = server.post(f"{MESSAGES}?beta=true", **fields, **greedy).json()
    [choice] = server.post("/v1/chat/completions", **chat, **greedy).json()["choices"]
    ours, expected = map(server.engine.core.served_model.tokenizer.pipeline.decode, prompts)
    assert (ours, prompts[0]) == (expected, prompts[1])
    assert message["content"] == [text(choice["message"]["content"])]
    counted = checked(
        types.MessageTokensCount, server.post(f"{MESSAGES}/count_tokens", **fields).json()
    )
    assert counted["input_tokens"] == prompt_tokens(message["usage"]) == len(prompts[0])


def test_thinking_text_and_calls_are_blocks(agent, monkeypatch):
    script(monkeypatch, f"<think>hm</think>\nWait.{CALL}\n{CALL}")
    message = send(agent, tools=[TOOL])
    thought, words, *calls = message["content"]
    assert (thought["thinking"], words, message["stop_reason"]) == ("hm", text("Wait."), "tool_use")
    assert [call["input"] for call in calls] == 2 * [{"city": "東京", "days": 2}]
    assert calls[0]["id"] != calls[1]["id"]
    hidden = send(agent, thinking={"type": "adaptive", "display": "omitted"})["content"][0]
    assert hidden == {**thought, "thinking": ""}


def test_what_a_coding_agent_sends_is_the_same_chat(agent, monkeypatch):
    with monkeypatch.context() as patch:
        script(patch, f"<think>hm</think>Wait.{CALL}\n{CALL}")
        first = send(agent, tools=[TOOL], thinking={"type": "adaptive", "display": "omitted"})
    ids = [block["id"] for block in first["content"][2:]]
    results = [
        {"type": "tool_result", "tool_use_id": ids[0], "content": [text("rain")], **CACHED},
        {"type": "tool_result", "tool_use_id": ids[1], "content": "late", "is_error": True},
    ]
    function = {"name": "get_weather", "arguments": '{"city": "東京", "days": 2}'}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    messages = [
        {"role": "system", "content": "One.\nTwo."},
        ASK,
        {"role": "assistant", "reasoning_content": "hm", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": "rain"},
        {"role": "tool", "tool_call_id": ids[1], "content": "Error:\nlate"},
        {"role": "user", "content": "And?\nTitle: Tides\nHigh at six."},
        {"role": "system", "content": "Hurry."},
    ]
    source = {"type": "text", "media_type": "text/plain", "data": "High at six."}
    assert_same_prompt(
        agent,
        monkeypatch,
        {"messages": messages, "tools": TOOLS[:1], "reasoning_effort": "high"},
        system=[
            text("x-anthropic-billing-header: cc_version=2.1; cch=a5145;"),
            text("One."),
            text("Two.", **CACHED),
        ],
        messages=[
            ASK,
            {"role": "assistant", "content": first["content"]},
            {"role": "user", "content": [*results, text("And?")]},
            {"role": "user", "content": [{"type": "document", "title": "Tides", "source": source}]},
            {"role": "system", "content": "Hurry."},
        ],
        tools=[{**TOOL, **CACHED, "eager_input_streaming": True}],
        thinking={"type": "enabled", "budget_tokens": 31999},
        output_config={"effort": "high"},
        metadata={"user_id": "a"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )


def test_a_last_message_of_the_assistant_is_continued(agent, monkeypatch):
    messages = [ASK, {"role": "assistant", "content": "It is"}]
    chat = {"messages": messages, "continue_final_message": True}
    assert_same_prompt(agent, monkeypatch, chat, messages=messages)


def test_each_end_has_its_reason(agent, monkeypatch):
    def ending(**fields):
        message = send(agent, **fields)
        return message["content"], message["stop_reason"], message["stop_sequence"]

    context = agent.engine.info.longest_request
    with_room = [{"role": "user", "content": "\0" * (context - 40)}]
    full = send(agent, messages=with_room, max_tokens=32000, ignore_eos=True)
    assert full["stop_reason"] == "model_context_window_exceeded"
    assert prompt_tokens(full["usage"]) + full["usage"]["output_tokens"] == context
    assert ending(max_tokens=0) == ([text("")], "max_tokens", None)
    script(monkeypatch, "one, two")
    assert ending() == ([text("one, two")], "end_turn", None)
    assert ending(stop_sequences=["x", ", "]) == ([text("one")], "stop_sequence", ", ")
    assert ending(max_tokens=1)[1] == "max_tokens"


def test_a_format_and_a_forced_call_are_held_to_their_schemas(agent):
    no_thought = {"chat_template_kwargs": {"opening": "<think></think>"}, "max_tokens": 500}
    config = {"format": {"type": "json_schema", "schema": WEATHER}}
    [answer] = send(agent, output_config=config, **no_thought)["content"]
    jsonschema.validate(json.loads(answer["text"]), WEATHER)
    one = {"type": "any", "disable_parallel_tool_use": True}
    for choice in (one, {"type": "tool", "name": "get_weather"}):
        [call] = send(agent, tools=[TOOL], tool_choice=choice, **no_thought)["content"]
        jsonschema.validate(call["input"], WEATHER)


def test_tokens_are_counted_past_the_context(agent):
    def count(length):
        messages = [{"role": "user", "content": "\0" * length}]
        return agent.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count(100_001) == count(1) + 100_000


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


PDF = {"type": "base64", "media_type": "application/pdf", "data": ""}
CLEARING = {"edits": [{"type": "clear_tool_uses_20250919"}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: "),
        ({"tools": [{"type": "web_search_20250305"}]}, "tools[0]: a tool of the type 'web_search"),
        ({"tools": [{"name": "a"}]}, "tools[0].input_schema: "),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "b"}}, "tool_choice: "),
        ({"mcp_servers": [{"url": "a"}]}, "mcp_servers: is not supported"),
        ({"context_management": CLEARING}, "context_management.edits: "),
        ({"stop_sequences": ["a"] * 99}, "stop_sequences: "),
        ({"output_config": {"task_budget": {}}}, "output_config.task_budget: "),
        (with_block({"type": "document", "source": PDF}), "a PDF cannot be read"),
        (with_block({"type": "tool_use"}), "messages[0].content[0]: the type 'tool_use'"),
        (with_block({"type": "image", "source": {**PDF, "media_type": "image/png"}}), "image"),
        (with_block(text("\0" * 9000)), "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(agent, fields, words):
    response = agent.post(MESSAGES, **{"messages": [ASK], "max_tokens": 1, **fields})
    error = checked(types.ErrorResponse, response.json())["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]


def test_every_error_has_this_apis_shape(agent, monkeypatch):
    def fail(self, output):
        raise EngineError("it broke")

    def kind(client, model="tiny", stream=False):
        with pytest.raises(anthropic.APIStatusError) as caught:
            [*client.messages.create(model=model, messages=[ASK], max_tokens=9, stream=stream)]
        return checked(types.ErrorResponse, caught.value.body)["error"]["type"]

    assert kind(client_of(agent, "wrong")) == "authentication_error"
    assert kind(agent.anthropic, "claude") == "not_found_error"
    checked(types.ErrorResponse, agent.http.post(MESSAGES, content="{").json())
    monkeypatch.setattr(BlockReader, "_count", fail)
    assert kind(agent.anthropic) == kind(agent.anthropic, stream=True) == "api_error"
