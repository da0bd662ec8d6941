"""Memory straight from the system: zeroed, and resident only once it is touched."""

import contextlib
import ctypes
import mmap

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later. Other systems refuse it, which does no harm.


def aligned(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def block_bytes(size: int) -> int:
    """Returns the stride of blocks that each hold `size` bytes.

    A large power of two would put all of a head's keys in one set of a cache. And a vector may run
    past the last latent's end.
    """
    return aligned(size) + (4096 if size % 8192 == 0 else 64)


def make_resident(pages: NDArray[np.uint8]) -> None:
    """Has the system supply the memory now, and changes no byte. It starts on a page."""
    # Unlike `mmap.madvise`, this lets go of the GIL.
    start, size = ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size)
    ctypes.CDLL(None).madvise(start, size, _MADV_POPULATE_WRITE)


class Region:
    """Hands out consecutive pieces of one mapping."""

    def __init__(self, size: int) -> None:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        advice = getattr(mmap, "MADV_HUGEPAGE", None)
        whole = np.frombuffer(mapping, np.uint8)
        start = -whole.ctypes.data % HUGE_PAGE
        # Not for its last part, which would waste a huge page.
        if advice is not None and size >= HUGE_PAGE:
            with contextlib.suppress(OSError):  # A kernel may be built without huge pages.
                mapping.madvise(advice, start, size - size % HUGE_PAGE)
        self.bytes = whole[start : start + size]
        self._used = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        piece = self.bytes[self._used : self._used + size]
        self._used += aligned(size)
        return piece
