"""`make gpu-check` passes the kernels as they are, and fails each fault that is planted in them."""

import json
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import pytest

from playhead import Engine
from playhead.backends.triton.launches import KernelLaunch
from playhead.backends.triton.lists import WorkLists
from tests.support.devices import StandIn

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import gpu_check
from gpu_checks.accuracy import check_accuracy
from gpu_checks.forms import CHECKED_FORMS, Case
from gpu_checks.results import Findings, Report, Result
from gpu_checks.speed import measure_speed
from gpu_checks.workers import Worker, supervise

slow = pytest.mark.slow


def assert_fails(form, folder, check, where=""):
    """Runs the checks up to the one that is named."""
    with closing(check_accuracy(Case(form, "cpu", tiny=True), folder)) as results:
        result = next(result for result in results if result.name.startswith(check))
    assert not result.passed
    assert where in result.details["where"]


@slow
@pytest.mark.parametrize("form", CHECKED_FORMS)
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


TASKS = """
import os, threading
from gpu_checks.results import Result
from gpu_checks.workers import Turn

def works(case, folder): yield Result("works", True, "", {})
def raises(case, folder): raise MemoryError("none left")
def crashes(case, folder): yield from works(case, folder); os.kill(os.getpid(), 9)
def hangs(case, folder): threading.Event().wait()
def takes_a_turn(case, folder):
    yield Result("ready", None, "ready", {})
    yield Turn()
    yield Result("alone", None, "alone", {})
"""


def supervised(tasks, folder, monkeypatch, seconds=500):
    """Returns whether each task has passed, and the start of each result."""
    (folder / "tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(folder)
    report, deadline = Report(folder / "results.jsonl", {}, 0), time.monotonic() + seconds
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(f"tasks:{task}")) for task in tasks]
        work = [(worker, Case("bf16", "cuda")) for worker in workers]
        passed = supervise(work, report, 1, deadline, deadline)
    assert passed == all(worker.passed for worker in workers)
    results = map(json.loads, report.out.read_text().splitlines())
    return [w.passed for w in workers], [(r["passed"], r["summary"][:11]) for r in results]


def test_a_case_that_crashes_fails_alone_and_turns_come_after_the_rest(tmp_path, monkeypatch):
    tasks = "takes_a_turn", "crashes", "raises", "works"
    passed, results = supervised(tasks, tmp_path, monkeypatch)
    assert passed == [True, False, False, True]
    assert results == [
        (None, "ready"),
        (True, ""),
        (False, "its process"),
        (False, "MemoryError"),
        (True, ""),
        (None, "alone"),
    ]


def test_a_case_that_hangs_is_stopped(tmp_path, monkeypatch):
    assert supervised(["hangs"], tmp_path, monkeypatch, 0.1) == ([False], [(False, "out of time")])


def measured(task, case, folder):
    return {each.name: each.details for each in task(case, folder) if isinstance(each, Result)}


@slow
def test_decode_counts_the_weights_the_experts_in_use_and_the_cache(tmp_path):
    case = Case("v2-lite", "cpu", layers=2, tiny=True, loads=("decode-1",))
    decode = measured(measure_speed, case, tmp_path)["decode-1"]
    width, heads, latent, head, context = 128, 2, 64, 16, 18
    attention = (
        width * (heads * 2 * head + latent + head + heads * head) + latent * heads * 2 * head
    )
    mlp, router, logits = 3 * width * width, 4 * width, 300 * width
    weights = 2 * attention + mlp + (2 + 2) * mlp + router + logits  # Two routed, and two shared.
    assert (decode["last_context"], decode["experts_in_use"]) == (context, [2])
    assert decode["bytes"] == 2 * (weights + 2 * context * (latent + head))
    assert decode["tokens_per_second"] == pytest.approx(1 / decode["step_seconds"])


@slow
def test_the_speed_run_measures_each_load_with_and_without_adapters(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    out = tmp_path / "results.jsonl"
    flags = "--speed --peer --tiny --device cpu --forms 14b-awq --loads decode-64 prefill"
    assert gpu_check.main([*flags.split(), "--set", "random_seed=1", "--out", str(out)]) == 0
    lines = [json.loads(line) for line in out.read_text().splitlines()]
    assert all(line["settings"] == {"random_seed": 1} for line in lines)
    details = {line["name"]: line["details"] for line in lines}
    for load in ("decode-64", "prefill", "decode-64, 8 adapters", "prefill, 8 adapters"):
        assert details[load]["tokens_per_second"] > 0
        assert details[f"{load}, slowest kernels"]["slowest"]
    assert details["decode-64, 8 adapters"]["bytes"] > details["decode-64"]["bytes"]
    assert "Loading weights" in details["start, with its kernels compiled"]["phases"]
    assert "decode-1, Transformers' generate" in details


def run(flags, folder, monkeypatch):
    """Runs the command at toy size, and returns the lines of its JSON."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    out = folder / "results.jsonl"
    assert gpu_check.main([*flags.split(), "--tiny", "--device", "cpu", "--out", str(out)]) == 0
    return [json.loads(line) for line in out.read_text().splitlines()]


@slow
def test_the_kernels_run_times_each_op_against_its_roofline_and_pytorch(tmp_path, monkeypatch):
    lines = run("--kernels --forms 14b-awq --loads decode-64", tmp_path, monkeypatch)
    details = {line["name"].removeprefix("decode-64, "): line["details"] for line in lines}
    ceilings, head = details["ceilings"], details["Linear 300x128"]
    assert (head["rows"], head["flops"]) == (2, 2 * 2 * 300 * 128)
    assert head["bytes"] == 2 * (300 * 128 + 2 * (128 + 300 + 1024))  # With the spare logits.
    assert head["roofline_seconds"] == max(
        head["bytes"] / ceilings["bytes_per_second"], head["flops"] / ceilings["flops_per_second"]
    )
    projection = "Linear 256x128 int4"
    assert details[f"{projection} with adapters"]["bytes"] > details[projection]["bytes"]
    for name in (projection, "RotaryAttention 128+64+64", "RmsNorm 128", "Sample 1324 top-p"):
        assert details[name]["seconds"] > 0
        assert details[name]["torch_seconds"] > 0
        assert name in lines[-1]["summary"]
    assert not any("torch_error" in each for each in details.values())
