"""Copies a step's snapshots in one launch, however many blocks they are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from playhead.backends.device.blocks import DeviceBlocks
from playhead.backends.triton.kernels.blocks import copy_blocks
from playhead.backends.triton.launches import Launch, launch
from playhead.step import ceil_div

_WORDS_IN_A_PROGRAM = 4096


class TritonBlocks(DeviceBlocks):
    """`DeviceBlocks`, with a kernel for copies. Their numbers go to the device as a step does."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self._runtime.selected():
            staged = self._runtime.staging(2 * len(sources))
            np.concatenate([sources, targets], out=staged.numpy())
            pairs = self._runtime.copy(staged, self._runtime.empty(len(staged), torch.int32))
            for stripe in self._stripes:
                copy_launch(stripe, pairs)()


def copy_launch(stripe: Tensor, pairs: Tensor) -> Launch:
    """`pairs` has the rows to copy, and then the row for each."""
    words = stripe.shape[1]
    grid = len(pairs) // 2, ceil_div(words, _WORDS_IN_A_PROGRAM)
    return launch(
        copy_blocks, grid, rows=stripe, pairs=pairs, WORDS=words, BLOCK=_WORDS_IN_A_PROGRAM
    )
