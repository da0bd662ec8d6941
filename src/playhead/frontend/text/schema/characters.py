"""Sets of characters, as ranges of code points, and the set that one atom of a regex matches."""

import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from playhead.frontend.text.schema.keywords import SchemaError

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends.

_SET = r"\\[dDwWsS]|\\[pP](?:\{[^}]*\}|[A-Z])"
_BY_CODE = r"\\u[dD][89abAB]\w\w\\u\w{4}|\\[ux]\{\w+\}|\\u\w{4}|\\U\w{8}|\\x\w\w"
ESCAPE = rf"{_SET}|{_BY_CODE}|\\\d+|\\."
_MEMBER = re.compile(rf"({_SET})|({ESCAPE}|.)(?:-(?!{_SET})({ESCAPE}|.))?", re.DOTALL)
_CONTROLS = dict(zip("0abtnvfr", "\0\a\b\t\n\v\f\r", strict=True))
_ASCII_SETS = {"d": "[0-9]", "w": "[0-9A-Za-z_]"}
_SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_DISPUTED_SPACES = r"\x1c-\x1f\x85\ufeff"  # Python and JavaScript differ, so neither set has them.
_SURROGATES = range(0xD800, 0xE000)
_SEARCHED = range(0x40000)  # No later plane has letters, and the search is slow.


def overlap(ranges: Ranges, others: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in ranges for c, d in others)
    return tuple((low, high) for low, high in pairs if low <= high)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Returns, sorted, the code points outside the ranges, which may overlap or be unsorted."""
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (sys.maxunicode + 1, sys.maxunicode + 1)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


@lru_cache(1024)
def matched_by(atom: str, flags: frozenset[str] = frozenset()) -> Ranges:
    """Returns the characters that a literal, a dot, an escape or a class matches."""
    if atom == ".":
        atom = "[^]" if "s" in flags else r"[^\n\r]"
    if re.fullmatch(r"\\[bB]", atom):
        raise SchemaError(f"it has {atom}")
    if atom in ("[", "\\"):
        raise SchemaError(f"it has a stray {atom}")
    if re.search(r".\[:\w+:\]|&&", atom):
        return _matched_in_oniguruma(atom)
    negated = atom.startswith("[^")
    members = atom[1 + negated : -1] if atom.startswith("[") else atom
    ranges: list[tuple[int, int]] = []
    for named, low, high in _MEMBER.findall(members):
        ranges += _named_set(named, negated) if named else [_range(low, high or low)]
    if "i" in flags:
        ranges += [(b, b) for a, b in _case_pairs() if any(x <= a <= y for x, y in ranges)]
    return complement(ranges) if negated else complement(complement(ranges))


def _named_set(escape: str, in_negation: bool) -> Ranges:
    letter, negated = escape[1].lower(), escape[1].isupper()
    if letter == "p":
        ranges = _matched_in_oniguruma(rf"\p{{{escape[2:].strip('{}').rpartition('=')[2]}}}")
    elif letter == "s":
        ranges = matched_by(f"[{_SPACES}{_DISPUTED_SPACES if negated != in_negation else ''}]")
    else:
        ranges = matched_by(_ASCII_SETS[letter])
    return complement(ranges) if negated else ranges


def _range(first: str, last: str) -> tuple[int, int]:
    low, high = _code(first), _code(last)
    if low > high:
        raise SchemaError(f"the range {first}-{last} runs backwards")
    return low, high


def _code(written: str) -> int:
    """Returns the code point of a character, or of the escape for one."""
    if len(written) == 1:
        return ord(written)
    escaped = written[1:]
    if escaped in _CONTROLS:
        return ord(_CONTROLS[escaped])
    if not (escaped[0].isascii() and escaped[0].isalnum()):
        return ord(escaped[0])
    with suppress(ValueError, OverflowError):
        if written.count(r"\u") == 2:
            return ord(bytes.fromhex(written.replace(r"\u", "")).decode("utf-16-be"))
        if escaped[0] in "uUx":
            return ord(chr(int(escaped[1:].strip("{}"), 16)))
    raise SchemaError(f"it has {written:.60}")


@cache
def _case_pairs() -> list[tuple[int, int]]:
    """Pairs each letter that has one other case with that."""
    pairs = ((char, char.swapcase()) for char in _every_character())
    return [(ord(a), ord(b)) for a, b in pairs if a != b and len(b) == 1 and b.swapcase() == a]


@cache
def _matched_in_oniguruma(atom: str) -> Ranges:
    """Returns what a Unicode property or the like matches, by the tokenizers library's tables."""
    text = _every_character()
    try:
        runs = Split(Regex(f"{atom}+"), "removed", invert=True).pre_tokenize_str(text)
    except Exception:  # The library raises nothing more specific.
        raise SchemaError(f"it has {atom:.60}") from None
    return tuple(
        (start, sys.maxunicode if end == len(text) else end - 1) for _, (start, end) in runs
    )


@cache
def _every_character() -> str:
    """Returns a text in which each index is its character's code point, but for surrogates."""
    return "".join("\ue000" if code in _SURROGATES else chr(code) for code in _SEARCHED)
