import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.text.reply_formats import HERMES, LLAMA3, THINKING, choose_tool_format
from playhead.text.reply_parser import ReplyParser
from playhead.text.reply_shape import ReplyShape
from playhead.text.template import ChatTemplate
from tests.support.tools import CALLS, WRITTEN

FUNCTIONS = {"get_weather": {}, "get": {}}
THINK = THINKING["qwen3"]


def shape_for(name, **fields):
    return ReplyShape(
        format=choose_tool_format(None, ChatTemplate(WRITTEN[name][0], {})),
        functions=FUNCTIONS,
        **fields,
    )


def parse(shape, *chunks):
    parser, texts, calls = ReplyParser(shape), {"reasoning": "", "content": ""}, []
    for i, chunk in enumerate(chunks, 1):
        for kind, text in parser.add(chunk, last=i == len(chunks)):
            if kind == "name":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = calls[-1][0], calls[-1][1] + text
            else:
                texts[kind] += text
    return texts["reasoning"], texts["content"], calls


@pytest.mark.parametrize("name", WRITTEN)
def test_each_format_is_read_whole_and_by_the_character(name):
    before = "" if name == "llama3" else "Let me look."
    text = f"<think>a < b</think>\n\n{before}\n{WRITTEN[name][1]}\n"
    shape = shape_for(name, thinking=THINK)
    assert parse(shape, text) == parse(shape, *text) == ("a < b", before, CALLS)
    assert parse(shape_for(name, parallel=False), WRITTEN[name][1]) == ("", "", CALLS[:1])


@pytest.mark.parametrize("name", WRITTEN)
def test_arguments_stream_before_the_call_ends(name):
    text, parser = WRITTEN[name][1], ReplyParser(shape_for(name))
    pieces = parser.add(text[: text.index('"days"')], last=False)
    assert [piece.text for piece in pieces] == ["get_weather", CALLS[0][1].partition('"days"')[0]]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, " Plain, with a <tool and a space at the end "),
        (HERMES, "Write <tool_call> and then JSON."),
        (HERMES, '<tool_call>\n{"nam'),
        (HERMES, '<tool_call>{"name": 5, "arguments": {}}</tool_call>'),
        (LLAMA3, '{"name": "Ada", "parameters": {}}'),
        (LLAMA3, ' {"answer": 4}\n'),
        (LLAMA3, 'Send {"name": "get", "parameters": {}}'),
    ],
)
def test_what_is_no_call_stays_content(format, text):
    shape = ReplyShape(THINK, format=format, functions=FUNCTIONS)
    assert parse(shape, text) == parse(shape, *text) == ("", text, [])


@pytest.mark.parametrize("name", ["hermes", "mistral", "deepseekv3"])
@pytest.mark.parametrize("rest", ['{"name": "Bob"}', "Result {x} here", "[1] see"])
def test_text_after_the_calls_is_content(name, rest):
    assert parse(shape_for(name), f"{WRITTEN[name][1]}\n\n{rest}") == ("", rest, CALLS)


def test_arguments_in_a_string_are_unwrapped():
    text = (
        "<tool_call>" + json.dumps({"name": "get", "arguments": '{"a": 1}'}) + "</tool_call> Done"
    )
    assert parse(shape_for("hermes"), text) == ("", "Done", [("get", '{"a": 1}')])


@pytest.mark.parametrize(
    ("opened", "text", "expected"),
    [
        (True, "hm</think>\nYes", ("hm", "Yes")),
        (True, "<think>hm</thi", ("hm</thi", "")),
        (False, "No </think> here", ("", "No </think> here")),
        (False, "<thin", ("", "<thin")),
    ],
)
def test_reasoning_ends_at_its_closer_or_with_the_reply(opened, text, expected):
    assert parse(ReplyShape(THINK, opened), *text)[:2] == expected


@given(st.data(), st.sampled_from(sorted(WRITTEN)), st.booleans())
def test_damaged_text_is_read_alike_however_it_is_cut(data, name, opened):
    text = "<think>a</think>" * data.draw(st.booleans()) + WRITTEN[name][1]
    for _ in range(data.draw(st.integers(0, 4))):
        start, end = sorted(data.draw(st.integers(0, len(text))) for _ in "se")
        text = (
            text[:start]
            + data.draw(st.text('{}[]",:\\ \n<a', max_size=3))
            + text[min(end, start + 9) :]
        )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]
    shape = shape_for(name, thinking=THINK, starts_in_thought=opened)
    assert parse(shape, *chunks) == parse(shape, *text, "") == parse(shape, text)
