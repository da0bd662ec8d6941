"""Makes the Lark grammar of a tool's arguments, in the formats that do not write them as JSON.

Every text of a grammar is one that `tag_arguments.py` or `literal_arguments.py` reads as arguments
that fit the schema.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from playhead.frontend.text.lark_text import LarkText
from playhead.frontend.text.literal_arguments import BARE_KEY
from playhead.frontend.text.reply_syntax import PYTHON_WORDS, Literals, Tags
from playhead.frontend.text.schema.argument_types import ArgumentTypes
from playhead.frontend.text.schema.compiler import CaseText, SchemaCompiler, read_schema
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.schema.reading import Node
from playhead.frontend.text.schema.rules import Member, Rules
from playhead.frontend.text.schema.strings import BareStrings, Strings
from playhead.frontend.text.tag_arguments import TAG_KEY
from playhead.frontend.text.terminals import all_of, any_of, is_empty, matches

_CONSTANTS, _OTHERS = ("null", "boolean"), ("integer", "number", "array", "object")
# Wide ranges stand for the letters, since \p{L} is more than the lexer can intersect.
_IN_KEY = r"A-Za-z0-9_$@.\/\-\x{c0}-\x{167f}\x{1681}-\x{1fff}\x{3001}-\x{d7ff}"
_FREE_KEY = f"/[{_IN_KEY}](?:[ {_IN_KEY}]{{0,62}}[{_IN_KEY}])?/"
# llguidance fails if it forces a special token straight after an intersection that has run out.
_NO_FORCING = '%llguidance {"no_forcing": true}'
# The bare texts that the reader would take for each type, if the argument may have it.
_READ_AS = {
    "null": r"/\s*(?:null|None)\s*/",
    "boolean": r"/\s*(?:[tT]rue|[fF]alse)\s*/",
    "number": r"/\s*-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


def arguments_to_lark(
    schema: dict[str, Any], strict: bool | None, syntax: Tags | Literals, special: Mapping[str, int]
) -> str:
    """Returns the grammar of arguments. `special` has the special tokens in the syntax's text."""
    root, style, strict = read_schema(schema, strict)
    rules, strings = Rules(), style.strings()
    text = LarkText(special, rules.terminal)
    compiler: SchemaCompiler
    if isinstance(syntax, Tags):
        values = SchemaCompiler(strings, strict, rules)
        compiler = _TagCompiler(syntax, text, values, ArgumentTypes(schema), strict)
    else:
        strings = replace(strings, escapes=strings.escapes.replace("/", ""))  # Python has no \/.
        compiler = _LiteralCompiler(syntax, text, _PythonCompiler(strings, strict, rules), strict)
    if not (start := compiler.value([root, Node({"type": ["object"]})])):
        raise SchemaError("no object fits it")
    options = [_NO_FORCING] if special else []
    return "\n".join([*options, *rules.lines(start), *style.punctuation()])


class _TagCompiler(SchemaCompiler):
    """Compiles the outermost object, and the strings in it. Other values are JSON."""

    def __init__(
        self, tags: Tags, text: LarkText, values: SchemaCompiler, types: ArgumentTypes, strict: bool
    ) -> None:
        super().__init__(BareStrings(), strict, values.rules)
        self._tags = tags
        self._lark = text
        self._json = values
        self._types = types

    def member_value(self, nodes: Iterable[Node], name: str | None) -> str | None:
        """Returns a rule for all of an argument that follows its key."""
        if name is not None and not (TAG_KEY.fullmatch(name) and name == name.strip()):
            return None
        nodes, tags, lark, pad = [*nodes], self._tags, self._lark, self._tags.padding
        options = []
        if string := self._bare_string(nodes, name):
            middle, closing = tags.string_pieces.middle + pad, pad + tags.string_pieces.closing
            options.append(lark.around(middle, string, closing))
        middle, closing = tags.pieces.middle + pad, pad + tags.pieces.closing
        others = [*_with_python_words(self._json, nodes)]
        if terminals := [each.lark for each in others if each.is_terminal]:
            options.append(lark.around(middle, any_of(terminals), closing))
        if bodies := " | ".join(each.lark for each in others if not each.is_terminal):
            options.append(f"{lark.literal(middle)} ({bodies}) {lark.literal(closing)}")
        return self.rules.rule(" | ".join(options)) if options else None

    def _bare_string(self, nodes: Sequence[Node], name: str | None) -> str | None:
        """Returns a terminal for the strings that fit, less those that would be misread."""
        barred = _holding([end.lstrip() for end in self._tags.value_ends], self._lark)
        if not self._tags.string_argument:
            barred += (_READ_AS[kind] for kind in sorted(self._types.of(name) - {"string"}))
        return _any_but(self.texts(nodes, ["string"]), barred)

    def named_member(self, name: str, value: str, required: bool) -> str:
        return f"{self._lark.around(self._tags.opening, json.dumps(name), '')} {value}"

    def free_member(self, key: str, value: str) -> str | None:
        key = all_of([key, _FREE_KEY])
        return (
            None if is_empty(key) else f"{self._lark.around(self._tags.opening, key, '')} {value}"
        )

    def enclosed(self, members: Sequence[Member], least: int, most: int | None) -> str | None:
        body = self.rules.members(members, least, most, comma="")
        if least or any(member.required for member in members):
            return body
        return f"({body})?" if body else '""'


class _PythonCompiler(SchemaCompiler):
    """Compiles JSON values in which the constants may be Python's."""

    def value_texts(self, nodes: Sequence[Node]) -> Iterator[CaseText]:
        yield from self.texts(nodes, ["string"])
        yield from _with_python_words(self, nodes)


class _LiteralCompiler(SchemaCompiler):
    """Compiles the outermost object, and if the syntax nests, all the values in it too."""

    def __init__(
        self, literals: Literals, text: LarkText, values: SchemaCompiler, strict: bool
    ) -> None:
        super().__init__(BareStrings(), strict, values.rules)
        self._literals = literals
        self._lark = text
        self._inner = self if literals.nests else values

    def value_texts(self, nodes: Sequence[Node]) -> Iterator[CaseText]:
        quote = self._literals.raw_quote
        if string := _any_but(self.texts(nodes, ["string"]), _holding([quote], self._lark)):
            yield CaseText(self._lark.around(quote, string, quote), is_terminal=False)
        yield from _with_python_words(self, nodes)

    def member_value(self, nodes: Iterable[Node], name: str | None) -> str | None:
        return self._inner.value(nodes)

    def named_member(self, name: str, value: str, required: bool) -> str:
        quote, assign = self._literals.raw_quote, self._literals.assign
        if not (BARE_KEY.fullmatch(name) and name == name.strip()):
            name = quote + name + quote if quote else Strings().spelt(name)
        return f"{self._lark.literal(name + assign)} {value}"

    def free_member(self, key: str, value: str) -> str | None:
        key = all_of([key, _FREE_KEY])
        assign = self._literals.assign
        return None if is_empty(key) else f"{self._lark.around('', key, assign)} {value}"

    def enclosed(self, members: Sequence[Member], least: int, most: int | None) -> str | None:
        if self._literals.sorts_keys:  # The model could not go back for a key that it has passed.
            members = sorted(members, key=lambda member: (member.free, member.name.lower()))
        opening, closing = map(self._lark.literal, (self._literals.opening, self._literals.closing))
        options = []
        if body := self.rules.members(members, least, most, "COMMA"):
            options.append(f"{opening} ({body}) {closing}")
        if not (least or any(member.required for member in members)):
            options.append(f"{opening} {closing}")
        return " | ".join(options) or None


def _with_python_words(compiler: SchemaCompiler, nodes: Sequence[Node]) -> Iterator[CaseText]:
    """Yields the texts of all but strings, with both spellings of each constant."""
    for text in compiler.texts(nodes, _CONSTANTS):
        words = (f'"{word}"' for word, own in PYTHON_WORDS.items() if matches(text.lark, own))
        yield CaseText(any_of([text.lark, *words]), is_terminal=True)
    yield from compiler.texts(nodes, _OTHERS)


def _holding(markers: Iterable[str], text: LarkText) -> list[str]:
    """Returns terminals for the texts that hold a marker. No text can hold a special token."""
    plain = (re.sub(r"[^\w<>=\"]", _by_code, each) for each in markers if not text.has_token(each))
    return [f"/(?s:.*){each}(?s:.*)/" for each in dict.fromkeys(plain)]


def _by_code(found: re.Match[str]) -> str:
    return rf"\x{{{ord(found[0]):x}}}"


def _any_but(strings: Iterable[CaseText], barred: Sequence[str]) -> str | None:
    if not (terminals := [each.lark for each in strings]):
        return None
    if not barred:
        return any_of(terminals)
    terminal = all_of([any_of(terminals), f"~{any_of(barred)}"])
    return None if is_empty(terminal) else terminal
