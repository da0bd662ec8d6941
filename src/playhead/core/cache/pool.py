"""The pages that nobody owns."""

from playhead.step import SPARE_PAGE


class PagePool:
    """Reuses pages before it opens new ones, so memory is touched only as far as it is needed."""

    def __init__(self, pages: int) -> None:
        self._returned: list[int] = []
        self._untouched = SPARE_PAGE + 1
        self._end = pages

    @property
    def free(self) -> int:
        return len(self._returned) + self._end - self._untouched

    @property
    def touched(self) -> int:
        return self._untouched - 1

    def take(self) -> int:
        if self._returned:
            return self._returned.pop()
        self._untouched += 1
        return self._untouched - 1

    def give_back(self, pages: list[int]) -> None:
        self._returned += reversed(pages)
