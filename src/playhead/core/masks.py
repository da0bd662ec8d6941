"""Makes the masks of a step's rows, for requests that have a grammar or banned tokens."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.core.healing import Healer, Mask
from playhead.core.matchers import MaskMaker, MaskRequest, Matcher
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler
from playhead.messages import Ban, Spellings
from playhead.runtime.runner import Masking, Pending
from playhead.step import Masks, Span, Step

StepInFlight = tuple[Step, Pending]


class _Draw(NamedTuple):
    """The rows of a step in which one request draws tokens."""

    request: Request
    span: Span
    first_row: int


class Masker:
    """Makes each step's token masks, from requests' grammars and banned tokens."""

    def __init__(self, scheduler: Scheduler, words: int, threads: int) -> None:
        self._scheduler = scheduler
        self._words = words
        self._maker = MaskMaker(words, threads)
        self._matchers: dict[Request, Matcher] = {}
        self._bans: dict[Request, Sequence[Ban]] = {}  # Of those that have a grammar too.
        # Of the others: each mask with the position that it holds up to, the earliest first.
        self._stages: dict[Request, list[tuple[int, Mask]]] = {}
        self._healers: dict[Request, Healer] = {}

    def add(
        self,
        request: Request,
        matcher: Matcher | None,
        bans: Sequence[Ban],
        spellings: Spellings | None = None,
    ) -> None:
        if spellings:
            self._healers[request] = Healer(request, spellings, self._words, bool(matcher))
        if matcher:
            self._matchers[request] = matcher
            self._bans[request] = bans
        elif bans:
            stages = self._stages.setdefault(request, [])
            for length in sorted({ban.length for ban in bans}):
                banned = tuple(ban.ids.tobytes() for ban in bans if ban.length >= length)
                mask = _vocabulary_without(request.vocab, self._words, banned)
                stages.append((request.prompt_length + length, mask))

    def remove(self, request: Request) -> None:
        self._matchers.pop(request, None)
        self._bans.pop(request, None)
        self._stages.pop(request, None)
        self._healers.pop(request, None)

    def masking(self, step: Step, in_flight: Iterable[StepInFlight]) -> Masking | None:
        """Returns a function that makes a step's masks, or None if no row needs one.

        The runner calls it once the body has started, so that a device is busy meanwhile.
        """
        if not (self._matchers or self._stages or self._healers):
            return None
        draws: list[_Draw] = []
        healed: list[_Draw] = []
        by_row: dict[int, Mask] = {}
        for span, end in _with_row_ends(step):
            request = self._scheduler.seated[span.seat].request
            if not span.rows or span.end < request.prompt_length:
                continue
            drafts = len(span.drafts)
            if request in self._matchers:
                draws.append(_Draw(request, span, end - 1 - drafts))
            if request in self._healers and self._healers[request].binds(span):
                healed.append(_Draw(request, span, end - 1 - drafts))
            for until, mask in self._stages.get(request, ()):
                for back in range(drafts + 1):
                    if span.end - back < until:
                        by_row.setdefault(end - 1 - back, mask)
        if not (draws or healed or by_row):
            return None
        return partial(self._masks, by_row, draws, healed, partial(_drawn, in_flight))

    def _masks(
        self,
        by_row: dict[int, Mask],
        draws: list[_Draw],
        healed: list[_Draw],
        wait: Callable[[], dict[int, int]],
    ) -> Masks:
        """Adds the grammars' masks to `by_row`. Requests that ban the same tokens share a mask."""
        grammar_masks = iter(self._grammar_masks(draws, wait))
        for request, span, first_row in draws:
            generated = span.end - len(span.drafts) - request.prompt_length
            for depth in range(1 + len(span.drafts)):
                mask = next(grammar_masks)
                for ban in self._bans[request]:
                    if generated + depth < ban.length:
                        mask = _without(mask, ban.ids)
                by_row[first_row + depth] = mask
        for request, span, first_row in healed:
            self._healers[request].narrow(span, first_row, by_row, wait)
        rows = sorted(by_row)
        distinct = {id(mask): mask for mask in by_row.values()}
        places = {key: place for place, key in enumerate(distinct)}
        return Masks(rows, [places[id(by_row[row])] for row in rows], list(distinct.values()))

    def _grammar_masks(
        self, draws: list[_Draw], wait: Callable[[], dict[int, int]]
    ) -> NDArray[np.int32]:
        """Moves each matcher up to its request's latest token, and returns the rows' masks."""
        wanted, drawn = [], None
        for request, span, _ in draws:
            matcher = self._matchers[request]
            tokens = request.tokens[request.prompt_length + matcher.followed :]
            if span.end - len(span.drafts) > len(request.tokens):
                drawn = drawn or wait()
                tokens.append(drawn[span.seat])
            matcher.follow(tokens)
            wanted.append(MaskRequest(matcher, span.drafts))
        return self._maker.make(wanted) if wanted else np.empty((0, self._words), np.int32)


def _without(mask: Mask, ids: NDArray[np.uint32]) -> Mask:
    """Clears the bits of `ids`, unless no other is set: a complete grammar must be able to end."""
    narrowed = mask.copy()
    np.bitwise_and.at(narrowed.view(np.uint32), ids // 32, ~(np.uint32(1) << ids % 32))
    return narrowed if narrowed.any() else mask


@lru_cache(maxsize=64)
def _vocabulary_without(vocab: int, words: int, banned: tuple[bytes, ...]) -> Mask:
    mask = np.packbits(np.arange(32 * words) < vocab, bitorder="little").view(np.int32)
    for ids in banned:
        mask = _without(mask, np.frombuffer(ids, np.uint32))
    return mask


def _drawn(in_flight: Iterable[StepInFlight]) -> dict[int, int]:
    """Waits for the steps in flight, and returns each seat's latest token."""
    drawn: dict[int, int] = {}
    for step, pending in in_flight:
        ids = pending().ids.tolist()
        drawn |= {span.seat: ids[end - 1] for span, end in _with_row_ends(step) if span.rows}
    return drawn


def _with_row_ends(step: Step) -> Iterable[tuple[Span, int]]:
    """Pairs each span with the end of its rows among the step's."""
    return zip(step, accumulate(span.rows for span in step), strict=True)
