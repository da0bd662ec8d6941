"""Names each prefix by its content, with a digest for each page that is chained from the last."""

from bisect import bisect_left
from collections.abc import Mapping
from hashlib import sha256
from struct import Struct

from playhead.step import PAGE_SIZE

_PAGE = Struct(f"<{PAGE_SIZE}i")


def root_digest(*facts: object) -> bytes:
    """Returns the empty prefix's digest. `facts` are strings, numbers, None and tuples of them."""
    return sha256(repr(facts).encode()).digest()


class DigestChain:
    """The digests of one sequence's full pages, each computed when it is first asked for."""

    __slots__ = ("_digests", "_lasting", "_marks", "flushes", "root", "tokens")

    def __init__(
        self,
        root: bytes,
        tokens: list[int],
        marks: Mapping[int, object],
        flushes: int = 0,
    ) -> None:
        """`tokens` may grow. `marks` has, by page, what else it depends on, such as a clip.

        `flushes` counts the cache's so far, and makes a root that no earlier sequence has.
        """
        self.root = root_digest(root.hex(), flushes) if flushes else root
        self.flushes = flushes
        self.tokens = tokens
        self._marks = marks
        self._digests = [self.root]
        self._lasting = DigestChain(root, tokens, marks) if flushes else None

    @property
    def lasting(self) -> "DigestChain":
        """The chain by which other processes know these pages. No flush changes its root."""
        return self._lasting or self

    def __getitem__(self, page: int) -> bytes:
        digests = self._digests
        if page + 1 >= len(digests):
            tokens, marks, last = self.tokens, self._marks, digests[-1]
            for index in range(len(digests) - 1, page + 1):
                content = _PAGE.pack(*tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE])
                if index in marks:
                    content += repr(marks[index]).encode()
                last = sha256(last + content).digest()
                digests.append(last)
        return digests[page + 1]

    def between(self, first: int, end: int) -> list[bytes]:
        """Returns the digests of several pages, in less time than asking for each."""
        last = self[end - 1]
        return [*self._digests[first + 1 : end], last]

    def branch(self, tokens: list[int], pages: int) -> "DigestChain":
        """Returns the chain of a sequence that starts with so many of these pages."""
        chain = DigestChain(self.lasting.root, tokens, self._marks, self.flushes)
        chain._digests = self._digests[: pages + 1]
        return chain

    def common_pages(self, other: "DigestChain", limit: int) -> int:
        """Returns how many pages the two start with alike, within `limit` tokens."""
        pages = min(limit, len(self.tokens), len(other.tokens)) // PAGE_SIZE
        return bisect_left(range(pages), True, key=lambda page: self[page] != other[page])
