"""The kinds of row in `reply_formats.py`. One row serves to read a reply and to constrain it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

# The parts of a message's header, which Harmony and Muse share.
NEXT_MESSAGE, BODY = "<|start|>assistant", "<|message|>"
RECIPIENT, CHANNEL, CONTENT_TYPE = "to=", "<|channel|>", "<|constrain|>"

# Some chat templates print these three as Python does, so the models do too.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_PLACEHOLDER = re.compile("NAME|INDEX|ARGUMENTS|KEY|VALUE")


@dataclass(frozen=True)
class Channels:
    """A reply as a series of messages, each with a header that says what it is."""

    thought: str
    preamble: str  # Text for the user, after which the reply goes on.
    answers: tuple[str, ...]
    end: str  # Of a message that another follows.
    last_ends: tuple[str, ...]  # End tokens, which a text holds only under `ignore_eos`.

    @property
    def markers(self) -> tuple[str, ...]:
        return (NEXT_MESSAGE, BODY, CHANNEL, CONTENT_TYPE, self.end, *self.last_ends)


@dataclass(frozen=True)
class Thinking:
    """The tags around a model's reasoning."""

    opener: str
    closer: str
    channels: Channels | None = None
    stays_in_content: bool = False  # With both of its tags, even if the prompt has the opener.

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.opener, self.closer, *(self.channels.markers if self.channels else ()))

    @property
    def before_answer(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The ways in which all that precedes the answer can begin, and can end."""
        if not self.channels:
            return (self.opener,), (self.closer,)
        closers = tuple(header.strip() + BODY for header in self.channels.answers)
        return (NEXT_MESSAGE, RECIPIENT, CHANNEL), closers


class TagPieces(NamedTuple):
    """The fixed text of one argument: opening, key, middle, value, closing."""

    opening: str
    middle: str
    closing: str


@dataclass(frozen=True)
class Tags:
    """Arguments as in XML: each between tags, with a string bare and any other value as JSON."""

    argument: str  # With KEY and VALUE in their places.
    call_ends: tuple[str, ...]  # One of these follows the last argument.
    string_argument: str = ""  # If the tags tell a string from other values.
    padding: str = ""  # On both sides of a value.

    @cached_property
    def pieces(self) -> TagPieces:
        return TagPieces(*_PLACEHOLDER.split(self.argument))

    @cached_property
    def string_pieces(self) -> TagPieces:
        return TagPieces(*_PLACEHOLDER.split(self.string_argument or self.argument))

    @cached_property
    def value_ends(self) -> tuple[str, ...]:
        """What may end a value. Where tags have their own lines, the closing one may be missing."""
        closing = self.pieces.closing.strip()
        if not self.padding:
            return (closing,)
        lines = (closing, self.pieces.opening, self.call_ends[0])
        return (closing, *(self.padding + each for each in lines))

    @property
    def opening(self) -> str:
        return self.pieces.opening

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.pieces, *self.call_ends)

    def write(self, arguments: Mapping[str, Any]) -> str:
        written = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            form = (is_string and self.string_argument) or self.argument
            written.append(fill(form, KEY=key, VALUE=self.padding + text + self.padding))
        return "".join(written)


@dataclass(frozen=True)
class Literals:
    """Arguments as in a programming language: bare keys and literal values, between brackets."""

    opening: str
    assign: str
    comma: str
    closing: str
    raw_quote: str = ""  # Around strings, which then have no escapes. Otherwise they are Python's.
    nests: bool = False  # An object within is written as the arguments are, and not as JSON.
    sorts_keys: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.raw_quote,) if self.raw_quote else ()

    def write(self, arguments: Mapping[str, Any]) -> str:
        keys = sorted(arguments, key=str.lower) if self.sorts_keys else arguments
        members = (f"{key}{self.assign}{self._value(arguments[key])}" for key in keys)
        return self.opening + self.comma.join(members) + self.closing

    def _value(self, value: Any) -> str:
        if isinstance(value, str) and self.raw_quote:
            return self.raw_quote + value + self.raw_quote
        if isinstance(value, dict) and self.nests:
            return self.write(value)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._value, value))}]"
        if not self.raw_quote and (value is None or isinstance(value, bool)):
            return repr(value)
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ToolFormat:
    """How a family of models writes tool calls: opener, first, call, separator, call, closer.

    A reader is more forgiving. It takes whichever of `before` and `after` are there, in their
    order. A further call comes after one of `again` or a new opener, or has a known name.
    """

    name: str
    opener: str
    call: str  # With NAME and ARGUMENTS in their places, and INDEX if calls are numbered.
    separator: str | None  # None if a reply can hold only one call.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    again: tuple[str, ...] = ()
    first: str = ""
    closer: str = ""
    joiners: tuple[str, ...] = ()  # Between a name that is in no JSON object and its arguments.
    bare: bool = False  # The opener may be left out, from calls that start a reply.
    arguments: Tags | Literals | None = None  # None is JSON.
    thinking: Thinking | None = None  # Reasoning that is split out even with no flag.
    headers: tuple[str, ...] = ()  # With channels, each call is a message with one of these.
    signs: tuple[
        str, ...
    ] = ()  # Each shows the format in the prompt of a template that writes no calls.

    @property
    def markers(self) -> tuple[str, ...]:
        own = (self.opener, *self.before, *self.after, *self.joiners)
        return (*filter(None, own), *(self.arguments.markers if self.arguments else ()))

    @property
    def numbers_calls(self) -> bool:
        return "INDEX" in self.call

    def write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.arguments:
            return self.arguments.write(arguments)
        return json.dumps(arguments, ensure_ascii=False, default=str)

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        """Writes calls as the model does, given each one's name and written arguments."""
        form = self.headers[0] + BODY + self.opener + self.call if self.headers else self.call
        written = (
            fill(form, NAME=name, INDEX=str(i), ARGUMENTS=arguments)
            for i, (name, arguments) in enumerate(calls)
        )
        opener = "" if self.headers else self.opener
        return opener + self.first + (self.separator or "").join(written) + self.closer


class ReplyFormats(NamedTuple):
    """How one model writes its tool calls, and the reasoning that is to be split out."""

    tools: ToolFormat | None
    thinking: Thinking | None
    as_text: ToolFormat | None = None  # For earlier calls that the template has no place for.
    describes_tools: bool = False  # In the system message, since the template does not.
    rewrites_rounds: bool = False  # Calls and results are then text too, whatever the template.


def fill(form: str, **values: str) -> str:
    """Fills a row's placeholders in one pass, since a value may spell another's."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[0], found[0]), form)
