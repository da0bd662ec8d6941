"""Reads a call's arguments from between tags, such as `<parameter=cups>2</parameter>`, as JSON.

Strings are bare, so only the tool's schema tells 2 from "2". A value is read as JSON if it is of a
type that the schema allows, and otherwise as a string.
"""

import json
import re

from playhead.frontend.text.cursor import Cursor, Emit, Reading, quoted
from playhead.frontend.text.reply_syntax import PYTHON_WORDS, Tags
from playhead.frontend.text.schema.argument_types import ArgumentTypes, Types

TAG_KEY = re.compile(r'[^<>"\n]{1,256}')

_STRING: Types = frozenset({"string"})
_JSON_SPACE = " \t\n\r"
_TYPE_BY_START = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}
_BETWEEN_TAGS = re.compile(r"\s+|(?<=>)(?=<)")


class TagReader:
    """Reads the arguments of one call. What can only be a string is emitted as it comes."""

    def __init__(self, text: Cursor, tags: Tags, types: ArgumentTypes) -> None:
        self._text = text
        self._tags = tags
        self._types = types

    def starts_well(self) -> Reading[bool]:
        """Returns whether an argument or the call's end comes next."""
        return self._text.comes(self._tags.opening, *self._tags.call_ends)

    def read(self, emit: Emit) -> Reading[bool]:
        """Emits the arguments as a JSON object, and tells whether they went on to the call's end.

        If not, all that has been read is in what was emitted.
        """
        text, separator = self._text, ""
        emit("{")
        while not (yield from text.comes(*self._tags.call_ends)):
            start = text.at
            if not (found := (yield from self._key())):
                text.at = start
                return False
            key, types = found
            emit(f"{separator}{quoted(key)}: ")
            if not (yield from self._value(types, emit)):
                return False
            separator = ", "
        emit("}")
        return True

    def _key(self) -> Reading[tuple[str, Types] | None]:
        """Reads up to a value, and returns its key and the types that it may have."""
        text, tags = self._text, self._tags
        if not (yield from text.take(tags.opening)):
            return None
        if not (key := (yield from text.match(TAG_KEY)).strip()):
            return None
        types = self._types.of(key)
        if not tags.string_argument:
            return (key, types) if (yield from self._take_tags(tags.pieces.middle)) else None
        # Where the tags name a type that the schema does not allow, the schema decides.
        if (yield from self._take_tags(tags.string_pieces.middle)):
            return key, types & _STRING or types
        if (yield from self._take_tags(tags.pieces.middle)):
            return key, types - _STRING or types
        return None

    def _take_tags(self, written: str) -> Reading[bool]:
        """Reads some tags, however they are spaced, or else stays put."""
        start = self._text.at
        for part in _BETWEEN_TAGS.split(written):
            if not (yield from self._text.take(part)):
                self._text.at = start
                return False
        return True

    def _value(self, types: Types, emit: Emit) -> Reading[bool]:
        """Reads a value and its closing tag."""
        text = self._text
        if padding := self._tags.padding:
            yield from text.match(re.compile(re.escape(padding)))
        if types == _STRING:
            emit('"')
            is_whole = yield from self._through_end(lambda piece: emit(quoted(piece)[1:-1]))
            emit('"' if is_whole else "")
            return is_whole
        pieces: list[str] = []
        if "string" not in types and (yield from text.comes("{", "[")):
            yield from text.json(pieces.append)  # Its strings may hold tags.
        is_whole = yield from self._through_end(pieces.append)
        emit(_as_json("".join(pieces), types) if is_whole else "".join(pieces))
        return is_whole

    def _through_end(self, emit: Emit) -> Reading[bool]:
        """Emits a value's text. A closing tag that no other tag follows is a part of it."""
        text, ends = self._text, self._tags.value_ends
        while end := (yield from text.through(ends, emit)):
            if not end.endswith(ends[0]):  # The closing tag is missing, and this is the next.
                text.at -= len(end)
            if (yield from self.starts_well()):
                return True
            emit(end)
        return False


def _as_json(written: str, types: Types) -> str:
    """Keeps JSON as it is written, so that no number loses a digit."""
    bare = written.strip(_JSON_SPACE)
    bare = PYTHON_WORDS.get(bare, bare)
    kind = "string" if bare.startswith('"') else _TYPE_BY_START.get(bare[:1], "number")
    if "string" in types and (kind == "string" or kind not in types):
        return quoted(written)
    try:
        json.loads(bare, parse_int=str, parse_constant=int)  # NaN is no JSON, and int() refuses it.
    except (ValueError, RecursionError):
        return quoted(written)
    return bare
