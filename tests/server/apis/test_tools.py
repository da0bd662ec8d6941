"""Tool calls and reasoning, through the official client."""

import json
import re
import shutil
from dataclasses import replace

import jsonschema
import openai
import pytest
import transformers
from tokenizers import Tokenizer

from playhead.frontend import job
from playhead.frontend.text.grammar import Grammar, read_grammar
from playhead.frontend.text.lark_text import LarkText
from playhead.frontend.text.reply_grammar import reply_grammar
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.server.apis.chat import Conversation
from tests.support.apis import script
from tests.support.checkpoints import byte_level_tokenizer, save_tokenizer
from tests.support.families import save_family
from tests.support.replies import FAMILIES, THOUGHTS
from tests.support.servers import serving
from tests.support.tools import ALL, CALL, CALLS, DONE, END, SEP, TOOLS, WEATHER, WRITTEN, template

CHAT = "/v1/chat/completions"
ASK = [{"role": "user", "content": "the weather?"}]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", ALL, CALL, SEP, END, DONE]


@pytest.fixture(scope="module", params=WRITTEN)
def family(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tools") / "model")
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([each for each in SPECIAL if each in WRITTEN[request.param][1]])
    tokenizer.add_tokens(["<tool_call>", "</think>", "<think>"])
    save_tokenizer(folder, tokenizer, template(WRITTEN[request.param][0]))
    with serving(folder, reasoning_parser="qwen3") as server:
        server.written, server.folder = WRITTEN[request.param][1], folder
        yield server


hermes_only = pytest.mark.parametrize("family", ["hermes"], indirect=True)


def ask(server, **fields):
    """The choices of a whole reply, once a streamed one has been seen to add up to the same."""

    def essence(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or []]
        thought = getattr(choice.message, "reasoning_content", None)
        assert thought == getattr(choice.message, "reasoning", None)
        return thought, choice.message.content or None, calls, choice.finish_reason

    request = {"model": "tiny", "messages": ASK, "seed": 1, **fields}
    whole = server.client.chat.completions.create(**request)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **request):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    assert [*map(essence, streamed.choices)] == [*map(essence, whole.choices)]
    ids = [
        call.id for reply in (whole, streamed) for call in reply.choices[0].message.tool_calls or []
    ]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch("[a-z0-9]{9}", id) for id in ids)
    return [*map(essence, whole.choices)]


def check_calls(calls):
    for name, arguments in calls:
        jsonschema.validate(
            json.loads(arguments), {"get_weather": WEATHER, "get": {"const": {}}}[name]
        )


def test_calls_that_the_model_chooses_are_found(family, monkeypatch):
    script(monkeypatch, f"<think>hm</think>\n{family.written}")
    assert ask(family, tools=TOOLS) == [("hm", None, CALLS, "tool_calls")]
    [(_, content, calls, reason)] = ask(family, tools=TOOLS, tool_choice="none")
    assert ("get_weather" in content, calls, reason) == (True, [], "stop")


@pytest.mark.sampled
def test_required_and_named_calls_are_forced_to_fit_their_schemas(family):
    off = {"extra_body": {"chat_template_kwargs": {"opening": "<think></think>\n"}}, "n": 12}
    off["temperature"] = 10
    replies = ask(family, tools=TOOLS, tool_choice="required", **off)
    named = ask(
        family,
        tools=TOOLS,
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
        **off,
    )
    for thought, content, calls, reason in replies + named:
        assert (thought, content, reason) == (None, None, "tool_calls")
        check_calls(calls)
    assert {name for reply in replies for name, _ in reply[2]} == {"get_weather", "get"}
    assert max(len(reply[2]) for reply in replies) > 1
    assert {tuple(name for name, _ in reply[2]) for reply in named} == {("get_weather",)}


def test_a_strict_tool_binds_a_call_that_the_model_begins(family):
    served = family.engine.core.served_model
    [opener] = served.tokenizer.encode(served.tool_format.opener, False)
    tools = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    replies = ask(
        family, tools=tools, logit_bias={opener: 4.5, 1: 3}, n=16, parallel_tool_calls=False
    )
    assert {len(calls) for _, _, calls, _ in replies} == {0, 1}
    check_calls(call for reply in replies for call in reply[2])


@hermes_only
def test_a_schema_binds_the_answer_and_not_the_reasoning(family):
    [closer] = family.engine.core.served_model.tokenizer.encode("</think>", False)
    fields = {"logit_bias": {closer: 3}, "n": 6}
    fields["response_format"] = {
        "type": "json_schema",
        "json_schema": {"name": "w", "schema": WEATHER},
    }
    replies = ask(family, extra_body={"chat_template_kwargs": {"opening": "<think>\n"}}, **fields)
    assert any(thought for thought, _, _, _ in replies)
    check_calls(("get_weather", content) for _, content, _, _ in replies)


@hermes_only
def test_a_thought_is_free_even_if_the_answer_could_start_like_one(family):
    opener, closer = family.engine.core.served_model.tokenizer.encode("<think></think>", False)
    fields = {"logit_bias": {opener: 5, closer: 3}, "n": 24, "extra_body": {"regex": " ?[ -~]{8}"}}
    replies = ask(family, **fields)
    assert any(len(thought or "") > 9 for thought, _, _, _ in replies)
    assert all(re.fullmatch(" ?[ -~]{8}", content) for thought, content, _, _ in replies if thought)


@hermes_only
def test_a_thought_that_the_last_message_has_begun_goes_on(family, monkeypatch):
    script(monkeypatch, " see</think>Yes")
    messages = [*ASK, {"role": "assistant", "content": "<think>Let me"}]
    assert ask(family, messages=messages, extra_body={"continue_final_message": True})[0][:2] == (
        " see",
        "Yes",
    )


@hermes_only
def test_reasoning_can_be_left_in_or_left_out(family, monkeypatch):
    script(monkeypatch, "<think>hm</think>Yes")
    assert ask(family)[0][:2] == ("hm", "Yes")
    assert ask(family, extra_body={"include_reasoning": False})[0][:2] == (None, "Yes")
    assert ask(family, extra_body={"separate_reasoning": False})[0][:2] == (
        None,
        "<think>hm</think>Yes",
    )


@hermes_only
@pytest.mark.parametrize("goes_on", [False, True])
def test_a_conversation_with_calls_is_encoded_as_transformers_does(family, goes_on):
    def messages(arguments):
        call = {"id": "a", "type": "function", "function": {"name": "get", "arguments": arguments}}
        return [
            *ASK,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "a", "content": "rain"},
            {"role": "assistant", "content": "It is"},
        ]

    fields = {
        "tools": TOOLS,
        "continue_final_message": goes_on,
        "add_generation_prompt": not goes_on,
    }
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(family.folder)
    expected = reference.apply_chat_template(messages({"city": "東京"}), **fields)["input_ids"]
    found = family.post("/tokenize", messages=messages('{"city":"東京"}'), **fields).json()
    assert found["tokens"] == expected


def test_with_no_tools_in_the_template_a_call_is_held_to_its_schema(server, monkeypatch):
    def begun(*arguments):
        """Keeps the request's grammar, in which the model has just chosen to call."""
        grammar = reply_grammar(*arguments)
        start = grammar.parts[0]["lark_grammar"].replace("/(?s:.*)/", "/[a-z]{3}/")
        return replace(grammar, parts=[{"lark_grammar": start}, *grammar.parts[1:]])

    with monkeypatch.context() as patch:
        patch.setattr(job, "reply_grammar", begun)
        replies = ask(server, tools=TOOLS, n=8, logit_bias={1: -20}, parallel_tool_calls=False)
    assert {len(calls) for _, _, calls, _ in replies} == {1}
    check_calls(call for reply in replies for call in reply[2])
    [(_, _, calls, _)] = ask(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert len(calls) == 1
    check_calls(calls)


def choose(*names, mode):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@hermes_only
def test_only_allowed_tools_are_called_and_the_prompt_offers_all(family):
    [opener] = family.engine.core.served_model.tokenizer.encode("<tool_call>", False)
    fields = {"tools": TOOLS, "n": 16, "parallel_tool_calls": False}
    fields["extra_body"] = {"chat_template_kwargs": {"opening": "<think></think>"}}
    forced = ask(family, tool_choice=choose("get", mode="required"), **fields)
    assert [calls for _, _, calls, _ in forced if calls[0][0] != "get"] == []
    free = ask(
        family, tool_choice=choose("get", mode="auto"), logit_bias={opener: 4, 1: 4}, **fields
    )
    assert {tuple(name for name, _ in calls) for _, _, calls, _ in free} == {(), ("get",)}
    counts = [
        family.post("/tokenize", messages=ASK, tools=TOOLS, tool_choice=choice).json()["count"]
        for choice in ("auto", choose("get", mode="auto"))
    ]
    assert counts[0] == counts[1]


@hermes_only
def test_functions_are_called_and_answered_in_their_older_form(family, monkeypatch):
    functions = [tool["function"] for tool in TOOLS]
    request = {"model": "tiny", "messages": ASK, "functions": functions, "seed": 1}
    request["extra_body"] = {"chat_template_kwargs": {"opening": "<think></think>"}}
    create = family.client.chat.completions.create
    [forced] = create(**request, function_call={"name": "get_weather"}).choices
    call = forced.message.function_call
    assert (forced.finish_reason, forced.message.tool_calls) == ("function_call", None)
    check_calls([(call.name, call.arguments)])

    script(monkeypatch, family.written)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in create(**request, stream=True):
        state.handle_chunk(chunk)
    for [choice] in (create(**request).choices, state.current_completion_snapshot.choices):
        found = choice.message.function_call
        assert ((found.name, found.arguments), choice.finish_reason) == (CALLS[0], "function_call")
    assert create(**request, function_call="none").choices[0].message.function_call is None

    old = [
        {"role": "assistant", "content": None, "function_call": call.model_dump()},
        {"role": "function", "name": call.name, "content": "rain"},
    ]
    new = [
        {"role": "assistant", "tool_calls": [{"type": "function", "function": call.model_dump()}]},
        {"role": "tool", "tool_call_id": "c00000001", "content": "rain"},
    ]
    by_functions = family.post("/tokenize", messages=ASK + old, functions=functions).json()
    by_tools = family.post("/tokenize", messages=ASK + new, tools=TOOLS).json()
    assert by_functions["tokens"] == by_tools["tokens"]


@hermes_only
def test_a_broken_call_stays_text_and_a_stream_does_not_end_in_a_call(family, monkeypatch):
    script(monkeypatch, text := '<tool_call>{"name": "get", "arguments": {"a": 1,}}</tool_call>')
    request = {"model": "tiny", "messages": ASK, "tools": TOOLS}
    [whole] = family.client.chat.completions.create(**request).choices
    assert (whole.message.content, whole.message.tool_calls) == (text, None)
    *_, last = family.client.chat.completions.create(**request, stream=True)
    assert whole.finish_reason == last.choices[0].finish_reason == "stop"


@hermes_only
def test_reasoning_can_come_in_one_piece(family, monkeypatch):
    script(monkeypatch, "<think>the quick brown fox</think>Yes")
    chunks = family.client.chat.completions.create(
        model="tiny", messages=ASK, stream=True, extra_body={"stream_reasoning": False}
    )
    thoughts = [getattr(chunk.choices[0].delta, "reasoning", None) for chunk in chunks]
    assert [*filter(None, thoughts)] == ["the quick brown fox"]
    assert ask(family, extra_body={"reasoning": {"exclude": True}})[0][:2] == (None, "Yes")


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"verbosity": "low"}, {"verbosity": "low"}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low", "enable_thinking": True}),
        ({"reasoning": {"enabled": False}}, {"enable_thinking": False, "thinking": False}),
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False, "thinking": False}),
        ({"enable_thinking": True}, {"enable_thinking": True, "thinking": True}),
    ],
)
def test_other_apis_fields_reach_the_template(server, fields, variables):
    assert Conversation.model_validate(fields).chat({}).chat_template_kwargs == variables
    assert server.post(CHAT, messages=ASK, max_tokens=1, **fields).status_code == 200


def one_tool(strict=False, **properties):
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    function = {"name": "f", "parameters": schema, "strict": strict}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def in_format(schema, **fields):
    named = {"name": "n", "schema": schema, **fields}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


UNIQUE = {"type": "array", "items": {"enum": [1, 2]}, "maxItems": 2, "uniqueItems": True}


def test_what_need_not_be_strict_is_enforced_as_far_as_it_can_be(server):
    fields = one_tool(
        id={"type": "integer", "minimum": 2**63 - 9, "maximum": 2**63 - 1},
        word={"type": "string", "pattern": r"\bport\b", "maxLength": 2},
        optional={"anyOf": [{"not": {}}, {"const": 1234567890123456789}]},
    )
    for _, _, [(_, written)], _ in ask(server, n=4, parallel_tool_calls=False, **fields):
        id, word, optional = json.loads(written).values()
        assert (2**63 - 9 <= id < 2**63, len(word) <= 2, optional) == (
            True,
            True,
            1234567890123456789,
        )
    for _, content, _, _ in ask(server, n=4, **in_format(UNIQUE, strict=False)):
        jsonschema.validate(json.loads(content), UNIQUE | {"uniqueItems": False})


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (in_format(UNIQUE), "response_format", "uniqueItems"),
        (in_format(UNIQUE, strict=True), "response_format", "uniqueItems"),
        (in_format({}, regex="a"), "response_format.json_schema.regex", "not supported"),
        ({"guided_json": {"enums": [1]}}, "guided_json", "did you mean 'enum'"),
        ({"ebnf": "root ::= a", **one_tool(True), "tool_choice": "none"}, "ebnf", "GBNF"),
        (one_tool(True, a=UNIQUE), "tools", "parameters of f .*uniqueItems"),
        ({"functions": [{"name": "a b"}], "function_call": "none"}, "functions[0]", "name"),
        ({"functions": [{"name": "a"}], "function_call": {"name": "b"}}, "function_call", "offers"),
        ({"functions": [{"name": "a"}], "tools": TOOLS}, "functions", "combined"),
        ({"tools": TOOLS, "tool_choice": choose("b", mode="required")}, "tool_choice", "offers"),
        ({"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens", "not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_requests_own_field(server, fields, param, words):
    response = server.post(CHAT, messages=ASK, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert re.search(words, error["message"])


@pytest.mark.parametrize("family", ["hermes", "llama3"], indirect=True)
def test_with_tools_and_a_schema_both_a_call_and_an_answer_can_be_written(family):
    served = family.engine.core.served_model
    functions = {tool["function"]["name"]: tool["function"] for tool in TOOLS}
    shape = ReplyShape(format=served.tool_format, functions=functions)
    grammar = reply_grammar(
        shape, read_grammar("json_schema", {"type": "object"}), served.tokenizer
    )
    call = shape.format.call.replace("NAME", "get").replace("ARGUMENTS", "{}")
    call = call if shape.format.bare else shape.format.opener + call
    for text in (call, '{"answer": 4}', '{"name": "Ada", "n": 1}', '{\n "name":"get"}'):
        matcher = family.engine.core.compiler.compile(grammar).copy()
        matcher.follow([*served.tokenizer.encode(text, False), min(served.end_ids)])
        assert not matcher.error, text


@pytest.fixture(scope="module")
def newer(request, tiny, tmp_path_factory):
    """A server of one of the `FAMILIES`, with special tokens for its markers and with no flag."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tools") / "model")
    if request.param == "gpt-oss":
        save_family(folder, "gpt_oss")
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([*FAMILIES[request.param].special])
    save_tokenizer(folder, tokenizer, template(FAMILIES[request.param].call))
    with serving(folder) as server:
        server.name, server.tokenizer = request.param, tokenizer
        yield server


@pytest.mark.parametrize("newer", ["gemma4", "gpt-oss", "deepseekv32", "kimi_k2"], indirect=True)
def test_markers_that_are_special_tokens_reach_the_parser(newer, monkeypatch):
    # So that the random model ends its thoughts and its strings.
    ends = (newer.tokenizer.token_to_id(each) for each in ("<|end|>", "<channel|>"))
    fields = {"tools": TOOLS, "logit_bias": {id: 100 for id in ends if id}, "n": 3}
    named = {"type": "function", "function": {"name": "get_weather"}}
    for _, content, calls, reason in ask(newer, tool_choice=named, **fields):
        assert (content, len(calls), reason) == (None, 1, "tool_calls")
        check_calls(calls)

    thought = THOUGHTS[newer.name][0] if newer.name in ("gemma4", "gpt-oss") else ""
    script(monkeypatch, thought + FAMILIES[newer.name].brew)
    brew = ("brew", '{"cups": 2, "tea": "mint"}')
    assert ask(newer, tools=TOOLS) == [("Hm." if thought else None, None, [brew], "tool_calls")]


@pytest.mark.parametrize("newer", ["gpt-oss"], indirect=True)
def test_an_answer_in_channels_can_quote_a_call_and_be_stopped(newer, monkeypatch):
    def forced(shape, asked, tokenizer):
        start = LarkText(tokenizer.special_within(shape.markers), str).literal(before)
        return Grammar("", [{"lark_grammar": f"start: {start} {json.dumps(copied)}"}])

    before = "".join(THOUGHTS["gpt-oss"])
    copied = "It says <|end|><|start|>assistant" + FAMILIES["gpt-oss"].brew
    monkeypatch.setattr(job, "reply_grammar", forced)
    assert ask(newer, tools=TOOLS) == [("Hm.", copied, [], "stop")]
    assert ask(newer, stop="a") == [("Hm.", "It s", [], "stop")]


@pytest.mark.parametrize("newer", ["kimi_k2"], indirect=True)
def test_kimi_is_shown_its_earlier_calls_under_its_own_ids(newer):
    call = {"id": "c1", "type": "function", "function": {"name": "get", "arguments": "{}"}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "rain"},
    ]
    ids = newer.post("/tokenize", messages=ASK + turn + turn).json()["tokens"]
    shown = re.findall(r"functions\.get:(\d)", newer.tokenizer.decode(ids))
    assert shown == ["0", "0", "1", "1"]
