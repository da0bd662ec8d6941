"""Copies, reads and writes whole blocks of a device's pool, in order with the steps."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor

from playhead.backends.contract import BlockBytes
from playhead.backends.device.memory import StepMemory
from playhead.backends.device.runtime import Runtime


class DeviceBlocks:
    """`BlockStore` by plain copies, which wait for nothing and take no more device memory."""

    def __init__(self, runtime: Runtime, memory: StepMemory) -> None:
        self._runtime = runtime
        self._stripes = memory.stripes()
        self._words = sum(stripe.shape[1] for stripe in self._stripes)

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        with self._runtime.selected():
            for source, target in zip(sources, targets, strict=True):
                for stripe in self._stripes:
                    stripe[target].copy_(stripe[source])

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        with self._runtime.selected():
            staged = self._runtime.staging(len(blocks) * self._words)
            for on_device, on_host in self._parts(blocks, staged):
                self._runtime.copy(on_device, on_host)
        wait = self._runtime.mark()

        def contents() -> BlockBytes:
            wait()
            return staged.numpy().view(np.uint8).reshape(-1, 4 * self._words)

        return contents

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        with self._runtime.selected():
            staged = self._runtime.staging(len(blocks) * self._words)
            staged.numpy().view(np.uint8).reshape(-1, 4 * self._words)[:] = contents
            for on_device, on_host in self._parts(blocks, staged):
                self._runtime.copy(on_host, on_device)

    def _parts(self, blocks: Sequence[int], staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each contiguous part of each block, with its place among the staged words."""
        start = 0
        for block in blocks:
            for stripe in self._stripes:
                yield stripe[block], staged.narrow(0, start, stripe.shape[1])
                start += stripe.shape[1]
