"""A reply's grammar as plain data: a JSON schema, a regex, a list of choices, Lark or GBNF."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from playhead.errors import RequestError
from playhead.frontend.text.python_types import PythonType, schema_of

MAX_GRAMMAR_LENGTH = 256 << 10

_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)

# A schema, a regex, or a grammar in GBNF or Lark. It may have a "name" by which the first part
# refers to it, and for errors, a "field" of its own and the name of the tool that it is "about".
Part = Mapping[str, Any]


@dataclass(frozen=True)
class Grammar:
    """What a reply must match. Its first part is the start, and may refer to the others."""

    field: str  # Of the request, for errors.
    parts: Sequence[Part]


def schema_part(schema: Mapping[str, Any], strict: bool | None, is_object: bool = False) -> Part:
    """Makes a JSON schema's part. What cannot be enforced is an error unless `strict` is false."""
    return {"schema": dict(schema), "strict": strict, "is_object": is_object}


def read_grammar(field: str, value: Any) -> Grammar:
    """Reads the value of the `SamplingParams` field that has this name."""
    try:
        part = _part(field, value)
        check_length(field, part.get("schema", value))
        return Grammar(field, [part])
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise RequestError(field, f"is not valid: {error!s:.300}") from error


def _part(field: str, value: Any) -> Part:
    match field, value:
        case "json_schema", str():
            return _part(field, dict(json.loads(value).items()))
        case "json_schema", Mapping():
            return schema_part(value, strict=None)
        case "json_schema", _ if isinstance(value, PythonType):
            # Not strict: what a grammar cannot enforce, the type checks when the reply is parsed.
            return schema_part(schema_of(value), strict=False)
        case "regex", str():
            value.encode()  # Half of a surrogate pair is an error.
            return {"regex": value}
        case "grammar", str():
            return {"gbnf" if _GBNF_RULE.search(value) else "lark_grammar": value}
        case "choice", [_, *_] if all(isinstance(option, str) for option in value):
            return {"lark_grammar": "start: TEXT\nTEXT: " + " | ".join(map(json.dumps, value))}
    kinds = {"json_schema": "a JSON object", "choice": "a list of one or more strings"}
    raise RequestError(field, f"must be {kinds.get(field, 'a string')}")


def check_length(field: str, *values: object) -> None:
    """Refuses texts that are too long together. Any other value counts as its shortest JSON."""
    shortest = partial(json.dumps, ensure_ascii=False, separators=(",", ":"))
    length = sum(len(value if isinstance(value, str) else shortest(value)) for value in values)
    if length > MAX_GRAMMAR_LENGTH:
        raise RequestError(field, f"is longer than {MAX_GRAMMAR_LENGTH:,} characters")
