"""Keeps a device's step buffers equal to the host's, with one copy each way."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.checkpoint.tensors import Array
from playhead.step import ranges, round_up
from playhead.step_buffers import Draws, StepBuffers

_ALIGNMENT = 4  # Words. Triton compiles a kernel again for a pointer that is less aligned.


class Lists(Protocol):
    """Arrays that a backend derives from the step buffers, and sends with them.

    `update` must write them in place.
    """

    @property
    def arrays(self) -> Mapping[str, Array]: ...

    def update(self) -> None: ...


class DeviceLink:
    """A device's copy of the step buffers.

    All buffers are views of one tensor: the small ones, then the draws, then the seats' tables.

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
        small = [*buffers.small, *lists.arrays]
        self._starts, end = {}, 0
        for name in (*small, *later):
            self._starts[name] = end
            end += round_up(self._host[name].nbytes // 4, _ALIGNMENT)
        self._words = runtime.zeros(end, torch.int32)
        self.tensors = {name: self._view(name) for name in self._host}
        self._small_words = first_draw = self._starts[Draws._fields[0]]
        self._small = self._words[:first_draw]
        self._draws = self._words[first_draw : self._starts[buffers.TABLES[0]]]
        self._small_parts: list[Array] = []  # Joined, they are the host's copy of `_small`.
        for name in small:
            self._small_parts.append(words := self._host[name].reshape(-1).view(np.int32))
            if gap := -len(words) % _ALIGNMENT:
                self._small_parts.append(np.zeros(gap, np.int32))
        self._tables = {name: self._host[name].view(np.int32) for name in buffers.TABLES}

    def send(self) -> None:
        with self._runtime.selected():
            self._send()

    def send_masks(self) -> None:
        rows = self._buffers.row_masks
        with self._runtime.selected():
            self._send_rows("row_masks", rows)
            if used := rows.max():
                self._send_rows("masks", self._buffers.masks[:used].reshape(-1))

    def fetch(self) -> Callable[[], Draws]:
        size = len(self._draws)
        if not self._buffers.listed_count.any():
            size = self._starts["listed_logprobs"] - self._small_words
        with self._runtime.selected():
            arrived = self._runtime.staging(len(self._draws))
            self._runtime.copy(self._draws[:size], arrived[:size])
        wait = self._runtime.mark()

        def draws() -> Draws:
            wait()
            words, columns = arrived.numpy(), []
            for name in Draws._fields:
                like, offset = self._host[name], 4 * (self._starts[name] - self._small_words)
                columns.append(np.ndarray(like.shape, like.dtype, words, offset))
            return Draws(*columns)

        return draws

    def _send(self) -> None:
        self._lists.update()
        for name, rows in self._buffers.sparse_rows().items():
            self._send_rows(name, rows.reshape(-1).view(np.int32))
        edited = self._take_edits()
        small, count = self._small_words, len(edited[0]) // 2 if edited else 0
        packet = self._runtime.staging(small + 3 * count)
        np.concatenate(self._small_parts + edited, out=packet.numpy())
        if not count:
            self._runtime.copy(packet, self._small)
            return
        arrived = self._runtime.copy(packet, self._runtime.empty(len(packet), torch.int32))
        whole, where, what = arrived.split([small, 2 * count, count])
        self._small.copy_(whole)
        self._words.index_put_((where.view(torch.int64),), what)

    def _take_edits(self) -> list[Array]:
        """Returns the address of each edited word, as two words, and then the edits' values."""
        firsts, values = [], []
        for name, seat, first, end in self._buffers.take_edits():
            table = self._tables[name]
            firsts.append(self._starts[name] + seat * table.shape[1] + first)
            values.append(table[seat, first:end])
        if not values:
            return []
        addresses = ranges(np.array(firsts), np.array([len(each) for each in values]))
        return [addresses.view(np.int32), *values]

    def _send_rows(self, name: str, words: Array) -> None:
        packet = self._runtime.staging(len(words))
        packet.numpy()[:] = words
        self._runtime.copy(packet, self._words.narrow(0, self._starts[name], len(words)))

    def _view(self, name: str) -> Tensor:
        like, start = self._host[name], self._starts[name]
        dtype = torch_dtype(like.dtype.name.removeprefix("u"))
        return self._words[start : start + like.nbytes // 4].view(dtype).view(like.shape)
