"""What ops take and give: symbolic rows of floats, and weights by name."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import Self

import numpy as np
from numpy.typing import NDArray

BLOCK_INPUTS = 32  # Integer kernels round their inputs in blocks of this many.
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "fp8_e4m3": 1}
LARGEST_FP8 = 448.0

Columns = NDArray[np.int64]  # Indices, rising. They need not be one run.


@dataclass(frozen=True)
class Value:
    """One row of `width` floats for each token of the body, or for each row of the head."""

    index: int
    width: int

    def __str__(self) -> str:
        return f"%{self.index}"


@dataclass(frozen=True)
class Packing:
    """How a quantised matrix is held."""

    group: int  # Inputs that share a scale.
    depth: int  # Inputs, with their padding.
    has_zeros: bool = False
    wide_scales: bool = False  # float32, because float16 would change them or their factors.
    has_minimums: bool = False  # Each group has one, held as its scale is.
    scale_type: str = "float"  # Or bytes: "int8", "e4m3" or "e8m0".
    span: int = 0  # Inputs whose scales, if those are bytes, share a float factor. 0 for none.
    at_load: bool = False  # It is rounded from floats, so a backend may choose another form.


@dataclass(frozen=True)
class Cut:
    """Some rows of a stored matrix. They are held as floats, however that is stored."""

    whole: "Weight"
    first: int
    transposed: bool


@dataclass(frozen=True)
class Shard:
    """One rank's rows or columns of a stored tensor."""

    whole: tuple[int, ...]  # Its shape.
    axis: int
    runs: tuple[range, ...]

    @property
    def indices(self) -> list[int]:
        return [index for run in self.runs for index in run]


@dataclass(frozen=True)
class Weight:
    """A tensor by name. `Weights.bind` fills in how it is stored."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    packing: Packing | None = None  # With any type but those of ITEM_BYTES.
    offset: float = 0  # Added to what is stored.
    is_stored: bool = True  # If not, each of its numbers is the offset.
    repeats: int = 1  # It is so many copies of the stored vector, side by side.
    rounds: bool = True  # Whether it may be quantised at load.
    is_plain: bool = False  # It is held as a vector is, in float32, even if it has two axes.
    choices: int = 0  # If any, it is a table of integers, and each row has different ones of these.
    is_table: bool = field(default=False, compare=False)  # See `mark_tables`.
    cut: Cut | None = None
    shard: Shard | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a linear's or a table's. Backends hold any other weight as float32."""
        return len(self.shape) == 2 and not self.is_plain

    def sharded(self, axis: int, kept: Columns) -> Self:
        """Returns the part of it that has the `kept` indices along an axis."""
        runs = np.split(kept, np.flatnonzero(np.diff(kept) != 1) + 1)
        part = Shard(self.shape, axis, tuple(range(run[0], run[-1] + 1) for run in runs))
        shape = (*self.shape[:axis], len(kept), *self.shape[axis + 1 :])
        return replace(self, shape=shape, shard=part)


@dataclass(frozen=True)
class Module:
    """The weights of one module of the checkpoint, under the name that adapters know it by."""

    name: str
    weight: Weight
    bias: Weight | None = None

    def of_outputs(self, rows: Columns) -> "Module":
        """Returns the part of it that computes some of its outputs."""
        bias = self.bias and self.bias.sharded(0, rows)
        return Module(self.name, self.weight.sharded(0, rows), bias)

    def of_inputs(self, columns: Columns, with_bias: bool) -> "Module":
        """Returns the part of it that reads some of its inputs. One part must keep the bias."""
        return Module(self.name, self.weight.sharded(1, columns), self.bias if with_bias else None)
