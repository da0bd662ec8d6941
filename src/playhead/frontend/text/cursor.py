"""Reads a reply's text as it comes.

The readers are generators that yield when they need more text, so a streamed reply and a whole one
go through the same code, and where the chunks are cut changes nothing.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from playhead.frontend.text.stops import start_of_overlap

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")
SCALAR = re.compile(r"[\w.+-]*")


def discard(text: str) -> None:
    """Emits nothing, for text that is passed over."""


class Cursor:
    """A position in a text that is still growing. Its methods yield until they can answer."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def match(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads the longest match of a pattern, which must be one run of like characters."""
        while True:
            found = pattern.match(self.text, self.at)
            end = found.end() if found else self.at
            if end < len(self.text) or self.ended:
                text, self.at = self.text[self.at : end], end
                return text
            yield

    def take(self, *options: str) -> Reading[str]:
        """Reads the first option that comes next, after any white space, or else stays put."""
        start = self.at
        yield from self.match(SPACE)
        for option in options:
            while not self.ended:
                ahead = self.text[self.at : self.at + len(option)]
                if ahead == option or not option.startswith(ahead):
                    break
                yield
            if self.text.startswith(option, self.at):
                self.at += len(option)
                return option
        self.at = start
        return ""

    def comes(self, *options: str) -> Reading[bool]:
        """Returns whether one of the options comes next, after any white space. It stays put."""
        start = self.at
        found = yield from self.take(*options)
        self.at = start
        return bool(found)

    def through(self, markers: Sequence[str], emit: Emit) -> Reading[str]:
        """Emits what comes before the first marker, and returns that, or "" at the text's end."""
        while True:
            rest = self.text[self.at :]
            found = [(rest.index(marker), marker) for marker in markers if marker in rest]
            if found:
                place, marker = min(found)
                self._emit(self.at + place, emit)
                self.at += len(marker)
                return marker
            if self.ended:
                self._emit(len(self.text), emit)
                return ""
            self._emit(self.at + min(start_of_overlap(rest, each) for each in markers), emit)
            yield

    def rest(self, emit: Emit) -> Reading[None]:
        """Emits all the text that is to come."""
        while True:
            self._emit(len(self.text), emit)
            if self.ended:
                return
            yield

    def json(self, emit: Emit) -> Reading[None]:
        """Emits one value as it is written, or as much of it as comes before a closing marker."""
        yield from self.match(SPACE)
        if not self.text.startswith(("{", "[", '"'), self.at):
            emit((yield from self.match(SCALAR)))
            return
        depth, quoted, escaped = 0, False, False
        while True:
            for at in range(self.at, len(self.text)):
                char = self.text[at]
                if quoted:
                    quoted = escaped or char != '"'
                    escaped = not escaped and char == "\\"
                elif char in "<`":
                    return self._emit(at, emit)
                elif char == '"':
                    quoted = True
                elif char in "{[":
                    depth += 1
                elif char in "}]":
                    depth -= 1
                if not (quoted or depth):
                    return self._emit(at + 1, emit)
            self._emit(len(self.text), emit)
            if self.ended:
                return
            yield

    def string(self) -> Reading[str | None]:
        """Reads a JSON string, and returns its value, or None if there is none."""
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
