"""Heartbeats, by which rank 0 finds a rank that is frozen, or stuck in a step."""

import selectors
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from playhead.runtime.parallel.channel import Channel
from playhead.runtime.parallel.links import Links

_TICK_SECONDS = 0.2
_LEAST_BEATS = 15  # Within the timeout. Each takes rank 0's GIL, so one a second is enough.
_LEAST_TIMEOUT_SECONDS = 3  # A busy machine may keep a thread waiting for a second or two.
# Of the timeout. The rest is for the server to end. It also puts a frozen rank's silence before the
# complaints of those that it holds up, which on a GPU cannot tell waiting from working.
_SILENT_SHARE = 0.75


class Loss(NamedTuple):
    """A rank that has gone."""

    rank: int
    cause: str | OSError  # Or how its connection broke.


class Heartbeat:
    """A follower's signs of life, from a thread of its own. The first is sent at once."""

    def __init__(self, life: Channel, links: Links, timeout: float) -> None:
        self._life = life
        self._awaited = [*links.collectives, *filter(None, [links.previous])]
        self._timeout = max(timeout, _LEAST_TIMEOUT_SECONDS)
        self._step: object | None = None
        life.send({})
        threading.Thread(target=self._beat, name="playhead-heartbeat", daemon=True).start()

    @contextmanager
    def timing_step(self) -> Iterator[None]:
        """Reports this rank if the work goes on too long without reaching another rank."""
        self._step = object()
        try:
            yield
        finally:
            self._step = None

    def _place(self) -> object | None:
        """Returns what changes with each step and each collective, or None if it is not working."""
        step = self._step
        if step is None or any(channel.is_waiting for channel in self._awaited):
            return None
        return step, sum(channel.arrivals for channel in self._awaited)

    def _beat(self) -> None:
        place, worked, interval = None, 0.0, min(1, self._timeout / _LEAST_BEATS)
        with suppress(OSError):  # Rank 0 has gone, which the other threads act on.
            while worked <= self._timeout:
                time.sleep(interval)
                self._life.send({})
                before, place = place, self._place()
                worked = worked + interval if place and place == before else 0.0
            cause = f"it has been stuck in a step for {self._timeout:g} s (--watchdog-timeout)"
            while True:  # Rank 0's selector does not see a message that its reader has buffered.
                self._life.send({"error": cause})
                time.sleep(interval)


def await_loss(
    lives: Sequence[Channel], timeout: float, is_closing: Callable[[], bool]
) -> Loss | None:
    """Listens to the ranks from 1 on, until one ends, reports an error or falls silent."""
    limit = _SILENT_SHARE * max(timeout, _LEAST_TIMEOUT_SECONDS)
    heard_at: dict[int, float] = {}  # A rank that is still warming up has sent nothing.
    clock = 0.0  # It all but stops while this process does, as when a whole container is paused.
    with selectors.DefaultSelector() as selector:
        for rank, channel in enumerate(lives, 1):
            selector.register(channel.socket, selectors.EVENT_READ, rank)
        last = time.monotonic()
        while not is_closing():
            readable = selector.select(_TICK_SECONDS)
            now = time.monotonic()
            clock, last = clock + min(now - last, 2 * _TICK_SECONDS), now
            for rank in (key.data for key, _ in readable):
                try:
                    message, _ = lives[rank - 1].receive()
                except OSError as error:
                    return Loss(rank, error)
                if "error" in message:
                    return Loss(rank, str(message["error"]))
                heard_at[rank] = clock
            for rank, heard in heard_at.items():
                if clock - heard > limit:
                    silence = f"it has been silent for {limit:g} s (--watchdog-timeout)"
                    return Loss(rank, f"{silence}, as when a process is stopped or frozen")
    return None
