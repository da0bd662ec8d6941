"""Checks a GPU against Transformers, or measures it, on random weights of real shapes. Offline.

It needs only PyTorch, Triton and Transformers.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_checks.forms import CHECKED_FORMS, CHECKS, FORMS, KERNEL_FORMS, LOADS, MEASURED_FORMS, Case
from gpu_checks.results import Report
from gpu_checks.workers import Worker, supervise

from playhead import Settings
from playhead.errors import SettingsError

_TASKS = {
    "check": "gpu_checks.accuracy:check_accuracy",
    "kernels": "gpu_checks.kernels:measure_kernels",
    "speed": "gpu_checks.speed:measure_speed",
}
_FORMS = {"check": CHECKED_FORMS, "kernels": KERNEL_FORMS, "speed": MEASURED_FORMS}
_PEER = "gpu_checks.peer:measure_transformers"
_PEER_FORM = "8b-bf16"

_CHECKED_LAYERS = 2
_MEMORY_PER_JOB = 7 << 30  # On average, by estimate.
_MEMORY_BESIDES = 12 << 30  # For the largest cases, which take twice as much.
WAVE = 6  # Cases that are measured hold their memory as they wait, and so many fit in 80 GB.
_SECONDS_TO_STOP = 5  # Of the time allowed, for killing the cases and removing their files.
_SHARE_TO_GET_READY = 0.6  # So that a case that is slow to compile leaves the others their turns.


def _find_device(asked: str | None) -> tuple[str, dict[str, str], int]:
    """Returns the device, a description of the machine, and how many cases fit it at once."""
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    device = asked or (found and found.type)
    if not device:
        sys.exit(f"PyTorch {torch.__version__} finds no GPU; --tiny --device cpu needs none")
    if device != "cpu" and not (found and found.type == device):
        sys.exit(f"--device {device}: PyTorch {torch.__version__} finds no such device")
    machine = {
        "device": device,
        "torch": str(torch.__version__),
        "transformers": metadata.version("transformers"),
    }
    if device != "mps":
        import triton

        machine["triton"] = triton.__version__
    if device in ("cpu", "mps"):
        return device, machine, 1
    properties = torch.get_device_module(device).get_device_properties(0)
    machine["device"] = properties.name
    return device, machine, max(1, (properties.total_memory - _MEMORY_BESIDES) // _MEMORY_PER_JOB)


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1440:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and at most 1440")


def _setting(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value or name not in Settings.__dataclass_fields__:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE for a field of Settings")
    try:
        return name, json.loads(value.lower())
    except ValueError:
        return name, value


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(run="check")
    choose = parser.add_mutually_exclusive_group().add_argument
    choose("--kernels", dest="run", action="store_const", const="kernels", help="measures each op")
    choose("--speed", dest="run", action="store_const", const="speed", help="measures whole models")
    add = parser.add_argument
    add("--device", help="default: the one that PyTorch finds")
    add("--forms", nargs="+", choices=FORMS, help="default: all that the run is meant for")
    add("--checks", nargs="+", choices=CHECKS, default=list(CHECKS), help="to run")
    add("--loads", nargs="+", choices=LOADS, default=list(LOADS), help="to measure")
    add("--layers", type=_positive, help="default: a few, and all for --speed")
    add("--set", nargs="+", type=_setting, default=[], metavar="NAME=VALUE", help="in Settings")
    add(
        "--all-buckets",
        nargs="*",
        choices=FORMS,
        default=[_PEER_FORM],
        metavar="FORM",
        help=f"that --speed starts with all the usual buckets (default: {_PEER_FORM})",
    )
    add("--peer", action="store_true", help=f"--speed also measures Transformers on {_PEER_FORM}")
    add("--no-profile", action="store_true", help="--speed does not list the slowest kernels")
    add("--out", type=Path, metavar="FILE", help="adds each result to it as a line of JSON")
    add("--jobs", type=_positive, help="cases that run at once, untimed; default: by memory")
    add("--minutes", type=_minutes, default=9, help="after which it stops (default: 9)")
    add("--tiny", action="store_true", help="toy sizes, to rehearse in Triton's interpreter")
    args = parser.parse_args(argv)
    if args.device == "cpu" and not args.tiny:
        parser.error("--device cpu interprets the kernels, which needs --tiny")
    if args.peer and args.run != "speed":
        parser.error("--peer needs --speed")
    try:
        Settings(**dict(args.set))
    except SettingsError as error:
        parser.error(f"--set: {error}")
    if args.out:
        try:
            args.out.open("ab").close()
        except OSError as error:
            parser.error(f"--out: {error}")
    return args


def _case(args: argparse.Namespace, form: str, device: str) -> Case:
    layers = args.layers
    if args.run == "check" and not args.tiny:
        layers = layers or _CHECKED_LAYERS
    return Case(
        form,
        device,
        layers,
        args.tiny,
        dict(args.set),
        loads=tuple(args.loads),
        all_buckets=args.run == "speed" and form in args.all_buckets,
        profiles=not args.no_profile,
        checks=tuple(args.checks),
    )


def _measure_in_waves(
    work: Sequence[tuple[Worker, Case]], report: Report, jobs: int, deadline: float
) -> bool:
    """Gives each wave an equal share of the time that is left. Returns whether all have passed."""
    firsts, passed = range(0, len(work), WAVE), True
    for done, first in enumerate(firsts):
        now = time.monotonic()
        share = (deadline - now) / (len(firsts) - done)
        ready_by = now + share * _SHARE_TO_GET_READY
        passed &= supervise(work[first : first + WAVE], report, jobs, ready_by, now + share)
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    started, args = time.monotonic(), _parse(argv)
    if args.device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # It would round the reference.
    os.environ.setdefault("OMP_NUM_THREADS", "2")  # Or each case would spin on every core.
    forms = args.forms or _FORMS[args.run]
    tasks = [(_TASKS[args.run], form) for form in forms]
    if args.peer:
        tasks.append((_PEER, _PEER_FORM))

    with ExitStack() as stack:
        # The workers import while this process does.
        workers = [(stack.enter_context(Worker(task)), form) for task, form in tasks]
        device, machine, jobs = _find_device(args.device)
        print(", ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
        work = [(worker, _case(args, form, device)) for worker, form in workers]
        deadline = started + 60 * args.minutes - _SECONDS_TO_STOP
        report = Report(args.out, machine | {"settings": dict(args.set)}, started)
        if args.run == "check":
            passed = supervise(work, report, args.jobs or jobs, deadline, deadline)
        else:
            passed = _measure_in_waves(work, report, args.jobs or jobs, deadline)
    for worker, form in workers:  # Again, since the first failure of a form explains its others.
        for line in worker.failures[:1]:
            print(f"{form} has {len(worker.failures)} failed, first {line:.300}")
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
