"""Gives requests their blocks of every group from one pool, and shares them by prefix."""

import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Protocol

from playhead.core.cache.digests import DigestChain
from playhead.core.cache.forks import Forks
from playhead.core.cache.pool import BlockPool
from playhead.core.cache.radix import Node, RadixTree
from playhead.core.cache.states import UNSURE_TOKENS, StateGroup
from playhead.core.cache.table import BlockTable, Fork, Save, SeatState
from playhead.core.cache.uncut import Uncut
from playhead.core.cache.windows import WindowGroup
from playhead.step import PAGE_SIZE, Capacity, StateMove, pages_for

FULL = -1  # The group of full attention. The others are numbered as a node's entries are.

_ANYWHERE = Uncut()


class Watcher(Protocol):
    """One that follows what tables put into the tree."""

    def committed(self, table: BlockTable, first: int) -> None:
        """Follows a commit, before which the table had `first` shared pages."""

    def closed(self, table: BlockTable) -> None: ...


class BlockCache:
    """The paged KV cache, the recurrent states, and the prefix cache over both.

    A table is opened at the longest prefix that every group can resume from. Then, for each span,
    it is extended and its state is moved when the span is scheduled, and it is committed when the
    span has run. It is closed once no step in flight uses it.
    """

    def __init__(self, capacity: Capacity, share_prefixes: bool = True, identity: str = "") -> None:
        """`identity` names the weights and all that fixes the arithmetic."""
        self.size = capacity.blocks - 1
        self.version = identity, 0  # What the root of every new prefix covers. A flush changes it.
        self.capacity = capacity
        self.watcher: Watcher | None = None
        self.forks = Forks(self.close)
        self._share_prefixes = share_prefixes
        self.has_full = 0 in capacity.windows
        windows = [(size, len([*tables])) for size, tables in groupby(capacity.windows) if size]
        self.pool = pool = BlockPool(capacity.blocks)
        self.tree = tree = RadixTree(pool, len(windows) + capacity.takes_snapshots)
        self._windows = [
            WindowGroup(index, size, blocks, capacity.tokens, pool, tree)
            for index, (size, blocks) in enumerate(windows)
        ]
        self._states = None
        if blocks := capacity.state_blocks:
            self._states = StateGroup(len(windows), blocks, capacity.takes_snapshots, pool, tree)
        self._is_plain = not (self._windows or self._states)
        # Whether some prefixes in the tree cannot be resumed from.
        self._has_stops = share_prefixes and (bool(windows) or capacity.takes_snapshots)

    @property
    def available(self) -> int:
        """The blocks that no request holds."""
        return self.pool.free + self.tree.idle

    @property
    def capacity_tokens(self) -> int:
        return self.capacity.tokens_in(self.size - self.capacity.state_reserve)

    @property
    def used_tokens(self) -> int:
        """What requests hold, as the tokens that would take as much memory."""
        return self.capacity_tokens - self.capacity.tokens_in(max(0, self._room_for_pages()))

    @property
    def idle_tokens(self) -> int:
        return self.capacity.tokens_in(self.tree.idle)

    @property
    def touched_tokens(self) -> int:
        return self.capacity.tokens_in(self.pool.touched)

    def open(self, chain: DigestChain, limit: int, uncut: Uncut = _ANYWHERE) -> BlockTable:
        """Returns a table that starts with the longest cached prefix of at most `limit` tokens."""
        path: list[Node] = []
        most = limit // PAGE_SIZE if self._share_prefixes else 0  # Or the tree has only forks'.
        while len(path) < most and (node := self.tree.nodes.get(chain[len(path)])):
            path.append(node)
        matched = len(path)
        del path[self._resumable(path, len(chain.tokens), uncut) :]
        table = self._table_on(path, chain, uncut, matched)
        table.state = self._states.open(path) if self._states else None
        if self._has_stops:
            table.ends_at_stops = self.capacity.takes_snapshots
            # Where it forks from a known prefix, and where its own prompt is likely to come again.
            last = len(chain.tokens) - 1
            for pages in (matched, last // PAGE_SIZE, (last - UNSURE_TOKENS) // PAGE_SIZE):
                table.add_stop(max(0, pages))
        return table

    def open_fork(self, fork: Fork, chain: DigestChain) -> BlockTable:
        """Returns a table that shares an open fork's full pages. It must copy the rest."""
        path = list(fork.table.shared)
        table = self._table_on(path, chain, fork.table.uncut, len(path))
        table.state = SeatState(position=fork.position) if self._states else None
        self.forks.start_reading(fork, table)
        return table

    def extend(self, table: BlockTable, positions: int, start: int, spare: int = 0) -> bool:
        """Gives a table the blocks to reach `positions`, if that leaves `spare` pages for others.

        Windows are covered only as far as a step from `start` can go.
        """
        full = max(0, pages_for(positions) - len(table.pages)) if self.has_full else 0
        if self._is_plain:  # As what follows, in a third of the time.
            if not full or full + spare > self.pool.free + self.tree.idle:
                return not full
            table.pages += self.tree.take(full)
            table.length += full
            table.covered += full * PAGE_SIZE
            return True
        lacks = [(group, group.missing(table, positions, start)) for group in self._windows]
        paged = full + sum([group.blocks * pages for group, pages in lacks])
        state = self.capacity.state_blocks if table.state and not table.state.blocks else 0
        if not (paged or state):
            return True
        if paged + spare * self.capacity.tables > self._room_for_pages(state):
            return False
        table.pages += self.tree.take(full)
        for group, pages in lacks:
            group.extend(table, pages)
        if state and self._states and table.state:
            table.state.blocks = self._states.take()
        self._measure(table)
        return True

    def move_state(
        self, table: BlockTable, start: int, end: int, settled: int, replying: bool, spare: int = 0
    ) -> StateMove | None:
        """Returns what a span does to the table's state, which must stay at `settled` for now.

        It takes a snapshot if one is due and that leaves `spare` pages for others.
        """
        states, state = self._states, table.state
        if not (states and state):
            return None
        move = states.move(table, start, end, settled)
        if self._share_prefixes and states.wants_snapshot(table, end, settled, replying):
            states.make_way(state)
            if self._room_for_pages(states.blocks) >= spare * self.capacity.tables:
                state.saves.append(Save(end, settled, states.take()))
                return (move or StateMove(start, end))._replace(save=state.saves[-1].blocks)
        return move

    def commit(self, table: BlockTable, end: int, computed: int) -> list[int]:
        """Follows the step of a span that ended at `end`, of which `computed` positions stay.

        Full pages go into the tree. Where it has one already the table takes that one, and the
        blocks so displaced are returned, to be given back to the pool once no step reads them.
        """
        displaced: list[int] = []
        first = len(table.shared)
        if (self._share_prefixes or table.may_fork) and first < computed // PAGE_SIZE:
            displaced = self._share(table, computed // PAGE_SIZE)
        for group in self._windows:
            group.slide(table, computed)
        if self._states:
            self._states.commit(table, end, computed)
        if table.forked_at:
            self.forks.stop_reading(table)
        elif self.watcher:
            self.watcher.committed(table, first)
        return displaced

    def close(self, table: BlockTable) -> None:
        for group in self._windows:
            group.close(table)
        if self._states:
            self._states.close(table)
        self.tree.release(table.shared)
        self.pool.give_back(table.pages[len(table.shared) :])
        if table.forked_at:
            self.forks.stop_reading(table)
        elif self.watcher:
            self.watcher.closed(table)
        if (table.may_fork or table.forked_at) and not self._share_prefixes:
            self.tree.clear()

    def flush(self, new_identity: str = "") -> None:
        """Empties the prefix cache. Running requests keep the blocks that they hold."""
        self.tree.clear()
        identity, flushes = self.version
        self.version = new_identity or identity, flushes + 1

    def next_to_share(self, table: BlockTable, limit: int) -> bytes | None:
        """Returns the digest of a table's first unshared page, if it ends within `limit`."""
        page = len(table.shared)
        if self._share_prefixes and page < min(limit, len(table.chain.tokens)) // PAGE_SIZE:
            return table.chain[page]
        return None

    def expect_fork(self, table: BlockTable, other: DigestChain, limit: int) -> None:
        """Has a table leave what `other` needs to resume where they part, within `limit` tokens."""
        if self._has_stops:
            table.add_stop(table.chain.common_pages(other, limit))

    def could_resume(self, length: int) -> bool:
        """Whether a sequence so long could ever start from a cached prefix."""
        # Without room beside a snapshot, it would wait for ever.
        snapshot = self.capacity.state_blocks * self.capacity.takes_snapshots
        has_room = not snapshot or self.capacity.blocks_for(length) + snapshot <= self.size
        return self._share_prefixes and has_room

    def entries_to_resume(self, pages: int) -> list[tuple[int, int]]:
        """Returns the page and the group of each entry that is needed to resume after `pages`."""
        windows = enumerate(self._windows)
        places = [(page, index) for index, group in windows for page in group.needed(pages)]
        if pages and self.capacity.takes_snapshots:
            places.append((pages - 1, len(self._windows)))
        return places

    def blocks_in(self, group: int) -> int:
        """Returns the blocks in a group's page or snapshot, or 0 if there is no such group."""
        if group == len(self._windows):
            return self.capacity.state_blocks * self.capacity.takes_snapshots
        if 0 <= group < len(self._windows):
            return self._windows[group].blocks
        return int(group == FULL and self.has_full)

    def reserve(self, counts: Mapping[int, int], spare: int) -> list[int] | None:
        """Takes blocks for so many entries by group, if that leaves `spare` pages for others."""
        blocks = sum(count * self.blocks_in(group) for group, count in counts.items())
        state = self.capacity.state_blocks * counts.get(len(self._windows), 0)
        if blocks - state + spare * self.capacity.tables > self._room_for_pages(state):
            return None
        return self.tree.take(blocks)

    def _table_on(
        self, path: list[Node], chain: DigestChain, uncut: Uncut, matched: int
    ) -> BlockTable:
        """Returns a table that holds the pages of `path`, and has no state yet."""
        self.tree.hold(path)
        blocks = [block for node in path for block in node.page]
        table = BlockTable(chain, uncut, path, matched, blocks, len(path))
        table.windows = [group.open(path) for group in self._windows]
        self._measure(table)
        return table

    def _share(self, table: BlockTable, end: int) -> list[int]:
        """Puts a table's pages up to `end` into the tree, and returns the blocks displaced."""
        first, add = len(table.shared), self.tree.add
        displaced: list[int] = []
        for index, digest in enumerate(table.chain.between(first, end), first):
            own = (table.pages[index],) if self.has_full else ()
            node = add(digest, own)
            table.shared.append(node)
            if node.page is not own:
                table.pages[index : index + 1] = node.page
                displaced += own
            for group in self._windows:
                displaced += group.share(table, index)
        if displaced:
            table.reported = min(table.reported, first)
        return displaced

    def _resumable(self, path: Sequence[Node], length: int, uncut: Uncut) -> int:
        """Returns the most pages of `path` after which every group can resume."""
        groups: list[WindowGroup | StateGroup] = [*self._windows]
        if self._states and self._states.needs_snapshots:
            if not self.could_resume(length):
                return 0
            groups.append(self._states)
        pages = len(path)
        while True:
            fewer = min([uncut.resumable(pages), *(each.resumable(path, pages) for each in groups)])
            if fewer == pages:
                return pages
            pages = fewer

    def _room_for_pages(self, state_blocks: int = 0) -> int:
        """Returns the blocks that pages may take, after states have taken so many more."""
        unspent = self.capacity.state_reserve - self._states.held if self._states else 0
        return self.available - max(state_blocks, unspent)

    def _measure(self, table: BlockTable) -> None:
        lengths = [len(window.pages) for window in table.windows]
        if self.has_full:
            lengths.append(len(table.pages))
        table.length = min(lengths, default=0)
        table.covered = table.length * PAGE_SIZE if lengths else sys.maxsize
