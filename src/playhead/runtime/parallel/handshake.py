"""The handshake by which a rank joins rank 0: each proves that it knows the secret, unsent.

1. The follower sends the place that it wants and a random challenge, signed.
2. Rank 0 adds a challenge of its own, and signs all that has been said.
3. The follower signs all that has been said, so that a recording of its hello is of no use.

Rank 0 sends nothing to a caller whose hello is not signed. In a pipeline, the other ranks that are
called take its part.
"""

import hmac
import logging
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from playhead.errors import SettingsError
from playhead.runtime.parallel.channel import Channel
from playhead.settings import Settings

log = logging.getLogger(__name__)

JOIN_SECONDS = 600

SECRET_VARIABLE = "PLAYHEAD_NODE_SECRET"
_SHORTEST_SECRET = 16  # Whoever sees a signature can try guesses against it at leisure.
_MOST_CALLERS = 128  # That have yet to prove themselves. One more pushes out the oldest.
_MOST_REFUSALS = 10  # A crowd of strangers may push a follower out, so it tries again.
_RETRY_SECONDS = 0.2

_PLACE = struct.Struct("<BH")
_CHALLENGE_BYTES = _SIGNATURE_BYTES = 32
_HELLO_BYTES = _PLACE.size + _CHALLENGE_BYTES + _SIGNATURE_BYTES


class Purpose(IntEnum):
    """What each of a follower's connections carries."""

    STEPS = 0
    ADAPTERS = 1
    COLLECTIVES = 2
    LIFE = 3  # A rank's heartbeats and last words. Rank 0 sends none, so TCP probes for its host.
    STAGES = 4  # The values that cross from one pipeline stage to the next.
    BLOCKS = 5  # The cache's blocks that have been read out, beside the steps.
    NODE = 6  # Nothing. By its end, the process that has started a node's ranks knows to end them.
    PREFIXES = 16  # Between two servers: a decode server's order, and the blocks that fill it.


# links.py makes the others.
TO_RANK_0 = Purpose.STEPS, Purpose.ADAPTERS, Purpose.LIFE, Purpose.BLOCKS


class Place(NamedTuple):
    """One of the connections that a rank expects: a purpose of its caller's."""

    purpose: int
    rank: int


def shared_secret(settings: Settings) -> str:
    """Returns the secret of this engine's ranks. On one machine it is new at each start."""
    if settings.nnodes == 1:
        return secrets.token_hex()
    return read_secret("--nnodes")


def has_secret() -> bool:
    return bool(os.environ.get(SECRET_VARIABLE))


def read_secret(flag: str) -> str:
    """Returns the secret that the user has given every node, since `flag` needs one."""
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise SettingsError(
            f"{flag} needs the same secret in {SECRET_VARIABLE} on every node, of at least "
            f"{_SHORTEST_SECRET} characters; 'openssl rand -hex 32' makes one"
        )
    return secret


def join(host: str, port: int, place: Place, secret: str) -> Channel:
    """Connects to rank 0 or another, which need not have started yet."""
    deadline, refusals = time.monotonic() + JOIN_SECONDS, 0
    while (seconds_left := deadline - time.monotonic()) > 0:
        with (
            suppress(OSError),
            socket.create_connection((host, port), seconds_left) as connection,
        ):
            if introduce(connection, place, secret):
                return Channel(connection.dup())
            refusals += 1
        if refusals == _MOST_REFUSALS:
            raise SettingsError(
                f"what listens at {host}:{port} and rank {place.rank} do not accept each other; "
                f"give every node the same {SECRET_VARIABLE}, --tp-size and --pp-size, and its own "
                "--node-rank"
            )
        time.sleep(_RETRY_SECONDS)
    raise SettingsError(f"rank {place.rank} cannot reach {host}:{port}")


def introduce(connection: socket.socket, place: Place, secret: str) -> bool:
    """Runs the follower's half of the handshake. Returns whether rank 0 has proved itself."""
    said = _PLACE.pack(*place) + secrets.token_bytes(_CHALLENGE_BYTES)
    said += _sign(secret, b"hello", said)
    with suppress(ConnectionError), connection.makefile("rb") as reader:
        connection.sendall(said)
        said += reader.read(_CHALLENGE_BYTES)
        if hmac.compare_digest(reader.read(_SIGNATURE_BYTES), _sign(secret, b"leader", said)):
            connection.sendall(_sign(secret, b"follower", said))
            return True
    return False


@dataclass
class _Caller:
    """A connection that has yet to finish the handshake, and what it has sent."""

    host: str
    heard: bytes = b""
    challenge: bytes = field(default_factory=lambda: secrets.token_bytes(_CHALLENGE_BYTES))


class Gatekeeper:
    """Runs rank 0's half of the handshake with all callers at once, so none delays another."""

    def __init__(self, listener: socket.socket, places: Iterable[Place], secret: str) -> None:
        self.missing = set(places)
        self._listener = listener
        self._secret = secret
        self._callers: dict[socket.socket, _Caller] = {}  # The oldest first.
        self._has_warned = False
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def admit(self, seconds: float) -> dict[Place, Channel]:
        """Waits up to `seconds` for a caller to speak, and returns those that have got a place."""
        admitted = {}
        for place, channel in self.proven(seconds):
            self.missing.remove(place)
            admitted[place] = channel
        return admitted

    def proven(self, seconds: float) -> Iterator[tuple[Place, Channel]]:
        """Does what `admit` does, but leaves each place open to further callers."""
        ready = {key.fileobj for key, _ in self._selector.select(seconds)}
        for connection in [each for each in self._callers if each in ready]:
            try:
                place = self._hear(connection)
            except OSError as error:
                self._refuse(connection, error)
                continue
            if place:
                channel = Channel(connection.dup())
                self._drop(connection)
                yield place, channel
        if self._listener in ready:
            self._accept()

    def close(self) -> None:
        for connection in list(self._callers):
            self._drop(connection)
        self._selector.close()

    def _accept(self) -> None:
        if len(self._callers) == _MOST_CALLERS:
            self._drop(next(iter(self._callers)))
        with suppress(BlockingIOError, ConnectionError):  # It has hung up already.
            connection, address = self._listener.accept()
            connection.setblocking(False)
            self._callers[connection] = _Caller(address[0])
            self._selector.register(connection, selectors.EVENT_READ)

    def _hear(self, connection: socket.socket) -> Place | None:
        """Reads what a caller has sent. Returns its place once its proof is complete."""
        caller = self._callers[connection]
        awaited = _HELLO_BYTES
        if len(caller.heard) >= _HELLO_BYTES:
            awaited += _SIGNATURE_BYTES
        received = connection.recv(awaited - len(caller.heard))
        if not received:
            raise ConnectionError("it has hung up")
        caller.heard += received
        if len(caller.heard) < awaited:
            return None

        hello = caller.heard[:_HELLO_BYTES]
        is_hello = awaited == _HELLO_BYTES
        if is_hello:
            expected = _sign(self._secret, b"hello", hello[:-_SIGNATURE_BYTES])
        else:
            expected = _sign(self._secret, b"follower", hello + caller.challenge)
        if not hmac.compare_digest(caller.heard[-_SIGNATURE_BYTES:], expected):
            raise PermissionError(f"it has not proved that it knows {SECRET_VARIABLE}")
        place = Place(*_PLACE.unpack_from(hello))
        if place not in self.missing:
            raise PermissionError(f"no rank {place.rank} is missing")
        if is_hello:
            signature = _sign(self._secret, b"leader", hello + caller.challenge)
            connection.sendall(caller.challenge + signature)
            return None
        return place

    def _refuse(self, connection: socket.socket, error: OSError) -> None:
        """Drops a caller. Only the first refusal is logged, so a stranger cannot fill the log."""
        if isinstance(error, PermissionError) and not self._has_warned:
            log.warning("refused a rank from %s: %s", self._callers[connection].host, error)
            self._has_warned = True
        self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        del self._callers[connection]
        self._selector.unregister(connection)
        connection.close()


def _sign(secret: str, role: bytes, said: bytes) -> bytes:
    """Returns an HMAC of a message. The role keeps one side's from passing for the other's."""
    return hmac.digest(os.fsencode(secret), role + said, "sha256")
