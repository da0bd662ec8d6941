"""Splits an engine's start into its phases, and holds the memory that it takes to the plan."""

import gc
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Self
from unittest.mock import patch

from gpu_checks.forms import Case
from gpu_checks.results import Result
from playhead import Engine
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton.backend import TritonBackend
from playhead.progress import format_bytes

_CAPTURE = "Recording graphs"


class Start:
    """Times an engine that is opened within it with `show_progress`. Each bar is one phase."""

    def __init__(self, case: Case) -> None:
        self._runtime = Runtime(PLATFORMS[case.device])
        self._seconds: dict[str, float] = defaultdict(float)
        self._bytes: dict[str, int] = defaultdict(int)
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._stack.enter_context(patch("playhead.progress.Progress", self._bar))
        self._stack.enter_context(self._phase("all"))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def time_result(self, name: str, engine: Engine) -> Result:
        phases = dict(self._seconds)
        total = phases.pop("all")
        phases["the rest"] = total - sum(phases.values())
        parts = ", ".join(f"{phase.lower()} {seconds:.1f}" for phase, seconds in phases.items())
        graph = engine.summary["Graph"]
        details = {"seconds": total, "phases": phases, "summary": engine.summary}
        return Result(name, None, f"{total:.1f} s: {parts}; {graph}", details)

    def memory_results(self, engine: Engine) -> Iterator[Result]:
        """The device's free memory is what is measured, so no other process may be using it."""
        backend, plan = engine.core.model.backend, engine.core.model.plan
        if backend.platform.has_own_memory:
            yield _memory("all memory", self._bytes["all"], plan.memory.total - plan.memory.reserve)
        if isinstance(backend, TritonBackend) and _CAPTURE in self._bytes:
            yield _memory("graph memory", self._bytes[_CAPTURE], backend.graph_bytes(plan.layout))

    @contextmanager
    def _bar(self, **options: object) -> Iterator[SimpleNamespace]:
        with ExitStack() as stack:
            yield SimpleNamespace(
                add_task=lambda label, total: stack.enter_context(self._phase(label)),
                advance=lambda task, amount: None,
            )

    @contextmanager
    def _phase(self, label: str) -> Iterator[None]:
        before, started = self._runtime.memory(), time.perf_counter()
        yield
        after = self._runtime.memory()  # It waits for the device.
        self._seconds[label] += time.perf_counter() - started
        if before and after:
            self._bytes[label] += before.free - after.free


def release_memory(case: Case) -> None:
    """Hands back what PyTorch keeps for this process, since other cases share the device."""
    if case.device != "cpu":
        gc.collect()
        Runtime(PLATFORMS[case.device]).release_spare_memory()


def _memory(name: str, used: int, planned: int) -> Result:
    summary = f"{format_bytes(used)}, planned {format_bytes(planned)}"
    return Result(name, None, summary, {"bytes": used, "planned_bytes": planned})
