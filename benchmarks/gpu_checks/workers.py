"""Runs each case in a process of its own, since one bad access spoils a process's device.

All the processes start at once, and import, build and compile side by side. Those that then ask for
the device to themselves get it in turn.
"""

import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from gpu_checks.forms import Case
from gpu_checks.results import Report, Result, failure

_REPORTED_FAILURE = 3  # An exit code that neither Python nor a signal gives.


class Turn:
    """A task yields this to wait until no other process is using the device."""


class Worker:
    """A process that imports a task, named as `module:function`, and then waits for its case.

    The task takes the case and an empty folder, and yields results.
    """

    def __init__(self, task: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.passed: bool | None = None  # Until it has ended.
        self._name = task.rpartition(":")[2]
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-")
        self._pipe, theirs = context.Pipe()
        given = task, Path(self._folder.name), theirs
        self._process = context.Process(target=_work, args=given)
        self._process.start()
        theirs.close()

    def advance(self, case: Case, report: Report, deadline: float) -> None:
        """Lets it run until it ends, asks for its turn, or is out of time."""
        with suppress(EOFError, ConnectionError):  # It has ended.
            self._pipe.send((case, report))
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                self._pipe.recv()
                return
        self._process.join(max(0, deadline - time.monotonic()))
        code = self._process.exitcode
        self._stop()
        self.passed = code == 0
        if code is None:
            advice = f"out of time; run --forms {case.name} alone, or give more --minutes"
            _write(report, case, Result(self._name, False, advice, {}))
        elif code not in (0, _REPORTED_FAILURE):
            _write(report, case, Result(self._name, False, f"its process ended with {code}", {}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._pipe.close()
        self._folder.cleanup()

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()


def supervise(
    work: Sequence[tuple[Worker, Case]], report: Report, jobs: int, ready_by: float, deadline: float
) -> bool:
    """Runs `jobs` at a time until `ready_by`, then each turn. Returns whether all have passed."""
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda pair: pair[0].advance(pair[1], report, ready_by), work))
    for worker, case in work:
        if worker.passed is None:
            worker.advance(case, report, deadline)
    return all(worker.passed for worker, _ in work)


def _work(task: str, folder: Path, pipe: Connection) -> None:
    run = pkgutil.resolve_name(task)
    case, report = pipe.recv()
    _prepare(case)
    failed = False
    try:
        for result in run(case, folder):
            if isinstance(result, Turn):
                _wait_for_turn(pipe)
            else:
                _write(report, case, result)
                failed |= result.passed is False
    except Exception as error:
        traceback.print_exc()
        _write(report, case, failure(run.__name__, error))
        failed = True
    sys.stderr.flush()
    os._exit(_REPORTED_FAILURE if failed else 0)  # To unload PyTorch would keep the next waiting.


def _prepare(case: Case) -> None:
    from playhead.backends.device.compile_cache import cache_root
    from playhead.backends.triton import tiles

    # Cases that shared a cache would take turns to compile.
    os.environ["PLAYHEAD_CACHE_DIR"] = str(cache_root() / "gpu-check" / case.name)
    if case.device == "cpu":  # The interpreter runs programs one by one, idle ones too.
        tiles.PROGRAMS = tiles.LEAST_KEYS = 16


def _wait_for_turn(pipe: Connection) -> None:
    pipe.send(Turn())
    pipe.recv()


def _write(report: Report, case: Case, result: Result) -> None:
    report.write(case.name, case.config()["num_hidden_layers"], result)
