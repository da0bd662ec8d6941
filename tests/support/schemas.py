"""Random JSON schemas, random values, and walks through a grammar a byte at a time."""

import json

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from playhead.frontend.text.schema.compiler import schema_to_lark

END = 256
KEYS = ["a", "b", "ab", "è", "a/b", "x-1"]
NUMBERS = [0, 1, -1, 2, 7, 10, 15, -20, 0.5, -0.25, 0.1, 2.0, 99.99, 1e-7, 1e22, 1.5e300, 2**53 + 1]
NUMBERS += [1234567890123456789, 2**63 - 1, -(2**63), 10**30]
TEXTS = ["", "a", "ab", "b1", "Liège", "a/b", '"\\\n', "😀", "2024-02-29", "2023-02-29", "1.2.3.4"]
PATTERNS = ["^a", "b$", "^[a-c]{1,3}$", "[0-9]", "^(a|è)+$", "^[^a]*$", "^x-", "(^a$)|(^b)", "^.?$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


class Bytes:
    bos_token_id, eos_token_id, special_token_ids = None, END, (END,)
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")

    def __call__(self, text):
        return list(text)


BYTES = LLTokenizer(TokenizerWrapper(Bytes()), slices=[])
# Ends come often, so that walks are short. So do escapes, and the bytes of the keys above.
WEIGHTS = np.ones(END + 1)
WEIGHTS[[*b'",]}', END]] = 60
WEIGHTS[[*b"\\u0169ab"]] = 25


def lark_matcher(source):
    matcher = LLMatcher(BYTES, json.dumps({"grammars": [{"lark_grammar": source}]}), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def schema_matcher(schema, strict=None):
    return lark_matcher(schema_to_lark(schema, strict))


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()


def walk(matcher, chance, longest=150, ending=""):
    """A random text of the grammar, or None if it runs too long. It often tries the `ending`."""
    matcher, text = matcher.deep_copy(), bytearray()
    while len(text) < longest:
        tail = [*ending.encode()]
        if tail and chance.random() < 0.3 and matcher.validate_tokens(tail) == len(tail):
            matcher.consume_tokens(tail)
            text.extend(tail)
        mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (matcher.get_error(), text)
        weights = (mask[: END + 1] * WEIGHTS).cumsum()
        byte = int(weights.searchsorted(chance.random() * weights[-1], side="right"))
        if byte == END:
            return text.decode()
        matcher.consume_token(byte)
        text.append(byte)
    return None


def random_value(chance, depth=2):
    kind = chance.randrange(7 if depth else 5)
    if kind == 5:
        return [random_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    if kind == 6:
        keys = sorted(chance.sample(KEYS, chance.randrange(3)))
        return {key: random_value(chance, depth - 1) for key in keys}
    return chance.choice([[None, True, False], NUMBERS, NUMBERS, TEXTS, TEXTS][kind])


def random_schema(chance):
    definition = _schema(chance, 1, refers=False)
    return {**_schema(chance, 2, refers=True), "$defs": {"d": definition}}


def _schema(chance, depth, refers):
    def inner():
        if not depth or chance.random() < 0.15:
            return chance.choice([True, False, {}, {"not": {}}, {"type": chance.choice(TYPES)}])
        return _schema(chance, depth - 1, refers)

    def some(options):
        return chance.sample(options, chance.randint(1, 3))

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def count():
        return chance.randrange(4)

    def number():
        return chance.choice(NUMBERS)

    of_numbers = dict.fromkeys(
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), number
    )
    # jsonschema divides doubles, which is exact only for such steps.
    of_numbers["multipleOf"] = lambda: chance.choice([1, 2, 3, 10, 0.5, 0.25])
    by_type = {
        "integer": of_numbers,
        "number": of_numbers,
        "string": {
            **dict.fromkeys(("minLength", "maxLength"), count),
            "pattern": lambda: chance.choice(PATTERNS),
            "format": lambda: chance.choice(["date", "ipv4", "ipv6", "uuid", "email"]),
        },
        "array": {
            **dict.fromkeys(("minItems", "maxItems"), count),
            "items": inner,
            "prefixItems": several,
        },
        "object": {
            **dict.fromkeys(("minProperties", "maxProperties"), count),
            "properties": lambda: {key: inner() for key in some(KEYS)},
            "required": lambda: some(KEYS),
            "patternProperties": lambda: {pattern: inner() for pattern in some(PATTERNS)},
            "additionalProperties": inner,
            "propertyNames": lambda: {"pattern": chance.choice(PATTERNS)},
        },
    }
    general = {
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), several),
        "not": inner,
        "const": lambda: random_value(chance),
        "enum": lambda: [random_value(chance) for _ in range(6)],
        **({"$ref": lambda: "#/$defs/d"} if refers else {}),
    }
    kind = chance.choice([*by_type, "object"])
    schema = {"type": chance.choice([kind, kind, [kind, "null"]])} if chance.random() < 0.7 else {}
    for makers, share in ((by_type[kind], 0.4), (general, 0.09)):
        schema |= {key: make() for key, make in makers.items() if chance.random() < share}
    return dict(chance.sample([*schema.items()], len(schema)))
