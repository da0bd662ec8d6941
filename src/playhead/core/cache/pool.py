"""The blocks that nobody owns."""

from collections.abc import Sequence

from playhead.step import SPARE_BLOCK


class BlockPool:
    """The free blocks. It reuses before it opens new ones, so memory is touched only as needed."""

    def __init__(self, blocks: int) -> None:
        self._returned: list[int] = []
        self._untouched = SPARE_BLOCK + 1
        self.free = blocks - self._untouched

    @property
    def touched(self) -> int:
        return self._untouched - 1

    def take(self, count: int) -> list[int]:
        assert count <= self.free
        self.free -= count
        if count == 1 and self._returned:  # As for most pages.
            return [self._returned.pop()]
        first = max(0, len(self._returned) - count)
        taken = self._returned[first:]
        del self._returned[first:]
        fresh = range(self._untouched, self._untouched + count - len(taken))
        self._untouched = fresh.stop
        return [*reversed(taken), *fresh]

    def give_back(self, blocks: Sequence[int]) -> None:
        self._returned += reversed(blocks)
        self.free += len(blocks)
