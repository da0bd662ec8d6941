"""What the ingress and the replicas share: the adapters, the weights' record and the ledger."""

import asyncio
from collections.abc import Mapping
from typing import Any

from playhead.messages import MetricFamily
from playhead.server.http.keys import Key, Limit
from playhead.server.http.ledger import LocalLedger, Usage
from playhead.server.replicas.messages import Entry, WeightRecord


class AdapterDirectory(LocalLedger):
    """A Ray actor with each adapter's last change, and the ledger. It dies with the ingress."""

    def __init__(self) -> None:
        super().__init__()
        self._version = 0
        # Each name's last change, with its version, oldest first. None is an unload.
        self._changes: dict[str, tuple[int, Entry | None]] = {}
        self._failure = ""
        self._weights = WeightRecord()

    async def write(self, version: int, name: str, entry: Entry | None) -> None:
        self._version = version
        self._changes.pop(name, None)
        self._changes[name] = (version, entry)

    async def changes(self, since: int) -> tuple[int, dict[str, Entry | None]]:
        """Returns the latest version, and the changes that a replica at `since` has yet to make."""
        newer = []
        for name, (version, entry) in reversed(self._changes.items()):
            if version <= since:
                break
            newer.append((name, entry))
        return self._version, dict(reversed(newer))

    async def write_weights(self, record: WeightRecord) -> None:
        self._weights = record

    async def weights(self) -> WeightRecord:
        return self._weights

    async def note_failure(self, failure: str) -> None:
        self._failure = failure

    async def failure(self) -> str:
        """Returns why a replica could not start, if one has said."""
        return self._failure

    async def outlive(self) -> None:
        """Never returns, so its caller gets an error as soon as this actor has died."""
        await asyncio.Future()


class DirectoryLedger:
    """The `Ledger` in an `AdapterDirectory`, so that a key's rates hold across all replicas."""

    def __init__(self, directory: Any) -> None:
        self._directory = directory

    async def take(self, key: Key, limit: Limit, amount: int, force: bool) -> float:
        return float(await self._directory.take.remote(key, limit, amount, force))

    def settle(self, key: Key, held: int, usage: Mapping[str, Usage]) -> None:
        self._directory.settle.remote(key, held, usage)

    def count_reply(self, route: str, status: int) -> None:
        self._directory.count_reply.remote(route, status)

    async def metrics(self) -> list[MetricFamily]:
        return list(await self._directory.metrics.remote())
