"""After each step: scores the last guesses, and gives requests their drafts for the next."""

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from playhead.core.scheduler.request import Request
from playhead.core.scheduler.running import Running
from playhead.core.scheduler.scheduler import Scheduler
from playhead.core.speculation.drafter import Drafter, Offer, agreeing
from playhead.core.speculation.policy import Policy, Tally


@dataclass
class _Record:
    """How a request's guesses have fared, and the last one."""

    tallies: defaultdict[int, Tally] = field(default_factory=lambda: defaultdict(Tally))
    kind: int = 0
    position: int = 0
    guess: Sequence[int] = ()


class Speculator:
    """Asks a drafter for as many drafts as the policy finds worth their time."""

    def __init__(
        self,
        drafter: Drafter,
        scheduler: Scheduler,
        policy: Policy,
        most: int,
        beside_steps: bool = False,
    ) -> None:
        """It drafts `beside_steps` if those in flight hold other requests, and do not delay it."""
        self.drafter = drafter
        self.policy = policy
        self.wants_drafts = False  # Then no step should start before those in flight have ended.
        self._scheduler = scheduler
        self._most = most
        self._beside_steps = beside_steps
        self._drafting_seconds = 0.0
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)

    def after_step(self, tokens: int, seconds: float, drew: Iterable[Request]) -> None:
        """Scores and drafts. `seconds` are since the last step ended, so overlap is left out."""
        scheduler, policy = self._scheduler, self.policy
        policy.note_step(tokens, max(0, seconds - self._drafting_seconds))
        self._drafting_seconds = 0
        offers: dict[Running, Offer] = {}
        for request in drew:
            self._score(request)
            running = scheduler.running.get(request)
            if not running:
                continue
            most = min(self._most, running.end - len(request.tokens))
            if most > 0 and (offer := self.drafter.offer(running, most)):
                offers[running] = offer
                self._note_guess(request, offer, offer.tokens)

        lengths = self._choose(offers) if offers else []
        self.wants_drafts = any(lengths) and not self._beside_steps
        if any(lengths) and (self._beside_steps or not scheduler.in_flight):
            pairs = zip(offers.items(), lengths, strict=True)
            chosen = {running: offer._replace(most=n) for (running, offer), n in pairs if n}
            started = time.monotonic()
            for running, drafts in self.drafter.draft(chosen).items():
                running.request.drafts = drafts
                self._note_guess(running.request, offers[running], offers[running].tokens or drafts)
            self._drafting_seconds = time.monotonic() - started
            policy.note_drafting(lengths, self._drafting_seconds)

    def _choose(self, offers: dict[Running, Offer]) -> list[int]:
        step, chances = self.policy.step, []
        for running, offer in offers.items():
            usual = self._tallies[offer.kind].chance(offer.prior, step)
            chances.append(self._records[running.request].tallies[offer.kind].chance(usual, step))
        scheduled = (None, *self._scheduler.rotation.holders)
        able = (
            each for each in self._scheduler.running.values() if each.request.adapter in scheduled
        )
        tokens = min(self.policy.step_tokens, sum(max(1, running.gap) for running in able))
        return self.policy.choose(tokens, chances, [offer.most for offer in offers.values()])

    def _note_guess(self, request: Request, offer: Offer, guess: Sequence[int]) -> None:
        record = self._records.setdefault(request, _Record())
        record.kind, record.position, record.guess = offer.kind, len(request.tokens), guess

    def _score(self, request: Request) -> None:
        record = self._records.get(request)
        if record and record.guess:
            real = request.tokens[record.position :][: len(record.guess)]
            right = agreeing(record.guess, real)
            for tallies in (record.tallies, self._tallies):
                tallies[record.kind].add(right, min(right + 1, len(real)), self.policy.step)
            record.guess = ()
