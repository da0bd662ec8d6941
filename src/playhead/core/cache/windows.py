"""The pages of sliding-window attention, which a request gives back once they leave its window."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

from playhead.core.cache.pool import BlockPool
from playhead.core.cache.radix import Node, RadixTree
from playhead.core.cache.table import BlockTable, WindowPages
from playhead.step import PAGE_SIZE, SPARE_BLOCK, pages_for


class WindowGroup:
    """The layers that have one window. A page of them is `blocks` blocks.

    A page that has left the window stays in the tree, but is the first thing to be evicted unless
    a prefix that is likely to be resumed needs it.
    """

    def __init__(
        self, index: int, window: int, blocks: int, chunk: int, pool: BlockPool, tree: RadixTree
    ) -> None:
        """`index` is its place among a table's windows and a node's entries."""
        self.blocks = blocks
        self._index = index
        self._window = window
        self._behind = pages_for(window)  # The pages that a span needs before its first one.
        self._chunk = chunk
        self._pool = pool
        self._tree = tree

    def needed(self, pages: int) -> range:
        """Returns the pages that it needs to resume after so many."""
        return range(max(0, pages - self._behind), pages)

    def resumable(self, path: Sequence[Node], pages: int) -> int:
        """Returns `pages` if it can resume there, and else fewer, past which it cannot."""
        needed = self.needed(pages)
        return next((page for page in needed if not path[page].entries[self._index]), pages)

    def open(self, path: Sequence[Node]) -> WindowPages:
        first = max(0, len(path) - self._behind)
        own = WindowPages([(SPARE_BLOCK,) * self.blocks] * first, first, deque())
        for node in path[first:]:
            entry = node.entries[self._index]
            assert entry
            self._tree.hold_entry(entry)
            entry.wanted = True
            own.entries.append(entry)
            own.pages.append(entry.blocks)
        return own

    def missing(self, table: BlockTable, positions: int, start: int) -> int:
        """Returns the pages that it lacks for a step from `start`, in a gap up to `positions`.

        It fills its window at once, so that it does not outgrow what it was admitted with.
        """
        reach = min(positions, max(start, self._window) + self._chunk)
        return max(0, pages_for(reach) - len(table.windows[self._index].pages))

    def extend(self, table: BlockTable, pages: int) -> None:
        table.windows[self._index].pages += [self._tree.take(self.blocks) for _ in range(pages)]

    def share(self, table: BlockTable, page: int) -> Sequence[int]:
        """Hangs a page on its node. Returns its blocks if the node's own displace them."""
        own = table.windows[self._index]
        blocks = own.pages[page]
        entry = self._tree.attach(table.shared[page], self._index, blocks)
        own.entries.append(entry)
        own.pages[page] = entry.blocks
        return () if entry.blocks is blocks else blocks

    def slide(self, table: BlockTable, computed: int) -> None:
        """Gives back the pages that are not needed to resume from the last page boundary."""
        own, stops = table.windows[self._index], table.stops
        while (page := own.first) < computed // PAGE_SIZE - self._behind:
            own.first += 1
            if not own.entries:  # The prefix cache is off.
                self._pool.give_back(own.pages[page])
                continue
            entry, later = own.entries.popleft(), bisect_right(stops, page * PAGE_SIZE)
            if later < len(stops) and stops[later] // PAGE_SIZE - self._behind <= page:
                entry.wanted = True
            self._tree.release_entry(entry)

    def close(self, table: BlockTable) -> None:
        own = table.windows[self._index]
        for entry in own.entries:
            entry.wanted = True
            self._tree.release_entry(entry)
        for blocks in own.pages[own.first + len(own.entries) :]:
            self._pool.give_back(blocks)
