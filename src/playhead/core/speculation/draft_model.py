"""Drafts with a smaller model, which has its own cache and reads a request only when asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from playhead.backends.contract import Layout
from playhead.core.cache.cache import BlockCache
from playhead.core.cache.digests import DigestChain, root_digest
from playhead.core.cache.table import BlockTable
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.drafter import Drafts, Offer, agreeing, run_ahead
from playhead.runtime.runner import Runner
from playhead.step import PAGE_SIZE, Admission, Span


@dataclass
class _Follower:
    """How far the draft model has read one request."""

    table: BlockTable
    computed: int  # Positions that hold the request's own tokens.
    long_rope: bool  # By the draft model's own limit.
    guessed: list[int] = field(default_factory=list)  # The tokens computed after those.
    seated: bool = False


class ModelDrafter:
    """The drafter that runs a second model, with a seat for each of the scheduler's."""

    def __init__(self, runner: Runner, layout: Layout, scheduler: Scheduler, share: bool) -> None:
        self.cache = BlockCache(layout.capacity, share)
        self._runner = runner
        self._scheduler = scheduler
        self._capacity = layout.capacity
        self._vocab = layout.graph.vocab
        self._followers: dict[Running, _Follower] = {}

    def offer(self, running: Running, most: int) -> Offer | None:
        known = len(running.request.tokens)
        most = min(most, self._capacity.reach(known) - known)
        return Offer(most) if most > 0 else None

    def draft(self, offers: Mapping[Running, Offer]) -> Drafts:
        """Reads at most one step's worth, so a long prompt is caught up with over several."""
        for stale in [*filter(self._is_stale, self._followers)]:
            self.cache.close(self._followers.pop(stale).table)
        first, room = {}, self._capacity.tokens - len(offers)
        for running, offer in offers.items():
            if span := self._catch_up(running, offer.most, room + 1):
                first[running] = span
                room -= span.end - span.start - 1

        drafts = run_ahead(self._runner.run, first, offers)
        for running, span in first.items():
            follower, guessed = self._followers[running], drafts.get(running, [])
            follower.computed, follower.guessed = span.end, guessed[:-1]
            # Not the last token's page, which is computed again if that token is still the last.
            settled = min(span.end, len(running.request.tokens) - 1)
            self.cache.pool.give_back(self.cache.commit(follower.table, span.end, settled))
            drafts[running] = [*takewhile(running.request.vocab.__gt__, guessed)]
        return drafts

    def _is_stale(self, running: Running) -> bool:
        """Whether the request has left its seat, or outgrown the frequencies of its pages here."""
        request = running.request
        if self._scheduler.running.get(request) is not running:
            return True
        long_rope = self._capacity.takes_long_rope(len(request.tokens))
        return long_rope != self._followers[running].long_rope

    def _catch_up(self, running: Running, drafts: int, room: int) -> Span | None:
        request, tokens = running.request, running.request.tokens
        if running not in self._followers:
            long_rope = self._capacity.takes_long_rope(len(tokens))
            root = root_digest(running.table.chain.root, long_rope)
            table = self.cache.open(DigestChain(root, tokens, {}), len(tokens) - 1)
            self._followers[running] = _Follower(table, len(table.shared) * PAGE_SIZE, long_rope)
        follower = self._followers[running]
        right = agreeing(follower.guessed, tokens[follower.computed :])
        start = min(follower.computed + right, len(tokens) - 1)
        table, admission = follower.table, None
        if not self.cache.extend(table, len(tokens) + drafts, start + drafts):
            return None
        end = min(len(tokens), start + room, table.next_stop(start))
        if not follower.seated:
            biases = tuple(pair for pair in request.sampling.logit_bias if pair[0] < self._vocab)
            sampling = replace(
                request.sampling, logit_bias=biases, logprob_token_ids=(), processed_logprobs=False
            )
            admission = Admission(
                self._readable(tokens),
                request.prompt_length,
                sampling,
                long_rope=follower.long_rope,
            )
            follower.seated = True
        # The last token is computed again if it is still the last, so the state stays before it.
        state = self.cache.move_state(table, start, end, min(end, len(tokens) - 1), replying=False)
        changes, ids = table.take_changes(), self._readable(tokens[start:end])
        rows = int(end == len(tokens))
        return Span(running.seat, start, end, rows, *changes, admission, ids, state=state)

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        """Puts 0 for ids that it lacks: a family's vocabularies differ, and adapters add ids."""
        return [token if token < self._vocab else 0 for token in tokens]
