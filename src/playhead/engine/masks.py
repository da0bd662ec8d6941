"""Which rows of a step are held to a grammar, and how far each request is through its own."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate

from playhead.runner.runner import Masking, Pending
from playhead.scheduler.request import Request
from playhead.scheduler.scheduler import Scheduler
from playhead.step import Masks, Span, Step
from playhead.text.matching import MaskMaker, Matcher, Wanted

Earlier = tuple[Step, Pending]


class Masker:
    def __init__(self, scheduler: Scheduler, maker: MaskMaker) -> None:
        self.matchers: dict[Request, Matcher] = {}
        self._scheduler = scheduler
        self._maker = maker

    def masking(self, step: Step, in_flight: Iterable[Earlier]) -> Masking | None:
        if not self.matchers:
            return None
        running = self._scheduler.running.values()
        by_seat = {each.seat: each.request for each in running if each.request in self.matchers}
        drawing = [
            (request, span, end)
            for span, end in _with_row_ends(step)
            if (request := by_seat.get(span.seat))
            and span.rows
            and span.end >= request.prompt_length
        ]
        return partial(self._masks, drawing, partial(_drawn, in_flight)) if drawing else None

    def _masks(
        self, drawing: list[tuple[Request, Span, int]], wait: Callable[[], dict[int, int]]
    ) -> Masks:
        rows: list[int] = []
        wanted, drawn = [], None
        for request, span, end in drawing:
            matcher = self.matchers[request]
            tokens = request.tokens[request.prompt_length + matcher.followed :]
            if span.end - len(span.drafts) > len(request.tokens):
                drawn = drawn or wait()
                tokens.append(drawn[span.seat])
            matcher.follow(tokens)
            rows += range(end - 1 - len(span.drafts), end)
            wanted.append(Wanted(matcher, span.drafts))
        return Masks(rows, self._maker.make(wanted))


def _drawn(in_flight: Iterable[Earlier]) -> dict[int, int]:
    """Each seat's latest token. The device has the next body to get on with meanwhile."""
    drawn: dict[int, int] = {}
    for step, pending in in_flight:
        result = pending()
        drawn |= {span.seat: result[end - 1].id for span, end in _with_row_ends(step) if span.rows}
    return drawn


def _with_row_ends(step: Step) -> Iterable[tuple[Span, int]]:
    return zip(step, accumulate(span.rows for span in step), strict=True)
