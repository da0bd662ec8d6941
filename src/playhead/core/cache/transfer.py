"""Takes a prefix's pages and snapshots out of the radix tree, and puts them in, as opaque bytes.

Only the loop's thread may call it, unless a method says otherwise.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from playhead.core.cache.cache import FULL, BlockCache
from playhead.core.cache.digests import DigestChain
from playhead.core.cache.radix import Entry, Node
from playhead.core.cache.table import BlockTable
from playhead.step import PAGE_SIZE, SPARE_BLOCK

_BATCH_BYTES = 4 << 20  # About a millisecond of copying between two steps.

BlockBytes = NDArray[np.uint8]  # A row for each block.


class BlockStore(Protocol):
    """The calls on a backend's pool. Each takes effect in order with the steps."""

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]: ...

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None: ...


class Key(NamedTuple):
    """The name of one group's page, or of a snapshot. Keys sort in the order that they go in."""

    page: int
    group: int  # `FULL`, or its place among a node's entries.
    digest: bytes  # Of the prefix that ends with the page. It is the same in every process.


class Piece(NamedTuple):
    """A page or a snapshot outside the pool."""

    key: Key
    contents: BlockBytes
    lag: int = 0  # As `Entry.lag`.


Source = Callable[["Import"], None]  # Starts to fill an import, and sees to it that it is ended.
Reading = Callable[[], list[Piece]]  # Waits for pieces. Any thread may call it, once.


class Transfers:
    """Reads one cache's entries out, and opens its imports."""

    def __init__(self, cache: BlockCache, store: BlockStore, shares_prefixes: bool = True) -> None:
        """Without `shares_prefixes`, the tree serves only to move each job's own blocks."""
        self.cache = cache
        self._shares_prefixes = shares_prefixes
        self.store = store
        self.imports: dict[Key, Import] = {}  # Those that are open, by the first key each lacks.
        # Each is asked once for what a request lacks of its prefix: the tiers, then another server.
        self.source: Source | None = None
        self.prefill_source: Source | None = None
        self.width = 0  # The bytes of a block, on all ranks together.

    def measure(self) -> None:
        """Finds `width`. It must come before any transfer, and while no step is in flight."""
        self.width = self.store.read([SPARE_BLOCK])().shape[1]

    @property
    def sources(self) -> list[Source]:
        return [source for source in (self.source, self.prefill_source) if source]

    def version_for(self, job: object) -> tuple[str, int]:
        """Returns the cache's version, or one under which only this job finds its prefixes."""
        identity, flushes = self.cache.version
        return identity, flushes if self._shares_prefixes else hash((flushes, job)) | 1

    def keys(self, chain: DigestChain, first: int, pages: int) -> list[Key]:
        """Returns the full pages from `first` on, and all else needed to resume after `pages`."""
        full = [(page, FULL) for page in range(first, pages)] if self.cache.has_full else []
        lasting = chain.lasting
        places = sorted([*full, *self.cache.entries_to_resume(pages)])
        return [Key(page, group, lasting[page]) for page, group in places]

    def size(self, key: Key) -> int:
        """Returns how many bytes a key's piece has."""
        return self.cache.blocks_in(key.group) * self.width

    def batches(self, keys: Sequence[Key]) -> Iterator[Sequence[Key]]:
        """Splits keys into what may be copied between two steps. Any thread may call it."""
        first = size = 0
        for end, key in enumerate(keys, 1):
            size += self.size(key)
            if size >= _BATCH_BYTES or end == len(keys):
                yield keys[first:end]
                first, size = end, 0

    def read(self, found: Sequence[tuple[Key, Node | Entry]]) -> Reading:
        """Starts to read what is in the tree now. It may be evicted as soon as this returns."""
        parts = [
            (key, each.page, 0) if isinstance(each, Node) else (key, each.blocks, each.lag)
            for key, each in found
        ]
        if not parts:
            return list
        wait = self.store.read([block for _, blocks, _ in parts for block in blocks])

        def pieces() -> list[Piece]:
            rows = np.split(wait(), np.cumsum([len(blocks) for _, blocks, _ in parts])[:-1])
            return [Piece(key, own, lag) for (key, _, lag), own in zip(parts, rows, strict=True)]

        return pieces

    def could_import(self, table: BlockTable, limit: int, turn: int) -> bool:
        """Whether a new table lacks some of `limit` tokens, and a source is left after `turn`."""
        lacks = turn < len(self.sources) and limit // PAGE_SIZE > len(table.shared)
        return lacks and self.cache.could_resume(len(table.chain.tokens))


class Import:
    """A prefix on its way in. Once open, it holds what is cached of it, and blocks for the rest."""

    def __init__(
        self, transfers: Transfers, table: BlockTable, pages: int, origin: object, turn: int
    ) -> None:
        """`table` is new and closed, and nothing may be evicted from its opening to `reserve`.

        A request that waits for room makes one in every step, so no full page is named yet.
        """
        self.chain = chain = table.chain
        self.origin = origin  # The request that waits for it.
        self.turn = turn  # Its source's place among the sources.
        self.hit_tokens = sys.maxsize  # What comes after so many was computed for it, elsewhere.
        self.is_open = False  # Any thread may read it.
        self._transfers = transfers
        self._tree = tree = transfers.cache.tree
        self._uncut = table.uncut
        self.cached = len(table.shared)  # The pages that it could resume from already.
        self._matched, self._pages = table.matched, pages
        self._path = [tree.nodes[chain[page]] for page in range(table.matched)]
        self._entries: list[Entry] = []
        self._present: set[Key] = set()
        self._lacking: list[Key] = []  # Until it is open, only the entries.
        for key in transfers.keys(chain, pages, pages):
            if key.page < table.matched and (entry := self._path[key.page].entries[key.group]):
                self._entries.append(entry)
                self._present.add(key)
            else:
                self._lacking.append(key)
        self._full = range(table.matched, pages) if transfers.cache.has_full else range(0)
        self.first = min([*self._lacking[:1], *map(self._full_key, self._full[:1])])
        self.blocks: Sequence[int] = ()  # That it has reserved, in the order that it fills them.
        self._reserved: list[int] = []  # Those that are left, last first.

    def reserve(self, spare: int) -> bool:
        """Opens it, if its blocks leave `spare` pages for others."""
        cache, tree = self._transfers.cache, self._tree
        tree.hold(self._path)
        for entry in self._entries:
            tree.hold_entry(entry)
        counts = Counter(key.group for key in self._lacking)
        reserved = cache.reserve({FULL: len(self._full), **counts}, spare)
        if reserved is None:
            self._release()
            return False
        self._lacking = sorted([*self._lacking, *map(self._full_key, self._full)])
        self.blocks, self._reserved, self.is_open = reserved, reserved[::-1], True
        self._transfers.imports[self.first] = self
        return True

    def lacking(self, offered: Callable[[Key], bool] | None = None) -> list[Key]:
        """Returns the keys to fetch, for the longest prefix that is cached or `offered`.

        Any thread may call it. The list is empty if the cache alone has as long a prefix.
        """
        if not offered:
            return list(self._lacking)
        transfers = self._transfers
        gaps = (key.page for key in self._lacking if key.group == FULL and not offered(key))
        pages = next(gaps, self._pages)
        while (pages := self._uncut.resumable(pages)) > self.cached:
            entries = set(transfers.keys(self.chain, pages, pages)) - self._present
            gap = next((key for key in sorted(entries) if not offered(key)), None)
            if not gap:
                keys = transfers.keys(self.chain, self._matched, pages)
                return [key for key in keys if key not in self._present]
            pages = gap.page
        return []

    def put(self, pieces: Sequence[Piece]) -> bool:
        """Writes pieces into the tree, in order. Returns false if it refused one, or has ended."""
        for piece in pieces:
            if not (self.is_open and self._fits(piece)):
                return False
            self._add(piece)
        return self.is_open

    def end(self) -> None:
        """Lets its request go on, from whatever has arrived."""
        if self.is_open:
            self.is_open = False
            del self._transfers.imports[self.first]
            self._release()

    def _full_key(self, page: int) -> Key:
        return Key(page, FULL, self.chain.lasting[page])

    def _fits(self, piece: Piece) -> bool:
        (page, group, digest), cache = piece.key, self._transfers.cache
        if not (0 <= page < self._pages and digest == self.chain.lasting[page]):
            return False
        blocks = cache.blocks_in(group)
        if not blocks or blocks > len(self._reserved):
            return False
        if cache.has_full and page >= len(self._path) + (group == FULL):
            return False  # A page before it is missing.
        shape = blocks, self._transfers.width
        return piece.contents.shape == shape and 0 <= piece.lag <= (page + 1) * PAGE_SIZE

    def _add(self, piece: Piece) -> None:
        (page, group, _), tree, path = piece.key, self._tree, self._path
        if group == FULL and page < len(path):
            return
        blocks = tuple(self._reserved[-len(piece.contents) :])
        if group == FULL:
            path.append(tree.add(self.chain[page], blocks))
            is_new = path[page].page is blocks
        else:
            path += [tree.add(self.chain[bare], ()) for bare in range(len(path), page + 1)]
            entry = tree.attach(path[page], group, blocks)
            self._entries.append(entry)
            entry.wanted = True
            if is_new := entry.blocks is blocks:
                entry.lag, entry.saved = piece.lag, True
        if is_new:  # Or a running request has computed it meanwhile.
            del self._reserved[-len(blocks) :]
            self._transfers.store.write(blocks, piece.contents)

    def _release(self) -> None:
        for entry in self._entries:
            self._tree.release_entry(entry)
        self._tree.release(self._path)
        self._transfers.cache.pool.give_back(self._reserved)


def part_of(node: Node, group: int) -> Node | Entry | None:
    """Returns what holds a node's blocks of a group, if it has any."""
    return node if group == FULL else node.entries[group]
