"""Reads the regexes of a schema: those under `pattern`, and those that its formats stand for."""

import re

from playhead.frontend.text.schema.characters import ESCAPE, Ranges, matched_by
from playhead.frontend.text.schema.keywords import SchemaError

_FLAGS = r"\(\?(?P<on>[isux]*)(?:-(?P<off>[isx]+))?"
_PIECE = re.compile(
    rf"""(?P<open>{_FLAGS}[:)] | \((?:\?P?<\w+>)?)
       | (?P<repeat>[*+?]|\{{(?:\d+,?\d*|,\d+)\}})\??
       | (?P<start>\^|\\A)
       | (?P<end>\$|\\[zZ])
       | \[\^?\]?(?:\\.|\[:\w+:\]|[^\]\\])*\] | {ESCAPE} | .""",
    re.VERBOSE | re.DOTALL,
)
_SPACE_OR_COMMENT = re.compile(r"\s+|#.*")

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
    """Splits a regex into its outermost alternatives, each a list of operators and ranges."""
    options: list[list[str | Ranges]] = [[]]
    flags = [frozenset[str]()]  # For the whole, and for each group that is open.
    at, previous = 0, None
    while found := _PIECE.match(pattern, at):
        if "x" in flags[-1] and (ignored := _SPACE_OR_COMMENT.match(pattern, at)):
            at = ignored.end()
            continue
        text, kind, at = found[0], found.lastgroup, found.end()
        if (text == ")" and len(flags) == 1) or (kind == "repeat" and previous in ("open", kind)):
            raise SchemaError("it looks around, sets an unknown flag, or is not valid")
        if kind == "open":
            inside = flags[-1].union(found["on"] or "").difference(found["off"] or "")
            if text.endswith(")"):  # It only sets flags, for the rest of its group.
                flags[-1] = inside
            else:
                flags.append(inside)
                options[-1].append("(?:")
        elif text == ")":
            flags.pop()
            options[-1].append(text)
        elif text == "|" and len(flags) == 1:
            options.append([])
        elif kind == "repeat":
            options[-1].append(found[kind].replace("{,", "{0,"))
        elif kind or text == "|":
            options[-1].append({"start": "^", "end": "$", None: "|"}[kind])
        else:
            options[-1].append(matched_by(text, flags[-1]))
        previous = kind
    return options
