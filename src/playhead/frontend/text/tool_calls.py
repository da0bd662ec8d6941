"""Reads the calls of tools in a reply, in any of the formats that models write them in."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from playhead.frontend.text.cursor import SCALAR, SPACE, Cursor, Emit, Reading, discard
from playhead.frontend.text.literal_arguments import LiteralReader
from playhead.frontend.text.reply_syntax import Literals, Tags, ToolFormat
from playhead.frontend.text.schema.argument_types import ArgumentTypes
from playhead.frontend.text.tag_arguments import TagReader

TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
CALL_ID = "[CALL_ID]"  # One of Mistral's joiners, which an id follows.

Functions = Mapping[str, Mapping[str, Any]]  # As a request defines them, by name.

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_BOOKKEEPING_KEYS = ("id", "type", "index")
_INDEX = re.compile(r":[0-9]+$")
# What proves to be no call is read again for calls within it, up to this many times the text.
_MOST_REREADS = 8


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
        self._types: dict[str, ArgumentTypes] = {}
        self._reread = 0

    def knows(self, name: str) -> bool:
        return name in self._functions

    def read(self, content: Emit) -> Reading[None]:
        """Reads to the end of the text, and emits whatever is not a call."""
        text, opener = self._text, self._format.opener
        if self._format.bare:
            yield from self._calls(marked=False)
        while (yield from text.through((opener,), content)):
            if self._is_spent or not (yield from self._calls(marked=True)):
                content(opener)

    def read_message(self, recipient: str) -> Reading[bool]:
        """Reads the calls that start the body of a message to a tool, or else stays put."""
        text, format, start = self._text, self._format, self._text.at
        if self._is_spent:
            return False
        if format.opener:
            yield from text.take(format.opener)
            is_call = yield from self._calls(marked=True)
        else:
            name = recipient.removeprefix(format.before[0])
            is_function = self.knows(name) or name not in (recipient, "")
            is_call = is_function and (yield from self._arguments(name))
        if not is_call:
            self._go_back(start)
        return is_call

    @property
    def _is_spent(self) -> bool:
        """Whether so much has been read twice that, for now, another try would not be linear."""
        return self._reread > _MOST_REREADS * self._text.at + 4096

    def _go_back(self, start: int) -> None:
        self._reread += self._text.at - start
        self._text.at = start

    def _calls(self, marked: bool) -> Reading[bool]:
        """Reads a run of calls. What turns out not to be one is left to be read as content."""
        text, format, found = self._text, self._format, False
        while True:
            start = text.at
            again = found and bool((yield from text.take(*format.again)))
            if not (yield from self._call(marked or (again and not format.bare), again)):
                self._go_back(start)
                return found
            found, marked = True, False
            for marker in format.after:
                yield from text.take(marker)
            yield from text.run(SPACE)

    def _call(self, marked: bool, is_introduced: bool) -> Reading[bool]:
        text, format = self._text, self._format
        for marker in format.before:
            is_introduced |= bool((yield from text.take(marker)))
        if (marked or not format.arguments) and (yield from text.comes("{")):
            return (yield from self._json_call(marked))
        if format.arguments:
            return (marked or is_introduced) and (yield from self._other_call(format, marked))
        return marked and (yield from self._named_call())

    def _other_call(self, format: ToolFormat, marked: bool) -> Reading[bool]:
        """Reads a call whose arguments are not JSON. Unless `marked`, it must have a known name."""
        text = self._text
        yield from text.run(SPACE)
        name = yield from text.match(TOOL_NAME)
        namespace, _, rest = name.partition(".")
        if namespace == rest and self.knows(rest) and not self.knows(name):
            name = rest  # Muse may take a tool's name for its namespace too.
        if not (self.knows(name) or (marked and name)):
            return False
        for joiner in format.joiners:
            if not (yield from text.take(joiner)):
                return False
        assert format.arguments
        reader = self._argument_reader(format.arguments, name)
        if not (yield from reader.starts_well()):
            return False
        if self._streamed:
            self.broken |= not (yield from reader.read(self._begin(name)))
            return True
        pieces: list[str] = []
        is_whole = yield from reader.read(pieces.append)
        return is_whole and self._whole(name, "".join(pieces))

    def _argument_reader(self, syntax: Tags | Literals, name: str) -> TagReader | LiteralReader:
        if isinstance(syntax, Literals):
            return LiteralReader(self._text, syntax)
        if name not in self._types:
            self._types[name] = ArgumentTypes(self._functions.get(name, {}).get("parameters") or {})
        return TagReader(self._text, syntax, self._types[name])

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
        yield from text.run(SPACE)
        if not joiners:
            return False
        name = yield from text.match(TOOL_NAME)
        if self._format.numbers_calls:
            name = _INDEX.sub("", name)
        if not name:
            return False
        for joiner in joiners:
            if (yield from text.take(joiner)) == CALL_ID:
                yield from text.run(SCALAR)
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
