"""Makes the masks of a step's rows, from grammars, banned tokens and allowed tokens."""

import sys
import time
from collections.abc import Callable, Iterable, Sequence, Set
from functools import cache, lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.core.healing import Healer, Mask
from playhead.core.mask_threads import PATIENCE_SECONDS, MaskTask, MaskThreads
from playhead.core.matchers import MaskMaker, MaskRequest, Matcher
from playhead.core.scheduler.request import Request
from playhead.core.scheduler.scheduler import Scheduler
from playhead.messages import Ban, Spellings
from playhead.runtime.runner import Masking, Pending
from playhead.step import Capacity, Masks, Span, Step

StepInFlight = tuple[Step, Pending]

_SLOW_BATCH_SECONDS = 3 * PATIENCE_SECONDS


class _Draw(NamedTuple):
    """The rows of a step in which one request draws tokens."""

    request: Request
    span: Span
    first_row: int


class Masker:
    """Makes each step's token masks, from requests' grammars and banned tokens."""

    def __init__(
        self, scheduler: Scheduler, capacity: Capacity, threads: int, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, from any thread, when a request that was held can run again."""
        self._scheduler = scheduler
        self._words = words = capacity.mask_words
        self._threads = MaskThreads(words, threads, capacity.seats, wake)
        self._tasks: dict[Request, MaskTask] = {}  # Each request's latest.
        self._maker = MaskMaker(words, threads)
        self._matchers: dict[Request, Matcher] = {}
        self._bans: dict[Request, Sequence[Ban]] = {}  # Of those that have a grammar too.
        self._allowed: dict[Request, Mask] = {}  # The same.
        self._cornered: set[Request] = set()  # Their grammars have taken no allowed token.
        # Of the others: each mask with the position that it holds up to, the earliest first.
        self._stages: dict[Request, list[tuple[int, Mask]]] = {}
        self._healers: dict[Request, Healer] = {}

    def add(
        self,
        request: Request,
        matcher: Matcher | None,
        bans: Sequence[Ban],
        spellings: Spellings | None = None,
        allowed: NDArray[np.uint32] | None = None,
    ) -> None:
        only = None if allowed is None else allowed.tobytes()
        make = partial(_vocabulary_without, request.vocab, self._words, only)
        if spellings:
            self._healers[request] = Healer(request, spellings, self._words, bool(matcher))
        if matcher:
            self._matchers[request] = matcher
            self._bans[request] = bans
            if only:
                self._allowed[request] = make(())
        elif bans or only:
            stages = self._stages.setdefault(request, [])
            for length in sorted({ban.length for ban in bans}):
                banned = tuple(ban.ids.tobytes() for ban in bans if ban.length >= length)
                stages.append((request.prompt_length + length, make(banned)))
            if only:
                stages.append((sys.maxsize, make(())))

    def is_cornered(self, request: Request) -> bool:
        """Whether a request's grammar and its allowed ids have left one of its rows no token."""
        return request in self._cornered

    def remove(self, request: Request) -> None:
        self._matchers.pop(request, None)
        self._bans.pop(request, None)
        self._allowed.pop(request, None)
        self._cornered.discard(request)
        self._stages.pop(request, None)
        self._healers.pop(request, None)
        if task := self._tasks.pop(request, None):
            task.is_cancelled = True

    def prepare(self) -> Set[Request]:
        """Makes the grammars' masks for the next step. Returns the requests that must sit it out.

        A request whose last token is still on a device gets its mask during the step instead,
        unless its masks have been slow.
        """
        held, started = set(), []
        for request, matcher in self._matchers.items():
            running, position = self._scheduler.running.get(request), len(request.tokens)
            if running and running.known > position:
                if matcher.pace.is_slow:
                    held.add(request)
            elif position > request.prompt_length + matcher.followed and not request.finish:
                task = self._tasks.get(request)
                if not task or task.position < position:
                    tokens = request.tokens[request.prompt_length + matcher.followed :]
                    task = MaskTask(matcher, tokens, position, tuple(request.drafts))
                    self._tasks[request] = task
                    started.append(task)
        if started:
            self._threads.run(started)
        return held | {request for request, task in self._tasks.items() if task.outcome is None}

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
        wait = cache(partial(_drawn, in_flight))  # `in_flight` can be read only once.
        return partial(self._masks, by_row, draws, healed, wait)

    def _masks(
        self,
        by_row: dict[int, Mask],
        draws: list[_Draw],
        healed: list[_Draw],
        wait: Callable[[], dict[int, int]],
    ) -> Masks:
        """Adds the grammars' masks to `by_row`. Requests that ban the same tokens share a mask."""
        prepared = [self._prepared(request, span) for request, span, _ in draws]
        missing = [draw for draw, masks in zip(draws, prepared, strict=True) if masks is None]
        made = iter(self._grammar_masks(missing, wait))
        for (request, span, first_row), masks in zip(draws, prepared, strict=True):
            generated = span.end - len(span.drafts) - request.prompt_length
            for depth in range(1 + len(span.drafts)):
                mask = next(made) if masks is None else masks[depth]
                if request in self._allowed:
                    mask = self._only_allowed(request, mask)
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

    def _only_allowed(self, request: Request, mask: Mask) -> Mask:
        """Narrows a grammar's mask. With no allowed id left, a complete reply may still end."""
        narrowed = mask & self._allowed[request]
        if not narrowed.any():
            ends = np.array([id for id in request.stop_ids if id < request.vocab], np.uint32)
            narrowed = mask & _vocabulary_without(request.vocab, self._words, ends.tobytes(), ())
            if not narrowed.any():
                self._cornered.add(request)
        return narrowed

    def _prepared(self, request: Request, span: Span) -> NDArray[np.int32] | None:
        """Returns the masks of a span's rows, if they have been made."""
        position, task = span.end - len(span.drafts), self._tasks.get(request)
        if position == request.prompt_length and not span.drafts:
            return self._matchers[request].first_mask[None, : self._words]
        if task and task.position == position and task.drafts[: len(span.drafts)] == span.drafts:
            return task.masks()
        return None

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
        if not wanted:
            return np.empty((0, self._words), np.int32)
        started = time.monotonic()
        masks = self._maker.make(wanted)
        if time.monotonic() - started > _SLOW_BATCH_SECONDS:
            for matcher, _ in wanted:  # Each one's next mask is made apart, and timed.
                matcher.pace.is_slow = True
        return masks


def _without(mask: Mask, ids: NDArray[np.uint32]) -> Mask:
    """Clears the bits of `ids`, unless no other is set: a complete grammar must be able to end."""
    narrowed = mask.copy()
    np.bitwise_and.at(narrowed.view(np.uint32), ids // 32, ~(np.uint32(1) << ids % 32))
    return narrowed if narrowed.any() else mask


@lru_cache(maxsize=64)
def _vocabulary_without(
    vocab: int, words: int, only: bytes | None, banned: tuple[bytes, ...]
) -> Mask:
    """Returns the mask of the vocabulary, or of `only` some ids, less those that are banned."""
    bits = np.zeros(32 * words, bool)
    bits[slice(vocab) if only is None else np.frombuffer(only, np.uint32)] = True
    mask = np.packbits(bits, bitorder="little").view(np.int32)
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
