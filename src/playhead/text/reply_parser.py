"""Splits a reply into reasoning, content and tool calls as it comes.

The readers are generators that yield when they need more text, so a streamed reply and a whole one
go through the same code, and where the chunks are cut changes nothing.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from playhead.text.reply_formats import CALL_ID, ToolFormat
from playhead.text.reply_shape import TOOL_NAME, ReplyShape
from playhead.text.stops import start_of_overlap

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
Kind = Literal["reasoning", "content", "name", "arguments"]

_SPACE = re.compile(r"\s*")
_NEWLINES = re.compile(r"\n*")
_SCALAR = re.compile(r"[\w.+-]*")


class Piece(NamedTuple):
    kind: Kind  # A name starts a call, and arguments add to the last one.
    text: str


class _Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def match(self, pattern: re.Pattern[str]) -> Reading[str]:
        """The pattern is one run of like characters."""
        while True:
            found = pattern.match(self.text, self.at)
            end = found.end() if found else self.at
            if end < len(self.text) or self.ended:
                text, self.at = self.text[self.at : end], end
                return text
            yield

    def take(self, *options: str) -> Reading[str]:
        """The first option that comes next, after any white space. Without one, it stays put."""
        start = self.at
        yield from self.match(_SPACE)
        for option in options:
            while not self.ended and option != (next := self.text[self.at : self.at + len(option)]):
                if not option.startswith(next):
                    break
                yield
            if self.text.startswith(option, self.at):
                self.at += len(option)
                return option
        self.at = start
        return ""

    def comes(self, option: str) -> Reading[bool]:
        found = yield from self.take(option)
        self.at -= len(found)
        return bool(found)

    def through(self, marker: str, emit: Emit) -> Reading[bool]:
        """Emits what comes before the marker. Returns false if the text ends without one."""
        while (found := self.text.find(marker, self.at)) < 0:
            rest = self.text[self.at :]
            safe = len(rest) if self.ended else start_of_overlap(rest, marker)
            self._emit(self.at + safe, emit)
            if self.ended:
                return False
            yield
        self._emit(found, emit)
        self.at += len(marker)
        return True

    def rest(self, emit: Emit) -> Reading[None]:
        while True:
            self._emit(len(self.text), emit)
            yield

    def json(self, emit: Emit) -> Reading[None]:
        """Emits one value as it is written, or as much of it as comes before a closing marker."""
        yield from self.match(_SPACE)
        if not self.text.startswith(("{", "[", '"'), self.at):
            emit((yield from self.match(_SCALAR)))
            return
        depth, quoted, escaped = 0, False, False
        while True:
            for at in range(self.at, len(self.text)):
                char = self.text[at]
                if quoted:
                    quoted, escaped = escaped or char != '"', not escaped and char == "\\"
                elif char in "<`":
                    return self._emit(at, emit)
                else:
                    quoted, depth = char == '"', depth + (char in "{[") - (char in "}]")
                if not (quoted or depth):
                    return self._emit(at + 1, emit)
            self._emit(len(self.text), emit)
            if self.ended:
                return
            yield

    def string(self) -> Reading[str | None]:
        pieces: list[str] = []
        if (yield from self.comes('"')):
            yield from self.json(pieces.append)
        try:
            return str(json.loads("".join(pieces), strict=False)).encode(errors="replace").decode()
        except ValueError:
            return None

    def _emit(self, end: int, emit: Emit) -> None:
        text, self.at = self.text[self.at : end], end
        emit(text)


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.calls = 0
        self._shape = shape
        self._in = _Cursor()
        self._pieces: list[Piece] = []
        self._space = ""  # Held back, since it is no content if a call follows.
        self._reading = self._reply()

    def add(self, text: str, last: bool) -> list[Piece]:
        self._in.text += text
        self._in.ended = last
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reading[None]:
        text, thinking, format = self._in, self._shape.thinking, self._shape.format
        if thinking and ((yield from text.take(thinking.opener)) or self._shape.starts_in_thought):
            yield from text.through(thinking.closer, partial(self._emit, "reasoning"))
            yield from text.match(_NEWLINES)
        if format and not format.bare:
            while (yield from text.through(format.opener, self._content)):
                if not (yield from self._calls(format)):
                    self._content(format.opener)
            self._emit("content", "" if self.calls else self._space)
            return
        if format:
            yield from text.take(format.opener)
            yield from self._calls(format)
        yield from text.rest(partial(self._emit, "content"))

    def _calls(self, format: ToolFormat) -> Reading[bool]:
        """What turns out not to be a call is left to be read as content."""
        text, before, start = self._in, self.calls, self._in.at
        while True:
            for marker in format.before:
                yield from text.take(marker)
            braced = yield from text.comes("{")
            if not (yield from self._json_call() if braced else self._named_call(format.joiners)):
                text.at = start
                return self.calls > before
            for marker in format.after:
                yield from text.take(marker)
            yield from text.match(_SPACE)
            start = text.at
            if not ((yield from text.take(*format.again)) or format.bare):
                return True

    def _json_call(self) -> Reading[bool]:
        text, name, begun = self._in, None, False
        early: list[str] = []  # Arguments that come before the name.
        yield from text.take("{")
        while (key := (yield from text.string())) is not None and (yield from text.take(":")):
            if key == "name" and name is None:
                if not self._may_call(name := (yield from text.string()) or ""):
                    return False
            elif key not in ("arguments", "parameters") or begun or early:
                yield from text.json(len)
            else:
                begun = name is not None
                yield from self._arguments(early.append if name is None else self._begin(name))
            if not (yield from text.take(",")):
                break
        if (yield from text.take("}")) and name and not begun:
            self._begin(name)("".join(early) or "{}")
            return True
        return begun

    def _named_call(self, joiners: Sequence[str]) -> Reading[bool]:
        text = self._in
        yield from text.match(_SPACE)
        if not (joiners and (name := (yield from text.match(TOOL_NAME)))):
            return False
        for joiner in joiners:
            if (yield from text.take(joiner)) == CALL_ID:
                yield from text.match(_SCALAR)
        if found := (yield from text.comes("{")):
            yield from text.json(self._begin(name))
        return found

    def _arguments(self, emit: Emit) -> Reading[None]:
        if (yield from self._in.comes('"')):  # Some write the JSON inside a string.
            emit((yield from self._in.string()) or "")
        else:
            yield from self._in.json(emit)

    def _may_call(self, name: str) -> bool:
        """With no marker, only the name tells a call from an answer that is in JSON."""
        format = self._shape.format
        return name in self._shape.functions if format and format.bare else bool(name)

    def _begin(self, name: str) -> Emit:
        self.calls += 1
        if self.calls > 1 and not self._shape.parallel:
            return len
        self._emit("name", name)
        return partial(self._emit, "arguments")

    def _content(self, text: str) -> None:
        if words := text.rstrip():
            self._emit("content", self._space + words)
            self._space = ""
        self._space += text[len(words) :]

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))
