"""Splits a reply into reasoning, content and tool calls as it comes."""

import json
import re
from functools import partial
from typing import Literal, NamedTuple

from playhead.frontend.text.channels import ChannelReader
from playhead.frontend.text.cursor import Cursor, Emit, Reading, SpecialTokens, discard
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.reply_syntax import Thinking, ToolFormat
from playhead.frontend.text.schema.argument_types import argument_names
from playhead.frontend.text.tool_calls import CallReader

Kind = Literal["reasoning", "content", "name", "arguments"]

_NEWLINES = re.compile(r"\n*")


class Piece(NamedTuple):
    """Some text of a reply, with the part of the reply that it belongs to."""

    kind: Kind  # A name starts a call, and arguments add to the last one.
    text: str


class ReplyParser:
    """Parses one reply as it comes. Unless it `separates_reasoning`, that stays in the content."""

    def __init__(
        self,
        shape: ReplyShape,
        streamed: bool,
        separates_reasoning: bool = True,
        special: SpecialTokens | None = None,
    ) -> None:
        self._shape = shape
        self._separates_reasoning = separates_reasoning
        if shape.thinking and shape.thinking.stays_in_content:
            self._separates_reasoning = False
        self._in = Cursor(special or SpecialTokens())
        self._calls = 0
        self._call_reader: CallReader | None = None
        if format := shape.format:
            self._call_reader = CallReader(self._in, format, shape.functions, self._begin, streamed)
        self._pieces: list[Piece] = []
        self._space: list[str] = []  # Held back, since it is no content if a call follows.
        self._reading = self._reply()

    @property
    def has_whole_calls(self) -> bool:
        """Whether the reply calls tools, and no call that has been sent turned out broken."""
        return bool(self._call_reader and self._calls and not self._call_reader.broken)

    def add(self, text: str, finish_reason: str | None) -> list[Piece]:
        """Takes the reply's next text, and returns the pieces that are now certain."""
        self._in.add(text)
        self._in.ended = finish_reason is not None
        self._in.is_cut = finish_reason not in (None, "stop")
        next(self._reading, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def _reply(self) -> Reading[None]:
        content = self._content if self._call_reader else partial(self._emit, "content")
        shape = self._shape
        if shape.channels:
            think = partial(self._emit, "reasoning")
            reader = ChannelReader(
                self._in,
                shape.channels,
                self._call_reader,
                think if self._separates_reasoning else None,
                content,
            )
            yield from reader.read(shape.starts_in_thought, shape.starts_in_answer)
        else:
            if shape.thinking:
                yield from self._thought(shape.thinking, content)
            yield from (self._call_reader.read if self._call_reader else self._in.rest)(content)
        self._emit("content", "" if self._calls else "".join(self._space))

    def _thought(self, thinking: Thinking, content: Emit) -> Reading[None]:
        """Reads the reasoning, if the reply starts with any."""
        text, format = self._in, self._shape.format
        if not ((yield from text.take(thinking.opener)) or self._shape.starts_in_thought):
            return
        think = partial(self._emit, "reasoning") if self._separates_reasoning else content
        tag = discard if self._separates_reasoning else content
        tag(text.text[: text.at] or (thinking.opener if thinking.stays_in_content else ""))
        # A grammar binds no call within a thought, so one that must fit its schema is not there.
        openers = [format.opener] if format and not self._shape.holds_to_schemas else []
        while True:
            end = yield from text.through((thinking.closer, *openers), think)
            if end not in openers:
                break
            assert format
            if (yield from text.comes("{", *format.before, *self._shape.functions)):
                if (yield from self._call_ends_thought(thinking, format)):
                    text.at -= len(end)
                    return
                openers = []  # The rest has been looked through, once for all.
            think(end)
        tag(end + (yield from text.run(_NEWLINES)))

    def _call_ends_thought(self, thinking: Thinking, format: ToolFormat) -> Reading[bool]:
        """Returns whether a call's opener starts a real call, in a thought that is never closed.

        A thought may also just draft a call, so what follows is held back until that is known.
        """
        text, start, calls = self._in, self._in.at, list[tuple[str, str]]()

        def note(name: str) -> Emit:
            return lambda arguments: calls.append((name, arguments))

        if not ((yield from text.through((thinking.closer,), discard)) or text.is_cut):
            text.at = start - len(format.opener)
            yield from CallReader(text, format, self._shape.functions, note, False).read(discard)
        text.at = start
        return bool(calls) and all(self._is_offered(*call) for call in calls)

    def _is_offered(self, name: str, arguments: str) -> bool:
        """Returns whether a call has only names that a grammar would have allowed."""
        if name not in self._shape.functions:
            return False
        names = argument_names(self._shape.functions[name].get("parameters"))
        return names is None or json.loads(arguments, parse_int=str).keys() <= {*names}

    def _begin(self, name: str) -> Emit:
        self._calls += 1
        if self._calls > 1 and not self._shape.parallel:
            return discard
        self._emit("name", name)
        return partial(self._emit, "arguments")

    def _content(self, text: str) -> None:
        if words := text.rstrip():
            self._emit("content", "".join(self._space) + words)
            self._space.clear()
        self._space.append(text[len(words) :])

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))
