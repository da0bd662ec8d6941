"""Pydantic models, and other Python types, as JSON schemas. Only such a schema imports Pydantic."""

import json
from functools import lru_cache
from types import GenericAlias
from typing import TYPE_CHECKING, Any

from playhead.errors import RequestError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

PythonType = type | GenericAlias

_CACHED_TYPES = 64  # Each row of a call asks again, and an answer takes a millisecond or more.


@lru_cache(_CACHED_TYPES)
def schema_of(kind: PythonType) -> dict[str, Any]:
    """Returns the schema of what a type reads, under its aliases. The caller must not change it."""
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError

    try:
        schema = _adapter(kind).json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation) as error:
        cause = error.message.partition("\n")[0]
        raise RequestError("json_schema", f"{kind!r} has no JSON schema: {cause:.300}") from error
    # Pydantic would drop a key that is no field, so a reply should not spend its tokens on one.
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def parse_json(text: str, schema: object) -> Any:
    """Returns an instance if `schema` is a type, or else plain data. It raises `ValueError`."""
    if isinstance(schema, PythonType):
        return _adapter(schema).validate_json(text)
    return json.loads(text)


@lru_cache(_CACHED_TYPES)
def _adapter(kind: Any) -> "TypeAdapter[Any]":
    from pydantic import TypeAdapter

    return TypeAdapter(kind)
