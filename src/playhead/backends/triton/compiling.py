"""Compiles kernels on several cores, before their first launch would do so one by one."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import triton

from playhead.backends.device.runtime import Runtime
from playhead.backends.triton.launches import KernelLaunch, Launch


def compile_all(runtime: Runtime, launches: Iterable[Launch], threads: int) -> None:
    """Compiles in parallel. A kernel that cannot be built or loaded fails at its launch."""

    def load(kernel: Any) -> None:
        with runtime.selected(), suppress(Exception):
            compiled = kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel
            _ = compiled.run  # Before Triton 3.7, this calls the C compiler for each kernel.

    with ThreadPoolExecutor(threads) as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            kernels = {
                id(kernel := each.kernel.warmup(**each.arguments, grid=each.grid)): kernel
                for each in launches
                if isinstance(each, KernelLaunch)
            }
        list(pool.map(load, kernels.values()))
