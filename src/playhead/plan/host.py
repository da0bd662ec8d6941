"""The cores and memory that this process may use, which in a container are not the machine's."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    cores: int
    free_memory: int


def read_host(root: Path = Path("/")) -> Host:
    cores = min([_physical_cores(root), *map(math.floor, _cpu_quotas(root))])
    return Host(max(cores, 1), min([_available_memory(root), *_memory_headrooms(root)]))


def _physical_cores(root: Path) -> int:
    """Two hardware threads of one core share its vector units, so they count once."""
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
    if kibibytes := _table(root / "proc/meminfo").get("MemAvailable:"):
        return kibibytes << 10
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


def _cpu_quotas(root: Path) -> Iterator[float]:
    for group in _cgroups(root, "cpu"):
        version_1 = (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
        quota, period = _read(group / "cpu.max").split() or version_1
        if quota.isdigit():
            yield int(quota) / int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    """Each limit, less the memory in use that the system cannot take back."""
    for group in _cgroups(root, "memory"):
        stat = _table(group / "memory.stat")
        fields = ("anon", "shmem", "total_rss", "total_shmem")
        used = sum(stat.get(field, 0) for field in fields)
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := _read(group / file)).isdigit():
                yield int(limit) - used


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
