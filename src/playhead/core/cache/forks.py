"""Tables that outlive their requests, so that others can go on from their very last position."""

from collections.abc import Callable

from playhead.core.cache.table import BlockTable, Fork
from playhead.step import PAGE_SIZE, BlockCopies


class Forks:
    """The open forks. Like any cached prefix, one may be dropped if its blocks are needed."""

    def __init__(self, close: Callable[[BlockTable], None]) -> None:
        self.open: dict[Fork, None] = {}  # Oldest first.
        self._close = close

    def keep(self, table: BlockTable, position: int, claims: int) -> Fork:
        """Takes over a table whose last span has been committed, until `claims` are given up."""
        fork = Fork(table, position, claims)
        self.open[fork] = None
        return fork

    def give_up(self, fork: Fork | None) -> None:
        if fork:
            fork.claims -= 1
            self._settle(fork)

    def start_reading(self, fork: Fork, table: BlockTable) -> None:
        """Keeps a fork's blocks for a table that will copy them."""
        table.origin, table.forked_at = fork, fork.position
        fork.readers += 1

    def stop_reading(self, table: BlockTable) -> None:
        if fork := table.origin:
            table.origin = None
            fork.readers -= 1
            self._settle(fork)

    def drop(self) -> bool:
        """Closes the youngest fork that no table has yet to copy. Returns whether there was one."""
        fork = next((each for each in reversed(self.open) if not each.readers), None)
        if fork:
            del self.open[fork]
            self._close(fork.table)
        return bool(fork)

    def _settle(self, fork: Fork) -> None:
        if fork in self.open and not (fork.claims or fork.readers):
            del self.open[fork]
            self._close(fork.table)


def first_copies(table: BlockTable) -> BlockCopies | None:
    """Returns what a table that has its blocks must copy from its origin, before its first span."""
    if not (fork := table.origin):
        return None
    return BlockCopies(*(_unshared(each, fork.position) for each in (fork.table, table)))


def _unshared(table: BlockTable, position: int) -> list[int]:
    """Lists the blocks of a table's state, and of the page that `position` cuts in each group."""
    blocks = [*table.state.blocks] if table.state else []
    page, within = divmod(position, PAGE_SIZE)
    if within:
        blocks += table.pages[page : page + 1]
        blocks += [block for window in table.windows for block in window.pages[page]]
    return blocks
