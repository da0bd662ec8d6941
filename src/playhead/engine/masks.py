"""Makes the masks of a step's rows, for requests that have a grammar or banned tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.engine.messages import Ban
from playhead.runner.runner import Masking, Pending
from playhead.scheduler.request import Request
from playhead.scheduler.scheduler import Scheduler
from playhead.step import Masks, Span, Step
from playhead.text.matching import MaskMaker, Matcher, Wanted

Earlier = tuple[Step, Pending]


class _Draw(NamedTuple):
    """The rows of a step in which one request draws tokens."""

    request: Request
    span: Span
    rows: range
    generated: int  # How many tokens of the reply come before the first row's.


class Masker:
    def __init__(self, scheduler: Scheduler, words: int, threads: int) -> None:
        self._scheduler = scheduler
        self._words = words
        self._maker = MaskMaker(words, threads)
        self._matchers: dict[Request, Matcher] = {}
        self._bans: dict[Request, Sequence[Ban]] = {}

    def add(self, request: Request, matcher: Matcher | None, bans: Sequence[Ban]) -> None:
        if matcher:
            self._matchers[request] = matcher
        if bans:
            self._bans[request] = bans

    def remove(self, request: Request) -> None:
        self._matchers.pop(request, None)
        self._bans.pop(request, None)

    def masking(self, step: Step, in_flight: Iterable[Earlier]) -> Masking | None:
        if not (self._matchers or self._bans):
            return None
        draws = []
        for span, end in _with_row_ends(step):
            request = self._scheduler.seated[span.seat]
            if not span.rows or span.end < request.prompt_length:
                continue
            generated = span.end - len(span.drafts) - request.prompt_length
            bans = self._bans.get(request, ())
            if request in self._matchers or any(generated < ban.length for ban in bans):
                draws.append(
                    _Draw(request, span, range(end - 1 - len(span.drafts), end), generated)
                )
        return partial(self._masks, draws, partial(_drawn, in_flight)) if draws else None

    def _masks(self, draws: list[_Draw], wait: Callable[[], dict[int, int]]) -> Masks:
        rows = [row for draw in draws for row in draw.rows]
        with_grammar = [draw for draw in draws if draw.request in self._matchers]
        grammar_bits = self._grammar_masks(with_grammar, wait)
        if not self._bans:
            return Masks(rows, grammar_bits)
        masks, grammar_rows = [], iter(grammar_bits)
        for request, _, own_rows, first in draws:
            for generated in range(first, first + len(own_rows)):
                if request in self._matchers:
                    mask = next(grammar_rows)
                else:
                    mask = _whole_vocabulary(request.vocab, self._words)
                for ban in self._bans.get(request, ()):
                    if generated < ban.length:
                        mask = _without(mask, ban.ids)
                masks.append(mask)
        return Masks(rows, np.stack(masks))

    def _grammar_masks(
        self, draws: list[_Draw], wait: Callable[[], dict[int, int]]
    ) -> NDArray[np.int32]:
        wanted, drawn = [], None
        for request, span, _, _ in draws:
            matcher = self._matchers[request]
            tokens = request.tokens[request.prompt_length + matcher.followed :]
            if span.end - len(span.drafts) > len(request.tokens):
                drawn = drawn or wait()
                tokens.append(drawn[span.seat])
            matcher.follow(tokens)
            wanted.append(Wanted(matcher, span.drafts))
        return self._maker.make(wanted) if wanted else np.empty((0, self._words), np.int32)


def _without(mask: NDArray[np.int32], ids: NDArray[np.uint32]) -> NDArray[np.int32]:
    """Clears the bits of `ids`, unless no other is set: a complete grammar must be able to end."""
    narrowed = mask.copy()
    np.bitwise_and.at(narrowed.view(np.uint32), ids // 32, ~(np.uint32(1) << ids % 32))
    return narrowed if narrowed.any() else mask


@lru_cache(maxsize=16)
def _whole_vocabulary(vocab: int, words: int) -> NDArray[np.int32]:
    return np.packbits(np.arange(32 * words) < vocab, bitorder="little").view(np.int32)


def _drawn(in_flight: Iterable[Earlier]) -> dict[int, int]:
    """Each seat's latest token. The device has the next body to get on with meanwhile."""
    drawn: dict[int, int] = {}
    for step, pending in in_flight:
        ids = pending().ids.tolist()
        drawn |= {span.seat: ids[end - 1] for span, end in _with_row_ends(step) if span.rows}
    return drawn


def _with_row_ends(step: Step) -> Iterable[tuple[Span, int]]:
    return zip(step, accumulate(span.rows for span in step), strict=True)
