"""Times work on the device, and measures the most that the device can read and multiply."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpu_checks.forms import Case
from gpu_checks.results import Result


class Timed:
    """Launches some work between two events. Nothing waits until its time is asked for."""

    def __init__(self, device: str, work: Callable[[], object]) -> None:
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

    def best(work: Callable[[], object]) -> float:
        runs = [Timed(case.device, work) for _ in range(10)]
        return min(run.seconds() for run in runs)

    # A sum may fall short of what the memory gives, so a copy's traffic counts if it is higher.
    reading = min(best(source.sum), best(lambda: target.copy_(source)) / 2)
    return Ceilings(source.nbytes / reading, 2 * side**3 / best(lambda: square @ square.T))
