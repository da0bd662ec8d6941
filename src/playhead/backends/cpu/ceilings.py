"""What this machine can do at best, with the kernels' own instruction set and threads."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from playhead.backends.cpu import _native
from playhead.backends.cpu.memory import Region

_READ_BYTES = 768 << 20  # Far more than any cache.
_ROUNDS = 10_000_000
_REPEATS = 7


@dataclass(frozen=True)
class Ceilings:
    """The highest rates of reading and of arithmetic that were measured."""

    bytes_per_second: float
    flops_per_second: float
    integer_ops_per_second: float  # Of 4-bit weights by 8-bit inputs, before any scaling.


def measure_ceilings(device: _native.Device) -> Ceilings:
    memory = Region(_READ_BYTES).bytes
    memory[:] = 1
    return Ceilings(
        _rate(lambda: device.read_only(memory)),
        _rate(lambda: device.multiply_only(_ROUNDS, _native.Dtype.float32)),
        _rate(lambda: device.multiply_only(_ROUNDS, _native.Dtype.int4)),
    )


def _rate(work: Callable[[], float]) -> float:
    def once() -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return median(once() for _ in range(_REPEATS))
