"""What every drafter does, and the loop that those that draft a token a pass share."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from playhead.core.scheduler.running import Running
from playhead.runtime.runner import Pending
from playhead.step import Span, StateMove, Step

Drafts = dict[Running, list[int]]


class Offer(NamedTuple):
    """The drafts that a drafter could give a request."""

    most: int
    kind: int = 0  # Offers of one kind are about as good as each other.
    prior: float = 0.7  # The chance that a token is accepted, before any has been checked.
    tokens: Sequence[int] = ()  # If they cost nothing, and so can be scored even when not checked.


class Drafter(Protocol):
    """A source of draft tokens for speculative decoding."""

    def offer(self, running: Running, most: int) -> Offer | None: ...

    def draft(self, offers: Mapping[Running, Offer]) -> Drafts:
        """Returns up to `most` drafts for each. All have a gap of one, and none is in flight."""


def run_ahead(
    run: Callable[[Step], Pending], first: Mapping[Running, Span], offers: Mapping[Running, Offer]
) -> Drafts:
    """Runs each request's first span, and then a step for each further draft.

    Each step reads what the last one drew from the device's history, so all start at once.
    """
    started, spans = [], dict(first)
    while spans:
        drawing = [running for running, span in spans.items() if span.rows]
        started.append((drawing, run([*spans.values()])))
        spans = {
            running: _following(span)
            for running, span in spans.items()
            if span.rows and len(started) < offers[running].most
        }
    drafts: Drafts = {}
    for drawing, pending in started:
        for running, id in zip(drawing, pending().ids.tolist(), strict=True):
            drafts.setdefault(running, []).append(id)
    return drafts


def _following(span: Span) -> Span:
    """Returns the span of the next draft. Any recurrent state stays where the first left it."""
    state = span.state and StateMove(span.state.after, span.state.after)
    return Span(span.seat, span.end, span.end + 1, 1, 0, (), adapter=span.adapter, state=state)


def agreeing(guessed: Sequence[int], real: Sequence[int]) -> int:
    """Returns how many of the first guesses are right."""
    pairs = zip(guessed, real, strict=False)
    return len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
