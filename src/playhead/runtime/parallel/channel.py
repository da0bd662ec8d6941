"""Messages between ranks: JSON and plain arrays, so that nothing which is received can run code."""

import json
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from playhead.checkpoint.tensors import Array

Message = dict[str, Any]

_LENGTH = struct.Struct("<I")
# A host that has gone without a word is noticed after about this many seconds, times four.
_PROBE_SECONDS = 3


def as_bytes(rows: Any) -> Array:
    """Returns the memory of an array, or of a tensor on the host. NumPy has no bfloat16."""
    if isinstance(rows, np.ndarray):
        return rows.view(np.uint8)
    import torch

    held: Array = rows.view(torch.uint8).numpy()
    return held


class Channel:
    """A connection whose other end has proved that it is a rank."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_waiting = False  # For the other end, to take numbers or to give them.
        self.arrivals = 0  # The arrays that it has received.
        connection.setblocking(True)
        self._reader = connection.makefile("rb")
        self._sending = threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _PROBE_SECONDS)

    def send(self, message: Mapping[str, Any], arrays: Sequence[Array] = ()) -> None:
        header = json.dumps([message, [(each.dtype.str, each.shape) for each in arrays]]).encode()
        data = b"".join([_LENGTH.pack(len(header)), header, *(each.tobytes() for each in arrays)])
        with self._sending:
            self.socket.sendall(data)

    def receive(self) -> tuple[Message, list[Array]]:
        [length] = _LENGTH.unpack(self._read(_LENGTH.size))
        message, forms = json.loads(self._read(length))
        return message, [self.receive_into(np.empty(shape, dtype)) for dtype, shape in forms]

    def send_array(self, array: Array) -> None:
        """Sends the numbers alone, to a rank that knows their type and shape."""
        with self._sending:
            self.is_waiting = True
            self.socket.sendall(np.ascontiguousarray(array).data)
            self.is_waiting = False

    def send_some(self, array: Array) -> Array:
        """Sends what of a contiguous array the socket takes at once. Returns the other bytes."""
        data, sent = array.reshape(-1).view(np.uint8), 0
        with self._sending, suppress(BlockingIOError):
            sent = self.socket.send(data.data, socket.MSG_DONTWAIT)
        return data[sent:]

    def receive_into(self, array: Array) -> Array:
        """Fills a contiguous array, and returns it."""
        self.is_waiting = True
        received = self._reader.readinto(array.data)
        self.is_waiting = False
        self.arrivals += 1
        if received < array.nbytes:
            raise ConnectionError("the other rank has gone")
        return array

    def interrupt(self) -> None:
        """Makes a thread that is sending or receiving raise `ConnectionError`."""
        with suppress(OSError):  # The other end has done so already.
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()

    def _read(self, size: int) -> bytes:
        return self.receive_into(np.empty(size, np.uint8)).tobytes()
