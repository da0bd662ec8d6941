"""Tool calls and reasoning, through the official client."""

import json
import re
import shutil

import jsonschema
import openai
import pytest
import transformers
from tokenizers import Tokenizer

from playhead.text.grammar import Grammar
from playhead.text.reply_shape import ReplyShape, _Rules
from tests.support.checkpoints import byte_level_tokenizer, save_tokenizer
from tests.support.servers import serving
from tests.support.tools import ALL, CALL, CALLS, DONE, END, SEP, TOOLS, WEATHER, WRITTEN

ASK = [{"role": "user", "content": "the weather?"}]
SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", ALL, CALL, SEP, END, DONE]
TEMPLATE = """{# WORDS #}{% if tools %}{{ tools | tojson }}{% endif %}
{% for message in messages %}{{ message.role }}: {{ message.content }}{{ message.tool_call_id }}
{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}.{% endfor %}
{% if add_generation_prompt %}assistant:{{ opening }}{% endif %}"""


@pytest.fixture(scope="module", params=WRITTEN)
def family(request, tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("tools") / "model")
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_special_tokens([each for each in SPECIAL if each in WRITTEN[request.param][1]])
    tokenizer.add_tokens(["<tool_call>", "</think>", "<think>"])
    save_tokenizer(folder, tokenizer, TEMPLATE.replace("WORDS", WRITTEN[request.param][0]))
    with serving(folder, reasoning_parser="qwen3") as server:
        server.written, server.folder = WRITTEN[request.param][1], folder
        yield server


hermes_only = pytest.mark.parametrize("family", ["hermes"], indirect=True)


def script(monkeypatch, text):
    """Makes the random model write this."""

    def forced(self, asked, tokenizer):
        return Grammar("", [{"lark_grammar": f"start: {_Rules(tokenizer, SPECIAL).text(text)}"}])

    monkeypatch.setattr(ReplyShape, "grammar", forced)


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
    served = family.engine.loaded.served
    [opener] = served.tokenizer.encode(served.tool_format.opener, False)
    tools = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    replies = ask(
        family, tools=tools, logit_bias={opener: 4.5, 1: 3}, n=16, parallel_tool_calls=False
    )
    assert {len(calls) for _, _, calls, _ in replies} == {0, 1}
    check_calls(call for reply in replies for call in reply[2])


@hermes_only
def test_a_schema_binds_the_answer_and_not_the_reasoning(family):
    [closer] = family.engine.loaded.served.tokenizer.encode("</think>", False)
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
    opener, closer = family.engine.loaded.served.tokenizer.encode("<think></think>", False)
    fields = {"logit_bias": {opener: 5, closer: 3}, "n": 8, "extra_body": {"regex": " ?[ -~]{8}"}}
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


def test_a_model_that_knows_no_tools_refuses_a_choice_and_can_be_forced(server):
    with pytest.raises(openai.BadRequestError, match="--chat-template"):
        ask(server, tools=TOOLS)
    [(_, _, calls, _)] = ask(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert len(calls) == 1
    check_calls(calls)
