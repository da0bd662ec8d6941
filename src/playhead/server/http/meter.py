"""Holds one request to its key's adapters and rates, and counts what it uses."""

import asyncio
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.job import Job
from playhead.frontend.tenant import Tenant
from playhead.server.http.errors import ApiError
from playhead.server.http.keys import Key, Limit
from playhead.server.http.ledger import Ledger, Usage

# Held for each choice until its length is known. Many clients ask for far more than they get.
HELD_REPLY_TOKENS = 256

_POLL_SECONDS = 0.25


class Work(NamedTuple):
    """What the engine has done for a request."""

    usage: dict[str, Usage]  # By adapter. The base model's name is empty.
    first_token_seconds: float | None


class _Started(NamedTuple):
    """A job of the request's."""

    adapter: str
    job: Job
    stream: weakref.ref[AsyncStream]  # Dropping a stream must still cancel its job.


class Meter(Tenant):
    """The tenant of one HTTP request."""

    def __init__(self, key: Key, ledger: Ledger) -> None:
        self.name = key.name
        self._key = key
        self._ledger = ledger
        self._held = 0
        self._started: list[_Started] = []
        self.missing: Sequence[str] = ()

    def allows(self, adapter: str) -> bool:
        return self._key.allows(adapter)

    def check_base_model(self) -> None:
        if not self._key.base_model:
            raise ApiError(403, "model: this key may use only its adapters; name one", "model")

    def note_missing(self, adapters: Sequence[str]) -> None:
        self.missing = [name for name in adapters if self.allows(name)]

    async def count_request(self) -> None:
        """Counts the request against its key's rate, or raises."""
        if self._key.requests_per_minute:
            await self._take("requests", 1)

    async def admit(self, job: Job) -> None:
        if self._key.tokens_per_minute:
            tokens = sum(map(len, job.prompts))
            tokens += sum(min(each.max_tokens, HELD_REPLY_TOKENS) for each in job.requests)
            # Only a request's first job is refused, or a large batch could never run.
            await self._take("tokens", tokens, force=self._held > 0)
            self._held += tokens

    def note_start(self, stream: AsyncStream, adapter: str | None) -> None:
        self._started.append(_Started(adapter or "", stream.job, weakref.ref(stream)))

    @property
    def is_running(self) -> bool:
        streams = (each.stream() for each in self._started)
        return any(stream and stream.is_open for stream in streams)

    def work(self, arrived: float) -> Work | None:
        if not self._started:
            return None
        times = [choice.first_token_time for each in self._started for choice in each.job.choices]
        first = min(filter(None, times), default=None)
        return Work(self._usage(), None if first is None else first - arrived)

    def settle(self) -> None:
        """Tells the ledger what the request has used. Call it once."""
        if self.name and (self._held or self._started):
            self._ledger.settle(self._key, self._held, self._usage())

    async def settle_later(self) -> None:
        """Settles once the jobs have ended, which may be after the reply."""
        while self.is_running:
            await asyncio.sleep(_POLL_SECONDS)
        self.settle()

    def _usage(self) -> dict[str, Usage]:
        usage: dict[str, Usage] = {}
        for adapter, job, _ in self._started:
            cached = sum(choice.cached_tokens for choice in job.choices[:: job.params.n])
            used = Usage(0, sum(map(len, job.prompts)), cached, job.generated)
            usage[adapter] = usage.get(adapter, Usage(requests=1)).plus(used)
        return usage

    async def _take(self, limit: Limit, amount: int, force: bool = False) -> None:
        if seconds := math.ceil(await self._ledger.take(self._key, limit, amount, force)):
            most = self._key.per_minute(limit)
            message = f"this key is limited to {most:,} {limit} a minute; retry in {seconds} s"
            raise ApiError(429, message, headers={"Retry-After": str(seconds)})
