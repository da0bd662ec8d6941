"""The pool of blocks in the host's memory."""

from collections.abc import Callable, Sequence

import numpy as np

from playhead.backends.contract import BlockBytes, Layout
from playhead.backends.cpu.memory import Region


class HostBlocks:
    """The CPU's `BlockStore`. A block's bytes lie together, so those in use can be huge pages."""

    def __init__(self, layout: Layout, stride: int) -> None:
        self.bytes = Region(layout.capacity.blocks * stride).bytes.reshape(-1, stride)
        self.floats = self.bytes.view(np.float32)  # As the recurrent kernels see it.
        self._contents = self.bytes[:, : layout.blocks.size]

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._contents[target] = self._contents[source]

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        contents = self._contents[list(blocks)]
        return lambda: contents

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        self._contents[list(blocks)] = contents
