"""The extension built from `csrc/`. A bad shape or index raises ValueError.

Arrays must be contiguous and of exactly the right type; they are kept alive and never copied.
"""

import enum

import numpy as np
from numpy.typing import NDArray

from playhead.step_buffers import StepBuffers

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]

def runnable_kernels() -> list[str]:
    """The kernel tables that this CPU can run, fastest first."""

class Dtype(enum.Enum):
    bfloat16 = ...
    float16 = ...
    float32 = ...
    fp8 = ...
    int8 = ...
    int4 = ...
    int5 = ...
    int6 = ...
    fp4 = ...
    nl4 = ...

class ScaleType(enum.Enum):
    float = ...
    int8 = ...
    e4m3 = ...
    e8m0 = ...

class Inputs(enum.Enum):
    """What a row of inputs becomes before a matrix multiplies it."""

    floats = ...
    blocks = ...
    bfloat16 = ...
    rotated = ...

MAX_ROTATED_INPUTS: int

class Part(enum.Enum):
    body = ...
    head = ...

class Device:
    exact: bool  # No activation may be rounded below float32.
    # The types for which its kernels have dot-product instructions.
    dots_bfloat16: bool
    dots_shorts: bool
    dots_bytes: bool
    def __init__(self, kernels: str, threads: int, exact: bool = False) -> None: ...
    def self_check(self) -> str:
        """The first kernel that disagrees with the baseline's, or nothing."""
    def matrix_bytes(self, shape: Shape, /) -> int: ...
    def read_only(self, memory: _Bytes, /) -> float: ...
    def multiply_only(self, rounds: int, type: Dtype, /) -> float:
        """Returns the operations done. The type float16 stands for 16-bit integers."""

class Shape:
    has_minimums: bool
    scale_type: ScaleType
    span: int
    takes: Inputs
    def __init__(
        self,
        dtype: Dtype,
        outputs: int,
        inputs: int,
        group: int,
        depth: int,
        has_zeros: bool,
        wide_scales: bool,
        /,
    ) -> None: ...

class Matrix:
    def __init__(self, device: Device, shape: Shape, storage: _Bytes, /) -> None: ...
    def pack(self, tensor: _Bytes, use_pool: bool) -> None: ...
    def pack_quantised(
        self,
        data: _Bytes,
        output_bits: NDArray[np.int64],
        input_bits: NDArray[np.int64],
        high_bits: NDArray[np.int64] | None,
        scales: _Bytes,
        zeros: _Bytes | None,
        minimums: _Bytes | None,
        factors: _Floats | None,
        minimum_factors: _Floats | None,
        order: NDArray[np.int32] | None,
        input_scales: _Floats | None,
    ) -> None: ...
    def pack_compact(self, tensor: _Bytes, source: Dtype, input_scales: _Floats | None) -> None: ...
    def swap(self, other: Matrix, /) -> None:
        """Exchanges the two's contents, also in every recording that has either."""
    def unpack(self, first: int, out: _Floats, /) -> None: ...

def round_weights(
    device: Device,
    tensor: _Bytes,
    source: Dtype,
    inputs: int,
    target: Dtype,
    values: _Bytes,
    scales: _Floats,
    input_scales: _Floats | None,
) -> None: ...

class Adapter:
    def __init__(self, vocab: int, /) -> None: ...
    def patch(
        self,
        module: str,
        weight: Matrix | None,
        row_ids: NDArray[np.int32] | None,
        rows: _Floats | None,
        down: NDArray[np.uint16] | None,
        up: Matrix | None,
        scale: float,
        output_scale: _Floats | None,
        bias: _Floats | None,
    ) -> None: ...

class AdapterSlots:
    def __init__(self, device: Device, slots: int, vocab: int, largest_vocab: int, /) -> None: ...
    def set(self, slot: int, adapter: Adapter | None) -> None: ...

class Recording:
    def __init__(
        self, adapters: AdapterSlots, buffers: StepBuffers, pages: int, part: Part, /
    ) -> None: ...
    def append(
        self, op: str, inputs: list[_Floats], outputs: list[_Floats], named: dict[str, object], /
    ) -> None:
        """Records the op that a file in `csrc/ops/` has registered under this name."""
    def __len__(self) -> int: ...
    def replay(self) -> None: ...
    def timed_replay(self) -> list[float]: ...
    def launch(self, index: int, /) -> None: ...
