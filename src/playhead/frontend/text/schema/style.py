"""How a reply's JSON is laid out, which a schema may set under `x-guidance`."""

from dataclasses import dataclass, fields
from typing import Any

from llguidance import regex_to_lark

from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.schema.strings import Strings
from playhead.frontend.text.terminals import TerminalError, is_empty

_SPACE = r"[ \t\n\r]"


@dataclass(frozen=True)
class Style:
    """The layout of a reply's JSON, by the names of llguidance's options."""

    item_separator: str = ","
    key_separator: str = ":"
    whitespace_flexible: bool = True
    whitespace_pattern: str | None = None
    json_allowed_escapes: str = Strings.escapes
    json_allow_general_unicode_escapes: bool = True
    coerce_one_of: bool = False
    lenient: bool = False

    def strings(self) -> Strings:
        return Strings(self.json_allowed_escapes, self.json_allow_general_unicode_escapes)

    def punctuation(self) -> list[str]:
        """Returns Lark's definitions of the marks, with the white space that may be beside each."""
        # With no bound, a model that is unsure can write spaces until its context is full.
        usual = f"{_SPACE}{{1,40}}" if self.whitespace_flexible else ""
        space = _regex(usual if self.whitespace_pattern is None else self.whitespace_pattern) + "?"
        return [
            f"COMMA: {space} {_regex(self.item_separator)} {space}",
            f"COLON: {space} {_regex(self.key_separator)} {space}",
            f'OPEN_OBJECT: "{{" {space}',
            f'CLOSE_OBJECT: {space} "}}"',
            f'OPEN_ARRAY: "[" {space}',
            f'CLOSE_ARRAY: {space} "]"',
        ]


def read_style(options: Any) -> Style:
    if not isinstance(options, dict):
        raise SchemaError("x-guidance must be an object")
    options = {name: value for name, value in options.items() if value is not None}
    kinds: dict[str, Any] = {field.name: field.type for field in fields(Style)}
    for name, value in options.items():
        if not isinstance(value, kinds.get(name, ())):
            raise SchemaError(f"x-guidance has no option {name!r:.60} that takes {value!r:.60}")
    for name, mark in (("item_separator", ","), ("key_separator", ":"), ("whitespace_pattern", "")):
        if name in options and not _only_gives(options[name], f"{_SPACE}*{mark}{_SPACE}*"):
            raise SchemaError(f"x-guidance's {name} must be a regex that keeps the reply JSON")
    return Style(**options)


def _only_gives(pattern: str, allowed: str) -> bool:
    try:
        return is_empty(f'({_regex(pattern)} & ~/{allowed}/) "."')
    except TerminalError:
        return False


def _regex(pattern: str) -> str:
    return f"/(?:{regex_to_lark(pattern, 'dws')})/"
