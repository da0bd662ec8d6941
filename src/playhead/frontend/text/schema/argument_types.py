"""The names that a tool's schema gives its arguments, and the JSON types that it allows each."""

from collections.abc import Callable, Mapping
from typing import Any

from playhead.frontend.text.schema.keywords import TYPES
from playhead.frontend.text.schema.reading import ANYTHING, NOTHING, Node, SchemaReader, unwrap
from playhead.frontend.text.schema.values import cases

Types = frozenset[str]

_EVERY_TYPE: Types = frozenset(TYPES) - {"integer"}
_ON_OTHER_KEYS = {"patternProperties", "propertyNames", "minProperties"}


class ArgumentTypes:
    """Reads a schema leniently, in time that is linear in its size. Integers count as numbers."""

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self._root = _read(parameters)

    def of(self, name: str | None) -> Types:
        """Lists an argument's types, or with None those of one that the schema does not name."""

        def of_member(node: Node) -> Types:
            member = node.keywords.get("properties", {}).get(name)
            if member is None and "patternProperties" not in node.keywords:
                member = node.keywords.get("additionalProperties")
            return _combined(member or ANYTHING, _own_types, values)

        values: dict[Node, Types] = {}
        try:
            return _combined(self._root, of_member, {}) or _EVERY_TYPE
        except RecursionError:
            return _EVERY_TYPE


def argument_names(parameters: Mapping[str, Any] | None) -> list[str] | None:
    """Lists a function's arguments, or returns None if its schema invites others or lists none."""
    if not parameters:
        return []
    names: dict[str, None] = {}
    pending, seen, is_closed = [_read(parameters)], set[Node](), False
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        pending += node.all_of + (node.any_of or [])
        own = node.keywords
        if own.keys() & _ON_OTHER_KEYS or own.get("additionalProperties", NOTHING) is not NOTHING:
            return None
        is_closed |= "properties" in own or "additionalProperties" in own
        names |= dict.fromkeys([*own.get("properties", ()), *own.get("required", ())])
    return [*names] if is_closed else None


def _read(parameters: Mapping[str, Any]) -> Node:
    try:
        schema, _ = unwrap(dict(parameters), strict=False)
        return SchemaReader(schema, strict=False, exact_one_of=False).read()
    except (ValueError, RecursionError):
        return ANYTHING


def _combined(node: Node, own: Callable[[Node], Types], known: dict[Node, Types]) -> Types:
    if node not in known:
        known[node] = _EVERY_TYPE  # For a schema that refers to itself.
        types = own(node).intersection(*(_combined(each, own, known) for each in node.all_of))
        if node.any_of is not None:
            types &= {kind for each in node.any_of for kind in _combined(each, own, known)}
        known[node] = types
    return known[node]


def _own_types(node: Node) -> Types:
    return frozenset("number" if case.type == "integer" else case.type for case in cases([node]))
