"""Keeps a device's step buffers equal to the host's, with one copy each way."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.sizes import round_up
from playhead.checkpoint.tensors import Array
from playhead.step import Draws, StepBuffers

_ALIGNMENT = 4  # Words. Triton compiles a kernel again for a pointer that is less aligned.


class Lists(Protocol):
    """Arrays that a backend derives from the step buffers, and sends with them."""

    @property
    def arrays(self) -> Mapping[str, Array]: ...

    def update(self) -> None: ...


class DeviceLink:
    """All buffers are views of one tensor: the small ones, then the draws, then the seats' tables.

    A step sends the small ones whole. The tables are large, and the head writes to one of them, so
    only the edits go: each word with its address. Masks and supplied embeddings, in the steps that
    have any, take a copy each.
    """

    def __init__(self, runtime: Runtime, buffers: StepBuffers, lists: Lists) -> None:
        self._runtime = runtime
        self._buffers = buffers
        self._lists = lists
        self._host = {**buffers.arrays, **lists.arrays}
        later = (*Draws._fields, *buffers.TABLES, *buffers.SPARSE)
        self._small = [*buffers.small, *lists.arrays]
        self._starts, end = {}, 0
        for name in (*self._small, *later):
            self._starts[name] = end
            end += round_up(self._host[name].nbytes // 4, _ALIGNMENT)
        self._words = runtime.zeros(end, torch.int32)
        self._draws = slice(self._starts[Draws._fields[0]], self._starts[buffers.TABLES[0]])
        self.tensors = {name: self._view(name, self._words, 0) for name in self._host}

    def send(self) -> None:
        with self._runtime.selected():
            self._send()

    def fetch(self) -> Callable[[], Draws]:
        drawn = self._words[self._draws]
        with self._runtime.selected():
            arrived = self._runtime.copy(drawn, self._runtime.staging(len(drawn)))
        wait = self._runtime.mark()

        def draws() -> Draws:
            wait()
            start = self._draws.start
            return Draws(*(self._view(name, arrived, start).numpy() for name in Draws._fields))

        return draws

    def _send(self) -> None:
        self._lists.update()
        for name, rows in self._buffers.sparse_rows().items():
            self._send_rows(name, rows.reshape(-1).view(np.int32))
        edits, small = self._buffers.take_edits(), self._draws.start
        count = sum(edit.end - edit.first for edit in edits)
        packet = self._runtime.staging(small + 3 * count)
        words = packet.numpy()
        for name in self._small:
            start, values = self._starts[name], self._host[name].reshape(-1).view(np.int32)
            words[start : start + len(values)] = values
        addresses, at = words[small : small + 2 * count].view(np.int64), 0
        for name, seat, first, end in edits:
            table, until = self._host[name], at + end - first
            row = self._starts[name] + seat * table.shape[1]
            addresses[at:until] = np.arange(row + first, row + end)
            words[small + 2 * count :][at:until] = table[seat, first:end].view(np.int32)
            at = until

        if not count:
            self._runtime.copy(packet, self._words[:small])
            return
        arrived = self._runtime.copy(packet, self._runtime.empty(len(packet), torch.int32))
        whole, where, what = arrived.split([small, 2 * count, count])
        self._words[:small].copy_(whole)
        self._words.index_put_((where.view(torch.int64),), what)

    def _send_rows(self, name: str, words: Array) -> None:
        packet = self._runtime.staging(len(words))
        packet.numpy()[:] = words
        self._runtime.copy(packet, self._words.narrow(0, self._starts[name], len(words)))

    def _view(self, name: str, words: Tensor, first_word: int) -> Tensor:
        like, start = self._host[name], self._starts[name] - first_word
        dtype = torch_dtype(like.dtype.name.removeprefix("u"))
        return words[start : start + like.nbytes // 4].view(dtype).view(like.shape)
