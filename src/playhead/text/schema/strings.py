"""Regexes for JSON strings, in which a character may be written as itself or as an escape."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from playhead.text.schema.patterns import Ranges, split_pattern
from playhead.text.terminals import all_of, any_of

_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))

_EVERY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_CONTROLS: Ranges = ((0, 0x1F), (0x7F, 0x7F))
_NOT_ASCII_ALPHANUMERIC: Ranges = ((0, 0x2F), (0x3A, 0x40), (0x5B, 0x60), (0x7B, 0xD7FF), _EVERY[1])


@dataclass(frozen=True)
class Strings:
    r"""Makes terminals for strings, quotes included.

    No writer of JSON escapes an ASCII letter or digit, so only a free string may have `\u0061`.
    """

    escapes: str = '"\\/bfnrtu'  # What may follow a backslash.
    escapes_printable: bool = True  # Whether \u may stand for more than control characters.

    def free(self, least: int = 0, most: int | None = None) -> str:
        character = _one_of(self, _EVERY, _EVERY)
        return f'/"{character}{{{least},{"" if most is None else most}}}"/'

    def plain(self) -> str:
        """Any string, in the spellings that `every_spelling` and `searched` know."""
        return f'/"{self._character(_EVERY)}*"/'

    def literal(self, text: str) -> str:
        """ASCII is spelt in one way, so that llguidance can force the text's usual tokens."""
        pieces = []
        for i, run in enumerate(re.split(r"([^\x00-\x7f]+)", text)):
            if i % 2:
                pieces.append(f"/{self._spelt(run)}/")
            elif run:
                pieces.append(json.dumps(json.dumps(run, ensure_ascii=False)[1:-1]))
        return " ".join(['("\\""', *pieces, '"\\"")'])

    def every_spelling(self, text: str) -> str:
        return f'/"{self._spelt(text)}"/'

    def searched(self, pattern: str) -> str:
        """The strings in which a schema's pattern finds a match."""
        return any_of(map(self._found, split_pattern(pattern)))

    def _found(self, pieces: list[str | Ranges]) -> str:
        anything = f"{self._character(_EVERY)}*"
        before = "" if pieces[:1] == ["^"] else anything
        after = "" if pieces[-1:] == ["$"] else anything
        pieces = pieces[0 if before else 1 : None if after else -1]
        body = "".join(map(self._piece, pieces))
        if "^" in pieces or "$" in pieces:
            # An anchor within a group takes the quote at its end of the string.
            return all_of([self.plain(), f'/(?:"{before})?{body}(?:{after}")?/'])
        return f'/"{before}{body}{after}"/'

    def _piece(self, piece: str | Ranges) -> str:
        if isinstance(piece, tuple):
            return self._character(piece)
        return '"' if piece in ("^", "$") else piece

    def _spelt(self, text: str) -> str:
        return "".join(self._character(((ord(char), ord(char)),)) for char in text)

    def _character(self, ranges: Ranges) -> str:
        return _one_of(self, ranges, _NOT_ASCII_ALPHANUMERIC)


@lru_cache(4096)
def _one_of(strings: Strings, ranges: Ranges, escapable: Ranges) -> str:
    """A regex for one character in the ranges."""
    options = []
    if raw := _overlap(ranges, _UNESCAPED):
        options.append("[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in raw) + "]")
    for char, letter in _SHORT_ESCAPES.items():
        if letter in strings.escapes and _overlap(ranges, ((ord(char), ord(char)),)):
            options.append(rf"\\\x{ord(letter):x}")
    escaped = _overlap(ranges, escapable if strings.escapes_printable else _CONTROLS)
    if escaped and "u" in strings.escapes:
        options.append(rf"\\u(?:{'|'.join(_utf16(escaped))})")
    return f"(?:{'|'.join(options)})" if options else r"[^\s\S]"


def _overlap(ranges: Ranges, others: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in ranges for c, d in others)
    return tuple((low, high) for low, high in pairs if low <= high)


def _utf16(ranges: Ranges) -> Iterator[str]:
    r"""Yields regexes for what follows the first `\u` of the characters in the ranges."""
    for low, high in _overlap(ranges, ((0, 0xFFFF),)):
        yield _hex(low, high)
    for low, high in _overlap(ranges, ((0x10000, 0x10FFFF),)):
        for first, last in _blocks(low - 0x10000, high - 0x10000, (1 << 20, 1 << 10, 1)):
            lead = _hex(0xD800 + (first >> 10), 0xD800 + (last >> 10))
            yield rf"{lead}\\u{_hex(0xDC00 + first % 1024, 0xDC00 + last % 1024)}"


def _hex(low: int, high: int) -> str:
    """A regex for the numbers in a range, as four hexadecimal digits of either case."""
    options = []
    for first, last in _blocks(low, high, (1 << 16, 1 << 12, 1 << 8, 1 << 4, 1)):
        places = zip(f"{first:04x}", f"{last:04x}", strict=True)
        options.append("".join(_hex_digits(int(a, 16), int(b, 16)) for a, b in places))
    return f"(?:{'|'.join(options)})"


def _hex_digits(low: int, high: int) -> str:
    digits = "0123456789abcdef"[low : high + 1]
    return f"[{digits}{digits.lstrip('0123456789').upper()}]"


def _blocks(low: int, high: int, units: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    """Cuts a range into some in which each digit runs on its own. The units are the digits'."""
    while low <= high:
        fits = (
            i for i, unit in enumerate(units) if i and low % unit == 0 and low + unit <= high + 1
        )
        place = next(fits)
        unit, carry = units[place], units[place - 1]
        end = min((high + 1) // unit * unit, (low // carry + 1) * carry)
        yield low, end - 1
        low = end
