"""The pool of blocks in the host's memory."""

from collections.abc import Callable, Sequence

import numpy as np

from playhead.backends.contract import BlockBytes, Layout
from playhead.backends.cpu.memory import HUGE_PAGE, Region, make_resident

MOST_HEADROOM = 128 << 20


class HostBlocks:
    """The CPU's `BlockStore`. A block's bytes lie together, so those in use can be huge pages."""

    def __init__(self, layout: Layout, stride: int) -> None:
        self.bytes = Region(layout.capacity.blocks * stride).bytes.reshape(-1, stride)
        self.floats = self.bytes.view(np.float32)  # As the recurrent kernels see it.
        self._contents = self.bytes[:, : layout.blocks.size]
        self._resident = 0  # In bytes.

    def warm(self, used: int) -> bool:
        """Makes one more huge page resident, unless as much again as `used` blocks already is.

        A virtual machine's host can take milliseconds over a page's first touch. An idle engine
        has that time, and a step has not.
        """
        used_bytes = used * self.bytes.shape[1]
        start = max(self._resident, used_bytes // HUGE_PAGE * HUGE_PAGE)
        if start + HUGE_PAGE > min(2 * used_bytes, used_bytes + MOST_HEADROOM, self.bytes.size):
            return False
        self._resident = start + HUGE_PAGE
        make_resident(self.bytes.reshape(-1)[start : self._resident])
        return True

    def touch(self, blocks: Sequence[int]) -> None:
        """Makes the huge pages that these blocks lie in resident."""
        whole, stride = self.bytes.reshape(-1), self.bytes.shape[1]
        starts: set[int] = set()
        for first in (block * stride for block in blocks):
            starts.update(range(first - first % HUGE_PAGE, first + stride, HUGE_PAGE))
        for start in sorted(starts):
            make_resident(whole[start : start + HUGE_PAGE])

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._contents[target] = self._contents[source]

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        contents = self._contents[list(blocks)]
        return lambda: contents

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        self._contents[list(blocks)] = contents
