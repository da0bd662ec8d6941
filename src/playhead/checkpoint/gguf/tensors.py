"""A tensor of the original checkpoint, read from the one or two that GGUF has for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.gguf import blocks
from playhead.checkpoint.gguf.header import BlockType, Entry
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Array, Floats, Stamp, StoredTensor, Tensor
from playhead.errors import ModelError

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
WIDE = "float16"  # The type of a quantised matrix that the kernels cannot take as it is.

_NUMBERS_AT_A_TIME = 1 << 22


class Order(NamedTuple):
    """Where the file has each of the original's rows, or on axis 1 its columns."""

    axis: int
    indices: NDArray[np.intp]


@dataclass(frozen=True)
class Recipe:
    """How an original tensor is made: join the pieces, `restore` their numbers, then reorder."""

    pieces: tuple[Entry, ...]
    shape: tuple[int, ...]
    order: Order | None = None
    restore: Callable[..., Array] | None = None  # Takes each piece. Without it, rows are joined.

    @property
    def dtype(self) -> str:
        """The type of its floats."""
        dtypes = {FLOAT_TYPES.get(piece.type.name, WIDE) for piece in self.pieces}
        return dtypes.pop() if len(dtypes) == 1 and len(self.shape) == 2 else "float32"

    @property
    def packed_type(self) -> BlockType | None:
        """The type of its blocks, if kernels can take them."""
        kind, *others = {piece.type for piece in self.pieces}
        fits = len(self.shape) == 2 and not others and not self.restore
        return kind if fits and kind.name in blocks.PACKED else None


class StoredFile(NamedTuple):
    """One of a model's files. `source` is what errors call it."""

    source: str
    path: Path
    stamp: Stamp


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """A tensor that is not stored as it is read. Its place is that of its first piece."""

    recipe: Recipe
    files: Mapping[str, StoredFile]

    def read(self) -> Tensor:
        """Returns its floats."""
        recipe = self.recipe
        with np.errstate(all="ignore"):
            arrays = [self._numbers(piece) for piece in recipe.pieces]
            whole = recipe.restore(*arrays) if recipe.restore else _joined(arrays)
        whole = whole.reshape(self.shape)
        if recipe.order:
            whole = whole.take(recipe.order.indices, recipe.order.axis)
        tensor = Tensor(self.dtype, whole)
        if not tensor.is_finite():
            self._refuse("values that it cannot have")
        return tensor

    def copy(self) -> Tensor:
        return self.read()

    def rows(self, first: int, end: int) -> StoredTensor:
        [whole] = self.recipe.pieces
        assert self.recipe == Recipe((whole,), whole.shape), "it must be stored in its own order"
        part = whole.part(first, min(end, self.shape[0]))
        return stored_tensor(Recipe((part,), part.shape), self.files)

    def quantised(self, outline: bool = False) -> Quantised | None:
        """Describes its blocks, if kernels can take them. An `outline` reads none of them."""
        if not (kind := self.recipe.packed_type):
            return None

        def read() -> blocks.Blocks:
            rows = _joined([self._bytes(piece).read().raw for piece in self.recipe.pieces])
            return rows.reshape(self.shape[0], -1, kind.size)

        matrix = blocks.describe(kind, self.shape, None if outline else read)
        if not (outline or blocks.has_finite_scales(matrix)):
            self._refuse("scales that are not finite")
        order = self.recipe.order
        return matrix.take(order.indices.tolist(), order.axis) if order else matrix

    def _bytes(self, piece: Entry) -> StoredTensor:
        _, path, stamp = self.files[piece.file]
        return StoredTensor(path, stamp, piece.start, piece.size, "uint8", (piece.size,))

    def _numbers(self, piece: Entry) -> Array:
        stored = self._bytes(piece).copy().raw
        if FLOAT_TYPES.get(piece.type.name) == self.dtype:
            held = np.uint16 if self.dtype == "bfloat16" else np.dtype(self.dtype)
            return stored.view(held).reshape(piece.shape)
        source = stored.reshape(-1, piece.type.size)
        numbers = np.empty((len(source), piece.type.numbers), self.dtype)
        step = _NUMBERS_AT_A_TIME // piece.type.numbers
        for first in range(0, len(source), step):
            numbers[first : first + step] = dequantise(source[first : first + step], piece.type)
        return numbers.reshape(piece.shape)

    def _refuse(self, what: str) -> NoReturn:
        names = " or ".join(repr(piece.name) for piece in self.recipe.pieces)
        source = self.files[self.recipe.pieces[0].file].source
        raise ModelError(f"{source} is damaged (tensor {names} has {what}); fetch it again")


def stored_tensor(recipe: Recipe, files: Mapping[str, StoredFile]) -> StoredTensor:
    first, dtype = recipe.pieces[0], recipe.dtype
    _, path, stamp = files[first.file]
    is_changed = recipe.order or recipe.restore or len(recipe.pieces) > 1
    if FLOAT_TYPES.get(first.type.name) == dtype and not is_changed:
        return StoredTensor(path, stamp, first.start, first.size, dtype, recipe.shape)
    return GgufTensor(path, stamp, first.start, first.size, dtype, recipe.shape, recipe, files)


def dequantise(stored: NDArray[np.uint8], kind: BlockType) -> Floats:
    """Returns the numbers of each row of blocks."""
    import gguf

    return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind.name]), np.float32)


@cache
def is_readable(kind: BlockType) -> bool:
    if kind.name in FLOAT_TYPES or kind.name in blocks.PACKED:
        return True
    try:
        dequantise(np.zeros((1, kind.size), np.uint8), kind)
    except NotImplementedError:
        return False
    return True


def _joined(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
