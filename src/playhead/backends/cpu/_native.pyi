"""The extension built from `csrc/`. A bad shape or index raises ValueError.

Arrays must be contiguous and of exactly the right type; they are kept alive and never copied.
"""

import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from playhead.step import StepBuffers

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Projection = tuple[Matrix, _Floats | None]

def runnable_kernels() -> list[str]:
    """The kernel tables that this CPU can run, fastest first."""

class Dtype(enum.Enum):
    bfloat16 = ...
    float16 = ...
    float32 = ...

class Part(enum.Enum):
    body = ...
    head = ...

class Device:
    def __init__(self, kernels: str, threads: int, /) -> None: ...
    def matrix_bytes(self, dtype: Dtype, outputs: int, inputs: int, /) -> int: ...
    def read_only(self, memory: _Bytes, /) -> float: ...
    def multiply_only(self, rounds: int, /) -> float: ...

class Matrix:
    def __init__(
        self,
        device: Device,
        tensor: _Bytes,
        dtype: Dtype,
        outputs: int,
        inputs: int,
        storage: _Bytes,
        /,
    ) -> None: ...

class Recording:
    def __init__(
        self, device: Device, buffers: StepBuffers, vocab: int, pages: int, part: Part, /
    ) -> None: ...
    def embed(self, table: Matrix, out: _Floats, /) -> None: ...
    def take_rows(self, x: _Floats, out: _Floats, /) -> None: ...
    def add(self, a: _Floats, b: _Floats, out: _Floats, /) -> None: ...
    def gated(self, gate: _Floats, up: _Floats, out: _Floats, /) -> None: ...
    def rms_norm(self, x: _Floats, weight: _Floats, eps: float, out: _Floats, /) -> None: ...
    def angles(self, frequencies: _Floats, scale: float, out: _Floats, /) -> None: ...
    def rope(self, x: _Floats, angles: _Floats, out: _Floats, /) -> None: ...
    def linear(
        self,
        x: _Floats,
        projections: Sequence[_Projection],
        outs: Sequence[_Floats],
        residual: _Floats | None,
    ) -> None: ...
    def gated_linear(
        self, x: _Floats, gate: _Projection, up: _Projection, out: _Floats, /
    ) -> None: ...
    def attention(
        self,
        q: _Floats,
        k: _Floats,
        v: _Floats,
        cache: _Bytes,
        dtype: Dtype,
        key_heads: int,
        dim: int,
        scale: float,
        window: int,
        out: _Floats,
        /,
    ) -> None: ...
    def sample(self, logits: _Floats, /) -> None: ...
    def __len__(self) -> int: ...
    def replay(self) -> None: ...
    def launch(self, index: int, /) -> None: ...
