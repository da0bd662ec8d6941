"""Reads the header of one GGUF file: its metadata, and where each tensor is.

The `gguf` package's reader makes several arrays for each token, which takes seconds and hundreds
of megabytes, and it maps the file and trusts its counts. So the package gives only the types.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError
from playhead.progress import printable
from playhead.step import round_up

MAGIC = b"GGUF"

_NUMBERS = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?"}
_NUMBERS |= {10: "<u8", 11: "<i8", 12: "<f8"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_FIRST_READ = 1 << 20
# In a large file, a damaged count may still fit. Gemma's header has 16 MB and 1.3 million items.
_LONGEST_HEADER = 128 << 20
_MOST_ITEMS = 1 << 22
_MOST_ENTRIES = 1 << 16
_LONGEST_NAME = 1024


class BlockType(NamedTuple):
    """One of GGML's types, which stores `numbers` consecutive weights in `size` bytes."""

    name: str
    numbers: int
    size: int


@dataclass(frozen=True)
class Entry:
    """A tensor's place in a GGUF file, or that of some of its rows."""

    name: str
    file: str
    start: int
    type: BlockType
    shape: tuple[int, ...]  # As NumPy has it, which is the reverse of the file's order.

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.numbers * self.type.size

    def part(self, first: int, end: int) -> "Entry":
        """Returns a range of the first axis."""
        start = self.start + first * (self.size // self.shape[0])
        return replace(self, start=start, shape=(end - first, *self.shape[1:]))

    def member(self, index: int) -> "Entry":
        """Returns one tensor of a stack."""
        return replace(self.part(index, index + 1), shape=self.shape[1:])


@dataclass(frozen=True)
class Header:
    """A file's metadata and tensors."""

    metadata: dict[str, Any]
    entries: dict[str, Entry]


class _DamageError(Exception):
    """What is wrong with a file."""


def read_header(folder: Folder, file: str, source: str) -> Header:
    """Reads and checks a header. `source` is what errors call the file."""
    try:
        return _read(_Cursor(folder, file, source))
    except _DamageError as error:
        raise ModelError(f"{source} is damaged or incomplete ({error}); fetch it again") from None


class _Cursor:
    """A place in a file's first bytes, of which it fetches more as they are needed."""

    def __init__(self, folder: Folder, file: str, source: str) -> None:
        self.file = file
        self.source = source
        self.size = folder.size(file)
        self.place = 0
        self._folder = folder
        self._held = b""
        self._items_left = _MOST_ITEMS

    def take(self, count: int) -> bytes:
        end = self.place + count
        if end > len(self._held):
            self._fetch(end)
        taken, self.place = self._held[self.place : end], end
        return taken

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, most: int, bytes_each: int) -> int:
        count = self.integer(8)
        if count > most or count * bytes_each > self.size - self.place:
            raise _DamageError(f"there is no room for {count:,} {what}")
        return count

    def name(self) -> str:
        return self.take(self.count("bytes of a name", _LONGEST_NAME, 1)).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _ARRAY:
            kind = self.integer(4)
            count = self.count("items", self._items_left, 1)
            self._items_left -= count
            return self._items(kind, count)
        if kind in _NUMBERS and "f" in _NUMBERS[kind]:  # The shortest decimal, as a config has it.
            return float(str(self._numbers(kind, 1)[0]))
        return self._items(kind, 1)[0]

    def _items(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise _DamageError(f"its values have type {kind}")
        items: list[Any] = self._numbers(kind, count).tolist()
        return items

    def _numbers(self, kind: int, count: int) -> np.ndarray[Any, Any]:
        dtype = np.dtype(_NUMBERS[kind])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _strings(self, count: int) -> list[str]:
        # A vocabulary spends its time in this loop, so it makes no call of `take`.
        strings, held, end = [], self._held, self.place
        for _ in range(count):
            start = end + 8
            if start > len(held):
                held = self._fetch(start)
            end = start + _LENGTH.unpack_from(held, end)[0]
            if end > len(held):
                held = self._fetch(end)
            strings.append(held[start:end].decode(errors="replace"))
        self.place = end
        return strings

    def _fetch(self, end: int) -> bytes:
        limit, start = min(self.size, _LONGEST_HEADER), len(self._held)
        if end <= limit:
            wanted = min(limit, max(end, _FIRST_READ, 2 * start))
            self._held += self._folder.read_range(self.file, start, wanted - start)
        if end > len(self._held):
            is_cut = end > self.size or end <= limit
            raise _DamageError("it runs past the end of the file" if is_cut else "it is too long")
        return self._held


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except _DamageError as error:
        raise _DamageError(f"{what}: {error}") from None


def _read(cursor: _Cursor) -> Header:
    with _reading("its header"):
        if cursor.take(4) != MAGIC:
            raise _DamageError("it does not start as a GGUF file does")
        if (version := cursor.integer(4)) not in (2, 3):
            raise ModelError(
                f"{cursor.source}: GGUF version {version} is not supported; it must be 2 or 3, "
                "and little-endian"
            )
        tensors = cursor.count("tensors", _MOST_ENTRIES, 24)
        keys = cursor.count("keys", _MOST_ENTRIES, 13)
    metadata: dict[str, Any] = {}
    for _ in range(keys):
        with _reading(_following("key", metadata)):
            key = cursor.name()
        with _reading(f"key {key!r:.200}"):
            if key in metadata:
                raise _DamageError("it is there twice")
            metadata[key] = cursor.value(cursor.integer(4))
    entries: dict[str, Entry] = {}
    for _ in range(tensors):
        with _reading(_following("tensor", entries)):
            name = cursor.name()
        with _reading(f"tensor {name!r:.200}"):
            if name in entries:
                raise _DamageError("it is there twice")
            entries[name] = _read_entry(cursor, name)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _DamageError("key 'general.alignment': it is not a power of two")
    data = round_up(cursor.place, alignment)
    entries = {name: replace(entry, start=data + entry.start) for name, entry in entries.items()}
    _check_coverage(list(entries.values()), data, cursor.size, alignment)
    return Header(metadata, entries)


def _following(what: str, earlier: dict[str, Any]) -> str:
    return f"the {what} after {next(reversed(earlier))!r:.200}" if earlier else f"the first {what}"


def _read_entry(cursor: _Cursor, name: str) -> Entry:
    if not 0 < (axes := cursor.integer(4)) <= 4:
        raise _DamageError(f"it has {axes:,} axes")
    shape = tuple(reversed([cursor.integer(8) for _ in range(axes)]))
    code, offset = cursor.integer(4), cursor.integer(8)
    if (kind := _block_types().get(code)) is None:
        raise ModelError(
            f"{cursor.source}: tensor {name!r:.200} has type {code}, which is not known; the file "
            "is damaged, or from a newer release or a fork of llama.cpp"
        )
    if not all(shape) or shape[-1] % kind.numbers:
        raise _DamageError(f"{kind.name} cannot have the shape {shape}")
    return Entry(name, cursor.file, offset, kind, shape)


def _check_coverage(entries: list[Entry], start: int, size: int, alignment: int) -> None:
    """Checks that the tensors fill the file, which a damaged shape, type or offset would not."""
    last = "the header"
    for entry in entries:
        tensor = f"tensor {entry.name!r:.200}"
        if entry.start != start:
            raise _DamageError(f"{tensor} does not start where {last} ends")
        if (end := start + entry.size) > size:
            raise _DamageError(f"{tensor} ends at byte {end:,}, and the file at {size:,}")
        start, last = round_up(end, alignment), tensor
    if size > start:
        raise _DamageError(f"{size - start:,} bytes follow {printable(last)}")


@cache
def _block_types() -> dict[int, BlockType]:
    import gguf  # Only GGUF files pay for the import.

    sizes = gguf.GGML_QUANT_SIZES
    return {kind.value: BlockType(kind.name, *sizes[kind]) for kind in sizes}
