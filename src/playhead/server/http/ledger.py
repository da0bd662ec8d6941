"""The server's accounts: each key's rates and usage, and the replies by route and status.

A server has one ledger, however many processes take its requests.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple, Protocol

from playhead.messages import MetricFamily, Table
from playhead.server.http.keys import Key, Limit


class Usage(NamedTuple):
    """What requests have used. The tokens are counted as a reply's `usage` counts them."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generation_tokens

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(add, self, other))


class Ledger(Protocol):
    """The calls that `LocalLedger` answers, directly or from another process."""

    async def take(self, key: Key, limit: Limit, amount: int, force: bool) -> float:
        """Counts an amount against a key's rate, and returns 0.

        Unless forced, one that does not fit is not counted, and gets the seconds until it would.
        """

    def settle(self, key: Key, held: int, usage: Mapping[str, Usage]) -> None:
        """Counts a request's usage, by adapter, in place of the tokens that were taken for it."""

    def count_reply(self, route: str, status: int) -> None: ...

    async def metrics(self) -> list[MetricFamily]: ...


@dataclass
class _Bucket:
    """A leaky bucket. It holds a minute's allowance, and empties in a minute."""

    level: float = 0
    time: float = 0
    size: int = 1

    def leak(self, now: float, size: int) -> None:
        self.level = max(0, self.level - (now - self.time) * self.size / 60)
        self.time, self.size = now, size

    def wait(self, amount: int) -> float:
        """Returns the seconds until an amount fits. One over the size needs an empty bucket."""
        return max(0, self.level + min(amount, self.size) - self.size) * 60 / self.size


class LocalLedger:
    """The `Ledger` itself. One event loop calls it. It knows keys by name, so they may change."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: defaultdict[tuple[str, Limit], _Bucket] = defaultdict(_Bucket)
        self._usage: dict[tuple[str, str], Usage] = {}
        self._refusals: Counter[tuple[str, str]] = Counter()
        self._replies: Counter[tuple[str, str]] = Counter()

    async def take(self, key: Key, limit: Limit, amount: int, force: bool) -> float:
        bucket = self._bucket(key, limit)
        if not bucket:
            return 0
        if not force and (seconds := bucket.wait(amount)):
            self._refusals[key.name, limit] += 1
            requests = self._bucket(key, "requests")  # A retry is one more of those.
            return max(seconds, requests.wait(1) if requests else 0)
        bucket.level += amount
        return 0

    def settle(self, key: Key, held: int, usage: Mapping[str, Usage]) -> None:
        if bucket := self._bucket(key, "tokens"):
            bucket.level = max(0, bucket.level - held + sum(each.tokens for each in usage.values()))
        for adapter, used in usage.items():
            self._usage[key.name, adapter] = self._usage.get((key.name, adapter), Usage()).plus(
                used
            )

    def count_reply(self, route: str, status: int) -> None:
        self._replies[route, str(status)] += 1

    async def metrics(self) -> list[MetricFamily]:
        labels = _labels(("key", "adapter"), list(self._usage))
        meaning = "Of the requests that have ended, by key and adapter."
        usage = [
            _counter(f"key_{name}", meaning, Table(labels, [u[i] for u in self._usage.values()]))
            for i, name in enumerate(Usage._fields)
        ]
        refusals = _table(("key", "limit"), self._refusals)
        replies = _table(("route", "status"), self._replies)
        return [
            *usage,
            _counter("key_rate_limited", "Requests that a key's rate has refused.", refusals),
            _counter("http_replies", "HTTP replies, by route and status.", replies),
        ]

    def _bucket(self, key: Key, limit: Limit) -> _Bucket | None:
        size = key.per_minute(limit)
        if not size:
            return None
        bucket = self._buckets[key.name, limit]
        bucket.leak(self._clock(), size)
        return bucket


def _labels(names: tuple[str, str], rows: Sequence[tuple[str, str]]) -> dict[str, Sequence[str]]:
    return {name: [row[i] for row in rows] for i, name in enumerate(names)}


def _table(names: tuple[str, str], counts: Mapping[tuple[str, str], int]) -> Table:
    return Table(_labels(names, list(counts)), list(counts.values()))


def _counter(name: str, meaning: str, table: Table) -> MetricFamily:
    return MetricFamily(f"playhead_{name}", meaning, "counter", [], table)
