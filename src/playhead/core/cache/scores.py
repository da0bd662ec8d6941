"""Keeps the scores of prompts by page, so that a scored prompt can use the prefix cache too.

A page's keys and values do not say how likely its tokens were. So without these, a request that
scores its whole prompt, as evaluation harnesses do for each choice of each question, would have to
compute all of it again.
"""

from collections import OrderedDict
from collections.abc import Hashable

from playhead.core.cache.digests import DigestChain
from playhead.step import PAGE_SIZE, Sampling, ScoredTokens, pages_for

MOST_BYTES = 32 << 20  # About 330,000 tokens with one top logprob each, or 130,000 with 20.
_OBJECT_BYTES = 1200  # Of a page's arrays and its key, besides their numbers.


class ScoreCache:
    """The scores of pages' rows. Those that were used longest ago make way."""

    def __init__(self, most_bytes: int = MOST_BYTES) -> None:
        self.nbytes = 0
        self._most_bytes = most_bytes
        self._pages: OrderedDict[Hashable, ScoredTokens] = OrderedDict()

    def get(self, key: Hashable) -> ScoredTokens | None:
        return self._pages.get(key)

    def refresh(self, key: Hashable) -> None:
        self._pages.move_to_end(key)

    def put(self, key: Hashable, scores: ScoredTokens) -> None:
        if key not in self._pages:
            self._pages[key] = scores
            self.nbytes += scores.nbytes + _OBJECT_BYTES
        while self.nbytes > self._most_bytes:
            self.nbytes -= self._pages.popitem(last=False)[1].nbytes + _OBJECT_BYTES


class PromptScores:
    """One request's use of the cache: the scores that it need not compute, and those that it adds.

    Row p scores token p + 1. So a page's rows depend on the page's digest, and on one token more.
    """

    def __init__(self, cache: ScoreCache, sampling: Sampling, rows: range, end: int) -> None:
        """`rows` are those that it scores, of the `end` positions that it computes."""
        self._cache = cache
        self._first_row = rows.start
        # What each row holds besides its token's logprob.
        is_ranked = sampling.prompt_logprobs is not None
        tops = sampling.prompt_logprobs if is_ranked else sampling.top_logprobs
        self._contents = tops, is_ranked, sampling.logprob_token_ids
        # The pages that it may skip. One row must be left, since only a step ends a request.
        self._pages = min(rows.stop, end - 1) // PAGE_SIZE
        self._recalled: list[ScoredTokens] = []
        self._chain: DigestChain | None = None
        self._next_row = rows.start  # The first that it has neither recalled nor been given.
        self._open_page: list[ScoredTokens] = []  # The rows that it has of that row's page.

    def recall(self, chain: DigestChain) -> int:
        """Looks its rows up, before it starts. Returns the first that it must compute."""
        first_page, keys, self._recalled = self._first_row // PAGE_SIZE, [], []
        for page in range(first_page, self._pages):
            key = self._key(chain, page)
            if not (scores := self._cache.get(key)):
                break
            keys.append(key)
            self._recalled.append(scores)
        for key in reversed(keys):  # A page is of little use without those before it.
            self._cache.refresh(key)
        self._chain = chain
        self._next_row = max(self._first_row, (first_page + len(keys)) * PAGE_SIZE)
        return self._next_row

    def take_recalled(self) -> ScoredTokens | None:
        """Returns the scores that it has found, once."""
        pages, self._recalled = self._recalled, []
        if not pages:
            return None
        scores = ScoredTokens.join(pages)
        return scores.pick(range(self._first_row % PAGE_SIZE, len(scores)))

    def awaited_page(self) -> bytes | None:
        """Returns the digest of the first page that it lacks, if it could skip that."""
        page = self._next_row // PAGE_SIZE
        return self._chain[page] if self._chain and page < self._pages else None

    def shared_with(self, other: "PromptScores | None") -> int:
        """Returns how far it could skip once `other` has run, in positions, or else 0."""
        own = self._chain
        if not (own and other and other._chain) or self._contents != other._contents:
            return 0
        if other._first_row > self._next_row - self._next_row % PAGE_SIZE:
            return 0
        others = other._chain
        pages = own.common_pages(others, min(self._pages, other._pages) * PAGE_SIZE)
        differs_next = own.tokens[pages * PAGE_SIZE] != others.tokens[pages * PAGE_SIZE]
        return max(0, pages - differs_next) * PAGE_SIZE

    def add(self, scores: ScoredTokens) -> None:
        """Takes its next rows from a step, and puts each page that they complete in the cache."""
        assert self._chain
        self._open_page.append(scores)
        end = self._next_row = self._next_row + len(scores)
        if end % PAGE_SIZE >= len(scores):
            return
        rows = ScoredTokens.join(self._open_page)
        start = end - len(rows)
        for page in range(pages_for(start), end // PAGE_SIZE):
            first = page * PAGE_SIZE - start
            own = rows.pick(range(first, first + PAGE_SIZE))
            self._cache.put(self._key(self._chain, page), own)
        self._open_page = [rows.pick(range(len(rows) - end % PAGE_SIZE, len(rows)))]

    def _key(self, chain: DigestChain, page: int) -> Hashable:
        return chain[page], chain.tokens[(page + 1) * PAGE_SIZE], self._contents
