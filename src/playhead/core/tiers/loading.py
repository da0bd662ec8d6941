"""Fills a waiting request's import from the tiers, on other threads than the loop's."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from playhead.core.cache.transfer import Import, Key, Piece, Transfers
from playhead.core.instruments import Counter
from playhead.core.tiers.chores import Chores
from playhead.core.tiers.tier import Tier
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.step import PAGE_SIZE

log = logging.getLogger(__name__)

_T = TypeVar("_T")
Touch = Callable[[Sequence[int]], None]  # As `Program.touch_blocks`.

_THREADS = 8  # Prefixes that are read at once.
_TOUCHERS = 4
_AHEAD = 8  # Batches of one prefix that are read while a step runs.
_PATIENCE = 5.0  # Seconds for one batch, after which computing is the better bet.


class Loader:
    """Reads prefixes back. Whatever goes wrong, the import ends and its request goes on."""

    def __init__(
        self,
        transfers: Transfers,
        tiers: Sequence[Tier],
        chores: Chores,
        hit_tokens: Counter,
        touch: Touch,
    ) -> None:
        self._transfers = transfers
        self._tiers = tiers
        self._chores = chores
        self._hit_tokens = hit_tokens
        self._loads = DaemonThreads(_THREADS, "playhead-load")
        # Only these touch a tier, so that a disk which does not answer can be given up on.
        self._reads = DaemonThreads(_THREADS, "playhead-read")
        # A page's first touch can cost several times its copy, and need not be the loop's.
        self._touches = DaemonThreads(_TOUCHERS, "playhead-touch")
        self._touch = touch
        self._closed = False
        self._stuck: Future[Any] | None = None

    def start(self, arriving: Import, writes: Sequence[Future[None]]) -> None:
        """`writes` are about to put some of the prefix in the tiers."""
        self._loads.submit(partial(self._load, arriving, writes))

    def close(self) -> None:
        self._closed = True
        self._loads.close()
        self._reads.close()
        self._touches.close(wait=True)  # They are in the pool's memory, and wait for no disk.

    def _load(self, arriving: Import, writes: Sequence[Future[None]]) -> None:
        pages = 0
        try:
            if not self._stuck or self._stuck.done():
                wait(writes, _PATIENCE / 5)
                pages = self._fetch_longest(arriving)
        except TimeoutError:
            log.warning("--hicache-dir has not answered for %g s; prompts are computed", _PATIENCE)
        except Exception:
            if not self._closed:  # Or its threads have only cancelled its work.
                log.exception("a prefix could not be read back")
        self._chores.submit(partial(self._end, arriving, pages))

    def _end(self, arriving: Import, pages: int) -> None:
        if arriving.is_open:
            self._hit_tokens.inc(max(0, pages - arriving.cached) * PAGE_SIZE)
        arriving.end()

    def _fetch_longest(self, arriving: Import) -> int:
        """Returns the pages that the request can resume from, or 0 if it has gained none."""
        fetched: set[Key] = set()
        lost: set[Key] = set()

        def is_offered(key: Key) -> bool:
            return key in fetched or (key not in lost and any(t.has(key) for t in self._tiers))

        # After a damaged entry, a shorter prefix may need another snapshot, or another window.
        while keys := self._patiently(partial(arriving.lacking, is_offered)):
            puts: deque[Future[bool]] = deque()
            batches = [*self._transfers.batches([key for key in keys if key not in fetched])]
            for batch, touched in zip(batches, self._touch_ahead(arriving, batches), strict=True):
                if not arriving.is_open or (len(puts) == _AHEAD and not puts.popleft().result()):
                    return 0
                pieces = self._patiently(partial(self._get, batch))
                touched.result()
                puts.append(self._chores.submit(partial(arriving.put, pieces)))
                fetched.update(batch[: len(pieces)])
                if len(pieces) < len(batch):
                    lost.add(batch[len(pieces)])
                    break
            else:
                return keys[-1].page + 1
        return 0

    def _touch_ahead(self, arriving: Import, batches: list[Sequence[Key]]) -> list[Future[None]]:
        blocks, blocks_in = iter(arriving.blocks), self._transfers.cache.blocks_in
        counts = (sum(blocks_in(key.group) for key in batch) for batch in batches)
        touches = (partial(self._touch, [*islice(blocks, count)]) for count in counts)
        return [*map(self._touches.submit, touches)]

    def _get(self, keys: Sequence[Key]) -> list[Piece]:
        """Returns the keys' pieces, up to the first that no tier can give."""
        pieces = []
        for key in keys:
            if not (piece := next(filter(None, (tier.get(key) for tier in self._tiers)), None)):
                break
            pieces.append(piece)
        return pieces

    def _patiently(self, read: Callable[[], _T]) -> _T:
        future = self._reads.submit(read)
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            self._stuck = future
            raise
