"""Reads the regexes of a schema: those under `pattern`, and those that its formats stand for."""

import re
import sys
import warnings
from array import array
from functools import cache, lru_cache

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from playhead.text.schema.keywords import SchemaError

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends.

_FLAGS = re.compile(r"\(\?([isu]+)\)")
_PROPERTY = r"\\[pP](?:\{[^}]*\}|[A-Z])"
_ESCAPE = (
    rf"{_PROPERTY}|\\u[dD][89abAB]\w\w\\u\w{{4}}|\\[ux]\{{\w+\}}|\\u\w{{4}}|\\U\w{{8}}|\\x\w\w|\\."
)
_PIECE = re.compile(
    rf"""(?P<open>\((?:\?:|\?P?<\w+>)?)
       | (?P<repeat>[*+?]|\{{\d+(?:,\d*)?\}})\??
       | (?P<start>\^|\\A)
       | (?P<end>\$|\\[zZ])
       | \[(?:\\.|\[:\w+:\]|[^\]])*\] | {_ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_SPACES = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SURROGATES = range(0xD800, 0xE000)
_LAST_OF_PLANE_3 = 0x3FFFF  # No later plane has letters, and the search is slow.

_BYTE = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = f"{_HEX}{{1,4}}"
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{7}}{_GROUP}", f"::(?:(?:{_GROUP}:){{0,6}}{_GROUP})?", f"(?:{_GROUP}:){{7}}:"]
    + [f"(?:{_GROUP}:){{{i}}}(?::|(?::{_GROUP}){{1,{7 - i}}})" for i in range(1, 7)]
    + [f"::(?:[fF]{{4}}:)?{_IPV4}"]
)
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-]{_CLOCK})"
_HOURS = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_WORD = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_URI = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_AUTHORITY = rf"(?:(?:{_IN_URI}|:)*@)?(?:\[(?:{_IPV6})\]|(?:{_IN_URI})*)(?::\d*)?"
_SEGMENTS = f"(?:{_IN_URI}|[:@/])*"
_QUERY = f"(?:{_IN_URI}|[:@/?])*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P(?:(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_WORD}(?:\.{_WORD})*@(?:{_HOST}|\[{_IPV4}\])",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": (
        rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?://{_AUTHORITY}(?:/{_SEGMENTS})?"
        rf"|/?(?:(?:{_IN_URI}|[:@]){_SEGMENTS})?)(?:\?{_QUERY})?(?:#{_QUERY})?"
    ),
}


def split_pattern(pattern: str) -> list[list[str | Ranges]]:
    """Each outermost alternative, as its operators, and ranges for what matches one character."""
    flags = ""
    if found := _FLAGS.match(pattern):
        flags, pattern = found[1], pattern[found.end() :]
    options: list[list[str | Ranges]] = [[]]
    depth, previous = 0, None
    for found in _PIECE.finditer(pattern):
        text, kind = found[0], found.lastgroup
        depth += (kind == "open") - (text == ")")
        if depth < 0 or (kind == "repeat" and previous in ("open", "repeat")):
            raise SchemaError("it looks around, sets flags part way, or is not valid")
        if text == "|" and not depth:
            options.append([])
        elif kind:
            options[-1].append({"open": "(?:", "start": "^", "end": "$"}.get(kind, found[kind]))
        else:
            options[-1].append(text if text in "|)" else _ranges(text, flags))
        previous = kind
    return options


@lru_cache(1024)
def _ranges(atom: str, flags: str) -> Ranges:
    """The characters that a literal, an escape or a class matches."""
    if len(atom) == 1 and atom not in ".[\\" and "i" not in flags:
        return ((ord(atom), ord(atom)),)
    if re.fullmatch(r"\\[bBk1-9]", atom):
        raise SchemaError(f"it has {atom}")
    known = {"[^]": r"[\s\S]", r"\s": f"[{_SPACES}]", r"\S": f"[^{_SPACES}]"}
    known["."] = r"[\s\S]" if "s" in flags else r"[^\n\r]"
    if atom in known:
        atom = known[atom]
    elif re.search(r".\[:\w+:\]|&&", atom):
        return _oniguruma_ranges(atom)
    else:
        atom = atom if atom.startswith("[") else f"[{atom}]"
        atom = re.sub(f"({_ESCAPE})(-?)", _for_python, atom)
    try:
        with warnings.catch_warnings(action="ignore"):
            runs = re.compile(f"{atom}+", re.ASCII | (re.IGNORECASE if "i" in flags else 0))
    except re.error as error:
        raise SchemaError(f"it is not valid: {error.msg}") from None
    return tuple((run.start(), run.end() - 1) for run in runs.finditer(_every_character()))


def _for_python(found: re.Match[str]) -> str:
    """An escape in a class, and any hyphen after it, as Python's `re` takes them."""
    escape, hyphen = found.groups()
    if re.fullmatch(_PROPERTY, escape):
        name = escape[2:].strip("{}").rpartition("=")[2]
        ranges = _oniguruma_ranges(f"{escape[:2]}{{{name}}}")
        escape = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    elif escape == r"\s":
        escape = _SPACES
    elif escape[1] not in "dDwWS":
        if escape.count(r"\u") == 2:
            char = escape.encode().decode("unicode_escape").encode("utf-16", "surrogatepass")
            escape = char.decode("utf-16")
        elif escape[2:].startswith("{"):
            escape = rf"\U{escape[3:-1]:0>8}"
        return escape + hyphen
    return escape + r"\-" * len(hyphen)


@cache
def _oniguruma_ranges(atom: str) -> Ranges:
    """For Unicode's properties and the like, which Python's `re` lacks."""
    text = _every_character()[: _LAST_OF_PLANE_3 + 1]
    text = text[: _SURROGATES.start] + "\ue000" * len(_SURROGATES) + text[_SURROGATES.stop :]
    try:
        runs = Split(Regex(f"{atom}+"), "removed", invert=True).pre_tokenize_str(text)
    except Exception:  # The library raises nothing more specific.
        raise SchemaError(f"it has {atom:.60}") from None
    return tuple(
        (start, sys.maxunicode if end == len(text) else end - 1) for _, (start, end) in runs
    )


@cache
def _every_character() -> str:
    return array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")
