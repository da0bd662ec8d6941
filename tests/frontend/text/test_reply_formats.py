"""What holds for each family's format: it is found, read, streamed and forced."""

import json
import random
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import jsonschema
import pytest

from playhead import Chat
from playhead.frontend.text.cursor import Cursor
from playhead.frontend.text.format_choice import choose_formats
from playhead.frontend.text.grammar import read_grammar
from playhead.frontend.text.messages import with_numbered_calls
from playhead.frontend.text.reply_formats import THINKING, TOOL_FORMATS
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.reply_syntax import Tags
from playhead.frontend.text.template import ChatTemplate
from tests.frontend.text.test_reply_parser import parse
from tests.support.replies import FAMILIES, THOUGHTS, Vocabulary
from tests.support.schemas import random_schema
from tests.support.tools import template

PROPERTIES = {"cups": {"type": "integer"}, "tea": {"type": "string"}}
FUNCTIONS = {"brew": {"parameters": {"properties": PROPERTIES}}, "rest": {}}
BREW, REST = ("brew", '{"cups": 2, "tea": "mint"}'), ("rest", "{}")

each_family = pytest.mark.parametrize("name", FAMILIES)
each_vocabulary = pytest.mark.parametrize("has_tokens", [False, True], ids=["plain", "special"])


def shape_for(name, functions=FUNCTIONS, **fields):
    format = TOOL_FORMATS[name]
    thinking = format.thinking or THINKING["qwen3"]
    return ReplyShape(thinking, format=format, functions=functions, **fields)


def longest(name):
    """A reply with a thought and as many calls as the format can hold, and those calls."""
    family = FAMILIES[name]
    return THOUGHTS[name][0] + (family.both or family.brew), [BREW, REST][: 1 + bool(family.both)]


def cut(text, chance):
    cuts = sorted(chance.randrange(len(text) + 1) for _ in range(chance.randrange(12)))
    return [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]


@each_family
def test_a_reply_is_read_whole_and_wherever_it_is_cut(name):
    (text, calls), shape = longest(name), shape_for(name)
    assert parse(shape, text, streamed=False) == parse(shape, *text) == ("Hm.", "", calls)
    for at in range(len(text)):
        assert parse(shape, text[:at], text[at:]) == ("Hm.", "", calls)
    assert parse(shape_for(name, parallel=False), text) == ("Hm.", "", [BREW])
    assert parse(shape, *"".join(THOUGHTS[name]), "Tea. ") == ("Hm.", "Tea. ", [])


@each_family
def test_a_string_streams_before_it_ends(name):
    begun = FAMILIES[name].brew.partition("mint")[0] + "mi"
    pieces = ReplyParser(shape_for(name), streamed=True).add(begun, None)
    assert "".join(piece.text for piece in pieces) == 'brew{"cups": 2, "tea": "mi'


@each_family
def test_a_call_that_the_template_writes_is_found_and_read_back(name):
    arguments = {
        "cups": 1066,
        "hot": True,
        "leaves": [{"a b": None, "é": [-0.5, "x"]}, [], {}],
        "note": ' "it\'s" <b> \\n\n\t😀, )] ',
        "tea": "1066",
        "with": "",
    }
    chat_template = ChatTemplate(template(FAMILIES[name].call), {})
    assert choose_formats(None, None, chat_template).tools == TOOL_FORMATS[name]
    call = {"id": "a", "function": {"name": "brew", "arguments": json.dumps(arguments)}}
    chat = Chat(with_numbered_calls([{"role": "assistant", "tool_calls": [call]}]), False)
    text = chat_template.render(chat).strip().removeprefix("assistant:").removesuffix(".")
    _, content, [(called, written)] = parse(shape_for(name), *text)
    assert (content, called, json.loads(written)) == ("", "brew", arguments)


@each_family
def test_a_row_writes_calls_as_the_models_do(name):
    format, family = TOOL_FORMATS[name], FAMILIES[name]
    write = format.arguments.write if format.arguments else json.dumps
    calls = [(called, write(json.loads(arguments))) for called, arguments in longest(name)[1]]
    assert format.write(calls).removeprefix("<|python_start|>") == (family.both or family.brew)


@each_family
def test_damaged_text_is_read_alike_however_it_is_cut(name):
    chance, shape = random.Random(name), shape_for(name)
    for _ in range(60):
        text = longest(name)[0]
        for _ in range(chance.randrange(1, 4)):
            at, source = chance.randrange(len(text)), chance.randrange(len(text))
            noise = chance.choice([text[source : source + 30], *"{}[]()\"',:=\\ \n<", ""])
            text = text[:at] + noise + text[at + chance.randrange(9) :]
        assert parse(shape, *cut(text, chance)) == parse(shape, *text, "") == parse(shape, text)
        _, _, calls = whole = parse(shape, text, streamed=False)
        assert whole == parse(shape, *cut(text, chance), streamed=False)
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)


@each_family
def test_a_call_that_is_cut_short_loses_no_text(name):
    text, shape = FAMILIES[name].brew.replace("2", "2345"), shape_for(name)
    for end in range(text.index("cups"), text.index("mint") + len("mint") + 1):
        begun = text[:end]
        assert parse(shape, begun, streamed=False, finish="length") == ("", begun, [])
        parser = ReplyParser(shape, streamed=True)
        sent = "".join(piece.text for piece in parser.add(begun, "length"))
        assert not parser.has_whole_calls
        words = ("brew", "cup", "23", "2345", "tea", "min", "mint")
        assert all(word in sent for word in words if word in begun.replace("minimax", "")), begun


@each_family
def test_a_marker_that_is_only_spelt_stays_text(name):
    vocabulary, (_, answer) = Vocabulary(FAMILIES[name].special), THOUGHTS[name]
    copied = "See: " + "".join(FAMILIES[name].special) + FAMILIES[name].brew
    text, special = vocabulary.decode([*vocabulary.encode(answer), *copied.encode()])
    assert parse(shape_for(name), *text, special=special) == ("", copied, [])


def work_to_parse(shape, text, streamed, monkeypatch):
    """Counts the calls that parsing makes, and the characters that the cursor passes over."""
    work = Counter()

    def move(cursor, key, value):
        if key == "at":
            work["characters"] += max(0, value - vars(cursor).get("at", 0))
        vars(cursor)[key] = value

    monkeypatch.setattr(Cursor, "__setattr__", move, raising=False)
    earlier = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: work.update(["calls"]))
    try:
        parse(shape, *(text[at : at + 50] for at in range(0, len(text), 50)), streamed=streamed)
    finally:
        sys.setprofile(earlier)
    return work


@pytest.mark.parametrize("name", ["glm47", "gemma4", "lfm2", "gpt-oss", "muse"])
def test_parsing_takes_linear_time(name, monkeypatch):
    brew, shape = FAMILIES[name].brew, shape_for(name)
    unclosed = brew[: brew.index("mint")].replace('tea="', "tea='")
    unclosed = ("<|start|>assistant" if shape.channels else "") + unclosed + "a" * 400
    for start, piece, streamed in (
        ("", unclosed, False),
        (THOUGHTS[name][0].partition("Hm.")[0], unclosed, True),
        (unclosed, " " * 300, True),
    ):
        short, long = (
            work_to_parse(shape, start + piece * count, streamed, monkeypatch) for count in (12, 48)
        )
        assert all(long[kind] < 8 * short[kind] for kind in short), (short, long)


@each_family
@each_vocabulary
def test_the_grammar_allows_what_the_models_write(name, has_tokens):
    vocabulary = Vocabulary(FAMILIES[name].special if has_tokens else ())
    (thought, answer), (both, _), brew = THOUGHTS[name], longest(name), FAMILIES[name].brew
    wrong = brew.replace("2", "2.5"), brew.replace("brew", "boil")

    def allowed(shape, *texts, asked=None):
        matcher = vocabulary.matcher(shape, asked)
        return [text for text in texts if vocabulary.accepts(matcher, text)]

    calls = [brew, thought + brew, both]
    assert allowed(shape_for(name, must_call=True), *calls, *wrong, answer + "No") == calls
    if FAMILIES[name].both:
        assert allowed(shape_for(name, must_call=True, parallel=False), *calls) == calls[:2]
    strict = {key: {**function, "strict": True} for key, function in FUNCTIONS.items()}
    good = [*calls, answer + "a < b", thought + answer + "No"]
    assert allowed(shape_for(name, strict), *good, *wrong) == good
    asked = read_grammar("json_schema", {"type": "object"})
    good = [*calls, answer + '{"a": 1}', thought + answer + "{}"]
    assert allowed(shape_for(name), *good, *wrong, answer + "No", asked=asked) == good
    without_tools = replace(shape_for(name), format=None, functions={})
    assert allowed(without_tools, *good, asked=asked) == good[3:]


@each_family
@each_vocabulary
def test_what_the_grammar_allows_is_read_as_calls_that_fit_their_schemas(name, has_tokens):
    vocabulary, format = (
        Vocabulary(FAMILIES[name].special if has_tokens else ()),
        TOOL_FORMATS[name],
    )
    walked = 0
    for seed in range(12):
        chance = random.Random(f"{name} {has_tokens} {seed}")
        schema = random_schema(chance)
        if seed % 4:
            schema = {"properties": {"x": schema}, "required": ["x"], "$defs": schema["$defs"]}
        shape = shape_for(name, {"f": {"parameters": schema, "strict": True}}, must_call=True)
        shape = replace(shape, parallel=seed % 2 == 0)
        if not (matcher := vocabulary.matcher(shape)):
            continue
        syntax = format.arguments
        endings = [shape.thinking.closer, format.closer or ":", '<|"|>']
        if isinstance(syntax, Tags):
            endings[-1:] = syntax.padding + syntax.pieces.closing, syntax.call_ends[0]
        for ids in filter(None, (vocabulary.walk(matcher, chance, endings) for _ in "ab")):
            text, special = vocabulary.decode(ids)
            _, content, calls = parse(shape, text, streamed=False, special=special)
            assert (content, {called for called, _ in calls}) == ("", {"f"}), text
            assert parse(shape, *cut(text, chance), special=special)[1:] == ("", calls)
            for _, arguments in calls:
                jsonschema.validate(json.loads(arguments), schema)
            walked += 1
    assert walked > 3


@pytest.mark.parametrize("name", ["glm47", "gemma4"])
def test_a_special_token_can_follow_a_value_that_has_run_out(name):
    properties = {
        "cups": {"type": "integer", "minimum": 10, "maximum": 99},
        "tea": {"type": "string", "pattern": "^(ab)+$", "maxLength": 3},
    }
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    shape = shape_for(name, {"brew": {"parameters": schema}}, must_call=True, parallel=False)
    vocabulary = Vocabulary(FAMILIES[name].special)
    ids = vocabulary.walk(vocabulary.matcher(replace(shape, thinking=None)), random.Random(0), [])
    [(_, arguments)] = parse(shape, vocabulary.decode(ids)[0])[2]
    assert json.loads(arguments)["tea"] == "ab"
