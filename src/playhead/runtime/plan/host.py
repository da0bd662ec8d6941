"""The cores and memory that this process may use, which in a container are not the machine's."""

import ctypes
import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_STACK_BYTES = 8 << 20  # Mapped for each thread.
_HEAP_BYTES = 64 << 20  # The address space that each of glibc's heaps takes.
_MOST_HEAPS = 4
_M_ARENA_MAX = -8  # From malloc.h.
_OTHER_THREADS = 16  # Besides the kernels' and the tokenizer's, which have one for each core.
_NO_OVERCOMMIT = "2"


@dataclass(frozen=True)
class Host:
    """The physical cores and the free bytes of this machine, within the process's limits."""

    cores: int
    free_memory: int


def read_host(root: Path = Path("/")) -> Host:
    """Measures the host. Under `ulimit -v` it also bounds the heaps, so the figure holds."""
    if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        _bound_heaps()
    cores = min([_physical_cores(root), *map(math.floor, _cpu_quotas(root))])
    cores = max(cores, 1)
    free = min(
        [_available_memory(root), *_cgroup_headrooms(root), *_mapping_headrooms(root, cores)]
    )
    return Host(cores, max(free, 0))


def give_back_free_memory() -> None:
    """Has glibc return its free pages. By itself it returns only those at the end of a heap."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _bound_heaps() -> None:
    """Limits glibc's heaps. It would give every thread one, up to eight for each CPU."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, _MOST_HEAPS)


def _physical_cores(root: Path) -> int:
    """Counts cores. Two hardware threads of one share its vector units, so they count once."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = root / "sys/devices/system/cpu"
    return len(
        {
            _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or cpu
            for cpu in os.sched_getaffinity(0)
        }
    )


def _available_memory(root: Path) -> int:
    if (kibibytes := _table(root / "proc/meminfo").get("MemAvailable:")) is not None:
        return kibibytes << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            yield int(quota) / int(period)


def _cgroup_headrooms(root: Path) -> Iterator[int]:
    """Yields each limit, less the memory in use that the system cannot take back."""
    for group in _cgroups(root, "memory"):
        stat = _table(group / "memory.stat")
        # Version 1 lists each figure twice: for the group alone, and with those below it.
        fields = ("total_rss", "total_shmem") if "total_rss" in stat else ("anon", "shmem")
        used = sum(stat.get(field, 0) for field in fields)
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / file)).isdigit():
                yield int(limit) - used
        if inherited := stat.get("hierarchical_memory_limit"):  # From a group that may be hidden.
            yield inherited - used


def _mapping_headrooms(root: Path, cores: int) -> Iterator[int]:
    """Yields what is left under each limit that counts memory when it is mapped, touched or not."""
    status, stacks = _table(root / "proc/self/status"), (_OTHER_THREADS + 2 * cores) * _STACK_BYTES
    for kind, field, for_threads in (
        (resource.RLIMIT_AS, "VmSize:", stacks + _MOST_HEAPS * _HEAP_BYTES),
        (resource.RLIMIT_DATA, "VmData:", stacks),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            yield limit - (status.get(field, 0) << 10) - for_threads
    if _read(root / "proc/sys/vm/overcommit_memory") == _NO_OVERCOMMIT:
        info = _table(root / "proc/meminfo")
        yield ((info["CommitLimit:"] - info["Committed_AS:"]) << 10) - stacks


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and those above it, in either version of the hierarchy."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _table(path: Path) -> dict[str, int]:
    rows = map(str.split, _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
