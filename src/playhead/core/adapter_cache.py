"""Which adapters are in memory. Only the step loop's thread calls this."""

import logging
from collections import Counter
from collections.abc import Callable, Container
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from playhead.adapters.spool import Spooled
from playhead.core.metrics import Metrics
from playhead.runtime.slots import SlotTable

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Version:
    """One set of weights, under however many names. Holding it keeps them on disk."""

    digest: str
    spooled: Spooled
    size: int  # In the backend's pool.


class AdapterCache:
    def __init__(
        self,
        slots: SlotTable,
        limit: int,
        metrics: Metrics,
        in_turn: Callable[[], Container[str]],
        on_loop: Callable[[Callable[[], None]], None],
        on_lost: Callable[[str], None],
    ) -> None:
        self._slots = slots
        self._limit = limit
        self._metrics = metrics
        self._in_turn = in_turn
        self._on_loop = on_loop
        self._on_lost = on_lost
        self._versions: dict[str, Version] = {}
        self._holds: Counter[str] = Counter()  # By names and by requests.
        self._pins: Counter[str] = Counter()
        self._on_the_way: set[str] = set()
        self._reader = ThreadPoolExecutor(1, "playhead-adapters")

    def hold(self, version: Version, pinned: bool = False, prepared: object = None) -> None:
        self._versions[version.digest] = version
        self._holds[version.digest] += 1
        self._pins[version.digest] += pinned
        if prepared is not None:
            self._admit(version.digest, prepared)

    def release(self, version: Version, pinned: bool = False) -> None:
        digest = version.digest
        self._holds[digest] -= 1
        self._pins[digest] -= pinned
        if not self._holds[digest]:
            del self._versions[digest], self._holds[digest], self._pins[digest]
            self._slots.drop(digest)

    def size(self, digest: str) -> int:
        return self._versions[digest].size

    def ready(self, digest: str) -> bool:
        """If it is not, it is read back on another thread."""
        if digest in self._slots.resident:
            return True
        if digest not in self._on_the_way:
            self._on_the_way.add(digest)
            self._metrics.adapter_reloads.inc()
            self._reader.submit(self._read_back, self._versions[digest])
        return False

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._versions.clear()
        self._slots.resident.clear()
        del self._slots

    def _read_back(self, version: Version) -> None:
        try:
            prepared = self._slots.backend.prepare(version.spooled.read())
        except Exception:  # Whatever the cause, only this adapter's requests should fail.
            log.exception("cannot read adapter %s back from disk", version.digest)
            prepared = None
        self._on_loop(partial(self._arrive, version.digest, prepared))

    def _arrive(self, digest: str, prepared: object) -> None:
        self._on_the_way.remove(digest)
        if prepared is None:
            self._on_lost(digest)
        elif digest in self._versions:
            self._admit(digest, prepared)

    def _admit(self, digest: str, prepared: object) -> None:
        resident, in_turn = self._slots.resident, self._in_turn()
        resident.setdefault(digest, prepared)
        spare = [other for other in resident if not self._pins[other] and other not in in_turn]
        for other in spare[: max(0, len(resident) - self._limit)]:
            self._slots.drop(other)
