"""Connects ranks to each other: those of a stage to its first, and each to its next stage's.

Rank 0 is in the last stage, so a rank always calls a lower one.
"""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import NamedTuple

from playhead.errors import SettingsError
from playhead.runtime.parallel.channel import Channel
from playhead.runtime.parallel.handshake import JOIN_SECONDS, Gatekeeper, Place, Purpose
from playhead.settings import Settings

_POLL_SECONDS = 0.2


class Links(NamedTuple):
    """A rank's connections for activations."""

    collectives: Sequence[Channel]  # As `make_group` takes them.
    previous: Channel | None  # To the stage before its own.
    following: Channel | None


def stage_of(rank: int, settings: Settings) -> int:
    return settings.pp_size - 1 - rank // settings.tp_size


def callers(rank: int, settings: Settings) -> list[Place]:
    """Returns the connections for activations that a rank accepts."""
    ranks = range(rank + 1, min(settings.ranks, rank + settings.tp_size + 1))
    calls = ((other, *call) for other in ranks for call in _calls(other, settings).items())
    return [Place(purpose, other) for other, purpose, target in calls if target == rank]


def make_links(
    rank: int,
    settings: Settings,
    admitted: dict[Place, Channel],
    call: Callable[[int, Place], Channel] | None = None,
) -> Links:
    """Takes those that the rank has `admitted`, and has it `call` the others. Rank 0 calls none."""
    called = {}
    for purpose, target in _calls(rank, settings).items():
        assert call
        called[purpose] = call(target, Place(purpose, rank))
    group = [admitted[p] for p in callers(rank, settings) if p.purpose == Purpose.COLLECTIVES]
    return Links(
        [called[Purpose.COLLECTIVES]] if Purpose.COLLECTIVES in called else group,
        admitted.get(Place(Purpose.STAGES, rank + settings.tp_size)),
        called.get(Purpose.STAGES),
    )


def admit_all(
    gatekeeper: Gatekeeper,
    into: dict[Place, Channel],
    failed: Callable[[], int | None] = lambda: None,
) -> None:
    """Waits until no place is missing, or a rank has `failed`."""
    deadline = time.monotonic() + JOIN_SECONDS
    with closing(gatekeeper):
        while gatekeeper.missing:
            if (rank := failed()) or time.monotonic() > deadline:
                late = min(place.rank for place in gatekeeper.missing)
                raise SettingsError(f"rank {rank or late} has not started")
            into |= gatekeeper.admit(_POLL_SECONDS)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise SettingsError(f"--dist-init-addr: cannot listen on {host}:{port}: {error}") from error


def _calls(rank: int, settings: Settings) -> dict[Purpose, int]:
    """Returns the rank that this one calls for each purpose."""
    calls = {}
    if index := rank % settings.tp_size:
        calls[Purpose.COLLECTIVES] = rank - index
    if rank >= settings.tp_size:
        calls[Purpose.STAGES] = rank - settings.tp_size
    return calls
