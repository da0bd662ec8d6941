"""The collectives, all-reduce, all-gather and all-to-all, that join the ranks' partial results."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from playhead.backends.contract import Backend
from playhead.backends.device.backend import DeviceBackend
from playhead.checkpoint.tensors import Array, Floats
from playhead.runtime.parallel.channel import Channel, as_bytes
from playhead.settings import Settings


class Group(Protocol):
    """One rank's end of the collectives."""

    def exchange(self, gathers: bool, x: Any, out: Any, among: int = 0) -> None:
        """Sums the ranks' `x` into `out`, or joins their columns. All have the same rows.

        With `among`, it is an `AllToAll` in groups of so many ranks.
        """

    def abort(self) -> None:
        """Ends the collectives that are waiting for a rank. Returns at once, on any thread."""

    def close(self) -> None:
        """Frees the group, once no more steps will start and the other ranks have been told."""


def make_group(
    backend: Backend, rank: int, settings: Settings, channels: Sequence[Channel]
) -> Group:
    """Returns the group for a backend's platform.

    `rank` counts within a pipeline stage. Its rank 0 has a channel to each other rank, in their
    order, and the others have one to that.
    """
    if backend.platform.name == "cpu":
        return SocketGroup(rank, channels)
    from playhead.runtime.parallel.nccl import NcclGroup

    assert isinstance(backend, DeviceBackend)
    return NcclGroup(backend.runtime, rank, settings, channels)


class SocketGroup:
    """Collectives on CPUs: rank 0 receives every part, and sends back the whole.

    PyTorch's gloo would listen on a port of its own, and take whoever came first for a rank.
    """

    def __init__(self, rank: int, channels: Sequence[Channel]) -> None:
        self._leads = rank == 0
        self._channels = channels

    def exchange(self, gathers: bool, x: Any, out: Any, among: int = 0) -> None:
        """Takes NumPy's float32 arrays, or PyTorch's tensors of any type."""
        if among:
            self._all_to_all(gathers, as_bytes(x), as_bytes(out), among)
        elif isinstance(x, np.ndarray):
            self._exchange(gathers, x, out)
        else:
            whole = out.float()
            self._exchange(gathers, x.float().numpy(), whole.numpy())
            out.copy_(whole)

    def abort(self) -> None:
        for channel in self._channels:
            channel.interrupt()

    def close(self) -> None:
        """Does nothing: the group holds only the channels, which their owner closes."""

    def _exchange(self, gathers: bool, own: Floats, whole: Floats) -> None:
        if not self._leads:
            self._channels[0].send_array(own)
            self._channels[0].receive_into(whole)
            return
        if gathers:
            others = [channel.receive_into(np.empty_like(own)) for channel in self._channels]
            np.concatenate([own, *others], 1, out=whole)
        else:
            self._add_up(own, whole)
        for channel in self._channels:
            channel.send_array(whole)

    def _all_to_all(self, gathers: bool, own: Array, out: Array, among: int) -> None:
        if not self._leads:
            self._exchange(gathers, own, out)
            return
        given = [own, *(channel.receive_into(np.empty_like(own)) for channel in self._channels)]
        parts = [[x] * among if gathers else np.split(x, among, 1) for x in given]

        def parts_for(rank: int) -> list[Array]:
            return [each[rank % among] for each in parts[rank - rank % among :][:among]]

        for rank, channel in enumerate(self._channels, 1):
            channel.send_array(np.concatenate(parts_for(rank), 1))
        np.concatenate(parts_for(0), 1, out=out)

    def _add_up(self, own: Floats, total: Floats) -> None:
        """Adds in the ranks' order. A ring's order would depend on where a row is in the batch."""
        with np.errstate(all="ignore"):  # Rows of padding may hold anything.
            self._channels[0].receive_into(total)
            total += own
            for channel in self._channels[1:]:
                total += channel.receive_into(np.empty_like(own))
