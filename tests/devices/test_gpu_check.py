"""`make gpu-check` passes the kernels as they are, and fails each fault that is planted in them."""

import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from playhead import Engine
from playhead.backends.triton.launches import KernelLaunch
from playhead.backends.triton.lists import WorkLists
from tests.support.devices import StandIn

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from gpu_check import Supervisor
from gpu_checks.accuracy import check_accuracy
from gpu_checks.forms import FORMS, Case
from gpu_checks.results import Findings, Report

slow = pytest.mark.slow


def assert_fails(form, folder, check, where=""):
    """Runs the checks up to the one that is named."""
    with closing(check_accuracy(Case(form, "cpu", tiny=True), folder)) as results:
        result = next(result for result in results if result.name.startswith(check))
    assert not result.passed
    assert where in result.details["where"]


@slow
@pytest.mark.parametrize("form", FORMS)
def test_the_kernels_pass(form, tmp_path):
    case = Case(form, "cpu", layers=2 if form in ("mla", "window") else 1, tiny=True)
    results = list(check_accuracy(case, tmp_path))
    assert [result.passed for result in results] == [True] * 13, results


def test_one_key_lost_in_decode_is_found(monkeypatch, tmp_path):
    update = WorkLists.update

    def skip_a_key(lists):
        update(lists)
        pieces = lists.arrays["pieces"]
        tokens, position, first_key = pieces[:, 1], pieces[:, 3], pieces[:, 4]
        first_key[(tokens == 1) & (position >= 15) & (first_key == 0)] += 1

    monkeypatch.setattr(WorkLists, "update", skip_a_key)
    assert_fails("bf16", tmp_path, "worst element in decode", "o_proj input")


def change(name, to):
    """A fault in one argument, wherever it is given."""
    return lambda given: {name: to(given[name])} if given.get(name) is not None else {}


def only_in_bucket(bucket, fault):
    return lambda given: fault(given) if given.get("rows") == bucket else {}


PREFILL = "worst element in prefill"
# The form, the kernel, what happens to its arguments, the check that fails, and the place it names.
FAULTS = {
    "zero points": (
        "awq",
        "tiled_linear",
        change("zeros", lambda _: None),
        PREFILL,
        "_proj output",
    ),
    "window": ("window", "attend", change("WINDOW", lambda n: n + 1), PREFILL, "o_proj input"),
    "MLA": ("mla", "attend", change("q_tail", lambda x: x * 0), PREFILL, "o_proj input"),
    "experts' scales": (
        "experts",
        "grouped_linear",
        change("scales", lambda scales: scales.roll(1, 0)),
        PREFILL,
        "model.norm input",
    ),
    "top-k": ("bf16", "draw", change("top_k", lambda k: k * 0), "tokens drawn wrongly"),
    "no adapter": ("bf16", "expand", change("tiles", lambda x: x * 0), f"{PREFILL}, adapter"),
    "a hundredth in one bucket": (
        "int8",
        "tiled_linear",
        only_in_bucket(3, change("scales", lambda scales: scales * 1.01)),
        "worst element in 2 buckets",
        "bucket 3",
    ),
}


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_is_found(monkeypatch, tmp_path, fault):
    form, kernel, changes, *reported = FAULTS[fault]
    call = KernelLaunch.__call__

    def faulty(launch):
        if launch.kernel.__name__ == kernel:
            launch = replace(launch, arguments=launch.arguments | changes(launch.arguments))
        call(launch)

    monkeypatch.setattr(KernelLaunch, "__call__", faulty)
    assert_fails(form, tmp_path, *reported)


@slow
def test_a_graph_that_lacks_the_adapters_launches_is_found(monkeypatch, tmp_path):
    StandIn(monkeypatch, "cuda")
    monkeypatch.setattr("gpu_checks.accuracy.Engine", engine_with_a_wrong_graph)
    assert_fails("bf16", tmp_path, "replay against eager in 2 buckets, adapter", "bucket 8")


def engine_with_a_wrong_graph(folder, settings):
    engine = Engine(folder, replace(settings, device="cuda"))
    graphs = engine.loaded.runner.program.body.graphs
    graphs[8, True] = graphs[8, False]
    return engine


def test_an_error_that_is_not_a_number_fails():
    findings = Findings()
    for error in (0.5, float("nan"), 0.1):
        findings.add("somewhere", error, limit=1)
    assert findings.result("a check").passed is False


def test_a_case_that_crashes_or_hangs_fails_alone_and_the_check_ends(tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(
        "import os, threading\n"
        "from gpu_checks.results import Result\n"
        "def works(case, folder): yield Result('works', True, '', {})\n"
        "def raises(case, folder): raise MemoryError('none left')\n"
        "def crashes(case, folder): yield from works(case, folder); os.kill(os.getpid(), 9)\n"
        "def hangs(case, folder): threading.Event().wait()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tasks, case = import_module("tasks"), Case("bf16", "cuda")
    report = Report(tmp_path / "results.jsonl", {})
    patient = Supervisor(report, time.monotonic() + 500)
    passed = [patient.run(task, case) for task in (tasks.crashes, tasks.raises, tasks.works)]
    hurried = Supervisor(report, time.monotonic() + 0.1)
    passed += [hurried.run(tasks.hangs, case), hurried.run(tasks.works, case, required=False)]
    assert passed == [False, False, True, False, True]
    results = map(json.loads, report.out.read_text().splitlines())
    assert [(result["passed"], result["summary"][:11]) for result in results] == [
        (True, ""),
        (False, "its process"),
        (False, "MemoryError"),
        (True, ""),
        (False, "out of time"),
        (None, "out of time"),
    ]
