"""The prefix cache's index: a radix tree with one page of tokens to a node, and its eviction."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from playhead.core.cache.pool import BlockPool

# Without full attention a node holds no block, so the pool does not bound their number. These
# index four million tokens in about 80 MB.
_MOST_BARE_NODES = 1 << 18


@dataclass(eq=False, slots=True)
class Node:
    """A prefix of whole pages."""

    digest: bytes
    page: Sequence[int]  # The block of its last page in the full group, if there is that group.
    entries: "list[Entry | None]"  # For each of the other groups.
    holders: int = 0


@dataclass(eq=False, slots=True)
class Entry:
    """A window's page or a snapshot. It hangs on a node, and is evicted by its own age."""

    node: Node
    group: int
    blocks: Sequence[int]
    holders: int = 1
    wanted: bool = False  # A request has resumed from it, or one is expected to.
    saved: bool = False  # It has been given to the tiers, or has come from elsewhere.
    replies: int = 0  # The running replies that have it as their rolling snapshot.
    lag: int = 0  # The last positions of a snapshot that are in its log, and not yet in its state.


class RadixTree:
    """The nodes by digest. A digest is chained from its parent's, so edges need no pointers.

    Whoever holds a node holds its ancestors too, so the oldest idle node is always a leaf.
    """

    def __init__(self, pool: BlockPool, groups: int) -> None:
        self.nodes: dict[bytes, Node] = {}
        self.idle = 0  # The blocks that eviction could free.
        self._pool = pool
        self._groups = groups
        self._by_age: OrderedDict[Node | Entry, None] = OrderedDict()
        self._unwanted: OrderedDict[Entry, None] = OrderedDict()  # These are evicted first.

    def take(self, count: int) -> list[int]:
        """Returns free blocks, and evicts for them if it must."""
        while self._pool.free < count:
            self._evict()
        return self._pool.take(count)

    def add(self, digest: bytes, page: Sequence[int]) -> Node:
        """Returns the node, held. If it was there already, it keeps the page that it had."""
        if node := self.nodes.get(digest):
            self.hold([node])
        else:
            node = self.nodes[digest] = Node(digest, page, [None] * self._groups, 1)
            while not page and len(self.nodes) > _MOST_BARE_NODES and self._by_age:
                self._evict()
        return node

    def hold(self, path: Sequence[Node]) -> None:
        for node in path:
            if not node.holders:
                del self._by_age[node]
                self.idle -= len(node.page)
            node.holders += 1

    def release(self, path: Sequence[Node]) -> None:
        """It evicts nothing, so what was in the tree before it may still be held after it."""
        for node in reversed(path):
            node.holders -= 1
            if not node.holders:
                self._by_age[node] = None
                self.idle += len(node.page)

    def attach(self, node: Node, group: int, blocks: Sequence[int]) -> Entry:
        """Returns a held node's entry, held. If it was there already, it keeps its own blocks."""
        if entry := node.entries[group]:
            self.hold_entry(entry)
        else:
            entry = node.entries[group] = Entry(node, group, blocks)
        return entry

    def hold_entry(self, entry: Entry) -> None:
        """Keeps an entry from eviction. The caller must hold its node for at least as long."""
        if not entry.holders:
            self._leave_queue(entry)
        entry.holders += 1

    def release_entry(self, entry: Entry) -> None:
        entry.holders -= 1
        if not entry.holders:
            self.idle += len(entry.blocks)
            if entry.wanted or entry.replies:
                self._by_age[entry] = None
            else:
                self._unwanted[entry] = None

    def refresh(self, entry: Entry) -> None:
        """Makes an entry the youngest, if it is still cached. The caller must hold its node."""
        if entry in self._by_age:
            self._by_age.move_to_end(entry)

    def drop(self, entry: Entry) -> None:
        """Evicts an entry that nobody holds."""
        self._leave_queue(entry)
        entry.node.entries[entry.group] = None
        self._pool.give_back(entry.blocks)

    def clear(self) -> None:
        """Evicts all that nobody holds."""
        while self._unwanted or self._by_age:
            self._evict()

    def _leave_queue(self, entry: Entry) -> None:
        self._by_age.pop(entry, None)
        self._unwanted.pop(entry, None)
        self.idle -= len(entry.blocks)

    def _evict(self) -> None:
        oldest = next(iter(self._unwanted or self._by_age))
        if isinstance(oldest, Entry):
            self.drop(oldest)
            return
        for entry in filter(None, oldest.entries):
            self.drop(entry)
        del self._by_age[oldest], self.nodes[oldest.digest]
        self.idle -= len(oldest.page)
        self._pool.give_back(oldest.page)
