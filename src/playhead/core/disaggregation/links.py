"""Carries orders and parcels between servers, over the channels and the handshake of the ranks.

A connection is for one order. The decode server calls, and hangs up to cancel. Each piece goes as
an entry of the disk tier, with its name and its checksum.
"""

import errno
import logging
import socket
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from playhead.checkpoint.tensors import Array
from playhead.core.cache.transfer import Key, Piece
from playhead.core.disaggregation.order import SILENCE_SECONDS, Order, Parcel
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.core.tiers.entry_format import HEADER_BYTES, decode, header_of
from playhead.errors import EngineError, PlayheadError, SettingsError
from playhead.runtime.parallel.channel import Channel, Message
from playhead.runtime.parallel.handshake import (
    SECRET_VARIABLE,
    Gatekeeper,
    Place,
    Purpose,
    introduce,
)
from playhead.step import Supplied

log = logging.getLogger(__name__)

_PLACE = Place(Purpose.PREFIXES, 0)
_CONNECT_SECONDS = 5
_STALL_SECONDS = 60  # That a decode server may take over one piece, while blocks are held for it.
_POLL_SECONDS = 1
_NO_ROUTE = errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN


@dataclass(frozen=True)
class PrefillAddress:
    """A `PrefillPeer` that was named at launch."""

    host: str
    port: int
    secret: str = field(repr=False)

    @property
    def name(self) -> str:
        return f"the prefill server at {self.host}:{self.port}"

    def fit(self, host: str, port: int | None) -> int:
        return 2 * (host.strip("[]").lower() == self.host.lower()) + (port == self.port)

    def fetch(self, order: Order) -> Generator[Parcel, None, None]:
        with self._connect() as connection:
            if not introduce(connection, _PLACE, self.secret):
                raise PermissionError(
                    f"it has another {SECRET_VARIABLE}, or this is not the port of its "
                    "--disaggregation-bootstrap-port"
                )
            with closing(Channel(connection)) as channel:
                connection.settimeout(SILENCE_SECONDS)
                channel.send(*_pack(order))
                keys, left = iter(order.keys), len(order.keys)
                while left:
                    parcel = _receive_parcel(channel, keys)
                    left -= len(parcel.pieces)
                    yield parcel

    def _connect(self) -> socket.socket:
        try:
            return socket.create_connection((self.host, self.port), _CONNECT_SECONDS)
        except OSError as error:
            # A resolver or the kernel has given up, which can take seconds each time.
            if isinstance(error, socket.gaierror) or error.errno in _NO_ROUTE:
                raise TimeoutError(str(error)) from error
            raise


def open_port(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((host, port), family=family)
    except (OSError, UnicodeError) as error:
        raise SettingsError(
            f"--disaggregation-bootstrap-port: cannot listen on {host}:{port}: {error}"
        ) from error


class OrderListener:
    """Takes orders from the callers that prove to know the secret, each on a thread."""

    def __init__(self, listener: socket.socket, secret: str, role: PrefillRole) -> None:
        self._listener = listener
        self._role = role
        role.is_reachable = True
        self._gatekeeper = Gatekeeper(listener, [_PLACE], secret)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._accept, name="playhead-orders", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # That ends the thread's wait.
        self._thread.join()
        self._gatekeeper.close()
        self._listener.close()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                for _, channel in self._gatekeeper.proven(_POLL_SECONDS):
                    serve = partial(self._serve, channel)
                    threading.Thread(target=serve, name="playhead-export", daemon=True).start()
            except (OSError, RuntimeError) as error:  # It has no more files or threads for now.
                if not self._closed.wait(_POLL_SECONDS):
                    log.warning("cannot take an order from a decode server: %s", error)

    def _serve(self, channel: Channel) -> None:
        with suppress(OSError), closing(channel):  # The decode server has hung up, or has gone.
            channel.socket.settimeout(_STALL_SECONDS)
            message, arrays = channel.receive()
            try:
                self._role.check_identity(message.get("identity"))  # So that it speaks as we do.
                with closing(self._role.start(_unpack(message, arrays))) as export:
                    while parcel := export.take():
                        _send_parcel(channel, parcel)
            except PlayheadError as error:
                channel.send({"error": str(error)})


def _pack(order: Order) -> tuple[Message, list[Array]]:
    arrays: list[Array] = [np.array(order.tokens, np.int32)]
    supplied = []
    for each in order.supplied:
        supplied.append((each.start, each.digest, each.positions is not None))
        arrays += [each.rows] if each.positions is None else [each.rows, each.positions]
    keys = [(key.page, key.group, key.digest.hex()) for key in order.keys]
    return vars(order) | {"tokens": None, "supplied": supplied, "keys": keys}, arrays


def _unpack(message: Message, arrays: Sequence[Array]) -> Order:
    rest = iter(arrays[1:])
    supplied = [
        Supplied(start, digest, next(rest), next(rest) if has_positions else None)
        for start, digest, has_positions in message["supplied"]
    ]
    keys = [Key(page, group, bytes.fromhex(digest)) for page, group, digest in message["keys"]]
    uncut = [(start, end) for start, end in message["uncut"]]
    read = {"tokens": arrays[0].tolist(), "supplied": supplied, "keys": keys, "uncut": uncut}
    return Order(**message | read)


def _send_parcel(channel: Channel, parcel: Parcel) -> None:
    sizes = [HEADER_BYTES + piece.contents.nbytes for piece in parcel.pieces]
    channel.send({"sizes": sizes, "cached_tokens": parcel.cached_tokens})
    for piece in parcel.pieces:
        channel.send_array(np.frombuffer(header_of(piece), np.uint8))
        channel.send_array(piece.contents)


def _receive_parcel(channel: Channel, keys: Iterator[Key]) -> Parcel:
    try:
        message, _ = channel.receive()
        entries = [channel.receive_into(np.empty(n, np.uint8)) for n in message.get("sizes", ())]
    except ConnectionError as error:
        raise ConnectionError("it has gone") from error
    if "error" in message:
        raise EngineError(message["error"])
    pieces: list[Piece] = []
    for entry, key in zip(entries, keys, strict=False):
        if not (piece := decode(key, entry)):
            raise EngineError("a block has been damaged on its way")
        pieces.append(piece)
    return Parcel(pieces, message["cached_tokens"])
