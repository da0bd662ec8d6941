"""Splits the values that a branch of a schema allows into cases, by `type` and `enum`."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from playhead.frontend.text.schema.keywords import BY_TYPE, FOR_ALL_TYPES, TYPES
from playhead.frontend.text.schema.reading import NOTHING, Branch, Node, given

_UNREACHABLE = 1 << 24  # No context has room for so many items or characters.
_TYPE_NAMES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}


class Case(NamedTuple):
    """All the values of one type that fit a branch, or one literal that may."""

    branch: Branch
    type: str
    literal: tuple[Any] | None = None

    def is_within(self, other: Branch) -> bool:
        """Returns whether another branch plainly allows every value of this type."""
        binding = (FOR_ALL_TYPES.keys() | BY_TYPE[self.type].keys()) - {"type"}
        has_more = any(node.keywords.keys() & binding for node in other)
        return self.type in _types(other) and not has_more


def cases(branch: Branch, types: Iterable[str] = TYPES) -> Iterator[Case]:
    allowed = [name for name in _types(branch) if name in types]
    if not (enums := given(branch, "enum")):
        for name in allowed:
            if name != "integer" or "number" not in allowed:
                yield Case(branch, name)
        return
    others = [set(map(_identity, enum)) for enum in enums[1:]]
    for value in enums[0]:
        kind = _type_of(value)
        if kind in allowed and all(_identity(value) in enum for enum in others):
            yield Case([*_parts_of(value), *branch], kind, (value,))


def narrowed(case: Case, other: Branch) -> Iterator[Case]:
    """Yields the parts of a case that another branch's `type` and `enum` allow too."""
    literal = [Node({"enum": case.literal})] if case.literal else []
    types = (case.type, "integer") if case.type == "number" else (case.type,)
    return cases([*literal, *case.branch, *other], types)


def counts(branch: Branch, least: str, most: str) -> tuple[int, int | None]:
    """Returns the tightest bounds that a pair of keywords such as `minItems` and `maxItems` set."""
    low = int(max(given(branch, least), default=0))
    high = int(min([*given(branch, most), _UNREACHABLE]))
    return low, None if low < high == _UNREACHABLE else high


def _types(branch: Branch) -> list[str]:
    listed = [{*each, "integer"} if "number" in each else each for each in given(branch, "type")]
    return [name for name in TYPES if all(name in each for each in listed)]


def _type_of(value: Any) -> str:
    if type(value) in _TYPE_NAMES:
        return _TYPE_NAMES[type(value)]
    if isinstance(value, float) and not math.isfinite(value):  # Python has them, and JSON has not.
        return ""
    return "number" if value % 1 else "integer"


def _identity(value: Any) -> Hashable:
    """Returns a key that is equal for values that are equal in JSON: 1 is 1.0, and is not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("array", *map(_identity, value))
    return isinstance(value, bool), value


def _parts_of(value: Any) -> Branch:
    """Returns keywords that allow only this array or object."""
    if isinstance(value, list):
        items = [Node({"enum": [each]}) for each in value]
        return [Node({"prefixItems": items, "minItems": len(items), "maxItems": len(items)})]
    if isinstance(value, dict):
        members = {key: Node({"enum": [each]}) for key, each in value.items()}
        return [
            Node({"properties": members, "required": [*value], "additionalProperties": NOTHING})
        ]
    return []
