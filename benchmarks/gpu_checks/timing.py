"""Times work on the device, and measures the most that the device can read and multiply."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import NamedTuple

import torch

from gpu_checks.forms import Case
from gpu_checks.results import Result
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import PLATFORMS

Work = Callable[[], object]

_FLUSHED_BYTES = 256 << 20  # Twice the largest L2 cache.
_LEAST_SECONDS = 1e-7  # Noise could make a difference of two times negative.


class Timed:
    """Launches some work between two events. Nothing waits until its time is asked for."""

    def __init__(self, device: str, work: Work) -> None:
        self.seconds: Callable[[], float]
        if device == "cpu":
            started = time.perf_counter()
            work()
            seconds = time.perf_counter() - started
            self.seconds = lambda: seconds
            return
        start, end = (torch.get_device_module(device).Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()

        def elapsed() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3

        self.seconds = elapsed


def synchronize(device: str) -> None:
    torch.get_device_module(device).synchronize()


class Ceilings(NamedTuple):
    bytes_per_second: float
    flops_per_second: float  # Of `torch.mm` in the case's 16-bit type.

    def result(self) -> Result:
        summary = f"reads {self.bytes_per_second / 1e9:,.0f} GB/s"
        summary += f", torch.mm {self.flops_per_second / 1e12:,.0f} TFLOP/s"
        return Result("ceilings", None, summary, self._asdict())


def measure_ceilings(case: Case) -> Ceilings:
    """Each is the best of a few runs, on random numbers, since zeros multiply faster."""
    size, side = (1 << 12, 64) if case.tiny else (1 << 29, 8192)
    source = torch.randn(size, device=case.device)
    target = torch.empty_like(source)
    square = torch.randn(side, side, device=case.device, dtype=getattr(torch, case.dtype))

    def best(work: Work) -> float:
        runs = [Timed(case.device, work) for _ in range(10)]
        return min(run.seconds() for run in runs)

    # A sum may fall short of what the memory gives, so a copy's traffic counts if it is higher.
    reading = min(best(source.sum), best(lambda: target.copy_(source)) / 2)
    return Ceilings(source.nbytes / reading, 2 * side**3 / best(lambda: square @ square.T))


class ColdTimer:
    """Times short work inside a device graph, with the L2 cache emptied before each repeat.

    A read empties the cache, since a write would leave lines that the work then has to write back.
    The time of those reads alone is taken off.
    """

    def __init__(
        self, case: Case, repeats: int, capture: Callable[[Callable[[], None]], Work]
    ) -> None:
        self._case = case
        self._repeats = repeats
        self._capture = capture
        self._flushed = torch.ones(16 if case.tiny else _FLUSHED_BYTES // 4, device=case.device)
        self._flushing = self._with_flushes(lambda: None)

    def seconds(self, work: Work) -> float:
        return max(_LEAST_SECONDS, self._with_flushes(work) - self._flushing)

    def _with_flushes(self, work: Work) -> float:
        def launch(repeats: int = self._repeats) -> None:
            for _ in range(repeats):
                self._flushed.sum()
                work()

        launch(1)  # A library may not set itself up during a capture.
        replay = self._capture(launch)
        runs = [Timed(self._case.device, replay) for _ in range(1 if self._case.tiny else 5)]
        return median(run.seconds() for run in runs) / self._repeats


@contextmanager
def cold_timer(case: Case, repeats: int) -> Iterator[ColdTimer]:
    """All that is launched within it runs on the capture's stream."""
    runtime = Runtime(PLATFORMS[case.device])
    with runtime.capturing() if runtime.has_graphs else nullcontext(lambda work: work) as capture:
        yield ColdTimer(case, repeats, capture)
    runtime.release_graphs()
