"""The collectives that join the ranks' partial results."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from playhead.backends.contract import Backend
from playhead.backends.device.backend import DeviceBackend
from playhead.checkpoint.tensors import Floats
from playhead.ranks.channel import Channel

# A rank that dies breaks its connections at once, so this is only for one that hangs.
_TIMEOUT_SECONDS = 600


class Group(Protocol):
    def exchange(self, gathers: bool, x: Any, out: Any) -> None:
        """Sums the ranks' `x` into `out`, or joins their columns. All have the same rows."""

    def abort(self) -> None:
        """Ends the collectives that are waiting for a rank. It returns at once, on any thread."""

    def close(self) -> None:
        """Frees the group, once no more steps will start."""


def make_group(backend: Backend, rank: int, ranks: int, channels: Sequence[Channel]) -> Group:
    """Rank 0 has a channel to each other rank, in their order, and the others have one to it."""
    if backend.platform.name == "cpu":
        return SocketGroup(rank, channels)
    from playhead.ranks.nccl import NcclGroup

    assert isinstance(backend, DeviceBackend)
    return NcclGroup(backend.runtime, rank, ranks, channels)


class SocketGroup:
    """Collectives on CPUs: rank 0 receives every part, and sends back the whole.

    PyTorch's gloo would listen on a port of its own, and take whoever came first for a rank.
    """

    def __init__(self, rank: int, channels: Sequence[Channel]) -> None:
        self._leads = rank == 0
        self._channels = channels
        for channel in channels:
            channel.socket.settimeout(_TIMEOUT_SECONDS)

    def exchange(self, gathers: bool, x: Any, out: Any) -> None:
        """Takes NumPy's float32 arrays, or PyTorch's tensors of any type."""
        is_array = isinstance(x, np.ndarray)
        own = x if is_array else x.float().numpy()
        if self._leads:
            whole = self._join(gathers, own)
        else:
            self._channels[0].send_array(own)
            whole = self._channels[0].receive_array("float32", out.shape)
        out[:] = whole if is_array else out.new_tensor(whole)

    def abort(self) -> None:
        for channel in self._channels:
            channel.interrupt()

    def close(self) -> None:
        """It holds only the channels, which their owner closes."""

    def _join(self, gathers: bool, own: Floats) -> Floats:
        parts = [own, *(channel.receive_array("float32", own.shape) for channel in self._channels)]
        # Sums go in the ranks' order. A ring's would depend on where a row is in the batch.
        with np.errstate(all="ignore"):  # Rows of padding may hold anything.
            whole: Floats = np.concatenate(parts, 1) if gathers else reduce(np.add, parts)
        for channel in self._channels:
            channel.send_array(whole)
        return whole
