"""The collectives on CUDA. This is the only file that uses `torch.distributed`'s internals.

Its public functions need the process's one default group, and a process may hold several engines.
So the NCCL backend is built and called directly. `tests/runtime/parallel/test_on_gpus.py` fails if
PyTorch changes a method that this relies on.
"""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch.distributed
from torch import Tensor

from playhead.backends.device.runtime import Runtime
from playhead.runtime.parallel.channel import Channel
from playhead.settings import Settings

log = logging.getLogger(__name__)

dist: Any = torch.distributed

_ABORT_SECONDS = 10
_GATHERED_BYTES = 32 << 20  # Of the plan's reserve. A larger gather takes several turns.


class ChannelStore(dist.Store):  # type: ignore[misc]
    """Carries NCCL's unique id from rank 0 to the others, on connections that are authenticated.

    A `TCPStore` would let anyone read the id, which is all that it takes to join the group.
    """

    def __init__(self, rank: int, channels: Sequence[Channel]) -> None:
        super().__init__()
        self._leads = rank == 0
        self._channels = channels
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._values[key] = bytes(value)
        if self._leads:
            for channel in self._channels:
                channel.send({key: self._values[key].hex()})

    def get(self, key: str) -> bytes:
        while not self._leads and key not in self._values:
            message, _ = self._channels[0].receive()
            self._values |= {name: bytes.fromhex(text) for name, text in message.items()}
        return self._values[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)


class NcclGroup:
    """An NCCL group apart from PyTorch's default one, so that a process may have several."""

    def __init__(
        self, runtime: Runtime, rank: int, settings: Settings, channels: Sequence[Channel]
    ) -> None:
        if settings.nnodes == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # A status port that is open to all users.
        self._runtime = runtime
        self._rank, self._ranks = rank, settings.tp_size
        # NCCL's order of sums depends on where a row is in the batch. Two terms have no order.
        self._adds_in_order = settings.enable_deterministic_inference and self._ranks > 2
        self._summing = dist.AllreduceOptions()
        self._gathering = dist.distributed_c10d.AllgatherOptions()
        self._swapping = dist.distributed_c10d.AllToAllOptions()
        # On the step's own stream. Otherwise each one crosses to NCCL's stream and back.
        self._summing.asyncOp = self._gathering.asyncOp = self._swapping.asyncOp = False
        self._store = ChannelStore(rank, channels)  # PyTorch keeps only its C++ half alive.
        options = dist.ProcessGroupNCCL.Options()
        self._group = dist.ProcessGroupNCCL(self._store, rank, self._ranks, options)
        self._aborter = threading.Thread(target=self._abort, name="playhead-abort", daemon=True)
        # The first collective connects the ranks, and no abort ends its wait for one that has died.
        # So it goes before the loading and compiling, in which one might.
        with runtime.loading():
            self._gathered = runtime.empty(_GATHERED_BYTES, torch.uint8)
            self._group.allreduce([runtime.zeros(1, torch.float32)], self._summing)
            if (among := settings.dcp_size) > 1:  # Pairs of ranks connect at their first message.
                row = runtime.zeros(among, torch.float32).view(1, among)
                self._all_to_all(False, row, row, among)

    def exchange(self, gathers: bool, x: Tensor, out: Tensor, among: int = 0) -> None:
        if among:
            self._all_to_all(gathers, x, out, among)
            return
        if not (gathers or self._adds_in_order):
            self._group.allreduce([out.copy_(x)], self._summing)
            return
        room, width = self._gathered.view(x.dtype), x.shape[1]
        rows = len(room) // (self._ranks * width)
        for own, whole in zip(x.split(rows), out.split(rows), strict=True):
            parts = room[: self._ranks * len(own) * width].view(self._ranks, -1, width)
            self._group._allgather_base(parts.flatten(0, 1), own, self._gathering)
            if gathers:
                whole.unflatten(1, (self._ranks, -1)).copy_(parts.transpose(0, 1))
            else:
                torch.add(parts[0], parts[1], out=whole)
                for rank in range(2, self._ranks):
                    torch.add(whole, parts[rank], out=whole)

    def abort(self) -> None:
        """Starts an abort on a thread: NCCL stops its kernels, then waits for graphs and peers."""
        if self._aborter.ident is None:
            self._aborter.start()

    def close(self) -> None:
        """Aborts, since an orderly shutdown would wait for ranks that may have gone."""
        self._runtime.release_graphs()
        self.abort()
        self._aborter.join(_ABORT_SECONDS)
        if self._aborter.is_alive():
            log.warning("NCCL has not shut down in %d seconds; leaving it", _ABORT_SECONDS)

    def _all_to_all(self, gathers: bool, x: Tensor, out: Tensor, among: int) -> None:
        """Sends nothing to the ranks of other groups, so that no group needs a communicator."""
        sizes = [int(rank // among == self._rank // among) for rank in range(self._ranks)]
        rooms, width = self._gathered.view(x.dtype).view(2, -1), out.shape[1]
        rows = rooms.shape[1] // width
        for own, whole in zip(x.split(rows), out.split(rows), strict=True):
            room = rooms[:, : len(own) * width].view(2, among, len(own), -1)
            sent, received = room[0], room[1]
            sent.copy_(own if gathers else own.unflatten(1, (among, -1)).transpose(0, 1))
            self._group.alltoall_base(received, sent, sizes, sizes, self._swapping)
            whole.unflatten(1, (among, -1)).copy_(received.transpose(0, 1))

    def _abort(self) -> None:
        with self._runtime.selected():
            self._group.abort()
