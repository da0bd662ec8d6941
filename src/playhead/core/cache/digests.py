"""Names each prefix by its content, with a digest for each page that is chained from the last."""

from bisect import bisect_left
from collections.abc import Mapping
from hashlib import sha256
from struct import Struct

from playhead.step import PAGE_SIZE

_PAGE = Struct(f"<{PAGE_SIZE}i")


def root_digest(*facts: object) -> bytes:
    """The digest of the empty prefix. `facts` are strings, numbers, None and tuples of them."""
    return sha256(repr(facts).encode()).digest()


class DigestChain:
    """The digests of one sequence's full pages, each computed when it is first asked for."""

    __slots__ = ("_digests", "_marks", "root", "tokens")

    def __init__(self, root: bytes, tokens: list[int], marks: Mapping[int, object]) -> None:
        """`tokens` may grow. `marks` has, by page, what else it depends on, such as a clip."""
        self.root = root
        self.tokens = tokens
        self._marks = marks
        self._digests = [root]

    def __getitem__(self, page: int) -> bytes:
        digests = self._digests
        while (index := len(digests) - 1) <= page:
            content = _PAGE.pack(*self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
            if mark := self._marks.get(index):
                content += repr(mark).encode()
            digests.append(sha256(digests[-1] + content).digest())
        return digests[page + 1]

    def common_pages(self, other: "DigestChain", limit: int) -> int:
        """How many pages the two start with alike, within `limit` tokens."""
        pages = min(limit, len(self.tokens), len(other.tokens)) // PAGE_SIZE
        return bisect_left(range(pages), True, key=lambda page: self[page] != other[page])
