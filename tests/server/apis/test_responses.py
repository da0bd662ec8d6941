"""`/v1/responses`, through the official client."""

import json

import jsonschema
import openai
import pytest
from openai.types import responses as types

from playhead.errors import EngineError
from playhead.server.apis.blocks import BlockReader
from playhead.server.http.access import Access
from tests.support.apis import CALL, RESPONSES, checked, named_events, script, serving_an_agent
from tests.support.engines import assert_nothing_held
from tests.support.servers import Server
from tests.support.tools import TOOLS, WEATHER

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ASK = {"role": "user", "content": "the weather?"}
GREEDY = {"model": "tiny", "temperature": 0, "max_output_tokens": 12}


@pytest.fixture(scope="module")
def agent(tiny, tmp_path_factory):
    access = Access(api_keys=["key", "other"], share_cache=True)
    folder = tmp_path_factory.mktemp("responses")
    with serving_an_agent(tiny, folder, api_key="key", access=access) as server:
        yield server
        assert_nothing_held(server.engine)


def essence(response):
    output = [{**item, "id": None, "call_id": None} for item in response["output"]]
    usage = {**response["usage"], "input_tokens_details": None}
    return output, usage, response["status"], response["incomplete_details"]


def respond(server, **fields):
    """A whole response, once a stream has been seen to build the same, event by event."""
    fields = {"input": [ASK], "seed": 1, **fields}
    whole = checked(types.Response, server.post(RESPONSES, **fields).json())
    events = named_events(server, RESPONSES, **fields)
    assert [checked(types.ResponseStreamEvent, e)["sequence_number"] for e in events] == [
        *range(len(events))
    ]
    first, second, *middle, last = events
    assert (first["type"], second["type"]) == ("response.created", "response.in_progress")
    assert last["type"] == f"response.{whole['status']}"
    assert essence(last["response"]) == essence(whole)
    for index, item in enumerate(last["response"]["output"]):
        added, *own, done = (each for each in middle if each["output_index"] == index)
        assert (added["item"]["id"], added["item"]["status"]) == (item["id"], "in_progress")
        assert (done["type"], done["item"]) == ("response.output_item.done", item)
        assert {each["item_id"] for each in own} == {item["id"]}
        text = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(each.get("delta", "") for each in own) == text
    assert [each["output_index"] for each in middle] == sorted(e["output_index"] for e in middle)
    return whole


def assert_same_prompt(server, messages, chat_fields=None, **fields):
    """Checks a request against a chat, by the logprobs of the reply, which any change moves."""
    reply = server.post(RESPONSES, **GREEDY, top_logprobs=1, **fields).json()
    chat = server.client.chat.completions.create(
        model="tiny",
        messages=messages,
        temperature=0,
        max_tokens=12,
        logprobs=True,
        top_logprobs=1,
        **(chat_fields or {}),
    )
    [part] = reply["output"][-1]["content"]
    assert reply["usage"]["input_tokens"] == chat.usage.prompt_tokens
    assert part["logprobs"] == chat.choices[0].logprobs.model_dump()["content"]
    assert part["text"] == chat.choices[0].message.content
    return reply


def test_a_reply_is_that_of_the_same_chat(agent):
    system = {"role": "system", "content": "Be brief."}
    assert_same_prompt(agent, [system, ASK], instructions="Be brief.", input="the weather?")
    reply = respond(agent, **GREEDY, top_logprobs=2)
    assert (reply["status"], reply["incomplete_details"], reply["usage"]["output_tokens"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
        12,
    )
    with agent.client.responses.stream(input=[ASK], **GREEDY) as stream:
        assert [*stream][-1].response.output_text == reply["output"][0]["content"][0]["text"]
    counted = agent.client.responses.input_tokens.count(model="tiny", input=[ASK])
    assert counted.input_tokens == reply["usage"]["input_tokens"]


def test_reasoning_text_and_calls_are_items(agent, monkeypatch):
    script(monkeypatch, f"<think>hm</think>\nWait.{CALL}\n{CALL}")
    reply = respond(agent, tools=FUNCTIONS)
    thought, message, *calls = reply["output"]
    assert thought["content"] == [{"type": "reasoning_text", "text": "hm"}]
    assert (message["content"][0]["text"], reply["status"]) == ("Wait.", "completed")
    assert [(call["name"], call["arguments"]) for call in calls] == 2 * [
        ("get_weather", '{"city": "東京", "days": 2}')
    ]
    assert calls[0]["call_id"] != calls[1]["call_id"]
    in_thought = agent.post("/tokenize", prompt="<think>hm</think>", add_special_tokens=False)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == in_thought.json()["count"]
    with agent.client.responses.stream(model="tiny", input=[ASK], tools=FUNCTIONS) as stream:
        assert len(stream.get_final_response().output) == 4


def test_a_call_that_is_cut_short_is_incomplete(agent, monkeypatch):
    script(monkeypatch, CALL)
    whole = agent.post(RESPONSES, input=[ASK], tools=FUNCTIONS).json()["usage"]["output_tokens"]
    fields = {"input": [ASK], "tools": FUNCTIONS, "max_output_tokens": whole - 20}
    [call] = named_events(agent, RESPONSES, **fields)[-1]["response"]["output"]
    assert (call["type"], call["status"]) == ("function_call", "incomplete")


def test_a_conversation_is_the_same_however_it_is_sent_again(agent, monkeypatch):
    with monkeypatch.context() as patch:
        script(patch, f"<think>hm</think>Wait.{CALL}")
        include = ["reasoning.encrypted_content"]
        first = respond(agent, tools=FUNCTIONS, instructions="Gone.", include=include)
    thought, text, call = first["output"]
    function = {"name": call["name"], "arguments": call["arguments"]}
    calls = [{"id": call["call_id"], "type": "function", "function": function}]
    messages = [
        ASK,
        {"role": "assistant", "reasoning_content": "hm", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call["call_id"], "content": "rain"},
    ]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}
    bare = [
        {k: v for k, v in each.items() if k not in ("id", "status")} for each in first["output"]
    ]
    packed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    summed_up = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}
    references = [{"type": "item_reference", "id": thought["id"]}, {"id": text["id"]}]
    in_parts = {**result, "output": [{"type": "input_text", "text": "rain"}]}
    for fields in (
        {"previous_response_id": first["id"], "input": [result]},
        {"input": [ASK, *first["output"], result]},
        {"input": [ASK, *bare, in_parts]},
        {"input": [ASK, packed, {"role": "assistant", "content": "Wait."}, call, result]},
        {"input": [ASK, summed_up, call, text, result]},
        {"input": [ASK, *references, call, result]},
    ):
        assert_same_prompt(agent, messages, {"tools": TOOLS}, tools=FUNCTIONS, **fields)


def test_a_stored_response_is_read_continued_and_deleted_only_with_its_key(agent):
    responses, other = agent.client.responses, Server(agent.url, key="other").client.responses
    first = responses.create(input="one", **GREEDY)
    second = responses.create(input="two", previous_response_id=first.id, **GREEDY)
    unstored = responses.create(input="one", store=False, **GREEDY)
    assert responses.retrieve(first.id) == first
    for fails in (
        lambda: responses.retrieve(unstored.id),
        lambda: other.retrieve(first.id),
        lambda: other.delete(first.id),
        lambda: other.input_items.list(first.id),
        lambda: other.create(input="two", previous_response_id=first.id, **GREEDY),
        lambda: other.create(input=[{"id": first.output[0].id}], **GREEDY),
    ):
        with pytest.raises(openai.NotFoundError, match="is stored"):
            fails()
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)

    texts = ["one", first.output_text, "two", second.output_text, "three"]
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    third = assert_same_prompt(agent, messages, previous_response_id=second.id, input="three")
    listed = responses.input_items.list(third["id"], limit=2, order="asc")
    assert [item.content[0].text for item in listed] == texts
    checked(types.ResponseItemList, agent.http.get(f"{RESPONSES}/{third['id']}/input_items").json())


def test_a_format_and_a_forced_call_are_held_to_their_schemas(agent):
    no_thought = {"chat_template_kwargs": {"opening": "<think></think>"}}
    format = {"type": "json_schema", "name": "w", "schema": WEATHER, "strict": True}
    reply = respond(agent, text={"format": format}, **no_thought)
    assert reply["text"]["format"] == format
    jsonschema.validate(json.loads(reply["output"][0]["content"][0]["text"]), WEATHER)

    space = {"type": "namespace", "name": "sky", "description": "Above.", "tools": FUNCTIONS[:1]}
    forced = {"tool_choice": "required", "parallel_tool_calls": False, **no_thought}
    [call] = respond(agent, tools=[space], **forced)["output"]
    assert (call["namespace"], call["name"]) == ("sky", "get_weather")
    jsonschema.validate(json.loads(call["arguments"]), WEATHER)
    choice = {"type": "function", "name": "get"}
    [call] = respond(agent, tools=FUNCTIONS, tool_choice=choice, **no_thought)["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("get", {})


def test_a_long_conversation_is_cut_only_when_asked(agent):
    turns = [{"role": ("user", "assistant")[i % 2], "content": "word " * 50} for i in range(41)]
    refused = agent.post(RESPONSES, input=turns, **GREEDY).json()["error"]
    assert (refused["code"], refused["param"]) == ("context_length_exceeded", "input")
    whole = agent.post(f"{RESPONSES}/input_tokens", input=turns).json()["input_tokens"]
    usage = respond(agent, input=turns, truncation="auto", **GREEDY)["usage"]
    cut = usage["input_tokens_details"]
    assert usage["input_tokens"] + cut["truncated_tokens"] == whole
    kept = turns[cut["truncated_messages"] :]
    assert_same_prompt(agent, kept, input=turns, truncation="auto")


def test_what_a_coding_agent_sends_is_accepted(agent):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    foreign = {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAAA"}
    fields = {
        "instructions": "Code.",
        "input": [message("developer", "Rules."), message("user", "Go."), foreign],
        "tools": [{**FUNCTIONS[0], "strict": False}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"installation": "a"},
        "metadata": {"a": "b"},
        "service_tier": "auto",
        "background": False,
    }
    system = [{"role": "system", "content": text} for text in ("Code.", "Rules.")]
    chat = {"tools": TOOLS[:1], "reasoning_effort": "low"}
    assert_same_prompt(agent, [*system, {"role": "user", "content": "Go."}], chat, **fields)
    assert respond(agent, **fields, **GREEDY)["metadata"] == {"a": "b"}


def with_part(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [FUNCTIONS[0], {"type": "web_search"}]}, "tools[1]", "'web_search'"),
        ({"tools": [{"type": "custom", "name": "patch"}]}, "tools[0]", "'custom'"),
        ({"tools": TOOLS}, "tools[0]", "name beside its type"),
        ({"tools": FUNCTIONS, "tool_choice": {"type": "mcp"}}, "tool_choice", "must be"),
        ({"background": True}, "background", "not supported"),
        ({"conversation": "conv_1"}, "conversation", "not supported"),
        ({"prompt": {"id": "p"}}, "prompt", "not supported"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode", "not supported"),
        ({"include": ["all"]}, "include", "'all'"),
        ({"n": 2}, "n", "must be 1"),
        ({"input": []}, "input", "a message"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "'web_search_call'"),
        ({"input": [ASK, {"type": "function_call", "name": "f"}]}, "input[1]", "call_id"),
        ({"input": [{"role": "judge", "content": "a"}]}, "input", "'judge'"),
        (with_part({"type": "input_file"}), "input[0].content[0]", "'input_file'"),
        (with_part({"type": "input_image", "file_id": "f"}), "input[0].content[0]", "image_url"),
        (with_part({"type": "input_image", "image_url": "data:,"}), "input", "image"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "context length"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"enums": 1}}}},
            "text.format",
            "enum",
        ),
        ({"metadata": {"a": "\ud800"}}, "metadata", "surrogate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(agent, fields, param, words):
    body, headers = json.dumps({"input": "a", **fields}), {"content-type": "application/json"}
    response = agent.http.post(RESPONSES, content=body, headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"]


def test_a_failure_in_a_stream_is_its_last_event(agent, monkeypatch):
    def fail(self, output):
        raise EngineError("it broke")

    monkeypatch.setattr(BlockReader, "_count", fail)
    *_, failed, error = events = named_events(agent, RESPONSES, input="a")
    assert [checked(types.ResponseStreamEvent, e)["sequence_number"] for e in events] == [
        0,
        1,
        2,
        3,
    ]
    assert (failed["response"]["error"]["message"], error["message"]) == ("it broke", "it broke")
    with pytest.raises(openai.APIError, match="it broke"):
        [*agent.client.responses.create(model="tiny", input="a", stream=True)]


def test_a_namespace_cannot_multiply_its_description(agent):
    members = [{"type": "function", "name": f"f{i}"} for i in range(500)]
    space = {"type": "namespace", "name": "n", "description": "x" * 10_000, "tools": members}
    assert agent.post(RESPONSES, input="a", tools=[space]).json()["error"]["param"] == "tools[0]"


def test_a_message_in_the_form_of_a_chats_loses_nothing(agent):
    def count(**fields):
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", **fields}]
        return agent.post(f"{RESPONSES}/input_tokens", input=turns).json()["input_tokens"]

    assert count(refusal="I will not.") == count(content="I will not.") > count()
