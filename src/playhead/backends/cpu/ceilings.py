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
_ROUNDS = 10_000_000
_REPEATS = 7


@dataclass(frozen=True)
class Ceilings:
    """The highest rates of reading and of arithmetic that were measured."""

    bytes_per_second: float
    flops_per_second: float  # Of the instruction that most of the float weights go through.
    integer_ops_per_second: float  # Of 4-bit weights by 8-bit inputs, or floats if exact.


def measure_ceilings(device: _native.Device, weights: Iterable[Weight] = ()) -> Ceilings:
    floats = _usual_floats(device, weights)
    integers = _native.Dtype.float32 if device.exact else _native.Dtype.int4
    memory = Region(_READ_BYTES).bytes
    memory[:] = 1
    return Ceilings(
        _rate(lambda: device.read_only(memory)),
        _rate(lambda: device.multiply_only(_ROUNDS, floats)),
        _rate(lambda: device.multiply_only(_ROUNDS, integers)),
    )


def _usual_floats(device: _native.Device, weights: Iterable[Weight]) -> _native.Dtype:
    """Returns the type, as `multiply_only` names it, in which most float weights are multiplied."""
    sizes = Counter({"floats": 0})
    for weight in weights:
        if weight.is_matrix and not weight.packing:
            sizes[choose_inputs(device, weight).name] += weight.size
    types = {"floats": "float32", "bfloat16": "bfloat16", "rotated": "float16"}
    return _native.Dtype[types[sizes.most_common(1)[0][0]]]


def _rate(work: Callable[[], float]) -> float:
    def once() -> float:
        started = time.perf_counter()
        return work() / (time.perf_counter() - started)

    return median(once() for _ in range(_REPEATS))
