"""The sizes of step that a backend with fixed shapes records."""

from collections.abc import Callable
from typing import NamedTuple

GIB = 1 << 30


class Tier(NamedTuple):
    """The default limits for a size of device."""

    under: float  # Bytes of device memory.
    tokens: int
    requests: int


_TIERS = (
    Tier(20 * GIB, 2048, 64),
    Tier(60 * GIB, 4096, 128),
    Tier(160 * GIB, 8192, 256),
    Tier(float("inf"), 16384, 512),
)
MOST_DECODE_BUCKET = _TIERS[-1].requests


def tier_for(memory: int) -> Tier:
    return next(tier for tier in _TIERS if memory < tier.under)


def decode_buckets(largest: int) -> list[int]:
    """Returns 1, 2, 4, 8, 12, then by 8 to 256, and by 16 to 512."""

    def gap(size: int) -> int:
        if size < 16:
            return min(size, 4)
        return 8 if size < 256 else 16 if size < MOST_DECODE_BUCKET else _prefill_gap(size)

    return _ladder(1, largest, gap)


def prefill_buckets(above: int, largest: int) -> list[int]:
    """Returns eight sizes to each doubling, so padding is under an eighth, or under 8 tokens."""
    return [size for size in _ladder(8, largest, _prefill_gap) if size > above]


def _prefill_gap(size: int) -> int:
    return max(8, 1 << size.bit_length() - 4)


def _ladder(size: int, largest: int, gap: Callable[[int], int]) -> list[int]:
    sizes = []
    while size < largest:
        sizes.append(size)
        size += gap(size)
    return [*sizes, largest]
