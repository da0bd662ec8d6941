"""Drafts with DFlash, which gives all of a request's drafts in one pass over a block of masks."""

from collections.abc import Mapping

from playhead.core.scheduler.running import Running
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.drafter import Drafts, Offer
from playhead.runtime.runner import Runner
from playhead.step import DraftBlock, Span


class BlockDrafter:
    """The drafter whose pass costs the same for any number of drafts. It uses the seat's pages."""

    def __init__(
        self, runner: Runner, scheduler: Scheduler, block: DraftBlock, step_tokens: int
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._mask = block.mask_id
        self._size = min(block.size, step_tokens)
        self._blocks_per_step = step_tokens // self._size

    def offer(self, running: Running, most: int) -> Offer | None:
        # An adapter may have cut the unused ids, and with them the mask's, from the vocabulary.
        if self._mask >= running.request.vocab or self._size == 1:
            return None
        return Offer(min(most, self._size - 1))

    def draft(self, offers: Mapping[Running, Offer]) -> Drafts:
        """Runs whole blocks, as in training, but takes logits only for the drafts that are due."""
        spans = {}
        for running, offer in offers.items():
            known = running.known
            masks = [self._mask] * min(self._size - 1, running.end - known)
            if self._scheduler.reserve(running, len(masks)):
                place = running.seat, known - 1, known + len(masks), offer.most
                changes, adapter = running.table.take_changes(), running.request.adapter
                spans[running] = Span(*place, *changes, drafts=masks, adapter=adapter)
        listed, count = [*spans.values()], self._blocks_per_step
        started = [self._runner.draft(listed[i : i + count]) for i in range(0, len(listed), count)]
        ids = iter([id for pending in started for id in pending().ids.tolist()])
        return {running: [next(ids) for _ in range(span.rows)] for running, span in spans.items()}
