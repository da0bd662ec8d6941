"""Reads the calls of tools in a reply, in any of the formats that models write them in."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from playhead.frontend.text.cursor import SCALAR, SPACE, Cursor, Emit, Reading, discard
from playhead.frontend.text.xml_arguments import CALL_ENDS, OPEN_PARAMETER, read_xml_arguments

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
CALL_ID = "[CALL_ID]"  # One of Mistral's joiners, which an id follows.

Functions = Mapping[str, Mapping[str, Any]]  # As a request defines them, by name.

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_BOOKKEEPING_KEYS = ("id", "type", "index")


@dataclass(frozen=True)
class ToolFormat:
    """How a family of models writes tool calls: opener, first, call, separator, call, closer.

    A reader is more forgiving. It takes whichever of `before` and `after` are there, in their
    order. A further call comes after one of `again` or a new opener, or has a known name.
    """

    name: str
    opener: str
    call: str  # With NAME and ARGUMENTS in their places.
    separator: str
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    again: tuple[str, ...] = ()
    first: str = ""
    closer: str = ""
    joiners: tuple[str, ...] = ()  # If a call may be a bare name and then its arguments: between.
    bare: bool = False  # The opener may be left out, from calls that start a reply.
    xml: bool = False  # Arguments are between tags, and the name follows the one marker `before`.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, *self.before, *self.after, *self.joiners)


class CallReader:
    """Gives each call's name to `begin`, and its arguments to what that returns.

    Text whose arguments are no JSON object is no call. A stream cannot wait to see, so there a call
    begins once its arguments start as an object does, and `broken` tells if they went on otherwise.
    """

    def __init__(
        self,
        text: Cursor,
        format: ToolFormat,
        functions: Functions,
        begin: Callable[[str], Emit],
        streamed: bool,
    ) -> None:
        self.broken = False
        self._text = text
        self._format = format
        self._functions = functions
        self._begin = begin
        self._streamed = streamed

    def read(self, content: Emit) -> Reading[None]:
        """Reads to the end of the text, and emits whatever is not a call."""
        if self._format.bare:
            yield from self._calls(marked=False)
        while (yield from self._text.through([self._format.opener], content)):
            if not (yield from self._calls(marked=True)):
                content(self._format.opener)

    def _calls(self, marked: bool) -> Reading[bool]:
        """Reads a run of calls. What turns out not to be one is left to be read as content."""
        text, format, found = self._text, self._format, False
        while True:
            start = text.at
            if found and (yield from text.take(*format.again)) and not format.bare:
                marked = True
            read_call = self._xml_call if format.xml else self._call
            if not (yield from read_call(marked)):
                text.at = start
                return found
            found, marked = True, False
            for marker in format.after:
                yield from text.take(marker)
            yield from text.match(SPACE)

    def _call(self, marked: bool) -> Reading[bool]:
        for marker in self._format.before:
            yield from self._text.take(marker)
        if (yield from self._text.comes("{")):
            return (yield from self._json_call(marked))
        return marked and (yield from self._named_call())

    def _xml_call(self, marked: bool) -> Reading[bool]:
        text = self._text
        if not (yield from text.take(*self._format.before)):
            return False
        name = yield from text.match(TOOL_NAME)
        if not (name in self._functions or (marked and name)):
            return False
        if not (
            (yield from text.take(">")) and (yield from text.comes(OPEN_PARAMETER, *CALL_ENDS))
        ):
            return False
        parameters = self._functions.get(name, {}).get("parameters") or {}
        if self._streamed:
            self.broken |= not (yield from read_xml_arguments(text, parameters, self._begin(name)))
            return True
        pieces: list[str] = []
        is_whole = yield from read_xml_arguments(text, parameters, pieces.append)
        return is_whole and self._whole(name, "".join(pieces))

    def _json_call(self, marked: bool) -> Reading[bool]:
        """Reads a call that is a JSON object. Unless `marked`, it must have a known name."""
        text, name, depth = self._text, "", 1
        begun = has_other_keys = False
        early: list[str] = []  # Arguments that come before the name.
        yield from text.take("{")
        while depth:
            key = yield from text.string()
            if not (key and (yield from text.take(":"))):
                break
            if key == "function" and (yield from text.take("{")):  # As the HTTP API nests it.
                depth += 1
                continue
            if key in ("name", "function") and not name:
                name = (yield from text.string()) or ""
                if not (name in self._functions or (marked and name)):
                    return False
            elif key not in _ARGUMENT_KEYS or begun or early:
                has_other_keys |= key not in _BOOKKEEPING_KEYS
                yield from text.json(discard)
            elif not name:
                yield from text.json(early.append)
            else:
                begun = yield from self._arguments(name)
                if not begun:
                    return False
            while depth and (yield from text.take("}")):
                depth -= 1
            if depth and not (yield from text.take(",")):
                break
        if begun or depth or not name:
            return begun
        # Other keys may be the arguments, which a call without them would lose.
        return bool(early or not has_other_keys) and self._whole(name, "".join(early) or "{}")

    def _named_call(self) -> Reading[bool]:
        """Reads a call that is a bare name and then its arguments."""
        text, joiners = self._text, self._format.joiners
        yield from text.match(SPACE)
        if not joiners:
            return False
        name = yield from text.match(TOOL_NAME)
        if not name:
            return False
        for joiner in joiners:
            if (yield from text.take(joiner)) == CALL_ID:
                yield from text.match(SCALAR)
        return (yield from text.comes("{")) and (yield from self._arguments(name))

    def _arguments(self, name: str) -> Reading[bool]:
        """Reads a call's arguments, and begins it if they are an object."""
        text, start = self._text, self._text.at
        starts_well = (yield from text.take("{")) and (yield from text.comes('"', "}"))
        text.at = start
        if not (self._streamed and starts_well):
            yield from text.json(discard)
            return self._whole(name, text.text[start : text.at])
        emit, escaper = self._begin(name), _Escaper()
        yield from text.json(lambda piece: emit(escaper.add(piece)))
        self.broken |= _as_object(text.text[start : text.at]) is None
        return True

    def _whole(self, name: str, written: str) -> bool:
        if arguments := _as_object(written):
            self._begin(name)(arguments)
        return bool(arguments)


def find_calls(text: str, format: ToolFormat, functions: Functions) -> list[tuple[str, str]]:
    """Returns the name and the arguments of each call in a whole text."""
    calls: list[tuple[str, str]] = []

    def begin(name: str) -> Emit:
        return lambda arguments: calls.append((name, arguments))

    cursor = Cursor()
    cursor.text, cursor.ended = text, True
    next(CallReader(cursor, format, functions, begin, streamed=False).read(discard), None)
    return calls


class _Escaper:
    """Escapes the line breaks and the like that models leave raw in JSON's strings."""

    def __init__(self) -> None:
        self._quoted = self._escaped = False

    def add(self, text: str) -> str:
        chars = []
        for char in text:
            is_raw = self._quoted and not self._escaped and char < " "
            chars.append(json.dumps(char)[1:-1] if is_raw else char)
            self._quoted ^= char == '"' and not self._escaped
            self._escaped = char == "\\" and not self._escaped
        return "".join(chars)


def _as_object(written: str) -> str | None:
    """Returns the arguments as the text of a JSON object, or None if they cannot be read as one."""
    with suppress(ValueError, RecursionError):
        if written.lstrip().startswith('"'):  # Some write the JSON inside a string.
            inner: str = json.loads(written, strict=False)
            written = inner.encode(errors="replace").decode().strip() or "{}"
        written = _Escaper().add(written.strip())
        if written == "null":
            return "{}"
        if isinstance(json.loads(written, parse_int=str, parse_constant=_refuse), dict):
            return written
    return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")
