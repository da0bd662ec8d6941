"""Makes a Lark rule for each set of schemas that one value must fit."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from playhead.frontend.text.schema.keywords import (
    BY_TYPE,
    FOR_ALL_TYPES,
    TYPES,
    UNENFORCEABLE,
    SchemaError,
)
from playhead.frontend.text.schema.numbers import Numbers, spell_number
from playhead.frontend.text.schema.patterns import FORMATS
from playhead.frontend.text.schema.reading import (
    ANYTHING,
    Branch,
    Node,
    SchemaReader,
    branches,
    given,
    unwrap,
)
from playhead.frontend.text.schema.rules import Member, Rules
from playhead.frontend.text.schema.strings import Strings
from playhead.frontend.text.schema.style import Style, read_style
from playhead.frontend.text.schema.values import Case, cases, counts, narrowed
from playhead.frontend.text.terminals import (
    NO_TEXT,
    TerminalError,
    all_of,
    any_of,
    is_empty,
    matches,
)

_NEGATIONS = ("not", "oneOf")
_MOST_PATTERNS_OF_A_KEY = 3


def schema_to_lark(schema: dict[str, Any], strict: bool | None, is_object: bool = False) -> str:
    """Returns the Lark grammar of a JSON schema.

    What cannot be enforced is an error, unless `strict` or the schema itself says otherwise.
    """
    root, style, strict = read_schema(schema, strict)
    compiler = SchemaCompiler(style.strings(), strict)
    nodes = [root, Node({"type": ["object"]})] if is_object else [root]
    start = compiler.value(nodes)
    if not start:
        raise SchemaError(f"no {'object' if is_object else 'value'} fits it")
    return "\n".join([*compiler.rules.lines(start), *style.punctuation()])


def read_schema(schema: dict[str, Any], strict: bool | None) -> tuple[Node, Style, bool]:
    """Reads a schema's nodes, its style, and whether it is strict."""
    schema, strict = unwrap(schema, strict)
    style = read_style(schema.get("x-guidance") or {})
    strict = not style.lenient if strict is None else strict
    return SchemaReader(schema, strict, strict and not style.coerce_one_of).read(), style, strict


class CaseText(NamedTuple):
    """The texts of one case, as a terminal or as the body of a rule."""

    lark: str
    is_terminal: bool


class SchemaCompiler:
    """Makes the rules for JSON values. Its methods return None where no value fits."""

    def __init__(self, strings: Strings, strict: bool, rules: Rules | None = None) -> None:
        self.rules = rules or Rules()
        self._strings = strings
        self._strict = strict
        self._passed_over = 0
        self._values: dict[tuple[Node, ...], str | None] = {}

    def value(self, nodes: Iterable[Node]) -> str | None:
        """Returns the name of a rule for the values that fit all of the nodes."""
        key = tuple(dict.fromkeys(node for node in nodes if node is not ANYTHING))
        if key in self._values:
            return self._values[key]
        name = self._values[key] = self.rules.reserve()
        texts = [*self.value_texts(key)]
        options = [text.lark for text in texts if not text.is_terminal]
        if terminals := dict.fromkeys(text.lark for text in texts if text.is_terminal):
            options.append(self.rules.terminal(" | ".join(terminals)))
        # Even with no options it needs a body, since rules within it may refer to it.
        self.rules.define(name, " | ".join(options) or self.rules.terminal(NO_TEXT))
        self._values[key] = name if options else None
        return self._values[key]

    def value_texts(self, nodes: Sequence[Node]) -> Iterator[CaseText]:
        return self.texts(nodes)

    def texts(self, nodes: Iterable[Node], types: Iterable[str] = TYPES) -> Iterator[CaseText]:
        for branch in branches(nodes):
            for case in cases(branch, types):
                if (text := self._text(case)) and not self._is_ruled_out(case):
                    yield text

    def _text(self, case: Case) -> CaseText | None:
        if case.type == "array":
            text = _maybe(self._array(case.branch), False)
        elif case.type == "object":
            text = _maybe(self._object(case.branch), False)
        elif case.type == "string":
            text = _maybe(self._string(case), True)
        elif case.type in ("integer", "number"):
            text = self._number(case)
        else:
            values = case.literal or ([None] if case.type == "null" else [True, False])
            text = CaseText(any_of(f'"{json.dumps(value)}"' for value in values), True)
        if not text:
            return None
        for node in case.branch:
            for keyword in sorted(node.keywords.keys() & UNENFORCEABLE):
                if keyword in FOR_ALL_TYPES or keyword in BY_TYPE[case.type]:
                    self._cannot_enforce(keyword)
        return text

    def _is_ruled_out(self, case: Case) -> bool:
        """Returns whether `not` or `oneOf` excludes a case. Only all or none of it can be."""
        for keyword in _NEGATIONS:
            for negated in given(case.branch, keyword):
                for other in branches([negated]):
                    passed_over = self._passed_over
                    both = narrowed(case, other)
                    if not any(map(self._text, both)):
                        continue
                    is_exact = passed_over == self._passed_over
                    is_exact &= not any(given(other, each) for each in _NEGATIONS)
                    if is_exact and (case.literal or case.is_within(other)):
                        return True
                    overlap = "a value may fit several" if keyword == "oneOf" else ""
                    self._cannot_enforce(keyword, overlap)
        return False

    def _cannot_enforce(self, what: str, why: str = "") -> None:
        self._passed_over += 1
        if self._strict:
            cause = f" ({why})" if why else ""
            raise SchemaError(
                f"{what} cannot be enforced{cause}; leave it out, or set strict to false"
            )

    def _number(self, case: Case) -> CaseText | None:
        numbers = Numbers(case.branch, whole=case.type == "integer")
        if case.literal:
            [value] = case.literal
            return CaseText(spell_number(value), True) if numbers.admits(value) else None
        if numbers.has_step:
            if not numbers.has_multiples():
                return None
            if multiples := numbers.multiples():
                return CaseText(self.rules.rule(multiples), False)
            self._cannot_enforce("multipleOf", "it or a bound has too many digits")
        return _maybe(numbers.terminal(), True)

    def _string(self, case: Case) -> str | None:
        least, most = counts(case.branch, "minLength", "maxLength")
        if most is not None and least > most:
            return None
        patterns = given(case.branch, "pattern")
        for name in given(case.branch, "format"):
            if name in FORMATS:
                patterns.append(f"^(?:{FORMATS[name]})$")
            else:
                self._cannot_enforce(f"the format {name!r:.60}")
        parts = [*filter(None, map(self._searched, patterns))]
        if case.literal:
            [text] = case.literal
            fits = least <= len(text) and (most is None or len(text) <= most)
            fits = fits and all(self._has(part, text) for part in parts)
            return self._strings.literal(text) if fits else None
        if not parts:
            return self._strings.free(least, most)
        if least or most is not None:
            parts.append(self._strings.free(least, most))
        try:
            return None if is_empty(all_of(parts)) else all_of(parts)
        except TerminalError as error:
            self._cannot_enforce("a string's patterns and lengths together", str(error))
            return parts[-1]

    def _has(self, terminal: str, text: str) -> bool:
        return matches(terminal, self._strings.spelt(text))

    def _searched(self, pattern: str) -> str | None:
        """Returns a terminal for a pattern, or None if that is passed over."""
        try:
            terminal = self._strings.searched(pattern)
            if is_empty(terminal):
                raise SchemaError("nothing is found to match it")
        except (SchemaError, TerminalError) as error:
            self._cannot_enforce(f"the pattern {pattern!r:.100}", str(error))
            return None
        return terminal

    def _array(self, branch: Branch) -> str | None:
        least, most = counts(branch, "minItems", "maxItems")
        first: list[str] = []
        rest = None
        prefix = max(map(len, given(branch, "prefixItems")), default=0)
        while most is None or len(first) < most:
            item = self.value(_item(node, len(first)) for node in branch)
            if item is None:
                most = len(first)
            elif len(first) < prefix:
                first.append(item)
            else:
                rest = item
                break
        if most is not None and least > most:
            return None
        if given(branch, "uniqueItems") and most not in (0, 1):
            self._cannot_enforce("uniqueItems")
        return self.rules.array(first, rest, least, most)

    def _object(self, branch: Branch) -> str | None:
        required = dict.fromkeys(name for each in given(branch, "required") for name in each)
        names = dict.fromkeys(name for each in given(branch, "properties") for name in each)
        names |= required
        patterns = {
            pattern: self._searched(pattern)
            for each in given(branch, "patternProperties")
            for pattern in each
        }
        keys = None
        if key_schemas := given(branch, "propertyNames"):
            keys = any_of(text.lark for text in self.texts(key_schemas, ["string"]))

        values = {}
        for name in [*required, *names]:  # Those that can rule the object out are tried first.
            found = [
                each
                for each, terminal in patterns.items()
                if terminal and self._has(terminal, name)
            ]
            if keys is None or self._has(keys, name):
                schemas = _member_schemas(branch, name, found, patterns)
                values[name] = self.member_value(schemas, name)
            if name in required and not values.get(name):
                return None
        members = []
        for name in names:
            if value := values.get(name):
                rule = self.named_member(name, value, name in required)
                members.append(Member(rule, name in required, name=name))

        least, most = counts(branch, "minProperties", "maxProperties")
        if free := " | ".join(self._free_members(branch, names, patterns, keys)):
            members.append(Member(self.rules.rule(free), required=False, free=True))
            if least > len(members) and (most is None or least <= most):
                self._cannot_enforce("minProperties", "keys that have no name may be repeated")
                return self.enclosed(members, len(required) + 1, most)
        elif most is not None and most >= len(members):
            most = None
        return self.enclosed(members, least, most)

    def member_value(self, nodes: Iterable[Node], name: str | None) -> str | None:
        return self.value(nodes)

    def named_member(self, name: str, value: str, required: bool) -> str:
        # A key that may be left out must not lose to another because it has an escape.
        key = self._strings.literal(name, may_escape=not required)
        return f"{self.rules.terminal(key)} COLON {value}"

    def free_member(self, key: str, value: str) -> str | None:
        return f"{self.rules.terminal(key)} COLON {value}"

    def enclosed(self, members: Sequence[Member], least: int, most: int | None) -> str | None:
        return self.rules.object(members, least, most)

    def _free_members(
        self,
        branch: Branch,
        names: Iterable[str],
        patterns: dict[str, str | None],
        keys: str | None,
    ) -> Iterator[str]:
        """Yields a member for the unnamed keys that match each set of the patterns."""
        known = {pattern: terminal for pattern, terminal in patterns.items() if terminal}
        for found in _overlapping(known):
            parts = [known[each] if each in found else f"~{known[each]}" for each in known]
            if names:
                parts.append(f"~{any_of(map(self._strings.every_spelling, names))}")
            if keys:
                parts.append(keys)
            key = all_of([self._strings.plain(), *parts]) if parts else self._strings.free()
            if (known or keys) and is_empty(key):
                continue
            value = self.member_value(_member_schemas(branch, None, found, patterns), None)
            if value and (member := self.free_member(key, value)):
                yield member


def _overlapping(terminals: dict[str, str]) -> list[list[str]]:
    """Lists the sets of patterns that one key can match together, the empty set included."""
    sets: list[list[str]] = [[]]
    for pattern in terminals:
        grown = [[*each, pattern] for each in sets if len(each) < _MOST_PATTERNS_OF_A_KEY]
        sets += [each for each in grown if not is_empty(all_of(terminals[p] for p in each))]
    return sets


def _maybe(lark: str | None, is_terminal: bool) -> CaseText | None:
    return CaseText(lark, is_terminal) if lark else None


def _item(node: Node, place: int) -> Node:
    first = node.keywords.get("prefixItems", [])
    item: Node = first[place] if place < len(first) else node.keywords.get("items", ANYTHING)
    return item


def _member_schemas(
    branch: Branch, name: str | None, found: Iterable[str], patterns: dict[str, str | None]
) -> Iterator[Node]:
    """Yields the schemas for the value of a key, in which these patterns are found."""
    for node in branch:
        by_pattern = node.keywords.get("patternProperties", {})
        own = [by_pattern[pattern] for pattern in found if pattern in by_pattern]
        if name in node.keywords.get("properties", {}):
            own.append(node.keywords["properties"][name])
        # Where a pattern has been passed over, it is not known which keys are additional.
        if not own and all(patterns[pattern] for pattern in by_pattern):
            own.append(node.keywords.get("additionalProperties", ANYTHING))
        yield from own
