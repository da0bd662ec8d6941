"""A request as the scheduler sees it: tokens known, and tokens computed."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from playhead.core.cache.digests import DigestChain, root_digest
from playhead.core.cache.scores import PromptScores
from playhead.core.cache.table import Fork
from playhead.core.cache.uncut import Uncut
from playhead.messages import Finish, PrefillHint, Segment
from playhead.step import PAGE_SIZE, Sampling, Supplied, TextParts

NO_TOKEN = -1  # In the place of the id of a row that could draw none.
_YIELDS = 4  # How often a request may be preempted before its priority no longer counts against it.

Branch = tuple[Any, ...]  # A tenant, or the path from one down to a priority, an adapter or a job.


class Request:
    """One sequence to continue: its tokens, its limits, and how far its answer has come."""

    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        stop_ids: frozenset[int] = frozenset(),
        salt: str | int | None = None,
        score_prompt: bool = False,
        adapter: str | None = None,
        vocab: int = 1 << 31,
        supplied: Sequence[Supplied] = (),
        uncut: Sequence[tuple[int, int]] = (),
        tenant: str = "",
        priority: int = 0,
        job: Hashable = None,
        parts: TextParts | None = None,
        score_from: int = 0,
        segments: Sequence[Segment] = (),
    ) -> None:
        """A lower `priority` is more urgent. Requests with one `job` have one share together."""
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.sampling = sampling
        self.stop_ids = stop_ids
        self.vocab = vocab
        self.adapter = adapter  # By digest.
        self.namespace = (adapter, salt)  # Requests share prefixes only within one.
        self.supplied = supplied
        self.parts = parts  # With any it is pooled, and its row counts as scored.
        self.marks: dict[int, tuple[object, ...]] = {}  # For each page in which any of those start.
        for each in supplied:
            page = each.start // PAGE_SIZE
            self.marks[page] = (*self.marks.get(page, ()), each.start, each.digest)
        self.uncut = Uncut(uncut)
        for start, end in uncut:  # Each of a range's positions depends on all of its tokens.
            page = start // PAGE_SIZE
            self.marks[page] = (*self.marks.get(page, ()), start, self.tokens[start:end])
        self.tenant = tenant
        self.priority = priority
        path = tenant, priority, adapter, id(self) if job is None else job
        self.branches: tuple[Branch, ...] = path[:1], path[:2], path[:3], path
        self.yields = _YIELDS
        # Positions to compute in all. Nothing follows the last token, so it is never computed.
        self.end = len(prompt) + max_tokens - 1
        # The first position whose logits are still needed. It outlasts a preemption.
        self.next_row = min(score_from if score_prompt else len(prompt), len(prompt) - 1)
        self.first_row = self.next_row
        self.scores: PromptScores | None = None  # If its prompt's may be cached.
        self.finish: Finish | None = "length" if self.next_row >= self.end else None
        self.cached_tokens: int | None = None  # As found when it was first admitted.
        self.prefill_hint: PrefillHint | None = None
        self.drafts: Sequence[int] = ()  # Guesses at its next tokens, for the next step to check.
        self.segments = segments  # With any, it runs only as the requests that those become.
        self.longest = 0  # The length of the longest path through them.
        self.whole: Request | None = None  # The request that this one is a segment of,
        self.fork: Fork | None = None  # where it goes on from,
        self.score_shift = 0  # and what takes a row's position to its score's place.
        self._version: tuple[str, int] | None = None  # Of the cache, when it was first admitted.
        self._chain: DigestChain | None = None

    @property
    def rope_length(self) -> int:
        """The length by which LongRoPE chooses its frequencies, which a tree's segments share."""
        return max(len(self.tokens), self.longest)

    def for_segment(
        self, segment: Segment, parent: "Request | None", fork: Fork | None
    ) -> "Request":
        """Returns the request that scores one of its segments, after that of its `parent`."""
        request = copy(parent or self)
        start = parent.end if parent else 0
        request.tokens = [*request.tokens[:start], *segment.tokens, segment.following[0]]
        request.prompt_length = len(request.tokens)
        request.sampling = replace(self.sampling, logprob_token_ids=tuple(segment.following[1:]))
        request.end = start + len(segment.tokens)
        request.next_row = request.end - segment.rows
        request.score_shift = segment.first_score - request.next_row
        request.segments, request.whole, request.fork, request.finish = (), self, fork, None
        if fork:
            request._chain = fork.table.chain.branch(request.tokens, start // PAGE_SIZE)
        else:
            request.cached_tokens = None  # It has not begun, even if another root has.
        return request

    def chain(self, version: tuple[str, int], long_rope: bool) -> DigestChain:
        """Returns the digests of its pages. Once it has begun, it keeps to the `version` it had."""
        if self.cached_tokens is None or not self._version:
            self._version = version
        identity, flushes = self._version
        root, chain = root_digest(identity, self.namespace, long_rope), self._chain
        if not (chain and chain.lasting.root == root and chain.flushes == flushes):
            chain = self._chain = DigestChain(root, self.tokens, self.marks, flushes)
        return chain

    def forget_version(self) -> None:
        """Has a request that is waiting take the cache's version anew, after a weight update."""
        self._version = None

    def accept(self, ids: Sequence[int], drafts: Sequence[int]) -> tuple[int, int]:
        """Takes a step's rows, up to the first that ends the request or differs from its draft.

        Returns how many of them scored the prompt, and how many after those drew a token.
        """
        scored = drawn = 0
        for id in ids:
            if id == NO_TOKEN:
                self.finish = "error"
                break
            self.next_row += 1
            if self.next_row < self.prompt_length or self.parts:
                scored += 1
                continue
            drawn += 1
            self.tokens.append(id)
            if id in self.stop_ids:
                self.finish = "stop"
            if self.finish or drawn > len(drafts) or drafts[drawn - 1] != id:
                break
        if self.finish is None and self.next_row == self.end:
            self.finish = "length"
        return scored, drawn
