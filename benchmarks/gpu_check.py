"""Checks a GPU against Transformers on random weights of real shapes, then measures it. Offline.

It needs only PyTorch, Triton and Transformers. Each case has a process of its own, since after one
bad access a process can no longer use the GPU.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gpu_checks.forms import FORMS, TIMED_FORMS, Case
from gpu_checks.results import Report, Result

Task = Callable[[Case, Path], Iterator[Result]]

_CHECKED_LAYERS = 2
_MEMORY_PER_JOB = 24 << 30
_MOST_JOBS = 4
_SECONDS_TO_STOP = 10  # Of the time allowed, for killing the cases and removing their files.
_REPORTED_FAILURE = 3  # An exit code that neither Python nor a signal gives.


@dataclass(frozen=True)
class Supervisor:
    report: Report
    deadline: float

    def run(self, task: Task, case: Case, required: bool = True) -> bool:
        """Runs a case in a new process. One that is not `required` may run out of time."""
        seconds, code = self.deadline - time.monotonic(), None
        if seconds > 0:
            with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
                given = task, case, Path(folder), self.report
                process = multiprocessing.get_context("spawn").Process(target=_work, args=given)
                process.start()
                try:
                    process.join(seconds)
                    code = process.exitcode
                finally:
                    process.kill()
                    process.join()
        if code is None:
            advice = f"out of time; run --forms {case.name} alone, or give more --minutes"
            _write(
                self.report, case, Result(task.__name__, False if required else None, advice, {})
            )
            return not required
        if code not in (0, _REPORTED_FAILURE):
            crash = Result(task.__name__, False, f"its process ended with {code}", {})
            _write(self.report, case, crash)
        return code == 0


def _work(task: Task, case: Case, folder: Path, report: Report) -> None:
    from playhead.backends.device.compile_cache import cache_root
    from playhead.backends.triton import tiles

    # Cases that shared a cache would take turns to compile.
    os.environ["PLAYHEAD_CACHE_DIR"] = str(cache_root() / "gpu-check" / case.name)
    if case.device == "cpu":  # The interpreter runs programs one by one, idle ones too.
        tiles.PROGRAMS = tiles.LEAST_KEYS = 16
    failed = False
    try:
        for result in task(case, folder):
            _write(report, case, result)
            failed |= result.passed is False
    except Exception as error:
        traceback.print_exc()
        details = {"traceback": traceback.format_exc()}
        _write(report, case, Result(task.__name__, False, repr(error), details))
        failed = True
    sys.exit(_REPORTED_FAILURE if failed else 0)


def _write(report: Report, case: Case, result: Result) -> None:
    report.write(case.name, case.config()["num_hidden_layers"], result)


# These two import late, so that only the cases' own processes pay for Transformers.
def accuracy(case: Case, folder: Path) -> Iterator[Result]:
    from gpu_checks.accuracy import check_accuracy

    return check_accuracy(case, folder)


def speed(case: Case, folder: Path) -> Iterator[Result]:
    from gpu_checks.speed import measure_speed

    return measure_speed(case, folder)


def _find_device(asked: str | None) -> tuple[str, dict[str, str], int]:
    """Returns the device, a description of the machine, and how many cases fit it at once."""
    import torch
    import transformers

    found = torch.accelerator.current_accelerator(check_available=True)
    device = asked or (found and found.type)
    if not device:
        sys.exit(f"PyTorch {torch.__version__} finds no GPU; --tiny --device cpu needs none")
    if device != "cpu" and not (found and found.type == device):
        sys.exit(f"--device {device}: PyTorch {torch.__version__} finds no such device")
    machine = {
        "device": device,
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
    }
    if device != "mps":
        import triton

        machine["triton"] = triton.__version__
    if device in ("cpu", "mps"):
        return device, machine, 1
    properties = torch.get_device_module(device).get_device_properties(0)
    machine["device"] = properties.name
    return device, machine, max(1, min(_MOST_JOBS, properties.total_memory // _MEMORY_PER_JOB))


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", help="default: the one that PyTorch finds")
    add("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    add("--layers", type=_positive, help=f"default: {_CHECKED_LAYERS} to check, and all to measure")
    add("--out", type=Path, metavar="FILE", help="adds each result to it as a line of JSON")
    add("--jobs", type=_positive, help="cases that are checked at once; default: by memory")
    add("--minutes", type=_positive, default=9, help="after which it stops (default: 9)")
    add("--tiny", action="store_true", help="toy sizes, to rehearse in Triton's interpreter")
    args = parser.parse_args(argv)
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu interprets the kernels, which needs --tiny")
    if args.out:
        try:
            args.out.open("ab").close()
        except OSError as error:
            parser.error(f"--out: {error}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    started, args = time.monotonic(), _parse(argv)
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # It would round the reference.
    device, machine, jobs = _find_device(args.device)
    print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    deadline = started + 60 * args.minutes - _SECONDS_TO_STOP
    supervisor = Supervisor(Report(args.out, machine), deadline)

    layers = args.layers or (None if args.tiny else _CHECKED_LAYERS)
    cases = [Case(form, device, layers, args.tiny) for form in args.forms]
    with ThreadPoolExecutor(args.jobs or jobs) as pool:
        outcomes = list(pool.map(partial(supervisor.run, accuracy), cases))
    for form in args.forms:
        if form in TIMED_FORMS:
            case = Case(form, device, args.layers, args.tiny)
            outcomes.append(supervisor.run(speed, case, required=False))
    print("passed" if all(outcomes) else "FAILED")
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
