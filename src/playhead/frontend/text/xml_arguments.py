"""A call's arguments as Qwen3-Coder and Qwen3.5 write them: each between tags, and strings bare.

    <parameter=tea>\\nmint\\n</parameter>\\n<parameter=cups>\\n2\\n</parameter>\\n

Only the tool's schema tells 2 from "2". A value is read as JSON if it is of a type that the schema
allows, and otherwise as a string.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from playhead.frontend.text.cursor import Cursor, Emit, Reading
from playhead.frontend.text.schema.argument_types import ArgumentTypes, Types

OPEN_PARAMETER, CLOSE_PARAMETER = "<parameter=", "</parameter>"
CALL_ENDS = ("</function>", "</tool_call>")
PARAMETER_NAME = re.compile(r"[^<>\n]{1,256}")
# Models sometimes leave out the closing tag, so a line that starts with the next one ends a value.
UNCLOSED_ENDS = (f"\n{OPEN_PARAMETER}", f"\n{CALL_ENDS[0]}")
# The chat templates print these three as Python does, so the models do too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_JSON_SPACE = " \t\n\r"
_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


def read_xml_arguments(text: Cursor, parameters: Mapping[str, Any], emit: Emit) -> Reading[bool]:
    """Emits the arguments as a JSON object, and tells whether they went on to the call's end."""
    types, separator = ArgumentTypes(parameters), ""
    emit("{")
    while (yield from text.take(OPEN_PARAMETER)):
        name = (yield from text.match(PARAMETER_NAME)).strip()
        if not (name and (yield from text.take(">"))):
            return False
        emit(f"{separator}{_quoted(name)}: ")
        if not (yield from _read_value(text, types.of(name), emit)):
            return False
        separator = ", "
    if not (yield from text.comes(*CALL_ENDS)):
        return False
    emit("}")
    return True


def write_xml_arguments(arguments: Mapping[str, Any]) -> str:
    texts = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in arguments.items()
    }
    return "".join(
        f"{OPEN_PARAMETER}{n}>\n{text}\n{CLOSE_PARAMETER}\n" for n, text in texts.items()
    )


def _read_value(text: Cursor, types: Types, emit: Emit) -> Reading[bool]:
    """Reads through the closing tag. What can only be a string is emitted as it comes."""
    yield from text.match(re.compile(r"\n?"))
    if types == {"string"}:
        emit('"')
        is_whole = yield from _through_end(text, lambda piece: emit(_quoted(piece)[1:-1]))
        emit('"' if is_whole else "")
        return is_whole
    pieces: list[str] = []
    if "string" not in types and (yield from text.comes("{", "[")):
        yield from text.json(pieces.append)  # Its strings may hold tags.
    is_whole = yield from _through_end(text, pieces.append)
    emit(_as_json("".join(pieces), types) if is_whole else "")
    return is_whole


def _through_end(text: Cursor, emit: Emit) -> Reading[bool]:
    """Emits a value's text. A closing tag that no other tag follows is a part of it."""
    ends = (f"\n{CLOSE_PARAMETER}", CLOSE_PARAMETER, *UNCLOSED_ENDS)
    while end := (yield from text.through(ends, emit)):
        if end in UNCLOSED_ENDS:
            text.at -= len(end)
        if (yield from text.comes(OPEN_PARAMETER, *CALL_ENDS)):
            return True
        emit(end)
    return False


def _as_json(written: str, types: Types) -> str:
    """Keeps JSON as it is written, so that no number loses a digit."""
    bare = written.strip(_JSON_SPACE)
    bare = PYTHON_WORDS.get(bare, bare)
    kind = "string" if bare.startswith('"') else _TYPE_BY_START.get(bare[:1], "number")
    if "string" in types and (kind == "string" or kind not in types):
        return _quoted(written)
    try:
        json.loads(bare, parse_int=str, parse_constant=int)  # NaN is no JSON, and int() refuses it.
    except (ValueError, RecursionError):
        return _quoted(written)
    return bare


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
