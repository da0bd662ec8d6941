"""Reads a reply's text as it comes.

The readers are generators that yield when they need more text, so a streamed reply and a whole one
go through the same code, and where the chunks are cut changes nothing.
"""

import json
import re
from collections.abc import Callable, Collection, Container, Generator
from functools import lru_cache
from typing import NamedTuple, TypeVar

from playhead.frontend.text.stops import start_of_overlap

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")
SCALAR = re.compile(r"[\w.+-]*")


def discard(text: str) -> None:
    """Emits nothing, for text that is passed over."""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class SpecialTokens(NamedTuple):
    """The special tokens in a reply's markers, and where in its text such a token has ended.

    They tell a marker from a spelling of it, which is text that the model may have copied.
    """

    texts: Collection[str] = ()
    ends: Container[int] = ()


class Cursor:
    """A position in a text that is still growing. Its methods yield until they can answer."""

    def __init__(self, special: SpecialTokens) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.is_cut = False  # It has ended, and not by the model's choice.
        self._special = special

    def add(self, more: str) -> None:
        # With no other reference to it, CPython grows a string in place instead of copying it.
        text, self.text = self.text, ""
        text += more
        self.text = text

    def is_over(self) -> Reading[bool]:
        """Returns whether all of the text has been read."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.at == len(self.text)

    def match(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads the longest match of a pattern, which must be a short run of like characters."""
        while (end := self._end_of(pattern)) == len(self.text) and not self.ended:
            yield
        text, self.at = self.text[self.at : end], end
        return text

    def run(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Reads a run of like characters that has no bound, looking at each of them once."""
        start = self.at
        while True:
            self.at = self._end_of(pattern)
            if self.at < len(self.text) or self.ended:
                return self.text[start : self.at]
            yield

    def take(self, *options: str) -> Reading[str]:
        """Reads the first option that comes next, after any white space, or else stays put."""
        start = self.at
        yield from self.run(SPACE)
        for option in options:
            while not self.ended:
                ahead = self.text[self.at : self.at + len(option)]
                if ahead == option or not option.startswith(ahead):
                    break
                yield
            if self.text.startswith(option, self.at) and self._is_marker(option, self.at):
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

    def through(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits what comes before the first marker, and returns that, or "" at the text's end."""
        while True:
            place, marker = self._find(markers)
            if marker or self.ended:
                self._emit(place, emit)
                self.at += len(marker)
                return marker
            held = min(start_of_overlap(self.text, each, self.at) for each in markers)
            self._emit(held, emit)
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
        yield from self.run(SPACE)
        if not self.text.startswith(("{", "[", '"'), self.at):
            emit((yield from self.run(SCALAR)))
            return
        depth, in_string, escaped = 0, False, False
        while True:
            for at in range(self.at, len(self.text)):
                char = self.text[at]
                if in_string:
                    in_string = escaped or char != '"'
                    escaped = not escaped and char == "\\"
                elif char in "<`":
                    return self._emit(at, emit)
                elif char == '"':
                    in_string = True
                elif char in "{[":
                    depth += 1
                elif char in "}]":
                    depth -= 1
                if not (in_string or depth):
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

    def _end_of(self, pattern: re.Pattern[str]) -> int:
        found = pattern.match(self.text, self.at)
        return found.end() if found else self.at

    def _find(self, markers: tuple[str, ...]) -> tuple[int, str]:
        """Returns the next marker with its place, or else the text's length and ""."""
        for found in _any_of(markers).finditer(self.text, self.at):
            if self._is_marker(found[0], found.start()):
                return found.start(), found[0]
        return len(self.text), ""

    def _is_marker(self, text: str, place: int) -> bool:
        """Returns whether the model wrote a text that is at this place with its special tokens."""
        tokens, ends = self._special
        return all(place + text.index(t) + len(t) in ends for t in tokens if t in text)

    def _emit(self, end: int, emit: Emit) -> None:
        text, self.at = self.text[self.at : end], end
        emit(text)


@lru_cache(256)
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, markers)))
