"""Reads a safetensors file. Tensors are mapped one at a time, so none stays resident."""

import json
import math
import mmap
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import EllipsisType
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.errors import ModelError
from playhead.progress import printable

Array = NDArray[Any]
Floats = NDArray[np.float32]

FLOAT_DTYPES = ("bfloat16", "float16", "float32")

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "I8": "int8",
    "U8": "uint8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}
# NumPy lacks these, and importing ml_dtypes for them would add half a second to each start.
_HELD_AS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e8m0fnu": "uint8"}
_DTYPE_CODE = re.compile(r"[A-Z][A-Z0-9_]{1,15}")
_LONGEST_HEADER = 100_000_000  # The format's own limit.
_MOST_DIMENSIONS = 16


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in memory, with the name of its type."""

    dtype: str
    raw: Array  # For a type that NumPy lacks, its bits.

    def floats(self, rows: slice | list[int] | EllipsisType = ...) -> Floats:
        if self.dtype == "bfloat16":
            return np.asarray(self.raw[rows].astype(np.uint32) << 16).view(np.float32)
        return self.raw[rows].astype(np.float32)

    def bytes(self) -> NDArray[np.uint8]:
        return self.raw.reshape(-1).view(np.uint8)

    def is_finite(self) -> bool:
        if self.dtype == "bfloat16":  # The largest positive and negative numbers, by their bits.
            return bool(self.raw.view(np.int16).max() < 0x7F80 and self.raw.max() < 0xFF80)
        return bool(np.isfinite(self.raw).all())


class Stamp(NamedTuple):
    """Tells one version of a file from the next."""

    size: int
    modified: int


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's place in a safetensors file."""

    path: Path
    stamp: Stamp  # Of the file whose header described it.
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """Maps a read-only view of the file, which is unmapped when the tensor is dropped."""
        try:
            raw = np.frombuffer(self._map() if self.size else b"", _held_as(self.dtype))
        except OSError as error:
            raise ModelError(f"{printable(str(self.path))}: cannot be mapped: {error}") from error
        return Tensor(self.dtype, raw.reshape(self.shape))

    def copy(self) -> Tensor:
        """Reads a copy. A process that has a file mapped crashes if the file is overwritten."""
        raw = np.empty(self.size, np.uint8)
        with self.path.open("rb") as file:
            read_into(file.fileno(), raw.data, self.start)
            self._check_unchanged(file)
        return Tensor(self.dtype, raw.view(_held_as(self.dtype)).reshape(self.shape))

    def rows(self, first: int, end: int) -> "StoredTensor":
        count, row_bytes = min(end, self.shape[0]) - first, self.size // self.shape[0]
        start, shape = self.start + first * row_bytes, (count, *self.shape[1:])
        return replace(self, start=start, size=count * row_bytes, shape=shape)

    def _map(self) -> memoryview:
        skipped = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            self._check_unchanged(file)
            mapped = mmap.mmap(
                file.fileno(),
                skipped + self.size,
                flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
                prot=mmap.PROT_READ,
                offset=self.start - skipped,
            )
        return memoryview(mapped)[skipped:]

    def _check_unchanged(self, file: BinaryIO) -> None:
        if _stamp(file) != self.stamp:
            raise ModelError(
                f"{printable(str(self.path))} changed while it was read; load it again"
            )


def read_into(descriptor: int, buffer: memoryview, start: int) -> None:
    done = 0
    while done < len(buffer):
        if not (count := os.preadv(descriptor, [buffer[done:]], start + done)):
            raise OSError("the file ends early")
        done += count


def list_tensors(path: Path) -> Mapping[str, StoredTensor]:
    """Reads a file's header.

    The safetensors library would map the file, so that one overwritten meanwhile would end the
    process with SIGBUS. Nor does it tell the offsets.
    """
    try:
        with path.open("rb") as file:
            stamp = _stamp(file)
            length = int.from_bytes(file.read(8), "little")
            if length > min(_LONGEST_HEADER, stamp.size - 8):
                raise ValueError("it has no safetensors header")
            header = json.loads(file.read(length))
        if not isinstance(header, dict):
            raise ValueError("its header is not a JSON object")
        header.pop("__metadata__", None)
        tensors = {
            name: _stored_tensor(path, stamp, 8 + length, name, entry)
            for name, entry in header.items()
        }
        _check_coverage(tensors.values(), 8 + length, stamp.size)
    except (OSError, ValueError, RecursionError) as error:
        where = printable(str(path))
        raise ModelError(f"{where} is damaged or incomplete ({error}); fetch it again") from error
    return tensors


def _stored_tensor(path: Path, stamp: Stamp, data: int, name: str, entry: object) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(first), int(end)]} if (
            _DTYPE_CODE.fullmatch(code)
            and 0 <= first <= end
            and len(shape) <= _MOST_DIMENSIONS
            and all(type(size) is int and 0 <= size < 1 << 40 for size in shape)
        ):
            dtype = _DTYPES.get(code, code)
            if code not in _DTYPES or end - first == math.prod(shape) * _held_as(dtype).itemsize:
                return StoredTensor(path, stamp, data + first, end - first, dtype, tuple(shape))
    raise ValueError(f"the header's entry for {name!r:.200} is not valid")


def _check_coverage(tensors: Iterable[StoredTensor], start: int, end: int) -> None:
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.size)):
        if tensor.start != start:
            raise ValueError("its tensors overlap or leave gaps")
        start += tensor.size
    if start != end:
        raise ValueError(f"it has {end:,} bytes, and its header describes {start:,}")


def _stamp(file: BinaryIO) -> Stamp:
    status = os.fstat(file.fileno())
    return Stamp(status.st_size, status.st_mtime_ns)


def _held_as(dtype: str) -> np.dtype[Any]:
    return np.dtype(_HELD_AS.get(dtype, dtype))
