"""Qwen3-Coder's calls: arguments typed by the tool's schema, and the grammar that binds them."""

import json
import random

import jsonschema
import pytest

from playhead import Chat
from playhead.frontend.text.reply_formats import QWEN3_CODER
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.template import ChatTemplate
from playhead.frontend.text.xml_arguments import write_xml_arguments
from playhead.frontend.text.xml_grammar import xml_arguments_to_lark
from tests.frontend.text.test_reply_parser import parse
from tests.support.schemas import accepts, lark_matcher, random_schema, walk

START = "<tool_call>\n<function=brew>\n"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def call(arguments):
    return f"{START}{arguments}</function>\n</tool_call>"


def shape(parameters):
    return ReplyShape(format=QWEN3_CODER, functions={"brew": {"parameters": parameters}})


def read(parameters, arguments):
    """The arguments' JSON, which is the same whole and streamed by the character."""
    text = call(arguments)
    whole = parse(shape(parameters), text, streamed=False)
    assert whole == parse(shape(parameters), *text)
    [(_, written)] = whole[2]
    return written


def with_argument(schema):
    return {"properties": {"x": schema}, "required": ["x"], "$defs": {"text": STRING}}


@pytest.mark.parametrize(
    ("schema", "written", "expected"),
    [
        (STRING, "2", '"2"'),
        (STRING, "null", '"null"'),
        (STRING, ' {"a": "é"}\n', r'" {\"a\": \"é\"}\n"'),
        (STRING, "", '""'),
        (STRING, "end it with </parameter>, so", '"end it with </parameter>, so"'),
        (INTEGER, " 2 ", "2"),
        (INTEGER, "two", '"two"'),
        ({"type": "number"}, "0.10000000000000000001", "0.10000000000000000001"),
        ({"type": "number"}, "NaN", '"NaN"'),
        ({"type": "boolean"}, "True", "true"),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": ["string", "null"]}, "7", '"7"'),
        ({"anyOf": [STRING, INTEGER]}, "7", "7"),
        ({"anyOf": [STRING, INTEGER]}, "007", '"007"'),
        ({"enum": ["1", "2"]}, "1", '"1"'),
        ({"allOf": [{"$ref": "#/$defs/text"}]}, "[1]", '"[1]"'),
        ({"type": "array"}, '["</parameter></function>"]', '["</parameter></function>"]'),
        ({}, '{"a": [1]}', '{"a": [1]}'),
        ({}, "[draft] a", '"[draft] a"'),
        ({}, '"a"', r'"\"a\""'),
    ],
)
def test_a_value_has_a_type_that_its_schema_allows(schema, written, expected):
    arguments = f"<parameter=x>\n{written}\n</parameter>\n"
    assert read(with_argument(schema), arguments) == f'{{"x": {expected}}}'


def test_a_missing_closing_tag_loses_no_argument():
    assert read({}, "<parameter=a>\nmint\n<parameter=b>2\n") == '{"a": "mint", "b": 2}'


def test_a_string_streams_as_it_is_written_and_a_call_that_is_cut_short_is_none():
    text, parser = f"{START}<parameter=x>\nmi", ReplyParser(shape(with_argument(STRING)), True)
    assert "".join(piece.text for piece in parser.add(text, None)) == 'brew{"x": "mi'
    parser.add("", "length")
    assert not parser.has_whole_calls
    assert parse(shape({}), text, streamed=False, finish="length") == ("", text, [])


def test_a_template_with_no_place_for_calls_gets_them_as_the_model_writes_them():
    function = {"name": "brew", "arguments": '{"tea": "mint", "cups": [2]}'}
    chat = Chat([{"role": "assistant", "tool_calls": [{"function": function}]}])
    template = ChatTemplate("{% for m in messages %}{{ m.content }}{% endfor %}", {})
    written = "<parameter=tea>\nmint\n</parameter>\n<parameter=cups>\n[2]\n</parameter>\n"
    assert template.fit(chat, call_format=QWEN3_CODER).text == call(written)


def test_the_grammar_allows_arguments_as_the_models_write_them():
    properties = {
        "code": STRING,
        "day": {"type": "string", "format": "date"},
        "cups": {"anyOf": [STRING, INTEGER, {"type": "array", "items": INTEGER}]},
        "hot": {"type": "boolean"},
    }
    matcher = lark_matcher(xml_arguments_to_lark({"properties": properties}, strict=True))
    for values in (
        {},
        {"code": 'if a < b:\n    print("\\n")\n', "day": "2024-02-29", "other": {"a": 1}},
        *({"code": "", "cups": cups, "hot": "True"} for cups in (12, "12 or so", [1, 2])),
    ):
        assert accepts(matcher, write_xml_arguments(values)), values
    for values in ({"day": "2023-02-29"}, {"hot": "yes"}, {"cups": ["a"]}, {"hot": 1, "code": ""}):
        assert not accepts(matcher, write_xml_arguments(values)), values


def test_random_schemas_give_only_arguments_that_are_read_as_valid():
    walked = 0
    for seed in range(120):
        chance = random.Random(seed)
        inner = random_schema(chance)
        schema = inner if seed % 3 == 0 else with_argument(inner) | {"$defs": inner["$defs"]}
        try:
            matcher = lark_matcher(xml_arguments_to_lark(schema, strict=True))
        except SchemaError:
            continue
        for text in filter(None, (walk(matcher, chance, 200, "\n</parameter>\n") for _ in "abc")):
            jsonschema.validate(json.loads(read(schema, text)), schema)
            walked += 1
    assert walked > 100
