"""Guesses that a request will go on as it did the last time that it wrote the same few tokens."""

from collections.abc import Mapping
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from playhead.core.scheduler.request import Request
from playhead.core.scheduler.running import Running
from playhead.core.speculation.drafter import Drafts, Offer

_CHARACTERS = 0x110000


class NgramDrafter:
    """The drafter that looks up a request's last n-gram among its own tokens."""

    def __init__(self, shortest: int, longest: int) -> None:
        doublings = (shortest << power for power in range(longest.bit_length()))
        self._lengths = [*(length for length in doublings if length < longest), longest]
        # A character for each token, because a string is searched at the speed of memory.
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def offer(self, running: Running, most: int) -> Offer | None:
        request, tokens = running.request, running.request.tokens
        text = self._texts.get(request, "")
        text += "".join(chr(token % _CHARACTERS) for token in tokens[len(text) :])
        self._texts[request] = text

        matched, end = 0, len(text) - 1
        for length in self._lengths:
            if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        if not matched:
            return None
        # A match near the end is a loop, which may go round more than once.
        guessed = [*islice(cycle(tokens[end : end + most]), most)]
        return Offer(most, matched, matched / (matched + 2), guessed)

    def draft(self, offers: Mapping[Running, Offer]) -> Drafts:
        return {running: [*offer.tokens[: offer.most]] for running, offer in offers.items()}
