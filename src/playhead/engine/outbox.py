"""Carries outputs from the step loop's thread to their readers."""

import contextlib
from asyncio import AbstractEventLoop
from collections import defaultdict

from playhead.frontend.job import Delivery, Mailbox

_Letters = list[tuple[Mailbox, Delivery]]


class Outbox:
    """Wakes each event loop once a step, not once a token: every wake hands the GIL over."""

    def __init__(self) -> None:
        self._letters: defaultdict[AbstractEventLoop | None, _Letters] = defaultdict(list)

    def add(self, mailbox: Mailbox, delivery: Delivery) -> None:
        self._letters[mailbox.loop].append((mailbox, delivery))

    def send(self) -> None:
        while self._letters:
            loop, letters = self._letters.popitem()
            if loop is None:
                _deliver(letters)
            else:
                with contextlib.suppress(RuntimeError):  # The loop has closed: nobody is reading.
                    loop.call_soon_threadsafe(_deliver, letters)


def _deliver(letters: _Letters) -> None:
    for mailbox, delivery in letters:
        mailbox.put(delivery)
