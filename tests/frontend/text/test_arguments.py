"""Arguments that are not JSON: between tags and typed by the schema, or as literals."""

import ast
import json
import random

import jsonschema
import pytest

from playhead import Chat
from playhead.frontend.text.argument_grammar import arguments_to_lark
from playhead.frontend.text.reply_formats import (
    DEEPSEEK_32,
    GEMMA_4,
    GLM_47,
    LFM2,
    PYTHONIC,
    QWEN3_CODER,
)
from playhead.frontend.text.reply_parser import ReplyParser
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.template import ChatTemplate
from tests.frontend.text.test_reply_parser import parse
from tests.support.schemas import accepts, lark_matcher, random_schema, random_value, walk

START = "<tool_call>\n<function=brew>\n"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


write_tags = QWEN3_CODER.arguments.write


def grammar(schema, format=QWEN3_CODER):
    return lark_matcher(arguments_to_lark(schema, True, format.arguments, {}))


def call(arguments):
    return f"{START}{arguments}</function>\n</tool_call>"


def shape(parameters, format=QWEN3_CODER):
    return ReplyShape(format=format, functions={"brew": {"parameters": parameters}})


def read(parameters, arguments, format=QWEN3_CODER):
    """The arguments' JSON, which is the same whole and streamed by the character."""
    text = format.write([("brew", arguments)])
    whole = parse(shape(parameters, format), text, streamed=False)
    assert whole == parse(shape(parameters, format), *text)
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
    matcher = grammar({"properties": properties})
    for values in (
        {},
        {"code": 'if a < b:\n    print("\\n")\n', "day": "2024-02-29", "other": {"a": 1}},
        *({"code": "", "cups": cups, "hot": "True"} for cups in (12, "12 or so", [1, 2])),
    ):
        assert accepts(matcher, write_tags(values)), values
    for values in ({"day": "2023-02-29"}, {"hot": "yes"}, {"cups": ["a"]}, {"hot": 1, "code": ""}):
        assert not accepts(matcher, write_tags(values)), values


def test_random_schemas_give_only_arguments_that_are_read_as_valid():
    walked = 0
    for seed in range(120):
        chance = random.Random(seed)
        inner = random_schema(chance)
        schema = inner if seed % 3 == 0 else with_argument(inner) | {"$defs": inner["$defs"]}
        try:
            matcher = grammar(schema)
        except SchemaError:
            continue
        for text in filter(None, (walk(matcher, chance, 200, "\n</parameter>\n") for _ in "abc")):
            jsonschema.validate(json.loads(read(schema, text)), schema)
            walked += 1
    assert walked > 100


def test_a_value_with_no_padding_keeps_its_white_space():
    written = "<arg_key>x</arg_key> <arg_value>\n 1066 </arg_value>"
    assert read(with_argument(STRING), written, GLM_47) == r'{"x": "\n 1066 "}'
    assert read(with_argument(INTEGER), written, GLM_47) == '{"x": 1066}'


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [({}, "1066", "1066"), ({}, 1066, 1066), (STRING, 1066, "1066"), (INTEGER, "1066", 1066)],
)
def test_deepseeks_tags_give_the_type_unless_the_schema_forbids_it(schema, value, expected):
    written = DEEPSEEK_32.arguments.write({"x": value})
    assert json.loads(read(with_argument(schema), written, DEEPSEEK_32)) == {"x": expected}


def test_pythons_literals_are_read_as_python_reads_them():
    chance = random.Random(0)
    sources = [spell(random_value(chance, 3)) for _ in range(40) for spell in (repr, ascii)]
    sources += [r"'\x41\101\0\a\'\U0001f600'", '"""a\n"b" """', "'a\\\nb'", "(1, 2,)"]
    sources += ["[+1, .5, 1., 0x1f, 1_000, -1e-3]"]
    for source in sources:
        expected = json.loads(json.dumps({"x": ast.literal_eval(source)}))
        assert json.loads(read({}, f"( x = {source}, )", LFM2)) == expected, source


@pytest.mark.parametrize(
    ("format", "written", "expected"),
    [
        (LFM2, r"""(a='it's', b="a "b" c", c='\d')""", {"a": "it's", "b": 'a "b" c', "c": r"\d"}),
        (LFM2, r'(x={"a": [true, null, "\ud83d\ude00"]})', {"x": {"a": [True, None, "😀"]}}),
        (GEMMA_4, r'{ a b: <|"|>\n"}<|"|>,<|"|>c:<|"|>:None}', {"a b": r'\n"}', "c:": None}),
    ],
)
def test_literals_are_read_as_the_templates_write_them(format, written, expected):
    assert json.loads(read({}, written, format)) == expected


@pytest.mark.parametrize(
    "text",
    ["[1, 2]", "[boil(x=1)]", "brew(x=1) makes tea", "[brew(1)]", "[brew](link)", "Use [brew()]"]
    + [f"[brew(x={value})]" for value in ("y", "nan", "1 + 1", "f()", "[" * 999 + "]" * 999)],
    ids=lambda text: text[:20],
)
def test_what_is_no_python_call_stays_content(text):
    assert parse(shape({}, PYTHONIC), text, streamed=False) == ("", text, [])


def test_text_after_python_calls_is_no_further_call():
    text = "<|tool_call_start|>[brew()]<|tool_call_end|>brew() will do."
    assert parse(shape({}, LFM2), *text) == ("", "brew() will do.", [("brew", "{}")])


def test_gemmas_grammar_has_keys_in_the_order_that_its_template_gives_them():
    matcher = grammar({"properties": {"b": INTEGER, "A": INTEGER, "c:": INTEGER}}, GEMMA_4)
    assert accepts(matcher, '{A:1,b:2,<|"|>c:<|"|>:3}')
    assert not accepts(matcher, "{b:2,A:1}")


def test_unnamed_arguments_are_held_to_the_patterns_of_their_keys():
    matcher = grammar({"patternProperties": {"^n_": INTEGER}, "additionalProperties": False})
    assert accepts(matcher, write_tags({"n_é 東": 1}))
    assert not any(accepts(matcher, write_tags(each)) for each in ({"n_a": "b"}, {"a": 1}))
