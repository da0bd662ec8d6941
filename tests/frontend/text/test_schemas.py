"""The grammars of JSON schemas, against jsonschema."""

import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from playhead.frontend.text.grammar import read_grammar
from playhead.frontend.text.grammar_sandbox import GrammarSandbox
from playhead.frontend.text.schema.compiler import schema_to_lark
from playhead.frontend.text.schema.keywords import SchemaError
from tests.support.schemas import accepts, random_schema, random_value, schema_matcher, walk


def validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=jsonschema.FormatChecker())


def has_one_spelling(value):
    """A grammar fixes the order of keys, and wants an integer with no point or exponent."""
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return (isinstance(value, list) or len(value) < 2) and all(map(has_one_spelling, inner))
    return not (isinstance(value, float) and value.is_integer())


@pytest.mark.parametrize(
    "seeds", [range(200), pytest.param(range(200, 2500), marks=pytest.mark.slow)]
)
def test_random_schemas_give_only_valid_texts_and_bar_no_valid_value(seeds):
    walked = refused = 0
    for seed in seeds:
        chance = random.Random(seed)
        schema = random_schema(chance)
        is_valid, values = validator(schema).is_valid, [random_value(chance) for _ in range(20)]
        try:
            matcher = schema_matcher(schema)
        except SchemaError as error:
            is_empty = "no value fits" in str(error)
            assert not (is_empty and any(map(is_valid, values))), seed
            refused += not is_empty
            continue
        for text in filter(None, (walk(matcher, chance) for _ in range(5))):
            assert is_valid(json.loads(text)), (seed, text)
            walked += 1
        for value in values:
            if accepts(matcher, json.dumps(value)):
                assert is_valid(value), (seed, value)
            elif has_one_spelling(value) and "multipleOf" not in str(schema):
                assert not is_valid(value), (seed, value)
    assert walked > 2 * len(seeds) > 20 * refused


def test_bounds_are_exact_to_the_last_digit():
    chance = random.Random(0)
    for _ in range(150):
        digits = chance.choice([1, 3, 19, 25])
        ends = [chance.randrange(-(10**digits), 10**digits) for _ in "ab"]
        kind = chance.choice(["integer", "number"])
        if chance.random() < 0.5:
            ends = [end / 10 ** chance.choice([1, 3, 30]) for end in ends]
        names = (
            chance.choice([each, f"exclusive{each.title()}"]) for each in ("minimum", "maximum")
        )
        schema = {"type": [kind, "null"], **dict(zip(names, sorted(ends), strict=True))}
        matcher, is_valid = schema_matcher(schema), validator(schema).is_valid
        near = [int(end) + step for end in ends for step in (-1, 0, 1)]
        if kind == "number":
            near += [end * share for end in ends for share in (1 - 2**-52, 1.0, 1 + 2**-52, 0.1)]
        for number in near:
            text = f"{Decimal(repr(number)):f}"
            assert accepts(matcher, text) == is_valid(json.loads(text)), (schema, text)


class Cat(BaseModel):
    lives: int = Field(ge=1, le=9)
    kind: str = Field(json_schema_extra={"const": "cat"})


class Tree(BaseModel):
    children: list["Tree"]


OPEN = {"properties": {"a": {"type": "integer"}, "è": {"type": "integer"}}}
STRING = {"type": "string"}
PETS = {"oneOf": [{"$ref": "#/$defs/c"}, {"type": "null"}], "$defs": {"c": Cat.model_json_schema()}}
DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": [1234567890123456789]}, "1234567890123456789", "1234567890123456768"),
        ({"enum": [0.1, 1e-7, 2.0]}, "0.1 1e-07 0.0000001 2 2.0", "0.11 1"),
        ({"type": "number", "exclusiveMaximum": 1}, "0.999 -3e5", "0.99999999999999999999 1e0"),
        ({"type": "number", "exclusiveMinimum": 0}, "1e-5 2.5E+10 0.001", "0.0 1e-999 -1e-5"),
        ({"multipleOf": 3, "maximum": 10}, "9 -33 null", "12 10"),
        ({"type": "object"}, r'{"a\/":"Li\u00e8ge\/\ud83d\ude00\u0061"}', r'{"a":"\ud83d"}'),
        ({**STRING, "maxLength": 2}, r'"\u00e8\/" "\ud83d\ude00a"', r'"\u00e8\/a"'),
        ({"pattern": "^L[^x]+$"}, r'"Li\u00E8ge\/\n" "L\ud83d\ude00"', r'"L\u0078" "Lx"'),
        ({"enum": ["Liège"]}, r'"Liège" "Li\u00e8ge"', r'"Li\u00e9ge"'),
        (OPEN, r'{"\u00e8":1} {"\u00e9":""}', r'{"\u00e8":""} {"\u0061":""} {"a":1,"a":""}'),
        ({"format": "date"}, '"2024-02-29" "2000-02-29"', '"2023-02-29" "1900-02-29" "0000-01-01"'),
        ({"anyOf": [{"not": {}}, STRING]}, '"a"', "1 null"),
        ({"enum": [1, 2], "not": {"const": 2}}, "1", "2"),
        ({**OPEN, "minProperties": 2, "additionalProperties": False}, '{"a":1,"è":2}', '{"a":1}'),
        (PETS, 'null {"lives":9,"kind":"cat"}', '{"lives":10,"kind":"cat"}'),
        (Tree.model_json_schema(), '{"children":[{"children":[]}]}', '{"children":[{}]}'),
        ({"$defs": {"s": {"$id": "S", **STRING}}, "items": {"$ref": "S"}}, '["a"]', "[1]"),
        (
            {
                "default": {"$id": "S", "type": "number"},
                "$defs": {"enum": {"$id": "S", **STRING}},
                "items": {"$ref": "S"},
            },
            '["a"]',
            "[1]",
        ),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "definitions": {"a": {"$id": "b/S", "type": "number"}, "s": {"$id": "S", **STRING}},
                "items": {"$id": "b/", "$ref": "S"},
            },
            '["a"]',
            "[1]",
        ),
        ({"$defs": {"s": {"$anchor": "s", **STRING}}, "$ref": "#s", "maxLength": 1}, '"a"', '"ab"'),
        ({"$schema": DRAFT_7, "items": [STRING], "additionalItems": False}, '["a"]', '["a",1] [1]'),
        ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"pattern": "^([a-z]+(,|$))+$"}, '"a,b" "a,"', '",a"'),
        ({"pattern": r"(?i)^a\s\S$"}, r'"A\tb"', r'"a\t\u00a0"'),
    ],
    ids=lambda value: str(value)[:24].encode("ascii", "replace").decode(),
)
def test_valid_json_is_allowed_as_it_is_written_and_no_other(schema, good, bad):
    matcher = schema_matcher(schema)
    assert all(validator(schema).is_valid(json.loads(text)) for text in good.split())
    assert [text for text in good.split() + bad.split() if accepts(matcher, text)] == good.split()


@pytest.mark.parametrize(
    "pattern",
    [
        *("^(?i:a)b$", "(?i)^[a-я](?-i:b)$", "(?i)^[^a]", "(?x) ^a  b # [ \n $", "(?s:.)$"),
        *(
            "^[]a]+$",
            r"^\[[^]]+\]$",
            "^a{,2}$",
            r"^[\d\-b-c]+$",
            r"^\S+$",
            r"^[^\s]+$",
            r"[\b\x41]",
        ),
    ],
)
def test_patterns_are_read_as_jsonschema_reads_them(pattern):
    matcher = schema_matcher({"pattern": pattern})
    texts = [
        "",
        "ab",
        "Ab",
        "AB",
        "aa",
        "aaa",
        "Яb",
        "a]",
        "[a]",
        "[]]]",
        "1-c",
        "\b",
        "\x85",
        "a b",
    ]
    allowed = [text for text in texts if accepts(matcher, json.dumps(text))]
    assert allowed == [text for text in texts if re.search(pattern, text)]


@pytest.mark.parametrize(
    ("schema", "written", "forced"),
    [
        ({"type": "object", "required": ["имя"]}, '{"', 'имя"'),
        ({"enum": ["Liège", "Lille"]}, '"Liè', 'ge"'),
        ({"format": "date"}, '"2024', "-"),
    ],
)
def test_what_can_have_only_one_meaning_is_forced(schema, written, forced):
    matcher = schema_matcher(schema)
    matcher.consume_tokens([*written.encode()])
    assert matcher.compute_ff_bytes().decode() == forced


def test_a_long_enum_in_another_script_is_within_llguidances_limits():
    values = [f"{chr(0x4E00 + i)}{chr(0x5E00 + i)}市区" for i in range(3000)]
    assert json.loads(walk(schema_matcher({"enum": values}), random.Random(0))) in values


def test_a_long_tuple_fits_the_stack_of_its_trial():
    parts = read_grammar("json_schema", {"const": [*range(600)]}).parts
    assert GrammarSandbox().run(json.dumps(parts), {0: "</s>"}, 1).problem == ""


def test_options_that_a_constant_tells_apart_are_not_compared():
    tagged = [
        {"type": "object", "properties": {"t": {"const": i}}, "required": ["t"]} for i in range(50)
    ]
    assert schema_to_lark({"oneOf": tagged}, True) == schema_to_lark({"anyOf": tagged}, True)
    for overlapping in ([*tagged, tagged[0]], [each | {"required": []} for each in tagged]):
        with pytest.raises(SchemaError, match="oneOf"):
            schema_matcher({"oneOf": overlapping})


def test_a_property_may_say_that_it_is_required():
    properties = {"a": {**ONE, "required": True}, "b": {**ONE, "required": False}}
    matcher = schema_matcher({"properties": properties})
    assert [accepts(matcher, text) for text in ('{"a":1}', '{"b":1}')] == [True, False]


def test_patterns_may_have_what_python_lacks():
    matcher = schema_matcher({"pattern": r"^[\p{Lu}\w-.]\u{1F600}(?<end>\P{L})$"})
    texts = ["É😀1", "-😀 ", "é😀1", "É😀é"]
    assert [accepts(matcher, json.dumps(text)) for text in texts] == [True, True, False, False]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-02-29T23:59:59.5+05:30", "2024-02-29T24:00:00Z"),
        ("time", "08:30:00Z", "08:30:00"),
        ("duration", "P1Y2M3DT4H5M6S", "P1H"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-1.example.org", "-a.example.org"),
        ("uri", "https://u@[::1]:80/a%20b?c=/#d", "example.org/a"),
        ("ipv6", "2001:db8::1", "1::2::3"),
    ],
)
def test_formats(name, good, bad):
    matcher = schema_matcher({"format": name})
    assert [accepts(matcher, json.dumps(text)) for text in (good, bad)] == [True, False]


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"items": {"uniqueItems": True}}, "uniqueItems"),
        ({"items": {"patternProperties": {"^a": {}}, "minProperties": 2}}, "minProperties"),
        ({"items": {"pattern": r"\bport\b"}}, "pattern"),
        ({"items": {"pattern": "^(?!a)"}}, "pattern"),
        ({"items": {"not": {**STRING, "pattern": r"(a)\1"}}}, "pattern"),
        ({"items": {"patternProperties": {"(?=a)": {}}, "additionalProperties": False}}, "pattern"),
        ({"items": {"format": "phone"}}, "format 'phone'"),
        ({"items": {"oneOf": [STRING, {"maxLength": 1}]}}, "oneOf"),
        ({"items": {"not": {"const": "a"}}}, "not"),
        ({"items": {"if": STRING, "then": {"const": "a"}}}, "if"),
        ({"items": {"multipleOf": 10**30}}, "multipleOf"),
        ({"items": {"type": "str"}}, "type must be one of"),
        ({"items": {"required": "a"}}, "required must be"),
        ({"items": {"$ref": "#/$defs/none"}}, "names nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_named_or_if_not_strict_passed_over(more, words):
    schema = {"type": "array", "maxItems": 2, **more}
    with pytest.raises(SchemaError, match=re.escape(words)):
        schema_matcher(schema)
    for matcher in (
        schema_matcher(schema, strict=False),
        schema_matcher({"name": "n", "schema": schema, "strict": False}),
        schema_matcher({**schema, "x-guidance": {"lenient": True}}),
    ):
        assert accepts(matcher, '["b",{"a":1}]')
        assert not accepts(matcher, '["b","b","b"]')


ONE = {"enum": [1]}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "n", "schema": ONE, "strict": True, "description": "d"},
        {"schema": json.dumps(ONE)},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": ONE}},
        {"format": {"type": "json_schema", "name": "n", "schema": ONE}},
        {"response_format": {"type": "json_object", "schema": ONE}},
        {"type": "function", "function": {"name": "n", "parameters": ONE}},
        {"name": "n", "input_schema": ONE},
    ],
)
def test_a_wrapper_is_taken_off(wrapper):
    matcher = schema_matcher(wrapper)
    assert (accepts(matcher, "1"), accepts(matcher, "2")) == (True, False)


@pytest.mark.parametrize(
    ("key", "value", "meant"),
    [
        ("enums", [1], "enum"),
        ("choices", [1], "enum"),
        ("Type", "string", "type"),
        ("tpye", "string", "type"),
        ("max_length", 1, "maxLength"),
        ("max", 1, "maximum"),
        ("requried", ["a"], "required"),
        ("property", {"a": ONE}, "properties"),
        ("item", ONE, "items"),
        ("additional_properties", False, "additionalProperties"),
        ("anyof", [ONE], "anyOf"),
        ("ref", "#/$defs/one", "$ref"),
    ],
)
def test_a_near_miss_is_named_at_any_depth_or_if_not_strict_read_as_meant(key, value, meant):
    def around(inner):
        return {"properties": {"a": {"items": {"anyOf": [inner]}}}, "$defs": {"one": ONE}}

    words = f"'{key}' is no keyword; did you mean '{meant}'? (at '#/properties/a/items/anyOf/0')"
    with pytest.raises(SchemaError, match=re.escape(words)):
        schema_matcher(around({key: value}))
    matcher, is_valid = (
        schema_matcher(around({key: value}), False),
        validator(around({meant: value})).is_valid,
    )
    for item in (1, 2, "ab", {"a": 2}, {}, [2]):
        assert accepts(matcher, json.dumps({"a": [item]})) == is_valid({"a": [item]})


@pytest.mark.parametrize(
    "schema", [{"city": "string"}, {"title": "T", "city": STRING}, {"name": "n"}]
)
def test_an_example_in_place_of_a_schema_is_refused(schema):
    with pytest.raises(SchemaError, match="would allow any reply"):
        schema_matcher(schema)


def test_annotations_and_names_of_properties_are_no_near_misses():
    notes = {"x-enum": [1], "enumNames": ["a"], "example": {"enums": [1]}, "default": {"max": 1}}
    notes |= {"cost": 1, "note": {}, "times": 3, "nullable": True, "propertyOrdering": ["a"]}
    notes |= {
        "options": {},
        "readonly": True,
        "_type": "string",
        "formatMinimum": "a",
        "enum": None,
    }
    names = {"enums": ONE, "schema": ONE, "max": ONE, "pattern": {"const": {"enums": [1]}, **notes}}
    matcher = schema_matcher({"properties": names, **notes})
    assert accepts(matcher, '{"enums":1,"schema":1,"max":1,"pattern":{"enums":[1]}}')
    assert accepts(schema_matcher({"title": "Anything", "x-note": 1}), "[2]")


def test_x_guidance_changes_the_layout_and_keeps_the_rest():
    def takes(text, **options):
        return accepts(schema_matcher({"type": "array", "x-guidance": options}), text)

    assert takes(f'[{" " * 40}"\\u00e8"]', coerce_one_of=False)
    assert not takes(f"[{' ' * 41}]", coerce_one_of=False)
    tight = {"whitespace_flexible": False, "item_separator": ", "}
    assert [takes(text, **tight) for text in ("[1, 2]", "[1,2]", "[ 1]")] == [True, False, False]
    assert [takes(text, whitespace_pattern=r"\n?") for text in ("[\n1]", "[ 1]")] == [True, False]
    assert not takes('["\\u00e8"]', json_allowed_escapes='"\\n')
    for options in ({"item_separator": ";"}, {"whitespace_pattern": ".*"}, {"white": 1}):
        with pytest.raises(SchemaError, match="x-guidance"):
            takes("[]", **options)
    with pytest.raises(SchemaError, match="uniqueItems"):
        schema_matcher({"uniqueItems": True, "x-guidance": {"lenient": True}}, strict=True)


def test_a_wide_object_is_within_llguidances_limits():
    matcher = schema_matcher({"properties": {f"p{i}": ONE for i in range(499)}})
    assert accepts(matcher, '{"p1":1,"p498":1}')
