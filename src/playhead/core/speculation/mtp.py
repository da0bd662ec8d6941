"""Drafts a token a pass, with an MTP or an EAGLE-3 layer, in the request's own seat and pages."""

from collections.abc import Mapping

from playhead.core.scheduler.running import Running
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.drafter import Drafts, Offer, run_ahead
from playhead.runtime.runner import Runner
from playhead.step import Span, StateMove


class MtpDrafter:
    """The drafter whose layer takes a token and the hidden state before it."""

    def __init__(self, runner: Runner, scheduler: Scheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler

    def offer(self, running: Running, most: int) -> Offer:
        return Offer(most)

    def draft(self, offers: Mapping[Running, Offer]) -> Drafts:
        """Runs the graph for drafting. The model's next steps write the same positions again."""
        first = {}
        for running, offer in offers.items():
            if self._scheduler.reserve(running, offer.most):
                known, changes = running.known, running.table.take_changes()
                span = Span(running.seat, known - 1, known, 1, *changes)
                staying = StateMove(span.start, span.start)  # It tells the first draft from others.
                first[running] = span._replace(adapter=running.request.adapter, state=staying)
        return run_ahead(self._runner.draft, first, offers)
