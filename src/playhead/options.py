"""The terms in which `Settings` declares a field: its kind of value, and its line in `--help`.

`Settings` checks its values against these declarations, and `cli/flags.py` makes its flags of them.
"""

import json
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, NoReturn

from playhead.errors import SettingsError


class Section(Enum):
    """A group of flags in `--help`. The value is its heading."""

    MODEL = "model"
    LIMITS = "limits"
    ENGINE = "engine"
    TIERS = "tiers: the prefix cache in host memory and on disk"
    SCALING = "scaling"
    DISAGGREGATION = "disaggregation: prefill and decode on different servers"
    PRIORITY = "priority"
    BUCKETS = "buckets: the sizes of step that triton and torch record"
    SPECULATION = "speculation: never changes a reply"
    ADAPTERS = "adapters"
    REQUESTS = "requests"
    SERVER = "server"


class Kind:
    """A kind of value. This base accepts any."""

    def check(self, flag: str, value: object) -> object:
        """Returns the value to store, or raises `SettingsError`."""
        return value


class Switch(Kind):
    """A flag that takes no value."""


@dataclass(frozen=True)
class Text(Kind):
    """A name or a path, which the code that uses it checks."""

    metavar: str


@dataclass(frozen=True)
class Choice(Kind):
    """One of some words. With a `metavar`, `--help` shows that instead of the list."""

    words: tuple[str, ...]
    metavar: str | None = None

    def check(self, flag: str, value: object) -> object:
        if value not in self.words:
            _refuse(flag, value, f"one of {', '.join(self.words)}")
        return value


@dataclass(frozen=True)
class Integer(Kind):
    """An integer in a closed range."""

    least: int
    most: int

    def check(self, flag: str, value: object) -> object:
        if not (type(value) is int and self.least <= value <= self.most):
            _refuse(flag, value, f"from {self.least} to {self.most}")
        return value


class Tokens(Integer):
    """A number of tokens. The flag also takes a suffix, as in 8K."""


class Bytes(Integer):
    """A number of bytes. The flag takes a unit, as in 80GiB."""


class Fraction(Kind):
    """A share of a whole: above 0, and at most 1."""

    def check(self, flag: str, value: Any) -> object:
        if not (type(value) in (int, float) and 0 < value <= 1):
            _refuse(flag, value, "above 0 and at most 1")
        return value


@dataclass(frozen=True)
class Amount(Kind):
    """A number that need not be whole, from 0."""

    most: int
    metavar: str

    def check(self, flag: str, value: Any) -> object:
        if not (type(value) in (int, float) and 0 <= value <= self.most):
            _refuse(flag, value, f"from 0 to {self.most}")
        return value


@dataclass(frozen=True)
class Seconds(Kind):
    """A length of time."""

    most: int
    may_be_zero: bool = False

    def check(self, flag: str, value: Any) -> object:
        in_range = type(value) in (int, float) and 0 <= value <= self.most
        if self.may_be_zero and not in_range:
            _refuse(flag, value, f"from 0 to {self.most}")
        if not self.may_be_zero and not (in_range and value > 0):
            _refuse(flag, value, f"above 0 and at most {self.most}")
        return value


@dataclass(frozen=True)
class Sizes(Kind):
    """A list of integers, stored as a tuple."""

    each: Integer

    def check(self, flag: str, value: object) -> object:
        if not isinstance(value, list | tuple):
            _refuse(flag, value, "a list of sizes")
        return tuple(self.each.check(flag, size) for size in value)


class Names(Kind):
    """A list of strings, stored as a tuple."""

    def check(self, flag: str, value: object) -> object:
        if not (isinstance(value, list | tuple) and all(type(name) is str for name in value)):
            _refuse(flag, value, "a list of names")
        return tuple(value)


class JsonObject(Kind):
    """A dict or its JSON, stored as JSON in one spelling. An empty one is stored as None."""

    def check(self, flag: str, value: object) -> object:
        try:
            fields = json.loads(value if isinstance(value, str) else json.dumps(value))
        except (ValueError, TypeError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise SettingsError(f"{flag} {value!r:.200}: must be a JSON object")
        return json.dumps(fields, sort_keys=True) if fields else None


@dataclass(frozen=True)
class Option:
    """One field's declaration."""

    name: str
    default: object
    section: Section
    kind: Kind
    help: str
    usual: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    def check(self, value: object) -> object:
        """Returns the value to store. None is allowed only where it is the default."""
        if value is None and self.default is None:
            return None
        return self.kind.check(self.flag, value)


def option(
    section: Section, kind: Kind, help: str, *, default: object = None, usual: bool = False
) -> Any:
    """Declares a field of a dataclass.

    `help` may hold `{default}`. `--help` shows the usual flags, and `--help-all` the rest too.
    """
    help = help.format(default=default)
    metadata = {"section": section, "kind": kind, "help": help, "usual": usual}
    return field(default=default, metadata=metadata)


def switch(section: Section, help: str) -> Any:
    """Declares a boolean field that is off by default."""
    return option(section, Switch(), help, default=False)


def options_of(dataclass_type: type) -> list[Option]:
    """Returns the declarations of a dataclass's fields, in order."""
    return [Option(each.name, each.default, **each.metadata) for each in fields(dataclass_type)]


def _refuse(flag: str, value: object, wanted: str) -> NoReturn:
    raise SettingsError(f"{flag} {value!r}: must be {wanted}")
