"""Tensors that are stored inside another, and not as one run of its bytes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from playhead.checkpoint.tensors import StoredTensor, Tensor

_STRIP = 64  # Stored rows that are transposed at a time, so that they stay in the CPU's cache.


@dataclass(frozen=True)
class StridedTensor(StoredTensor):
    """Some rows of a stored tensor, or of a stored matrix's transpose. Reading it makes a copy."""

    whole: StoredTensor
    kept: range
    transposed: bool

    @classmethod
    def of(cls, whole: StoredTensor, kept: range, transposed: bool) -> Self:
        rows, *rest = whole.shape[::-1] if transposed else whole.shape
        size, shape = whole.size // rows * len(kept), (len(kept), *rest)
        place = whole.path, whole.stamp, whole.start, size
        return cls(*place, whole.dtype, shape, whole, kept, transposed)

    def read(self) -> Tensor:
        return self._gathered(self.whole.read())

    def copy(self) -> Tensor:
        return self._gathered(self.whole.copy())

    def rows(self, first: int, end: int) -> StoredTensor:
        return self.of(self.whole, self.kept[first:end], self.transposed)

    def _gathered(self, whole: Tensor) -> Tensor:
        kept = slice(self.kept.start, self.kept.stop, self.kept.step)
        if not self.transposed:
            return replace(whole, raw=whole.raw[kept].copy())
        raw = np.empty(self.shape, whole.raw.dtype)
        for first in range(0, len(whole.raw), _STRIP):
            raw[:, first : first + _STRIP] = whole.raw[first : first + _STRIP, kept].T
        return replace(whole, raw=raw)
