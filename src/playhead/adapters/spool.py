"""Keeps adapters on disk as they were loaded, whatever becomes of their folders afterwards."""

import os
import pickle
import tempfile
import threading
import weakref
from collections import deque
from itertools import accumulate
from typing import IO, Generic, TypeVar

import numpy as np

from playhead.checkpoint.tensors import read_into
from playhead.errors import EngineError

_ALIGNMENT = 64

Adapter = TypeVar("Adapter")  # Its patches, or its part in a vision tower.
Extent = tuple[int, int]  # Start and end.


class Spool:
    """A temporary file for evicted adapters. It has no name, so no crash leaves it behind."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self._free: list[Extent] = []
        self._returned: deque[Extent] = deque()  # By finalisers, which may not take a lock.
        self.size = 0

    def store(self, adapter: Adapter) -> "Spooled[Adapter]":
        """Writes an adapter to the file. Its space is reused once the result is dropped."""
        buffers: list[pickle.PickleBuffer] = []
        # Only the arrays go to disk: what is unpickled never leaves this process's memory.
        outline = pickle.dumps(adapter, protocol=5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        *starts, size = accumulate((len(v) + -len(v) % _ALIGNMENT for v in views), initial=0)
        try:
            file, start = self._reserve(size)
            pieces = [(at, at + len(view)) for at, view in zip(starts, views, strict=True)]
            spooled = Spooled[Adapter](file, start, outline, pieces)
            weakref.finalize(spooled, self._returned.append, (start, start + size))
            for view, at in zip(views, starts, strict=True):
                done = 0
                while done < len(view):
                    done += os.pwrite(file.fileno(), view[done:], start + at + done)
        except OSError as error:
            raise EngineError(f"cannot keep the adapter on disk: {error}; set TMPDIR") from error
        return spooled

    def _reserve(self, size: int) -> tuple[IO[bytes], int]:
        with self._lock:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._returned:
                self._free.append(self._returned.pop())
            self._free = _joined(self._free)
            for i, (start, end) in enumerate(self._free):
                if end - start >= size or end == self.size:
                    self._free[i] = (min(start + size, end), end)
                    break
            else:
                start = self.size
            self.size = max(self.size, start + size)
            return self._file, start


class Spooled(Generic[Adapter]):
    """One adapter's place in the spool."""

    def __init__(self, file: IO[bytes], start: int, outline: bytes, pieces: list[Extent]) -> None:
        self._file = file
        self._start = start
        self._outline = outline
        self._pieces = pieces

    def read(self) -> Adapter:
        arrays = [np.empty(end - start, np.uint8) for start, end in self._pieces]
        for array, (start, _) in zip(arrays, self._pieces, strict=True):
            read_into(self._file.fileno(), array.data, self._start + start)
        adapter: Adapter = pickle.loads(self._outline, buffers=arrays)
        return adapter


def _joined(extents: list[Extent]) -> list[Extent]:
    joined: list[Extent] = []
    for start, end in sorted(extents):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        if start < end:
            joined.append((start, end))
    return joined
