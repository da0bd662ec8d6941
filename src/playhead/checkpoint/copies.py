"""Stored tensors for a server that is running, whose files a trainer may overwrite at any time."""

from dataclasses import dataclass, replace

import numpy as np

from playhead.checkpoint.gguf.header import Entry
from playhead.checkpoint.gguf.tensors import GgufTensor
from playhead.checkpoint.tensors import StoredTensor, Tensor
from playhead.checkpoint.views import StridedTensor
from playhead.errors import ModelError

_NUMBERS_AT_A_TIME = 1 << 16  # That are rounded, so that the steps between stay in the CPU's cache.


class _UnmappedTensor(StoredTensor):
    """A tensor that is read and never mapped, so that a file which is cut short cannot crash."""

    def read(self) -> Tensor:
        return self.copy()


class _UnmappedGgufTensor(GgufTensor):
    """The same, for the blocks of a GGUF file."""

    def _bytes(self, piece: Entry) -> StoredTensor:
        return unmapped(super()._bytes(piece))


@dataclass(frozen=True)
class _LoadedTensor(StoredTensor):
    """A tensor that has been read already."""

    contents: Tensor

    def copy(self) -> Tensor:
        return self.contents


def unmapped(stored: StoredTensor) -> StoredTensor:
    """Returns a tensor in a form that reads copies."""
    if isinstance(stored, StridedTensor):
        return replace(stored, whole=unmapped(stored.whole))
    if isinstance(stored, GgufTensor):
        return _UnmappedGgufTensor(**vars(stored))
    return _UnmappedTensor(**vars(stored)) if type(stored) is StoredTensor else stored


def loaded(stored: StoredTensor, contents: Tensor) -> StoredTensor:
    """Returns a tensor whose `copy` no longer needs its file."""
    place = stored.path, stored.stamp, stored.start, stored.size
    return _LoadedTensor(*place, stored.dtype, stored.shape, contents)


def check_finite(source: str, name: str, tensor: Tensor) -> Tensor:
    if tensor.raw.size and not tensor.is_finite():
        raise ModelError(
            f"{source}: tensor {name!r} holds NaN or infinity; did the training diverge?"
        )
    return tensor


def converted(tensor: Tensor, dtype: str) -> Tensor:
    """Rounds floats to the nearest of another type, ties to even, as PyTorch does."""
    if tensor.dtype == dtype:
        return tensor
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return Tensor(dtype, tensor.floats().astype(dtype))
    flat, rounded = replace(tensor, raw=tensor.raw.ravel()), np.empty(tensor.raw.size, np.uint16)
    for first in range(0, len(rounded), _NUMBERS_AT_A_TIME):
        some = slice(first, first + _NUMBERS_AT_A_TIME)
        bits = flat.floats(some).view(np.uint32)
        rounded[some] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return Tensor(dtype, rounded.reshape(tensor.raw.shape))
