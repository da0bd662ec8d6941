"""A stand-in for NCCL between two ranks. As a program, it is a follower on a stand-in GPU.

Like the real one, it finds its peer through the store at its first collective, which a capture
forbids. A collective whose peer has gone waits for an abort, and then ends with a wrong result. An
abort returns only when no device graph is left and the peer has gone.
"""

import os
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Listener
from pathlib import Path

import pytest
import torch

from playhead.backends.triton import recording
from playhead.runtime.parallel import follower, processes
from tests.support.devices import StandIn
from tests.support.engines import wait_until
from tests.support.interpreter import hasten_interpreter


class Nccl:
    Options = object

    def __init__(self, gpu, store, rank, ranks, options):
        self.aborting, self.aborted = threading.Event(), threading.Event()
        self._gpu = gpu
        self._store = torch.distributed.PrefixStore("nccl", store)  # So that C++ calls it.
        self._rank = rank
        self._peer = None

    def allreduce(self, tensors, options):
        [x] = tensors
        self._launch(x, options, lambda parts: x.copy_(sum(parts)))

    def _allgather_base(self, out, x, options):
        self._launch(x, options, lambda parts: out.copy_(torch.cat(parts)))

    def alltoall_base(self, out, x, output_sizes, input_sizes, options):
        assert out.is_contiguous()
        assert output_sizes == input_sizes == [1, 1]
        self._launch(x, options, lambda parts: out.copy_(torch.stack(parts)[:, self._rank]))

    def abort(self):
        self.aborting.set()
        wait_until(lambda: not self._gpu.live_graphs(), seconds=600)
        with suppress(EOFError, OSError):
            while self._peer:
                self._peer.recv()
        self.aborted.set()

    def _launch(self, x, options, finish):
        assert x.is_contiguous()
        assert not options.asyncOp, "it would run on NCCL's own stream, and must be waited for"
        if not self._peer:
            assert not self._gpu.is_capturing, "NCCL cannot connect during a capture"
            self._connect()
        self._gpu.launch(partial(self._swap, x, finish))

    def _connect(self):
        if self._rank:
            self._peer = Client(self._store.get("id").decode())
            return
        with Listener(family="AF_UNIX") as listener:
            self._store.set("id", listener.address)
            assert not self._store.check(["exception_dump"])  # As its monitor does.
            self._peer = listener.accept()

    def _swap(self, x, finish):
        try:
            if self._rank:
                parts = [self._peer.recv(), x.numpy()]
                self._peer.send(parts[1])
            else:
                self._peer.send(x.numpy())
                parts = [x.numpy(), self._peer.recv()]
        except (EOFError, OSError):
            self.aborting.wait()
            parts = [x.numpy()] * 2
        finish([torch.tensor(part) for part in parts])


def use_nccl(monkeypatch, gpu):
    """Takes the branches that a real GPU would, here and in the followers that are started."""
    kind = partial(Nccl, gpu)
    kind.Options = Nccl.Options
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", kind, raising=False)
    monkeypatch.setattr(recording, "INTERPRETED", False)
    monkeypatch.setattr(processes, "_FOLLOWER", "tests.support.nccl")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The group sets NCCL's variables.
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


if __name__ == "__main__":
    patch = pytest.MonkeyPatch()
    hasten_interpreter()
    patch.setattr("playhead.backends.triton.tiles.PROGRAMS", 16)
    use_nccl(patch, StandIn(patch, "cuda"))
    follower.main()
