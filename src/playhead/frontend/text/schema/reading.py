"""Reads a schema into nodes: unwrapped, checked, and with its references resolved."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from playhead.frontend.text.schema.keywords import (
    KEYWORDS,
    SCHEMA,
    SCHEMA_MAP,
    SCHEMAS,
    SchemaError,
    is_unknown,
    meant_keyword,
)

# Where APIs keep a schema, inside an object that names it.
_WRAPPER_KEYS = (
    *("schema", "json_schema", "jsonSchema", "response_format", "format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
_WRAPPER_TYPES = ("json_schema", "json_object", "json", "function")
_DATA = ("enum", "const", "default", "examples")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(eq=False)
class Node:
    """A schema that is its own keywords, or all of some others, or any of some others."""

    keywords: dict[str, Any] = field(default_factory=dict)  # With nodes for the schemas in them.
    all_of: list[Node] = field(default_factory=list)
    any_of: list[Node] | None = None


ANYTHING, NOTHING = Node(), Node(any_of=[])
Branch = list[Node]  # Nodes that have only keywords, all of which a value must fit.


def branches(nodes: Iterable[Node]) -> Iterator[Branch]:
    """Yields each way in which a value may fit all of the nodes."""
    ways: list[tuple[list[Node], dict[Node, None]]] = [([*nodes][::-1], {})]
    while ways:
        pending, seen = ways.pop()
        while pending:
            node = pending.pop()
            if node in seen:
                continue
            seen[node] = None
            if node.any_of is not None:
                ways += [([*pending, option], dict(seen)) for option in reversed(node.any_of)]
                break
            pending += reversed(node.all_of)
        else:
            yield [node for node in seen if node.keywords]


def given(branch: Branch, keyword: str) -> list[Any]:
    """Returns the keyword's value in each node that has it."""
    return [node.keywords[keyword] for node in branch if keyword in node.keywords]


def unwrap(schema: dict[str, Any], strict: bool | None) -> tuple[dict[str, Any], bool | None]:
    """Returns the schema inside any wrappers, and whether one of those says that it is strict."""
    while True:
        binding = schema.keys() & KEYWORDS.keys()
        if schema.get("type") in _WRAPPER_TYPES:
            binding.remove("type")
        key = next((key for key in _WRAPPER_KEYS if _is_wrapped(schema.get(key))), None)
        if binding - {key}:
            return schema, strict
        if key is None:
            return {"type": "object"} if schema.get("type") == "json_object" else schema, strict
        if isinstance(schema.get("strict"), bool):
            strict = schema["strict"]
        schema = json.loads(schema[key]) if isinstance(schema[key], str) else schema[key]


def _is_wrapped(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))


class SchemaReader:
    """Reads a schema's JSON into nodes.

    Unless it is strict, it passes over what is not valid, and reads a misspelt keyword as meant.
    """

    def __init__(self, root: dict[str, Any], strict: bool, exact_one_of: bool) -> None:
        self._root = root
        self._strict = strict
        self._exact_one_of = exact_one_of
        self._nodes: dict[int, Node] = {}
        self._bases: dict[int, str] = {}
        self._by_uri: dict[str, Any] = {"": root}
        self._index(root, "")

    def read(self) -> Node:
        node = self._node(self._root, "#")
        unknown = [*filter(is_unknown, self._root)]
        if self._strict and unknown and not self._root.keys() & KEYWORDS.keys():
            raise SchemaError(
                f"it would allow any reply, since {unknown[0]!r:.60} is no keyword of JSON Schema; "
                "describe the value with type, properties and the like"
            )
        return node

    def _index(self, value: Any, base: str, names: bool = True, is_map: bool = False) -> None:
        """Notes the URI that each object's references start from, and the URIs that name it.

        Data, such as an enum's values, `names` nothing. A map's keys are not keywords.
        """
        if isinstance(value, list):
            for each in value:
                self._index(each, base, names)
        elif isinstance(value, dict):
            if names and not is_map:
                base = self._note_names(value, base)
            self._bases[id(value)] = base
            for key, each in value.items():
                keyword = "" if is_map else key
                self._index(each, base, names and keyword not in _DATA, keyword in _MAPS)

    def _note_names(self, schema: dict[str, Any], base: str) -> str:
        """Notes the URIs that name a schema, and returns the base that its own id sets."""
        draft = str(self._root.get("$schema"))
        name = schema.get("id" if "draft-04" in draft else "$id")
        if isinstance(name, str) and not ("draft-0" in draft and "$ref" in schema):
            base, anchor = _resolve(base, name)
            self._by_uri.setdefault(f"{base}#{anchor}" if anchor else base, schema)
        if isinstance(name := schema.get("$anchor"), str):
            self._by_uri.setdefault(f"{base}#{name}", schema)
        return base

    def _node(self, schema: Any, path: str) -> Node:
        if isinstance(schema, bool):
            return ANYTHING if schema else NOTHING
        if not isinstance(schema, dict):
            self._refuse(path, "a schema must be an object, true or false")
            return ANYTHING
        if id(schema) in self._nodes:
            return self._nodes[id(schema)]
        node = self._nodes[id(schema)] = Node()
        own = Node()
        for key, value in self._keywords(schema, path).items():
            if key == "$ref":
                node.all_of.append(self._target(schema, value, path))
            elif key == "const":
                node.all_of.append(Node({"enum": [value]}))
            elif key == "allOf":
                node.all_of += self._inner(key, value, path)
            elif key == "oneOf" and self._exact_one_of and not _are_tagged(value):
                node.all_of.append(_exactly_one(self._inner(key, value, path)))
            elif key in ("anyOf", "oneOf"):
                node.all_of.append(Node(any_of=self._inner(key, value, path)))
            else:
                own.keywords[key] = self._inner(key, value, path)
                if key == "properties":  # They come in the order in which they are written.
                    node.all_of.append(own)
        node.all_of.append(own)
        _modernise(own.keywords)
        return node

    def _keywords(self, schema: dict[str, Any], path: str) -> dict[str, Any]:
        keywords = {}
        for key, value in _without_draft_3_required(schema).items():
            meant = meant_keyword(key, value)
            if meant and meant not in schema:
                self._refuse(path, f"{key!r:.60} is no keyword; did you mean {meant!r}?")
                key = meant
            if key not in KEYWORDS or (value is None and key != "const"):
                continue
            if KEYWORDS[key].fits(value):
                keywords[key] = value
            else:
                self._refuse(path, f"{key} must be {KEYWORDS[key].words}")
        return keywords

    def _inner(self, key: str, value: Any, path: str) -> Any:
        """Returns a keyword's value, with a node for each schema in it."""
        kind, path = KEYWORDS[key], f"{path}/{key}"
        if key == "items":
            kind = SCHEMAS if isinstance(value, list) else SCHEMA
        if kind is SCHEMA_MAP:
            return {name: self._node(each, f"{path}/{name}") for name, each in value.items()}
        if kind is SCHEMAS:
            return [self._node(each, f"{path}/{i}") for i, each in enumerate(value)]
        return self._node(value, path) if kind is SCHEMA else value

    def _target(self, schema: dict[str, Any], reference: str, path: str) -> Node:
        uri, fragment = _resolve(self._bases[id(schema)], reference)
        try:
            if fragment and not fragment.startswith("/"):
                target = self._by_uri[f"{uri}#{fragment}"]
            else:
                target = _follow(self._by_uri[uri], fragment)
        except (LookupError, TypeError, ValueError):
            self._refuse(path, f"$ref {reference!r:.100} names nothing in this schema")
            return ANYTHING
        return self._node(target, reference)

    def _refuse(self, path: str, problem: str) -> None:
        if self._strict:
            raise SchemaError(f"{problem} (at {path!r:.150})")


def _without_draft_3_required(schema: dict[str, Any]) -> dict[str, Any]:
    """Turns `"required": true` in a property, which people still write, into its object's list."""
    properties = schema.get("properties")
    if isinstance(schema.get("required"), bool):
        schema = {key: value for key, value in schema.items() if key != "required"}
    marked = [
        name
        for name, each in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(each, dict) and each.get("required") is True
    ]
    listed = schema.get("required") or []
    if marked and isinstance(listed, list):
        return {**schema, "required": listed + marked}
    return schema


def _resolve(base: str, reference: str) -> tuple[str, str]:
    uri, fragment = urldefrag(reference)
    return urljoin(base, uri), unquote(fragment)


def _follow(value: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        value = value[int(step) if isinstance(value, list) else step]
    return value


def _are_tagged(options: list[Any]) -> bool:
    """Returns whether a constant tells the options apart, which saves comparing each pair."""
    values: dict[tuple[str, ...], set[str | int]] = defaultdict(set)
    for option in options:
        for path, value in _constants(option):
            values[path].add(value)
    return any(len(each) == len(options) for each in values.values())


def _constants(schema: Any) -> Iterator[tuple[tuple[str, ...], str | int]]:
    """Yields each constant that a value must be or hold, after the keys that lead to it."""
    match schema:
        case {"const": str(value) | int(value)} | {"enum": [str(value) | int(value)]}:
            yield (), value
        case {"type": "object", "required": list(required), "properties": dict(properties)}:
            for name in filter(required.__contains__, properties):
                yield from (((name, *path), value) for path, value in _constants(properties[name]))


def _exactly_one(options: list[Node]) -> Node:
    """Returns a node for `oneOf`: each option, with the others to be ruled out as under `not`."""
    others = [Node(any_of=options[:i] + options[i + 1 :]) for i in range(len(options))]
    pairs = zip(options, others, strict=True)
    return Node(any_of=[Node(all_of=[option, Node({"oneOf": rest})]) for option, rest in pairs])


def _modernise(keywords: dict[str, Any]) -> None:
    """Turns the forms of earlier drafts into today's, and drops what asks for nothing."""
    rest = keywords.pop("additionalItems", ANYTHING)
    if isinstance(keywords.get("items"), list):
        keywords["prefixItems"], keywords["items"] = keywords["items"], rest
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(keywords.get(exclusive), bool):
            is_exclusive = keywords.pop(exclusive)
            if is_exclusive and bound in keywords:
                keywords[exclusive] = keywords.pop(bound)
    if isinstance(keywords.get("type"), str):
        keywords["type"] = [keywords["type"]]
    if keywords.get("uniqueItems") is False:
        del keywords["uniqueItems"]
