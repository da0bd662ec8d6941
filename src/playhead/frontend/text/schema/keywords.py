"""The keywords that bind a value, what each takes, and the ways in which they get misspelt."""

import math
import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any, NamedTuple

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


class SchemaError(ValueError):
    """A schema is not valid, or asks for something that a grammar cannot enforce."""


class Kind(NamedTuple):
    """What a keyword's value must be: in words for an error, and as a test."""

    words: str
    fits: Callable[[Any], bool]


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_list(value: Any, fits: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(fits, value))


SCHEMA = Kind("a schema", _is_schema)
SCHEMAS = Kind("a list of schemas", lambda value: _is_list(value, _is_schema))
SCHEMA_MAP = Kind("an object of schemas", lambda value: isinstance(value, dict))
_ANY = Kind("anything", lambda value: True)
_TEXT = Kind("a string", lambda value: isinstance(value, str))
_TEXTS = Kind("a list of strings", lambda value: _is_list(value, _TEXT.fits))
_NUMBER = Kind("a number", _is_number)
_BOUND = Kind("a number", lambda value: _is_number(value) or isinstance(value, bool))  # Draft 4.
_COUNT = Kind("a whole number", lambda value: _is_number(value) and value >= 0 and value % 1 == 0)
_TYPE = Kind(
    f"one of {', '.join(TYPES)}, or a list of them",
    lambda value: value in TYPES or _is_list(value, TYPES.__contains__),
)

_OF_NUMBERS = {
    "minimum": _NUMBER,
    "maximum": _NUMBER,
    "exclusiveMinimum": _BOUND,
    "exclusiveMaximum": _BOUND,
    "multipleOf": Kind("a number above 0", lambda value: _is_number(value) and value > 0),
}
# The keywords that bind values of one type and let all others pass.
BY_TYPE: dict[str, dict[str, Kind]] = {
    "null": {},
    "boolean": {},
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "string": {"minLength": _COUNT, "maxLength": _COUNT, "pattern": _TEXT, "format": _TEXT},
    "array": {
        "items": Kind("a schema", lambda value: SCHEMA.fits(value) or SCHEMAS.fits(value)),
        "prefixItems": SCHEMAS,
        "additionalItems": SCHEMA,
        "minItems": _COUNT,
        "maxItems": _COUNT,
        "uniqueItems": Kind("true or false", lambda value: isinstance(value, bool)),
        "contains": _ANY,
        "unevaluatedItems": _ANY,
    },
    "object": {
        "properties": SCHEMA_MAP,
        "patternProperties": SCHEMA_MAP,
        "additionalProperties": SCHEMA,
        "propertyNames": SCHEMA,
        "required": _TEXTS,
        "minProperties": _COUNT,
        "maxProperties": _COUNT,
        "dependencies": _ANY,
        "dependentRequired": _ANY,
        "dependentSchemas": _ANY,
        "unevaluatedProperties": _ANY,
    },
}
FOR_ALL_TYPES = {
    "type": _TYPE,
    "enum": Kind("a list", lambda value: isinstance(value, list)),
    "const": _ANY,
    "allOf": SCHEMAS,
    "anyOf": SCHEMAS,
    "oneOf": SCHEMAS,
    "not": SCHEMA,
    "if": _ANY,
    "$ref": _TEXT,
    "$dynamicRef": _ANY,
    "$recursiveRef": _ANY,
}
KEYWORDS = FOR_ALL_TYPES | {name: kind for each in BY_TYPE.values() for name, kind in each.items()}
UNENFORCEABLE = {name for name, kind in KEYWORDS.items() if kind is _ANY} - {"const"}

_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "nullable", "id"),
    *("readOnly", "writeOnly", "definitions", "contentEncoding", "contentMediaType"),
    *("contentSchema", "then", "else", "minContains", "maxContains", "discriminator"),
}
# Left out are those that nearly any word is close to, as "cost" and "note" are.
_BY_LETTERS = {name.lower(): name for name in KEYWORDS if name not in ("const", "not", "if")}
_OTHER_WORDS = {
    **dict.fromkeys(("const", "constant"), "const"),
    **dict.fromkeys(("choices", "enumvalues", "allowedvalues"), "enum"),
    **dict.fromkeys(("min", "minvalue", "ge", "gte"), "minimum"),
    **dict.fromkeys(("max", "maxvalue", "le", "lte"), "maximum"),
    **dict.fromkeys(("property", "props"), "properties"),
    **dict.fromkeys(("regex", "regexp"), "pattern"),
    "gt": "exclusiveMinimum",
    "lt": "exclusiveMaximum",
    "minlen": "minLength",
    "maxlen": "maxLength",
}


def is_unknown(key: str) -> bool:
    """Returns whether a key is not a keyword, an annotation, or marked as a vendor's own."""
    known = key in KEYWORDS or key in _ANNOTATIONS
    return not (known or key.lower().startswith(("x-", "x_", "$", "_", "@")))


def meant_keyword(key: str, value: Any) -> str | None:
    """Returns the keyword that an unknown key stands for, going by its spelling and its value."""
    if not is_unknown(key) or value is None:
        return None
    letters = re.sub(r"[\s_-]", "", key.lower())
    if letters == "ref":
        return "$ref" if isinstance(value, str) and value.startswith("#") else None
    close = [each for each in _BY_LETTERS if sorted(each) == sorted(letters)]
    close += get_close_matches(letters[:50], _BY_LETTERS, n=1, cutoff=0.85)
    meant = _OTHER_WORDS.get(letters) or (_BY_LETTERS[close[0]] if close else None)
    return meant if meant and KEYWORDS[meant].fits(value) else None
