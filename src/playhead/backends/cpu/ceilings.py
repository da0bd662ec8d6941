"""What this machine can do at best, with the kernels' own instruction set and threads."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import median

from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import choose_inputs
from playhead.backends.cpu.memory import Region
from playhead.graph.ops import Weight

_READ_BYTES = 768 << 20  # Far more than any cache.
_ROUNDS = 4_000_000
_REPEATS = 7


@dataclass(frozen=True)
class Ceilings:
    """The highest rates of reading and of arithmetic that were measured."""

    bytes_per_second: float
    flops_per_second: float  # Of the instruction that most of the float weights go through.
    integer_ops_per_second: float  # Of 4-bit weights by 8-bit inputs, or floats if exact.


class CeilingMeter:
    """Measures the ceilings in short bursts.

    A shared machine's speed drifts, so a caller takes a sample beside each run that it times.
    """

    def __init__(self, device: _native.Device, weights: Iterable[Weight] = ()) -> None:
        self._device = device
        self._floats = _usual_floats(device, weights)
        self._integers = _native.Dtype.float32 if device.exact else _native.Dtype.int4
        self._memory = Region(_READ_BYTES).bytes
        self._memory[:] = 1
        self._samples: list[tuple[float, float, float]] = []

    def sample(self) -> None:
        device = self._device
        reading = _rate(lambda: device.read_only(self._memory))
        floats = _rate(lambda: device.multiply_only(_ROUNDS, self._floats))
        integers = _rate(lambda: device.multiply_only(_ROUNDS, self._integers))
        self._samples.append((reading, floats, integers))

    def take_median(self) -> Ceilings:
        """Returns the median of the samples since the last call."""
        samples, self._samples = self._samples, []
        return Ceilings(*map(median, zip(*samples, strict=True)))


def measure_ceilings(device: _native.Device, weights: Iterable[Weight] = ()) -> Ceilings:
    meter = CeilingMeter(device, weights)
    for _ in range(_REPEATS):
        meter.sample()
    return meter.take_median()


def _usual_floats(device: _native.Device, weights: Iterable[Weight]) -> _native.Dtype:
    """Returns the type, as `multiply_only` names it, in which most float weights are multiplied."""
    sizes = Counter({"floats": 0})
    for weight in weights:
        if weight.is_matrix and not weight.packing:
            sizes[choose_inputs(device, weight).name] += weight.size
    types = {"floats": "float32", "bfloat16": "bfloat16", "rotated": "float16"}
    return _native.Dtype[types[sizes.most_common(1)[0][0]]]


def _rate(work: Callable[[], float]) -> float:
    started = time.perf_counter()
    return work() / (time.perf_counter() - started)
