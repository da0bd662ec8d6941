"""Typed reading of a JSON config, with errors that name the field."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from playhead.errors import ModelError

_LARGEST_SIZE = (1 << 30) - 1  # As in the kernels.


def decode_object(content: bytes, source: str) -> dict[str, Any]:
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{source} must hold a JSON object")
    return fields


class Config:
    """A JSON object's fields. One that is absent or null takes the default, or is required."""

    def __init__(self, fields: Mapping[str, Any], source: str, prefix: str = "") -> None:
        self.fields = fields
        self._source = source
        self._prefix = prefix

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills absent fields only: an explicit null means something else, such as no window."""
        return Config({**defaults, **self.fields}, self._source, self._prefix)

    def with_fields(self, fields: Mapping[str, Any]) -> "Config":
        return Config({**self.fields, **fields}, self._source, self._prefix)

    def has(self, name: str) -> bool:
        return self.fields.get(name) is not None

    def integer(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(name, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= _LARGEST_SIZE:
            self.refuse(name, f"must be a whole number from {least} to {_LARGEST_SIZE}")
        return value

    def number(self, name: str, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._get(name, default)
        in_range = type(value) in (int, float) and 0 <= value < 1e38 and math.isfinite(value)
        if not in_range or (value == 0 and not allow_zero):
            self.refuse(name, "must be a positive number")
        return float(value)

    def numbers(self, name: str, least: int = 0, allow_zero: bool = False) -> list[float]:
        listed = self._get(name, None if least else [])
        if not isinstance(listed, list) or len(listed) < least:
            self.refuse(name, f"must be a list of {least or 'some'} numbers")
        return [self.with_fields({name: item}).number(name, None, allow_zero) for item in listed]

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._get(name, default)
        if value not in (True, False):
            self.refuse(name, "must be true or false")
        return bool(value)

    def text(self, name: str, default: str | None = None) -> str:
        value = self._get(name, default)
        if not isinstance(value, str):
            self.refuse(name, "must be a string")
        return value

    def texts(self, name: str) -> list[str]:
        value = self._get(name, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.refuse(name, "must be a list of strings")
        return value

    def token_ids(self, name: str) -> list[int]:
        value = self._get(name, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(item) is int for item in ids):
            self.refuse(name, "must be a token id or a list of them")
        return ids

    def section(self, name: str) -> "Config":
        value = self._get(name, {})
        if not isinstance(value, dict):
            self.refuse(name, "must be an object")
        return Config(value, self._source, f"{self._prefix}{name}.")

    def expect(self, name: str, *allowed: object) -> None:
        """Refuses a field that is set to anything else."""
        if self.has(name) and self.fields[name] not in allowed:
            choices = " or ".join(map(repr, allowed)) or "absent"
            self.refuse(name, f"is not supported; it must be {choices}")

    def refuse(self, name: str, problem: str) -> NoReturn:
        value = f" = {self.fields[name]!r:.120}" if name in self.fields else ""
        raise ModelError(f"{self._source}: {self._prefix}{name}{value} {problem}")

    def _get(self, name: str, default: object) -> Any:
        if self.has(name):
            return self.fields[name]
        if default is None:
            self.refuse(name, "is required")
        return default
