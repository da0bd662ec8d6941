"""The size of the prefix cache's tier in host memory, which rank 0 holds for all the ranks."""

from collections.abc import Sequence

from playhead.backends.contract import Backend
from playhead.runtime.plan.limits import Ruled
from playhead.settings import HICACHE_RATIO, Settings

_GIGABYTE = 10**9


def share_of_host_tier(settings: Settings, backend: Backend, room: int) -> int:
    """Returns what each rank leaves for the tier, if the memory that is planned is the host's."""
    if backend.platform.has_own_memory or settings.device_memory or not settings.hicache_size:
        return 0
    return min(int(settings.hicache_size * _GIGABYTE) // settings.local_ranks, max(0, room) // 2)


def size_host_tier(
    settings: Settings, backend: Backend, share: int, caches: Sequence[int]
) -> Ruled:
    """Returns its bytes, given a rank's `share` and the cache of one rank of each stage."""
    if share:
        return Ruled(share * settings.local_ranks, "--hicache-size, within half of what is left")
    if settings.hicache_size:
        return Ruled(int(settings.hicache_size * _GIGABYTE), "--hicache-size")
    if not settings.has_tiers or backend.name == "cpu":
        return Ruled(0, "none")
    ratio = settings.hicache_ratio or HICACHE_RATIO
    size = int(ratio * sum(caches) * settings.tp_size)
    return Ruled(size, f"{ratio:g} times the caches, within half of the host's free memory")
