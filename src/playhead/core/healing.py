"""Holds the first tokens of a healed reply to the spellings of what its prompt gave up."""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from playhead.core.scheduler.request import Request
from playhead.messages import Spellings
from playhead.step import Span

Mask = NDArray[np.int32]


class Healer:
    """Narrows one request's masks, until its reply has spelt the end of its prompt."""

    def __init__(
        self, request: Request, spellings: Spellings, words: int, has_grammar: bool
    ) -> None:
        self._request = request
        self._spellings = spellings
        self._words = words
        self._has_grammar = has_grammar
        self._end = request.prompt_length + max(map(len, spellings))

    def binds(self, span: Span) -> bool:
        return span.end - len(span.drafts) <= self._end

    def narrow(
        self,
        span: Span,
        first_row: int,
        by_row: dict[int, Mask],
        wait: Callable[[], dict[int, int]],
    ) -> None:
        """Puts the masks of a span's rows in `by_row`. `wait` gives the tokens still in flight."""
        for row, reply in enumerate(self._replies(span, wait), first_row):
            if (ids := self._spellings.get(reply)) is None:
                return
            bits = np.zeros(32 * self._words, bool)
            bits[ids] = True
            own = np.packbits(bits, bitorder="little").view(np.int32)
            both = own & by_row.get(row, own)
            # A grammar spells the same text, so it has the last word. A ban does not.
            if both.any() or not self._has_grammar:
                by_row[row] = both if both.any() else own

    def _replies(self, span: Span, wait: Callable[[], dict[int, int]]) -> Iterator[tuple[int, ...]]:
        """Yields the reply so far, as each of the span's rows has it."""
        request = self._request
        reply = tuple(request.tokens[request.prompt_length :])
        if span.end - len(span.drafts) > len(request.tokens):
            reply += (wait()[span.seat],)
        for depth in range(1 + len(span.drafts)):
            yield reply + tuple(span.drafts[:depth])
