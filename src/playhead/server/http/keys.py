"""API keys: who holds each one, and what it allows."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Limit = Literal["requests", "tokens"]


@dataclass(frozen=True)
class Key:
    """The name and the rights of an API key, without its secret."""

    name: str
    adapters: frozenset[str] | None = None  # Names, and prefixes that end in `*`. None is all.
    base_model: bool = True
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    sees_all_usage: bool = True
    # Names its prefix cache, if after a restart its name may be another secret's.
    fingerprint: str = field(default="", repr=False, compare=False)

    def per_minute(self, limit: Limit) -> int | None:
        return self.requests_per_minute if limit == "requests" else self.tokens_per_minute

    def allows(self, adapter: str) -> bool:
        if self.adapters is None or adapter in self.adapters:
            return True
        return any(each.endswith("*") and adapter.startswith(each[:-1]) for each in self.adapters)


ANYONE = Key("")  # The caller of a server that has no keys.
ADMIN = Key("admin")

# Keys by their secrets' digests, so that the time of a look-up tells nothing of a secret.
KeyTable = Mapping[bytes, Key]


@dataclass
class KeyFile:
    """The keys of `--api-key-file`. Any thread may put another table in place of this one."""

    table: KeyTable = field(default_factory=dict)


def digest(secret: str | bytes) -> bytes:
    return hashlib.sha256(os.fsencode(secret)).digest()
