"""Makes the Lark grammar of a tool's arguments in the XML form that `xml_arguments.py` reads."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from playhead.frontend.text.schema.argument_types import ArgumentTypes
from playhead.frontend.text.schema.compiler import SchemaCompiler, member_schemas, read_schema
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.schema.reading import Branch, Node
from playhead.frontend.text.schema.rules import Member
from playhead.frontend.text.schema.strings import BareStrings, Strings
from playhead.frontend.text.terminals import all_of, any_of, is_empty, matches
from playhead.frontend.text.xml_arguments import (
    CLOSE_PARAMETER,
    OPEN_PARAMETER,
    PARAMETER_NAME,
    PYTHON_WORDS,
    UNCLOSED_ENDS,
)

_CLOSE = json.dumps(f"{CLOSE_PARAMETER}\n")
_ENDS = "|".join(re.escape(end.lstrip()) for end in (CLOSE_PARAMETER, *UNCLOSED_ENDS))
_HOLDS_A_TAG = "/(?s:.*)(?:" + _ENDS.replace("/", r"\/") + ")(?s:.*)/"
# The bare texts that the reader would take for each type, if the argument may have it.
_READ_AS = {
    "null": r"/\s*(?:null|None)\s*/",
    "boolean": r"/\s*(?:[tT]rue|[fF]alse)\s*/",
    "number": r"/\s*-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?\s*/",
    "array": r"/\s*\[(?s:.*)/",
    "object": r"/\s*\{(?s:.*)/",
}


def xml_arguments_to_lark(schema: dict[str, Any], strict: bool | None) -> str:
    """Returns a Lark grammar whose every text is read as arguments that fit the schema."""
    root, style, strict = read_schema(schema, strict)
    compiler = _XmlCompiler(style.strings(), strict, ArgumentTypes(schema))
    if not (start := compiler.value([root, Node({"type": ["object"]})])):
        raise SchemaError("no object fits it")
    return "\n".join([*compiler.rules.lines(start), *style.punctuation()])


class _XmlCompiler(SchemaCompiler):
    """Compiles the outermost object. The values in it go to two other compilers."""

    def __init__(self, strings: Strings, strict: bool, types: ArgumentTypes) -> None:
        super().__init__(strings, strict)
        self._types = types
        self._json = SchemaCompiler(strings, strict, self.rules)
        self._bare = SchemaCompiler(BareStrings(), strict, self.rules)

    def member_value(self, nodes: Iterable[Node], name: str | None) -> str | None:
        """Names a rule for a value with its line breaks and its closing tag.

        A terminal includes the tag, since the lexer is greedy: beside a string that might go on,
        a number would never end.
        """
        if name is not None and not (PARAMETER_NAME.fullmatch(name) and name == name.strip()):
            return None
        nodes, terminals, options = [*nodes], [], []
        if strings := [text.lark for text in self._bare.texts(nodes, ["string"])]:
            others = (_READ_AS[kind] for kind in sorted(self._types.of(name) - {"string"}))
            bare = all_of([any_of(strings), f"~{any_of([_HOLDS_A_TAG, *others])}"])
            terminals += [] if is_empty(bare) else [bare]
        for text in self._json.texts(nodes, ["null", "boolean"]):
            words = (f'"{word}"' for word, own in PYTHON_WORDS.items() if matches(text.lark, own))
            terminals.append(rf'"\n" {any_of([text.lark, *words])} "\n"')
        for text in self._json.texts(nodes, ["integer", "number", "array", "object"]):
            if text.is_terminal:
                terminals.append(rf'"\n" {text.lark} "\n"')
            else:
                options.append(rf'"\n" ({text.lark}) ' + self.rules.terminal(rf'"\n" {_CLOSE}'))
        if terminals:
            options.append(self.rules.terminal(f"{any_of(terminals)} {_CLOSE}"))
        return self.rules.rule(" | ".join(options)) if options else None

    def named_member(self, name: str, value: str, required: bool) -> str:
        return f"{self.rules.terminal(_opening_tag(name))} {value}"

    def free_members(
        self,
        branch: Branch,
        names: Iterable[str],
        patterns: dict[str, str | None],
        keys: str | None,
    ) -> Iterator[str]:
        """Yields the member for unnamed arguments. Where patterns bind their names, none is."""
        if patterns or keys:
            return
        if value := self.member_value(member_schemas(branch, None, [], patterns), None):
            tag = rf"/{OPEN_PARAMETER}[A-Za-z0-9_.-]{{1,64}}>/"
            key = all_of([tag, f"~{any_of(map(_opening_tag, names))}"])
            yield f"{self.rules.terminal(key)} {value}"

    def enclosed(self, members: Sequence[Member], least: int, most: int | None) -> str | None:
        body = self.rules.members(members, least, most, comma="")
        if least or any(member.required for member in members):
            return body
        return f"({body})?" if body else '""'


def _opening_tag(name: str) -> str:
    return json.dumps(f"{OPEN_PARAMETER}{name}>")
