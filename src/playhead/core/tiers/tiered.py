"""`TieredCache`: the tiers as the step loop sees them."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path

from playhead.core.cache.transfer import Import, Transfers
from playhead.core.metrics import Metrics
from playhead.core.tiers.chores import Chores
from playhead.core.tiers.disk import DiskTier
from playhead.core.tiers.loading import Loader, Touch
from playhead.core.tiers.saving import Saver
from playhead.core.tiers.tier import HostTier, Tier
from playhead.errors import EngineError
from playhead.progress import format_bytes
from playhead.runtime.loading import RecordedModel
from playhead.runtime.plan.host import read_host
from playhead.settings import HICACHE_DISK_BYTES, Settings

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 10  # For the last writes, within a service manager's usual 30.


def choose_tiers(model: RecordedModel, settings: Settings, folder: Path | None) -> list[Tier]:
    """Returns the tiers that the settings ask for, and adds them to the model's summary."""
    if not settings.has_tiers:
        return []
    if model.plan.layout.capacity.whole_texts:
        model.summary["Tiers"] = "none: this model's texts share no prefixes"
        return []
    tiers: dict[str, Tier] = {}
    if size := _host_bytes(model, settings):
        tiers[f"up to {format_bytes(size)} in host memory"] = HostTier(size)
    if folder:
        size = settings.hicache_disk_size or HICACHE_DISK_BYTES
        tiers[f"up to {format_bytes(size)} in {folder}"] = DiskTier(folder, model.identity, size)
    none = "none: the cache is in host memory already; --hicache-dir adds a disk"
    model.summary["Tiers"] = ", then ".join(tiers) or none
    return [*tiers.values()]


def _host_bytes(model: RecordedModel, settings: Settings) -> int:
    planned = model.plan.host_tier
    return planned if settings.hicache_size else min(planned, read_host().free_memory // 2)


class TieredCache:
    """Saves the pool's prefixes to the tiers, and fetches them for the requests that lack them.

    Only the loop's thread calls it. No call waits for a tier, but `finish_saving`.
    """

    def __init__(
        self,
        transfers: Transfers,
        tiers: Sequence[Tier],
        metrics: Metrics,
        wake: Callable[[], None],
        touch: Touch,
    ) -> None:
        self._transfers = transfers
        self._tiers = tiers
        transfers.measure()
        self._chores = Chores(wake)
        self._saver = Saver(transfers, tiers, self._chores, metrics.hicache_saved_bytes)
        self._loader = Loader(transfers, tiers, self._chores, metrics.hicache_hit_tokens, touch)
        self._clearing: Future[None] | None = None
        transfers.cache.watcher, transfers.source = self._saver, self._fetch

    def between_steps(self) -> None:
        self._saver.send()
        self._chores.run()

    def flush(self, done: Future[None], new_identity: str = "") -> None:
        """Empties the tiers, of which no later request finds anything, and then ends `done`.

        With a `new_identity`, they turn to those weights instead.
        """

        def clear() -> None:
            try:
                for tier in self._tiers:
                    if new_identity:
                        tier.rename(new_identity)
                    else:
                        tier.clear()
            except OSError as error:
                log.error("--hicache-dir is off until a flush succeeds: %s", error)
                done.set_exception(EngineError("--hicache-dir could not be emptied; see the log"))
            else:
                done.set_result(None)

        self._clearing = done
        self._saver.flush(clear)

    def close(self) -> None:
        self._transfers.cache.watcher = self._transfers.source = None
        self._chores.close()
        self._saver.close()
        self._loader.close()
        if self._clearing and not self._clearing.done():
            self._clearing.set_exception(EngineError("the engine has stopped"))

    def finish_saving(self) -> None:
        """Waits for the last writes, up to a time limit."""
        deadline, saved = time.monotonic() + _CLOSING_SECONDS, self._saver.finish()
        while wait([saved], 0.002).not_done:
            if time.monotonic() > deadline:
                log.warning("--hicache-dir is too slow, so the last prefixes are not kept")
                return
            self._chores.run()

    def _fetch(self, arriving: Import) -> None:
        if self._clearing and not self._clearing.done():
            arriving.end()
        else:
            self._loader.start(arriving, self._saver.unwritten(arriving.lacking()))
