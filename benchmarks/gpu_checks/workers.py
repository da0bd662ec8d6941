"""Runs each case in a process of its own, since one bad access spoils a process's device.

All the processes start at once, and import, build and compile side by side. Those that then ask for
the device to themselves get it in turn. One that is slow to get ready is paused meanwhile.
"""

import faulthandler
import logging
import math
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from gpu_checks.forms import TINY_TILES, Case
from gpu_checks.results import Report, Result, failure

_SECONDS_TO_EXIT = 30  # The driver frees its memory, after it has closed its pipe.
_SECONDS_TO_DUMP = 0.3
MOST_SILENT_SECONDS = 120  # In a turn, for which the others are waiting.
_STACKS = "stacks.txt"  # In a case's folder: where its threads were when it crashed or was stopped.
_REPORTED_FAILURE = 3  # An exit code that neither Python nor a signal gives.
# Transformers imports these if they are installed, which takes seconds. No case needs them.
_UNWANTED = ("accelerate", "peft", "scipy", "sklearn", "timm", "torchaudio", "torchvision")


class Turn:
    """A task yields this to wait until no other process is using the device."""


class Worker:
    """A process that imports a task, named as `module:function`, and then waits for its case.

    The task takes the case and an empty folder, and yields results.
    """

    def __init__(self, task: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.passed: bool | None = None  # Until it has ended.
        self.wants_turn = False
        self.failures: list[str] = []  # A line for each.
        self._is_paused = False
        self._name = task.rpartition(":")[2]
        self._folder = tempfile.TemporaryDirectory(prefix="gpu-check-")
        self._stacks = Path(self._folder.name, _STACKS)
        self._pipe, theirs = context.Pipe()
        given = task, Path(self._folder.name), theirs
        self._process = context.Process(target=_work, args=given)
        self._process.start()
        theirs.close()

    def advance(self, case: Case, report: Report, until: float) -> None:
        """Lets it run until it ends or asks for its turn. At the time `until` it is paused."""
        if time.monotonic() >= until:
            return
        has_turn = self.wants_turn
        with suppress(EOFError, ConnectionError):  # It has ended.
            if self._is_paused:
                self._signal(signal.SIGCONT)
            else:
                self._pipe.send((case, report))
            self.wants_turn = self._listen(until, MOST_SILENT_SECONDS if has_turn else math.inf)
            if has_turn and not self.wants_turn:
                self.give_up(case, report)  # Paused, it would keep most of the device's memory.
                return
            self._is_paused = not self.wants_turn
            if self._is_paused:
                self._signal(signal.SIGSTOP)
            return
        self._process.join(_SECONDS_TO_EXIT)
        code = self._process.exitcode
        self._stop()
        self.passed = code == 0
        if code not in (0, _REPORTED_FAILURE):
            self._fail(case, report, f"its process ended with {code}")

    def give_up(self, case: Case, report: Report) -> None:
        if self._stacks.exists():  # So it has its handler.
            self._signal(signal.SIGUSR1)
            self._signal(signal.SIGCONT)
            time.sleep(_SECONDS_TO_DUMP)
        self._stop()
        advice = f"run --forms {case.name} alone, or give more --minutes"
        self._fail(case, report, f"out of time; {advice}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._pipe.close()
        self._folder.cleanup()

    def _listen(self, until: float, patience: float) -> bool:
        """Returns whether it has asked for its turn in time. Raises `EOFError` if it has ended."""
        while self._pipe.poll(max(0, min(patience, until - time.monotonic()))):
            message = self._pipe.recv()
            if isinstance(message, Turn):
                return True
            if message:
                self.failures.append(message)
        return False

    def _fail(self, case: Case, report: Report, summary: str) -> None:
        stacks = self._stacks.read_text() if self._stacks.exists() else ""
        self.passed = False
        self.failures.append(summary)
        _write(report, case, Result(self._name, False, summary, {"traceback": stacks}))

    def _signal(self, number: int) -> None:
        assert self._process.pid
        if self._process.is_alive():
            os.kill(self._process.pid, number)

    def _stop(self) -> None:
        self._process.kill()
        self._process.join()


def supervise(
    work: Sequence[tuple[Worker, Case]], report: Report, jobs: int, ready_by: float, deadline: float
) -> bool:
    """Returns whether all have passed.

    It runs `jobs` at a time until `ready_by`, and then gives each that is ready its turn. The
    others then go on, and have their turns if there is time.
    """

    def advance(pair: tuple[Worker, Case], until: float) -> None:
        worker, case = pair
        if worker.passed is None:
            worker.advance(case, report, until)

    for until in (ready_by, deadline):
        with ThreadPoolExecutor(jobs) as pool:
            unready = [pair for pair in work if not pair[0].wants_turn]
            list(pool.map(partial(advance, until=until), unready))
        for worker, case in work:
            if worker.wants_turn:
                advance((worker, case), deadline)
    for worker, case in work:
        if worker.passed is None:
            worker.give_up(case, report)
    return all(worker.passed for worker, _ in work)


class _LoggedErrors(logging.Handler):
    """The step loop logs its exception, and tells the requests only that it has failed."""

    def __init__(self, write: Callable[[Result], None]) -> None:
        super().__init__(logging.ERROR)
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        self._write(failure(record.getMessage(), error or RuntimeError(record.getMessage())))


def _work(task: str, folder: Path, pipe: Connection) -> None:
    stacks = os.open(folder / f"{_STACKS}.new", os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    (folder / f"{_STACKS}.new").rename(folder / _STACKS)
    sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]
    with suppress(Exception):  # It is reported below.
        pkgutil.resolve_name(task)
    case, report = pipe.recv()
    verdicts = set()

    def write(result: Result) -> None:
        _write(report, case, result)
        verdicts.add(result.passed)
        pipe.send(f"{result.name}: {result.summary}" if result.passed is False else "")

    logging.getLogger("playhead").addHandler(_LoggedErrors(write))
    try:
        _prepare(case)
        with _past_self_check(case, write):
            for result in pkgutil.resolve_name(task)(case, folder):
                if isinstance(result, Turn):
                    pipe.send(result)
                    pipe.recv()
                else:
                    write(result)
    except Exception as error:
        write(failure(task.rpartition(":")[2], error))
    sys.stderr.flush()
    # To unload PyTorch would keep the next waiting.
    os._exit(_REPORTED_FAILURE if False in verdicts else 0)


def _prepare(case: Case) -> None:
    from playhead.backends.device.compile_cache import cache_root
    from playhead.backends.triton import tiles

    # Cases that shared the engine's cache would take turns to compile. They do share Triton's own
    # files, which need no lock.
    root = cache_root() / "gpu-check"
    for tuned in cache_root().glob("*/tiles-*.json"):  # From `playhead tune`.
        link = root / case.name / tuned.relative_to(cache_root())
        link.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            link.symlink_to(tuned)
    os.environ["PLAYHEAD_CACHE_DIR"] = str(root / case.name)
    if case.device == "cpu":
        vars(tiles).update(TINY_TILES)
    elif case.device != "mps":
        import triton

        triton.knobs.cache.dir = str(root / "triton")


def _past_self_check(case: Case, write: Callable[[Result], None]) -> AbstractContextManager[None]:
    if "torch" not in sys.modules or case.device == "mps":  # No Triton kernel will run.
        return nullcontext()
    from gpu_checks.self_check import self_check_reported

    return self_check_reported(write)


def _write(report: Report, case: Case, result: Result) -> None:
    report.write(case.name, case.config()["num_hidden_layers"], result)
