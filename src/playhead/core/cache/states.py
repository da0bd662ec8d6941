"""Recurrent states: one for each running request, and snapshots that hang on the radix tree."""

from collections.abc import Sequence

from playhead.core.cache.pool import BlockPool
from playhead.core.cache.radix import Entry, Node, RadixTree
from playhead.core.cache.table import BlockTable, SeatState
from playhead.step import PAGE_SIZE, StateMove

# The last tokens of a prompt or a reply are often missing from the next prompt: a chat template
# drops its `<think>`, and a stop string is cut off. Where a page boundary is within so many of the
# end, the boundary before it gets a snapshot too.
UNSURE_TOKENS = 6


class StateGroup:
    """The recurrent layers. A state of them all is `blocks` blocks, and so is a snapshot.

    A snapshot is a copy made after a step. It is taken at each of a table's stops, and at every
    page boundary of a reply, since the last one is known only afterwards. Those roll: each takes
    the place of the last but one. No request ever waits or is preempted for a snapshot's blocks.
    """

    def __init__(
        self, index: int, blocks: int, needs_snapshots: bool, pool: BlockPool, tree: RadixTree
    ) -> None:
        """`index` is its place among a node's entries."""
        self.blocks = blocks
        self.held = 0  # The blocks of states, and of snapshots that are being written or read.
        self.needs_snapshots = needs_snapshots
        self._index = index
        self._pool = pool
        self._tree = tree

    def resumable(self, path: Sequence[Node], pages: int) -> int:
        """Returns the most pages, up to `pages`, after which there is a snapshot."""
        while self.needs_snapshots and pages and not path[pages - 1].entries[self._index]:
            pages -= 1
        return pages

    def open(self, path: Sequence[Node]) -> SeatState:
        if not (path and self.needs_snapshots):
            return SeatState()
        source = path[-1].entries[self._index]
        assert source
        self._tree.hold_entry(source)
        source.wanted = True
        self.held += self.blocks
        return SeatState(
            position=len(path) * PAGE_SIZE - source.lag, source=source, anchors=[source]
        )

    def take(self) -> list[int]:
        self.held += self.blocks
        return self._tree.take(self.blocks)

    def move(self, table: BlockTable, start: int, end: int, settled: int) -> StateMove | None:
        """Schedules a span, of which the positions from `settled` on may be taken back."""
        state = table.state
        assert state
        before = state.position if self.needs_snapshots else start
        state.position = settled
        if state.started:
            return None if before == start and settled == end else StateMove(before, settled)
        state.started = True
        return StateMove(before, settled, state.blocks, state.source.blocks if state.source else ())

    def wants_snapshot(self, table: BlockTable, end: int, settled: int, replying: bool) -> bool:
        if not self.needs_snapshots or not settled:
            return False
        return settled in table.stops or (replying and end - end % PAGE_SIZE >= settled)

    def make_way(self, state: SeatState) -> None:
        """Drops a reply's last snapshot but one, before it takes another."""
        while len(state.rolling) > 1:
            self._unroll(state.rolling.popleft())

    def commit(self, table: BlockTable, end: int, computed: int) -> None:
        """Follows the step of a span that ended at `end`, of which `computed` positions stay."""
        state = table.state
        assert state
        self._release_source(state)
        if not state.saves or state.saves[0].end != end:
            return
        save, boundary = state.saves.popleft(), computed - computed % PAGE_SIZE
        self.held -= self.blocks
        if boundary < save.position:  # The drafts that would have reached it were wrong.
            self._pool.give_back(save.blocks)
            return
        entry = self._tree.attach(table.shared[boundary // PAGE_SIZE - 1], self._index, save.blocks)
        if entry.blocks is save.blocks:
            entry.lag = boundary - save.position
        else:
            self._pool.give_back(save.blocks)
        if boundary in table.stops:
            entry.wanted = True
            state.anchors.append(entry)
        else:
            self._refresh_anchors(state)
            entry.replies += 1
            state.rolling.append(entry)
        self._tree.release_entry(entry)

    def close(self, table: BlockTable) -> None:
        state = table.state
        assert state
        self._release_source(state)
        for blocks in (state.blocks, *(save.blocks for save in state.saves)):
            self._pool.give_back(blocks)
            self.held -= len(blocks)
        self._refresh_anchors(state)
        unsure = len(table.chain.tokens) - len(table.shared) * PAGE_SIZE <= UNSURE_TOKENS
        for age, entry in enumerate(reversed(state.rolling)):
            entry.wanted |= age <= unsure
            self._unroll(entry)

    def _release_source(self, state: SeatState) -> None:
        if state.source:
            self._tree.release_entry(state.source)
            self.held -= self.blocks
            state.source = None

    def _refresh_anchors(self, state: SeatState) -> None:
        """Keeps a prompt's snapshots young, or those of a long reply would push them out."""
        for entry in state.anchors:
            self._tree.refresh(entry)

    def _unroll(self, entry: Entry) -> None:
        entry.replies -= 1
        is_cached = entry.node.entries[self._index] is entry
        if is_cached and not (entry.replies or entry.wanted):
            self._tree.drop(entry)
