"""Regexes for JSON strings, in which a character may be written as itself or as an escape."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from playhead.frontend.text.schema.characters import Ranges, matched_by, overlap
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.schema.patterns import split_pattern
from playhead.frontend.text.terminals import all_of, any_of

_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', '"\\/bfnrt', strict=True))

_EVERY: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_UNESCAPED: Ranges = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_CONTROLS: Ranges = ((0, 0x1F), (0x7F, 0x7F))
# No writer of JSON escapes the others, and where they have one spelling their tokens can be forced.
_EVER_ESCAPED = overlap(_EVERY, matched_by(r"[^\w.:@-]"))


@dataclass(frozen=True)
class Strings:
    r"""Makes terminals for strings, quotes included.

    Only a free string may have a needless escape, such as `\u0061` or `\u002d`.
    """

    escapes: str = '"\\/bfnrtu'  # What may follow a backslash.
    escapes_printable: bool = True  # Whether \u may stand for more than control characters.

    def spelt(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def free(self, least: int = 0, most: int | None = None) -> str:
        character = _one_of(self, _EVERY, _EVERY)
        return f'/"{character}{{{least},{"" if most is None else most}}}"/'

    def plain(self) -> str:
        """Returns any string, in the spellings that `every_spelling` and `searched` know."""
        return f'/"{self._character(_EVERY)}*"/'

    def literal(self, text: str, may_escape: bool = True) -> str:
        r"""Returns the text as it is, and if it `may_escape`, with `\u` for all but ASCII.

        Whole spellings keep a long `enum` small, and let llguidance force their usual tokens.
        """
        spellings = [self.spelt(text)]
        if may_escape and self.escapes_printable and "u" in self.escapes:
            spellings.append(json.dumps(text))
        return " | ".join(map(json.dumps, dict.fromkeys(spellings)))

    def every_spelling(self, text: str) -> str:
        spelt = "".join(self._character(((ord(char), ord(char)),)) for char in text)
        return f'/"{spelt}"/'

    def searched(self, pattern: str) -> str:
        """Returns the strings in which a schema's pattern finds a match."""
        return any_of(map(self._found, split_pattern(pattern)))

    def _found(self, pieces: list[str | Ranges]) -> str:
        anything = f"{self._character(_EVERY)}*"
        before = "" if pieces[:1] == ["^"] else anything
        after = "" if pieces[-1:] == ["$"] else anything
        pieces = pieces[0 if before else 1 : None if after else -1]
        body = "".join(map(self._piece, pieces))
        return self._quoted(before, body, after, has_anchors="^" in pieces or "$" in pieces)

    def _quoted(self, before: str, body: str, after: str, has_anchors: bool) -> str:
        if has_anchors:
            # An anchor within a group takes the quote at its end of the string.
            return all_of([self.plain(), f'/(?:"{before})?{body}(?:{after}")?/'])
        return f'/"{before}{body}{after}"/'

    def _piece(self, piece: str | Ranges) -> str:
        if isinstance(piece, tuple):
            return self._character(piece)
        return '"' if piece in ("^", "$") else piece

    def _character(self, ranges: Ranges) -> str:
        return _one_of(self, ranges, _EVER_ESCAPED)


class BareStrings(Strings):
    """Makes terminals for strings with no quotes and no escapes."""

    def spelt(self, text: str) -> str:
        return text

    def free(self, least: int = 0, most: int | None = None) -> str:
        return f"/(?s:.){{{least},{'' if most is None else most}}}/"

    def plain(self) -> str:
        return self.free()

    def literal(self, text: str, may_escape: bool = True) -> str:
        return json.dumps(text)

    def every_spelling(self, text: str) -> str:
        return self.literal(text)

    def _quoted(self, before: str, body: str, after: str, has_anchors: bool) -> str:
        if has_anchors:
            raise SchemaError("it has ^ or $ within a group, in a string that is not quoted")
        return f"/(?:{before}{body}{after})/"

    def _character(self, ranges: Ranges) -> str:
        allowed = overlap(ranges, _EVERY)
        return _class(allowed) if allowed else r"[^\s\S]"


@lru_cache(4096)
def _one_of(strings: Strings, ranges: Ranges, escapable: Ranges) -> str:
    """Returns a regex for one character in the ranges."""
    options = []
    if raw := overlap(ranges, _UNESCAPED):
        options.append(_class(raw))
    letters = [
        (ord(letter), ord(letter))
        for char, letter in _SHORT_ESCAPES.items()
        if letter in strings.escapes and overlap(ranges, ((ord(char), ord(char)),))
    ]
    if letters:
        options.append(rf"\\{_class(letters)}")
    escaped = overlap(ranges, escapable if strings.escapes_printable else _CONTROLS)
    if escaped and "u" in strings.escapes:
        options.append(rf"\\u(?:{'|'.join(_utf16(escaped))})")
    if len(options) == 1 and raw:
        return options[0]
    return f"(?:{'|'.join(options)})" if options else r"[^\s\S]"


def _class(ranges: Sequence[tuple[int, int]]) -> str:
    """Returns a regex for the ranges. It is short, since parsing it is most of a grammar's cost."""
    members = ["-".join(map(_written, sorted({low, high}))) for low, high in ranges]
    is_one = len(ranges) == 1 and ranges[0][0] == ranges[0][1]
    return members[0] if is_one else f"[{''.join(members)}]"


def _written(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else rf"\x{{{code:x}}}"


def _utf16(ranges: Ranges) -> Iterator[str]:
    r"""Yields regexes for what follows the first `\u` of the characters in the ranges."""
    for low, high in overlap(ranges, ((0, 0xFFFF),)):
        yield _hex(low, high)
    for low, high in overlap(ranges, ((0x10000, 0x10FFFF),)):
        for first, last in _blocks(low - 0x10000, high - 0x10000, (1 << 20, 1 << 10, 1)):
            lead = _hex(0xD800 + (first >> 10), 0xD800 + (last >> 10))
            yield rf"{lead}\\u{_hex(0xDC00 + first % 1024, 0xDC00 + last % 1024)}"


def _hex(low: int, high: int) -> str:
    """Returns a regex for the numbers in a range, as four hexadecimal digits of either case."""
    options = []
    for first, last in _blocks(low, high, (1 << 16, 1 << 12, 1 << 8, 1 << 4, 1)):
        places = zip(f"{first:04x}", f"{last:04x}", strict=True)
        options.append("".join(_hex_digits(int(a, 16), int(b, 16)) for a, b in places))
    return f"(?:{'|'.join(options)})"


@cache
def _hex_digits(low: int, high: int) -> str:
    digits = "0123456789abcdef"[low : high + 1]
    return _class(matched_by(f"[{digits}{digits.upper()}]"))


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
