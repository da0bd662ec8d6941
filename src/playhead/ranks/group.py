"""The collectives, through torch.distributed: gloo on CPUs, and NCCL on CUDA."""

import ctypes
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed

from playhead.backends.platforms import Platform

dist: Any = torch.distributed

# A rank that dies breaks its connections at once, so this is only for one that hangs.
_TIMEOUT = timedelta(minutes=10)
_LOOK_EVERY = timedelta(seconds=1)


def open_store(listener: socket.socket) -> Any:
    """On a socket of ours, since PyTorch's own would listen on every address."""
    host, port = listener.getsockname()[:2]
    own = listener.detach()
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=own, use_libuv=False
    )


def join_store(host: str, where: int | str) -> Any:
    """By its port, or on one machine by its file: a TCPStore asks DNS even about loopback."""
    if isinstance(where, str):
        return dist.FileStore(where)
    return dist.TCPStore(host, where, use_libuv=False)


class Group:
    """Not PyTorch's default one, so that a process may have several, or use that for other ends."""

    def __init__(self, platform: Platform, store: Any, rank: int, ranks: int, address: str) -> None:
        """`address` is this rank's own, as the others reach it."""
        self._ranks = ranks
        self._in_order = platform.name == "cpu"
        self._aborted = False
        self._group: Any
        if platform.name == "cpu":
            gloo = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=address)], _TIMEOUT
            self._group = gloo(store, rank, ranks, options)
        else:
            if address.startswith("127."):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._group = dist.ProcessGroupNCCL(store, rank, ranks, dist.ProcessGroupNCCL.Options())

    def exchange(self, gathers: bool, x: Any, out: Any) -> None:
        """Arrays or tensors, of the same rows on every rank."""
        x, out = torch.as_tensor(x), torch.as_tensor(out)
        if not (gathers or self._in_order):
            self._group.allreduce([out.copy_(x)]).wait()
            return
        parts = x.new_empty(self._ranks, *x.shape)
        work = self._group._allgather_base(parts.flatten(0, 1), x.contiguous())
        while self._in_order and not work.is_completed():  # gloo's own wait cannot be aborted.
            if self._aborted:
                raise ConnectionError("a rank has gone")
            with suppress(RuntimeError):
                work.wait(_LOOK_EVERY)
        work.wait()
        if gathers:
            out.unflatten(1, (self._ranks, -1)).copy_(parts.transpose(0, 1))
            return
        # A ring would add in an order that depends on where a row is, and so on the batch.
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part

    def abort(self) -> None:
        """Or a collective would wait for a host that has vanished."""
        self._aborted = True
        if self._in_order:  # It is never freed, since that would wait too.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._group))
        else:
            self._group.abort()
