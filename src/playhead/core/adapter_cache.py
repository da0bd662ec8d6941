"""Decides which LoRA adapters are in memory, and reads evicted ones back from disk."""

import logging
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from playhead.adapters.patch import Adapter, BaseRows
from playhead.adapters.spool import Spooled
from playhead.adapters.tower import TowerAdapter
from playhead.core.metrics import AdapterCounters, Metrics
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.runtime.slots import SlotTable

log = logging.getLogger(__name__)


@dataclass(eq=False)
class AdapterVersion:
    """One adapter's weights, under any number of names. They stay on disk while this is held."""

    digest: str
    spooled: Spooled[Adapter]
    size: int  # In the backend's pool.
    # If its patches depend on the model's weights, as DoRA's do, this makes them for other weights.
    remake: Callable[[BaseRows], Adapter] | None = None


class Packed(NamedTuple):
    """An adapter in the backend's form. It is stale once its version has other patches."""

    source: Spooled[Adapter]
    weights: object


class CountedAdapter(NamedTuple):
    """What an `AdapterRef` stands for: weights, and the metrics of the name that they go by."""

    version: AdapterVersion
    counters: AdapterCounters | None
    tower: Spooled[TowerAdapter] | None = None


class AdapterCache:
    """Evicts the least recently used adapters beyond `limit`. Only the loop's thread calls it."""

    def __init__(
        self,
        slots: SlotTable,
        limit: int,
        metrics: Metrics,
        scheduled: Callable[[], Container[str]],
        on_loop: Callable[[Callable[[], None]], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._slots = slots
        self._limit = limit
        self._metrics = metrics
        self._scheduled = scheduled
        self._on_loop = on_loop
        self._on_lost = on_lost
        self._versions: dict[str, AdapterVersion] = {}
        self._holds: Counter[str] = Counter()  # By names and by requests.
        self._pins: Counter[str] = Counter()
        self._reloading: set[str] = set()
        self._reader = DaemonThreads(1, "playhead-adapters")

    def hold(
        self, version: AdapterVersion, pinned: bool = False, packed: Packed | None = None
    ) -> None:
        """Keeps a version until `release`. With `packed` weights it is in memory at once."""
        self._versions[version.digest] = version
        self._holds[version.digest] += 1
        self._pins[version.digest] += pinned
        if packed is not None:
            self._admit(version.digest, packed)

    def release(self, version: AdapterVersion, pinned: bool = False) -> None:
        digest = version.digest
        self._holds[digest] -= 1
        self._pins[digest] -= pinned
        if not self._holds[digest]:
            del self._versions[digest], self._holds[digest], self._pins[digest]
            self._slots.drop(digest)

    def replace(
        self, version: AdapterVersion, spooled: Spooled[Adapter], size: int, weights: object
    ) -> None:
        """Gives a version other patches. Without their packed `weights`, they are read when due."""
        version.spooled, version.size = spooled, size
        self._slots.drop(version.digest)
        if weights is not None and version.digest in self._versions:
            self._admit(version.digest, Packed(spooled, weights))

    def size(self, digest: str) -> int:
        return self._versions[digest].size

    def ready(self, digest: str) -> bool:
        """Returns whether an adapter is in memory. If not, another thread reads it back."""
        if digest in self._slots.resident:
            return True
        if digest not in self._reloading:
            self._reloading.add(digest)
            self._metrics.adapter_reloads.inc()
            self._reader.submit(partial(self._reload, self._versions[digest]))
        return False

    def close(self) -> None:
        self._reader.close(wait=True)
        self._versions.clear()
        self._slots.resident.clear()
        del self._slots

    def _reload(self, version: AdapterVersion) -> None:
        spooled = version.spooled
        try:
            packed = Packed(spooled, self._slots.backend.prepare(spooled.read()))
        except Exception:  # Whatever the cause, only this adapter's requests should fail.
            log.exception("cannot read adapter %s back from disk", version.digest)
            packed = None
        self._on_loop(partial(self._end_reload, version.digest, packed))

    def _end_reload(self, digest: str, packed: Packed | None) -> None:
        self._reloading.remove(digest)
        if packed is None:
            self._on_lost(digest)
        elif digest in self._versions:
            self._admit(digest, packed)

    def _admit(self, digest: str, packed: Packed) -> None:
        if packed.source is not self._versions[digest].spooled:
            return
        resident, scheduled = self._slots.resident, self._scheduled()
        resident.setdefault(digest, packed.weights)
        spare = [other for other in resident if not self._pins[other] and other not in scheduled]
        excess = max(0, len(resident) - self._limit)
        for other in spare[:excess]:
            self._slots.drop(other)
