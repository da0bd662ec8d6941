import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.frontend.text import reply_formats
from playhead.frontend.text.format_choice import choose_tool_format
from playhead.frontend.text.reply_formats import HERMES, LLAMA3, THINKING
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.template import ChatTemplate
from tests.support.tools import CALLS, JSON_CALL, NAME, TOJSON, WRITTEN, template

FUNCTIONS = {"get_weather": {}, "get": {"parameters": {"type": "object"}}}
THINK = THINKING["qwen3"]


def format_of(source, named=None):
    return choose_tool_format(named, ChatTemplate(source, {}))


FORMATS = {name: format_of(template(call)) for name, (call, _) in WRITTEN.items()}


def shape_for(name, **fields):
    return ReplyShape(format=FORMATS[name], functions=FUNCTIONS, **fields)


def parse(shape, *chunks, streamed=True, finish="stop", **options):
    parser = ReplyParser(shape, streamed, **options)
    texts, calls = {"reasoning": "", "content": ""}, []
    for i, chunk in enumerate(chunks, 1):
        for kind, text in parser.add(chunk, finish if i == len(chunks) else None):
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
    assert parse(shape, text, streamed=False) == ("a < b", before, CALLS)
    assert parse(shape_for(name, parallel=False), WRITTEN[name][1]) == ("", "", CALLS[:1])


@pytest.mark.parametrize("name", [name for name in WRITTEN if not FORMATS[name].arguments])
def test_arguments_stream_before_the_call_ends(name):
    text, parser = WRITTEN[name][1], ReplyParser(shape_for(name), streamed=True)
    pieces = parser.add(text[: text.index('"days"')], None)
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
    _, _, calls = whole = parse(shape, text, streamed=False)
    assert whole == parse(shape, *chunks, streamed=False)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


def test_each_template_is_found_to_have_its_own_format():
    names = [
        "HERMES",
        "HERMES_LIST",
        "QWEN3_CODER",
        "LLAMA3",
        "MISTRAL",
        "MISTRAL_11",
        "DEEPSEEK_3",
        "DEEPSEEK_31",
    ]
    assert [*FORMATS.values()] == [getattr(reply_formats, name) for name in names]


SHOWN = 'Call so: <tool_call>\n{"name": <function-name>, "arguments": <object>}\n</tool_call>'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(f"<tool_calls>[{JSON_CALL}]</tool_calls>", "<tool_call>"), None),
        (template(f"<tool_calls>[{JSON_CALL}]</tool_calls>", SHOWN), None),
        (template(f"<tool_call><function={NAME}>{TOJSON}</function></tool_call>"), None),
        (template(f"<tool_call>{NAME}\n{TOJSON}</tool_call>"), None),
        (template(f'<tool_call>{{"tool": "{NAME}", "input": {TOJSON}}}</tool_call>'), None),
        (template(f"[{NAME}({TOJSON})]", 'ipython "parameters"'), None),
        (template("", "Use <tool_call> or [TOOL_CALLS]."), None),
        ("{{ raise_exception('<tool_call>') }}", None),
        (None, None),
        (template(WRITTEN["hermes"][0], "Not [TOOL_CALLS] or <function=f>."), "hermes"),
        (template(WRITTEN["hermes"][0].replace(" | tojson", "")), "hermes"),
        (template(f'<tool_call>{{"arguments": {TOJSON}, "name": "{NAME}"}}</tool_call>'), "hermes"),
        (template(f"[TOOL_CALLS]{NAME}[CALL_ID]a1b2c3d4e[ARGS]{TOJSON}"), "mistral 11"),
        (template("", SHOWN), "hermes"),
        (template("", '<tool_call>[\n{"name": "f1", "arguments": {"a": 1}},\n...'), "hermes list"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_format_is_what_the_template_writes_or_else_shows(source, expected):
    assert format_of(source) == FORMATS.get(expected)


def test_a_named_format_holds_in_the_templates_variant():
    assert format_of(template(WRITTEN["mistral 11"][0]), "mistral") == FORMATS["mistral 11"]
    assert format_of(template(WRITTEN["mistral 11"][0]), "hermes") == HERMES
    assert format_of(template(""), "llama3_json") == LLAMA3


GET, GOT = '{"name": "get", "arguments": {"a": 1}}', ("get", '{"a": 1}')
TAGGED = f"<tool_call>{GET}</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("hermes", f"<think>Look.{TAGGED}", ("Look.", "", [GOT])),
        ("hermes", f"<think>A <tool_call> tag.{TAGGED} So", ("A <tool_call> tag.", "So", [GOT])),
        ("hermes", f"<think>Maybe {TAGGED}?</think>No", (f"Maybe {TAGGED}?", "No", [])),
        ("hermes", "<think>As <tool_call>{x}", ("As <tool_call>{x}", "", [])),
        ("mistral 11", '<think>Look.[TOOL_CALLS]get[ARGS]{"a": 1}', ("Look.", "", [GOT])),
        ("hermes", f"<tool_call>[{GET}, {GET}]</tool_call>", ("", "", [GOT, GOT])),
        ("hermes", f"<tool_call>\n{GET}\n{GET}\n</tool_call>", ("", "", [GOT, GOT])),
        ("hermes", f"<tool_call>\n```json\n{GET}\n```\n</tool_call>", ("", "", [GOT])),
        ("hermes", f"<tool_call>{GET}", ("", "", [GOT])),
        ("hermes", f'<tool_call>{{"function": {GET}, "id": "a"}}</tool_call>', ("", "", [GOT])),
        ("hermes", TAGGED.replace("arguments", "args"), ("", "", [GOT])),
        ("hermes list", TAGGED, ("", "", [GOT])),
        ("llama3", f"Let me see.<|python_tag|>{GET}", ("", "Let me see.", [GOT])),
        ("llama3", f"{GET}\n{GET}", ("", "", [GOT, GOT])),
        ("llama3", GET.replace('"name"', '"function"'), ("", "", [GOT])),
    ],
)
def test_no_call_is_missed_and_none_is_made_up(name, text, expected):
    shape = shape_for(name, thinking=THINK)
    assert parse(shape, *text) == parse(shape, text, streamed=False) == expected


def test_a_call_in_a_thought_that_is_cut_short_or_kept_is_no_call():
    shape = shape_for("hermes", thinking=THINK)
    assert parse(shape, f"<think>Maybe {TAGGED}", finish="length") == (f"Maybe {TAGGED}", "", [])
    text = f"<think>Maybe {TAGGED}</think>\n\nNo"
    assert parse(shape, *text, separates_reasoning=False) == ("", text, [])


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("{'port': 'a'}", None),
        ("{port: 1}", None),
        ("[1]", None),
        ("7", None),
        ('"port"', None),
        ('"[]"', None),
        ('""', "{}"),
        ("null", "{}"),
        ('{"port": "a\n\tb",\n"n": "\\\\"}', '{"port": "a\\n\\tb",\n"n": "\\\\"}'),
    ],
)
@pytest.mark.parametrize(
    "form", ['"name": "get", "arguments": %s', '"arguments": %s, "name": "get"']
)
def test_arguments_are_an_object_or_the_text_stays(form, written, arguments):
    text, shape = f"<tool_call>{{{form % written}}}</tool_call>", shape_for("hermes")
    expected = ("", "", [("get", arguments)]) if arguments else ("", text, [])
    assert parse(shape, text, streamed=False) == parse(shape, *text) == expected


@pytest.mark.parametrize("name", ["hermes", "llama3", "mistral 11", "deepseekv31"])
@pytest.mark.parametrize("written", ['{"a": 1,}', '{"a": NaN}', '{"a": True}', '{"a": "b'])
def test_arguments_that_break_late_are_no_call_and_a_stream_says_so(name, written):
    format = FORMATS[name]
    text = format.opener + format.call.replace("NAME", "get").replace("ARGUMENTS", written)
    assert parse(shape_for(name), text, streamed=False) == ("", text, [])
    parser = ReplyParser(shape_for(name), streamed=True)
    assert parser.add(text, "stop")[0] == ("name", "get")
    assert not parser.has_whole_calls


def test_arguments_beside_the_name_are_not_lost():
    text = '<tool_call>{"name": "get", "port": "a"}</tool_call>'
    assert parse(shape_for("hermes"), text) == ("", text, [])
