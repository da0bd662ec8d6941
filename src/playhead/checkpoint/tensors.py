"""Safetensors files, whole or sharded. Tensors are mapped one at a time, so none stays resident."""

import fnmatch
import json
import mmap
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError

Array = NDArray[Any]
Floats = NDArray[np.float32]

FLOAT_DTYPES = ("bfloat16", "float16", "float32")

_DTYPES = {
    "BF16": "bfloat16",
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
}
# NumPy lacks these, and importing ml_dtypes for them would add half a second to each start.
_HELD_AS = {"bfloat16": "uint16", "float8_e4m3fn": "uint8"}


@dataclass(frozen=True, eq=False)
class Tensor:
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


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    start: int
    size: int
    dtype: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """A read-only view of the file, which is unmapped when the tensor is dropped."""
        raw = np.frombuffer(self._map() if self.size else b"", _HELD_AS.get(self.dtype, self.dtype))
        return Tensor(self.dtype, raw.reshape(self.shape))

    def copy(self) -> Tensor:
        """For a file that may be overwritten, which would crash a process that had it mapped."""
        raw = np.empty(self.size, np.uint8)
        with self.path.open("rb") as file:
            read_into(file.fileno(), raw.data, self.start)
        return Tensor(
            self.dtype, raw.view(_HELD_AS.get(self.dtype, self.dtype)).reshape(self.shape)
        )

    def _map(self) -> memoryview:
        skipped = self.start % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            mapped = mmap.mmap(
                file.fileno(),
                skipped + self.size,
                flags=mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0),
                prot=mmap.PROT_READ,
                offset=self.start - skipped,
            )
        return memoryview(mapped)[skipped:]


def read_into(descriptor: int, buffer: memoryview, start: int) -> None:
    done = 0
    while done < len(buffer):
        if not (count := os.preadv(descriptor, [buffer[done:]], start + done)):
            raise OSError("the file ends early")
        done += count


def list_model_tensors(folder: Folder) -> Mapping[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _weight_files(folder):
        for name, tensor in list_tensors(path).items():
            if name in tensors:
                raise ModelError(f"{folder.name}: tensor {name!r} is stored in two files")
            tensors[name] = tensor
    return tensors


def list_tensors(path: Path) -> Mapping[str, StoredTensor]:
    try:
        # The library checks the header against the file, but does not tell the offsets.
        with safe_open(path, "numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise ModelError(f"{path} is damaged or incomplete ({error}); fetch it again") from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            start=8 + length + entry["data_offsets"][0],
            size=entry["data_offsets"][1] - entry["data_offsets"][0],
            dtype=_DTYPES.get(entry["dtype"], entry["dtype"]),
            shape=tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }


def _weight_files(folder: Folder) -> Iterator[Path]:
    index = "model.safetensors.index.json"
    if whole := folder.find("model.safetensors"):
        yield whole
    elif folder.find(index):
        files = folder.read_json(index).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
            raise ModelError(f"{folder.name}: {index} has no valid weight_map")
        yield from map(folder.require, sorted(set(files.values())))
    elif len(named := fnmatch.filter(folder.names(), "gptq_model-*.safetensors")) == 1:
        yield folder.require(named[0])  # As AutoGPTQ names it.
    else:
        raise ModelError(
            f"{folder.name}: model.safetensors is missing. Only safetensors weights are read; "
            "Transformers converts others with from_pretrained() and then save_pretrained()"
        )
