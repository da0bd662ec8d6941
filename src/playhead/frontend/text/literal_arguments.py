"""Reads a call's arguments from Python's `(tea="mint")` or Gemma's `{tea:<|"|>mint<|"|>}`, as JSON.

It translates as the text comes, which `ast` cannot, and so a long string streams.
"""

import json
import math
import re
import sys
from contextlib import suppress

from playhead.frontend.text.cursor import SCALAR, SPACE, Cursor, Emit, Reading, quoted
from playhead.frontend.text.reply_syntax import PYTHON_WORDS, Literals

BARE_KEY = re.compile(r"""[^:=,{}()\[\]<>"'\n]{1,256}""")

_MOST_DEPTH = 100
_PYTHON_QUOTES = ('"""', "'''", '"', "'")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_OCTAL, _LETTER = re.compile("[0-7]{1,3}"), re.compile(".", re.DOTALL)
_ESCAPES = {"\n": "", **dict(zip("\\'\"abfnrtv", "\\'\"\a\b\f\n\r\t\v", strict=True))}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    """Reads the arguments of one call."""

    def __init__(self, text: Cursor, literals: Literals) -> None:
        self._text = text
        self._literals = literals
        self._quotes = (literals.raw_quote,) if literals.raw_quote else _PYTHON_QUOTES

    def starts_well(self) -> Reading[bool]:
        """Returns whether a bracket comes next, and then a key or the closing one."""
        text, literals, start = self._text, self._literals, self._text.at
        is_good = bool((yield from text.take(literals.opening)))
        if is_good and not (yield from text.comes(literals.closing, literals.raw_quote or '"')):
            is_good = bool((yield from self._bare_key(literals.assign)))
        text.at = start
        return is_good

    def read(self, emit: Emit) -> Reading[bool]:
        """Emits the arguments as a JSON object, and tells whether they went on to their bracket.

        If not, all that has been read is in what was emitted.
        """
        literals = self._literals
        yield from self._text.take(literals.opening)
        return (yield from self._items(literals.closing, literals.assign, emit, depth=0))

    def _items(self, closer: str, assign: str, emit: Emit, depth: int) -> Reading[bool]:
        """Reads the rest of an object, or with no `assign`, of a list."""
        text, separator = self._text, ""
        emit("{" if assign else "[")
        while not (yield from text.take(closer)):
            emit(separator)
            if assign and not (yield from self._key(assign, emit)):
                return False
            if not (yield from self._value(emit, depth)):
                return False
            if not ((yield from text.take(",")) or (yield from text.comes(closer))):
                return False
            separator = ", "
        emit("}" if assign else "]")
        return True

    def _key(self, assign: str, emit: Emit) -> Reading[bool]:
        if quote := (yield from self._text.take(*self._quotes)):
            if not (
                (yield from self._string(quote, emit)) and (yield from self._text.take(assign))
            ):
                return False
        elif key := (yield from self._bare_key(assign)):
            emit(quoted(key))
        else:
            return False
        emit(": ")
        return True

    def _bare_key(self, assign: str) -> Reading[str]:
        """Reads a key and the mark after it, or else stays put."""
        text, start = self._text, self._text.at
        yield from text.run(SPACE)
        key = (yield from text.match(BARE_KEY)).rstrip()
        if key and (yield from text.take(assign)):
            return key
        text.at = start
        return ""

    def _value(self, emit: Emit, depth: int) -> Reading[bool]:
        text, start = self._text, self._text.at
        if quote := (yield from text.take(*self._quotes)):
            return (yield from self._string(quote, emit))
        if depth < _MOST_DEPTH and (opener := (yield from text.take(*_CLOSERS))):
            assign = ":" if opener == "{" else ""
            return (yield from self._items(_CLOSERS[opener], assign, emit, depth + 1))
        yield from text.run(SPACE)
        if scalar := _as_json((yield from text.run(SCALAR))):
            emit(scalar)
        else:
            text.at = start
        return bool(scalar)

    def _string(self, quote: str, emit: Emit) -> Reading[bool]:
        """Reads the rest of a string."""

        def add(piece: str) -> None:
            emit(quoted(piece)[1:-1])

        text = self._text
        markers = (quote,) if self._literals.raw_quote else (quote, "\\")
        emit('"')
        while found := (yield from text.through(markers, add)):
            if found == "\\":
                emit((yield from self._escape()))
            elif len(quote) == 1 and not (yield from text.comes(*",:=)]}")):
                add(quote)  # LFM2.5's templates escape no quote.
            else:
                emit('"')
                return True
        return False

    def _escape(self) -> Reading[str]:
        """Reads what follows a backslash, and returns JSON's spelling of it."""
        text = self._text
        if digits := (yield from text.match(_OCTAL)):
            return quoted(chr(int(digits, 8)))[1:-1]
        letter = yield from text.match(_LETTER)
        if count := _HEX_DIGITS.get(letter):
            digits = yield from text.match(re.compile(f"[0-9a-fA-F]{{0,{count}}}"))
            if len(digits) == count and int(digits, 16) <= sys.maxunicode:
                return json.dumps(chr(int(digits, 16)))[1:-1]  # It may be half of a pair.
        return quoted(_ESCAPES.get(letter, f"\\{letter}{digits}"))[1:-1]


def _as_json(word: str) -> str:
    """Returns a number or a constant as JSON, with every digit that it has, or else ""."""
    word = PYTHON_WORDS.get(word, word)
    if word in PYTHON_WORDS.values() or _JSON_NUMBER.fullmatch(word):
        return word
    with suppress(ValueError):
        return str(int(word, 0))
    with suppress(ValueError):
        if math.isfinite(number := float(word)):
            return repr(number)
    return ""
