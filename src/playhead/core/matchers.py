"""Follows replies through their compiled grammars, and masks the ids that may not come next."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MAX_MASK_SECONDS = 0.5  # Of CPU time. A usual one takes under a millisecond.


def first_line(message: str) -> str:
    return message.partition("\n")[0][:400]


@dataclass(eq=False, slots=True)
class Pace:
    """How slow the masks of one job's choices have been."""

    is_slow: bool = False  # The latest was.
    seconds: float = 0.0  # Of CPU time, in all.


@dataclass(frozen=True)
class Endings:
    """A model's end tokens, beside those of the vocabulary index that it shares with another."""

    own: frozenset[int]
    of_index: frozenset[int]
    # Each of its own that is text in the index, with the token of its first byte, if there is one.
    spellings: Mapping[int, int | None]

    def correct(self, mask: NDArray[np.int32], may_end: bool) -> None:
        """Turns a mask that was made with the index's end tokens into one with the model's."""
        bits = mask.view(np.uint32)

        def put(id: int, allowed: bool) -> None:
            bit = np.uint32(1 << id % 32)
            bits[id // 32] = bits[id // 32] | bit if allowed else bits[id // 32] & ~bit

        for id, first_byte in self.spellings.items():
            # Where a grammar forces that text, it allows no other way to spell it.
            if first_byte is not None and bits[id // 32] >> id % 32 & 1:
                put(first_byte, True)
            put(id, False)
        if may_end:
            for id in self.own | self.of_index:
                put(id, id in self.own)


class Matcher:
    """One reply's place in its grammar. It only ever moves on by committed tokens."""

    def __init__(self, inner: LLMatcher, endings: Endings, rolls_back: bool) -> None:
        self._inner = inner
        self._rolls_back = rolls_back
        self.endings = endings
        self.followed = 0
        self.too_slow = False
        self.pace = Pace()
        # The first is the slowest, so all copies share it.
        self.first_mask = np.frombuffer(inner.compute_bitmask(), np.int32).copy()
        if not inner.is_error():
            endings.correct(self.first_mask, inner.is_accepting())

    @property
    def error(self) -> str:
        if self.too_slow:
            return f"one mask has taken more than {MAX_MASK_SECONDS} s"
        return first_line(self._inner.get_error())

    def copy(self, pace: Pace | None = None) -> Matcher:
        """Returns a matcher that moves on by itself. A job's choices share one `pace`."""
        other = copy(self)
        other._inner, other.pace = self._inner.deep_copy(), pace or Pace()
        return other

    def follow(self, tokens: Sequence[int]) -> None:
        self._inner.consume_tokens([*tokens])
        self.followed += len(tokens)

    def look_ahead(self, drafts: Sequence[int]) -> tuple[LLMatcher, list[int]]:
        """Returns a matcher that may be moved through drafts, and the drafts that are valid."""
        going_on = [*takewhile(lambda id: id not in self.endings.own, drafts)]
        valid = going_on[: self._inner.validate_tokens(going_on)] if going_on else []
        if valid and not self._rolls_back:
            return self._inner.deep_copy(), valid
        return self._inner, valid

    def look_back(self, drafts: int) -> None:
        """Undoes the moves through `drafts` tokens that followed `look_ahead`."""
        if drafts and self._rolls_back:
            self._inner.rollback(drafts)


class MaskRequest(NamedTuple):
    """A request's matcher, and the drafts after each of which it needs a mask too."""

    matcher: Matcher
    drafts: Sequence[int]


class _Walk(NamedTuple):
    """A matcher on its way through the valid drafts of one step."""

    matcher: Matcher
    first_row: int
    inner: LLMatcher
    drafts: list[int]


class MaskMaker:
    """Computes a step's grammar masks with llguidance, on several threads."""

    def __init__(self, words: int, threads: int) -> None:
        self._words = words
        self._threads = threads
        self._executor: LLExecutor | None = None

    def make(self, wanted: Sequence[MaskRequest]) -> NDArray[np.int32]:
        """Returns, for each request, a mask for its next token and one after each draft.

        A mask is empty after a draft that the grammar rules out, and once a matcher has failed.
        """
        bits = np.zeros((sum(1 + len(each.drafts) for each in wanted), self._words), np.int32)
        walks, row = [], 0
        for matcher, drafts in wanted:
            walks.append(_Walk(matcher, row, *matcher.look_ahead(drafts)))
            row += 1 + len(drafts)
        for depth in range(1 + max(len(walk.drafts) for walk in walks)):
            able = [
                walk for walk in walks if depth <= len(walk.drafts) and not walk.matcher.too_slow
            ]
            if depth:
                for walk in able:
                    walk.inner.consume_token(walk.drafts[depth - 1])
            self._fill(able, depth, bits)
        for walk in walks:
            walk.matcher.look_back(len(walk.drafts))
        return bits

    def _fill(self, walks: list[_Walk], depth: int, bits: NDArray[np.int32]) -> None:
        size = 4 * self._words
        if len(walks) > 1:
            from llguidance import LLExecutor

            self._executor = self._executor or LLExecutor(self._threads)
            rows = [(walk.inner, walk.first_row + depth) for walk in walks]
            self._executor.unsafe_compute_mask_ptr(rows, bits.ctypes.data, size, len(bits))
        else:
            for walk in walks:
                started = time.thread_time()
                walk.inner.unsafe_compute_mask_ptr(bits[walk.first_row + depth].ctypes.data, size)
                walk.matcher.too_slow = time.thread_time() - started > MAX_MASK_SECONDS
        for walk in walks:
            # One that has failed would allow the end, and a cut reply would look whole.
            if walk.inner.is_error() or walk.matcher.too_slow:
                bits[walk.first_row + depth] = 0
            elif (endings := walk.matcher.endings).own != endings.of_index:
                endings.correct(bits[walk.first_row + depth], walk.inner.is_accepting())
