"""Gives requests their pages, and shares the full ones through the radix tree."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from playhead.core.cache.pool import PagePool
from playhead.core.cache.radix import Node, RadixTree
from playhead.step import PAGE_SIZE, pages_for


@dataclass(eq=False, slots=True)
class PageTable:
    """One request's pages. The first of them belong to the tree and are never written again."""

    namespace: Hashable  # Requests share pages only within one.
    tokens: list[int]  # The request's own list, which grows.
    marks: Mapping[int, Hashable]  # By index: what else a page depends on, and so all after it.
    shared: list[Node] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    _reported: int = 0

    def take_changes(self) -> tuple[int, Sequence[int]]:
        """The first index that has changed since the last call, and the pages from there on."""
        first = self._reported
        if first == len(self.pages):
            return first, ()
        self._reported = len(self.pages)
        return first, self.pages[first:]

    def replace(self, index: int, page: int) -> None:
        self.pages[index] = page
        self._reported = min(self._reported, index)

    def next_key(self) -> Hashable:
        """What identifies the first page that is not shared, among its siblings in the tree."""
        start = len(self.shared) * PAGE_SIZE
        key: Hashable = tuple(self.tokens[start : start + PAGE_SIZE])
        if mark := self.marks.get(len(self.shared)):
            key = mark, key
        return key if start else (self.namespace, key)


class PageCache:
    def __init__(self, pages: int, share_prefixes: bool = True) -> None:
        self.size = pages - 1
        self.pool = PagePool(pages)
        self.tree = RadixTree()
        self._share_prefixes = share_prefixes

    @property
    def available(self) -> int:
        return self.pool.free + self.tree.idle

    def open(
        self,
        namespace: Hashable,
        tokens: list[int],
        limit: int,
        marks: Mapping[int, Hashable] | None = None,
    ) -> PageTable:
        """A table that starts with the longest cached prefix of at most `limit` tokens."""
        table = PageTable(namespace, tokens, marks or {})
        while len(table.shared) < limit // PAGE_SIZE:
            node = self._last_shared(table).children.get(table.next_key())
            if node is None:
                break
            table.shared.append(node)
            table.pages.append(node.page)
        self.tree.hold(table.shared)
        return table

    def extend(self, table: PageTable, positions: int, spare: int = 0) -> bool:
        """Covers `positions`, unless that would leave fewer than `spare` pages for others."""
        missing = pages_for(positions) - len(table.pages)
        if missing > 0 and missing + spare > self.available:
            return False
        for _ in range(missing):
            table.pages.append(self.pool.take() if self.pool.free else self.tree.evict())
        return True

    def next_to_share(self, table: PageTable, limit: int) -> Hashable | None:
        """Names the next page that `table` would add to the tree, if it ends within `limit`."""
        if self._share_prefixes and len(table.shared) < limit // PAGE_SIZE:
            return self._last_shared(table), table.next_key()
        return None

    def share(self, table: PageTable, computed: int) -> list[int]:
        """Puts the full pages among the first `computed` tokens into the tree.

        Where the tree has a page already, the table takes that one. The pages so displaced are
        returned, to be given back to the pool once no step reads them.
        """
        displaced = []
        while self._share_prefixes and (index := len(table.shared)) < computed // PAGE_SIZE:
            own = table.pages[index]
            node = self.tree.add(self._last_shared(table), table.next_key(), own)
            table.shared.append(node)
            if node.page != own:
                table.replace(index, node.page)
                displaced.append(own)
        return displaced

    def close(self, table: PageTable) -> None:
        self.tree.release(table.shared)
        self.pool.give_back(table.pages[len(table.shared) :])

    def flush(self) -> None:
        """No later request finds a prefix from before. Running ones keep the pages they hold."""
        self.pool.give_back([self.tree.evict() for _ in range(self.tree.idle)])
        self.tree.uproot()

    def _last_shared(self, table: PageTable) -> Node:
        return table.shared[-1] if table.shared else self.tree.root
