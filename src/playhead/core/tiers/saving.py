"""Copies pages and snapshots to the tiers as they are computed, so no eviction has to wait."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import NamedTuple

from playhead.core.cache.cache import FULL
from playhead.core.cache.radix import Entry, Node
from playhead.core.cache.table import BlockTable
from playhead.core.cache.transfer import Key, Reading, Transfers, part_of
from playhead.core.instruments import Counter
from playhead.core.tiers.chores import Chores
from playhead.core.tiers.tier import Tier
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.step import PAGE_SIZE

log = logging.getLogger(__name__)

_MOST_UNWRITTEN = 512 << 20  # Bytes. Beyond them, pages stay in the pool until their request ends.
_PAGE_NANOSECONDS = 1000  # By which each page of a prefix counts as older than the one before.


class _Use(NamedTuple):
    """A request's use of a page or a snapshot."""

    node: bytes  # Its digest in the tree.
    stamp: int


class _Write(NamedTuple):
    """Pieces that have been read out of the pool, and that no tier may have yet."""

    uses: dict[Key, _Use]
    size: int
    done: Future[None]


class Saver:
    """The cache's `Watcher`. The loop's thread calls it, and a thread of its own writes.

    Every full page is saved, and the windows' pages and snapshots where a prompt is likely to be
    resumed. When a request ends, its whole prefix is marked as used, and whatever the last tier
    turns out to lack of it is saved then.
    """

    def __init__(
        self, transfers: Transfers, tiers: Sequence[Tier], chores: Chores, saved_bytes: Counter
    ) -> None:
        self._transfers = transfers
        self._cache = transfers.cache
        self._tiers = tiers
        self._chores = chores
        self._saved_bytes = saved_bytes
        self._thread = DaemonThreads(1, "playhead-save")
        self._started: dict[BlockTable, int] = {}  # When each was first committed.
        self._fresh: dict[Key, _Use] = {}
        self._used: dict[Key, _Use] = {}
        self._writes: deque[_Write] = deque()
        self._marking: Future[None] | None = None

    def committed(self, table: BlockTable, first: int) -> None:
        if table.chain.flushes != self._cache.version[1]:
            return
        started, pages = self._started.setdefault(table, time.time_ns()), len(table.shared)
        if first < pages:
            stops = [stop for stop in _stops(table) if stop > first]
            self._fresh |= self._uses(table, first, stops, started)

    def closed(self, table: BlockTable) -> None:
        if self._started.pop(table, None):
            now, pages = time.time_ns(), len(table.shared)
            ends = [pages - 1, pages]  # The next prompt may lack a reply's last tokens.
            self._fresh |= self._uses(table, pages, ends, now)
            self._used |= self._uses(table, 0, [*_stops(table), *ends], now)

    def send(self) -> None:
        """Starts to save what has been noted. It must come before the next step is scheduled."""
        while self._writes and self._writes[0].done.done():
            self._writes.popleft()
        if self._fresh:
            fresh, self._fresh = self._fresh, {}
            self._send_fresh(fresh)
        # While one is under way, the uses of a prefix add up to one.
        if self._used and (not self._marking or self._marking.done()):
            used, self._used = self._used, {}
            self._marking = self._submit(partial(self._mark, used))
            self._marking.add_done_callback(lambda _: self._chores.wake())

    def unwritten(self, keys: Sequence[Key]) -> list[Future[None]]:
        """Returns the writes that any of these keys wait for."""
        return [write.done for write in self._writes if not write.uses.keys().isdisjoint(keys)]

    def flush(self, clear: Callable[[], None]) -> Future[None]:
        """Forgets the requests that are running, and calls `clear` after all earlier writes."""
        self._started, self._fresh, self._used = {}, {}, {}
        return self._thread.submit(clear)

    def finish(self) -> Future[None]:
        """Saves what the running requests have so far. The future needs the chores to run."""
        for table in [*self._started]:
            self.closed(table)
        self.send()
        return self._submit(partial(self._mark, self._used))

    def close(self) -> None:
        self._thread.close()

    def _uses(self, table: BlockTable, first: int, ends: list[int], now: int) -> dict[Key, _Use]:
        """Returns the full pages from `first` on, and the other entries to resume at `ends`."""
        keys, chain = self._transfers.keys, table.chain
        pages = [key for key in keys(chain, first, len(table.shared)) if key.group == FULL]
        entries = [key for end in ends if end > 0 for key in keys(chain, end, end)]
        return {
            key: _Use(chain[key.page], now - key.page * _PAGE_NANOSECONDS)
            for key in (*pages, *entries)
        }

    def _find(self, keys: Sequence[Key], uses: dict[Key, _Use]) -> list[tuple[Key, Node | Entry]]:
        """Returns those that are in the tree now."""
        nodes = ((key, self._cache.tree.nodes.get(uses[key].node)) for key in keys)
        return [(key, part) for key, node in nodes if node and (part := part_of(node, key.group))]

    def _send_fresh(self, fresh: dict[Key, _Use]) -> None:
        if sum(write.size for write in self._writes) > _MOST_UNWRITTEN:
            return
        found = []
        for key, part in self._find([*fresh], fresh):
            if isinstance(part, Entry):
                if part.saved:
                    continue
                part.saved = True
            found.append((key, part))
        if found:
            size = sum(self._transfers.size(key) for key, _ in found)
            done = self._submit(partial(self._write, self._transfers.read(found), fresh))
            self._writes.append(_Write(fresh, size, done))

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def logged() -> None:
            try:
                work()
            except CancelledError:  # The loop has stopped.
                pass
            except Exception:
                log.exception("a prefix could not be saved")

        return self._thread.submit(logged)

    def _write(self, reading: Reading, uses: dict[Key, _Use]) -> None:
        if pieces := reading():
            stamps = {piece.key: uses[piece.key].stamp for piece in pieces}
            for tier in self._tiers:
                tier.put(pieces, stamps)
            self._saved_bytes.inc(sum(piece.contents.nbytes for piece in pieces))

    def _mark(self, uses: dict[Key, _Use]) -> None:
        stamps = {key: use.stamp for key, use in uses.items()}
        *_, missing = [tier.touch(stamps) for tier in self._tiers]
        for keys in self._transfers.batches(sorted(missing)):
            self._write(self._chores.submit(partial(self._read, keys, uses)).result(), uses)

    def _read(self, keys: Sequence[Key], uses: dict[Key, _Use]) -> Reading:
        return self._transfers.read(self._find(keys, uses))


def _stops(table: BlockTable) -> list[int]:
    """Returns, in pages, the stops that a table has passed and the place that it resumed from."""
    pages = [table.resumed, *(stop // PAGE_SIZE for stop in table.stops)]
    return [each for each in pages if each <= len(table.shared)]
