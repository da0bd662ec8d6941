"""Splits a reply into reasoning, content and tool calls as it comes."""

import re
from functools import partial
from typing import Literal, NamedTuple

from playhead.frontend.text.cursor import Cursor, Emit, Reading, discard
from playhead.frontend.text.reply_formats import Thinking
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.tool_calls import CallReader, ToolFormat, find_calls

Kind = Literal["reasoning", "content", "name", "arguments"]

_NEWLINES = re.compile(r"\n*")


class Piece(NamedTuple):
    """Some text of a reply, with the part of the reply that it belongs to."""

    kind: Kind  # A name starts a call, and arguments add to the last one.
    text: str


class ReplyParser:
    """Parses one reply as it comes. Unless it `separates_reasoning`, that stays in the content."""

    def __init__(self, shape: ReplyShape, streamed: bool, separates_reasoning: bool = True) -> None:
        self._shape = shape
        self._separates_reasoning = separates_reasoning
        self._in = Cursor()
        self._is_cut = False
        self._calls = 0
        self._call_reader = shape.format and CallReader(
            self._in, shape.format, shape.functions, self._begin, streamed
        )
        self._pieces: list[Piece] = []
        self._space = ""  # Held back, since it is no content if a call follows.
        self._reading = self._reply()

    @property
    def has_whole_calls(self) -> bool:
        """Whether the reply calls tools, and no call that has been sent turned out broken."""
        return bool(self._call_reader and self._calls and not self._call_reader.broken)

    def add(self, text: str, finish_reason: str | None) -> list[Piece]:
        """Takes the reply's next text, and returns the pieces that are now certain."""
        self._in.text += text
        self._in.ended = finish_reason is not None
        self._is_cut = finish_reason not in (None, "stop")
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reading[None]:
        content = self._content if self._call_reader else partial(self._emit, "content")
        if self._shape.thinking:
            yield from self._thought(self._shape.thinking, content)
        if self._call_reader:
            yield from self._call_reader.read(content)
            self._emit("content", "" if self._calls else self._space)
        else:
            yield from self._in.rest(content)

    def _thought(self, thinking: Thinking, content: Emit) -> Reading[None]:
        """Reads the reasoning, if the reply starts with any."""
        text, format = self._in, self._shape.format
        if not ((yield from text.take(thinking.opener)) or self._shape.starts_in_thought):
            return
        think = partial(self._emit, "reasoning") if self._separates_reasoning else content
        tag = discard if self._separates_reasoning else content
        tag(text.text[: text.at])
        # A grammar binds no call within a thought.
        openers = [format.opener] if format and not self._shape.binds_calls else []
        while True:
            end = yield from text.through([thinking.closer, *openers], think)
            if end not in openers:
                break
            assert format
            if format.joiners or (yield from text.comes("{", *format.before)):
                if (yield from self._call_ends_thought(thinking, format)):
                    text.at -= len(end)
                    return
                openers = []  # The rest has been looked through, once for all.
            think(end)
        tag(end + (yield from text.match(_NEWLINES)))

    def _call_ends_thought(self, thinking: Thinking, format: ToolFormat) -> Reading[bool]:
        """Returns whether a call's opener starts a real call, in a thought that is never closed.

        A thought may also just draft a call, so what follows is held back until that is known.
        """
        text, start = self._in, self._in.at
        is_closed = yield from text.through([thinking.closer], discard)
        text.at = start
        if is_closed or self._is_cut:
            return False
        return bool(find_calls(format.opener + text.text[start:], format, self._shape.functions))

    def _begin(self, name: str) -> Emit:
        self._calls += 1
        if self._calls > 1 and not self._shape.parallel:
            return discard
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
