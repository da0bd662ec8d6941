"""Packs new weights beside those that the cpu backend's recordings use, and swaps them in."""

from functools import partial
from typing import Any

import numpy as np

from playhead.backends.contract import Layout, ReadWeight, StagedWeights
from playhead.backends.cpu import _native
from playhead.backends.cpu.adapters import held_rows
from playhead.backends.cpu.lowering import OPS, NativeLaunch
from playhead.backends.cpu.operands import Operands
from playhead.backends.swapping import check_alike, find_tensors


def stage_weights(
    served: Operands, launches: list[NativeLaunch], layout: Layout, read: ReadWeight
) -> StagedWeights:
    """`launches` are the recorded ones. Matrices then change places, and vectors are copied."""
    staged = served.with_other_weights(read)
    lowered = [OPS.lower(op, staged) for op in layout.ops]
    old = _tensors(served, launches)
    new = _tensors(staged, [each for each in lowered if isinstance(each, NativeLaunch)])
    check_alike(old, new, lambda each: getattr(each, "shape", None))

    def swap() -> None:
        for target, source in zip(old, new, strict=True):
            if isinstance(target, _native.Matrix):
                target.swap(source)
            elif target.ctypes.data != source.ctypes.data:  # Or both are the pool of blocks.
                target[...] = source

    return StagedWeights(partial(held_rows, staged.matrices | staged.vectors), swap)


def _tensors(operands: Operands, launches: list[NativeLaunch]) -> list[Any]:
    return find_tensors([operands.vectors, launches], (_native.Matrix, np.ndarray))
