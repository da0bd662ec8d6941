"""`make gpu-check` passes the kernels as they are, and fails each fault that is planted in them."""

import json
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from playhead import Engine
from playhead.backends.contract import DeviceMemory
from playhead.backends.triton.launches import KernelLaunch
from playhead.backends.triton.lists import WorkLists
from playhead.backends.triton.self_check.run import SelfCheck
from playhead.backends.triton.table import Problem
from playhead.backends.triton.tuned import tuned_path, write_tuned
from playhead.graph.ops import RmsNorm
from playhead.runtime.plan.host import Host
from playhead.runtime.plan.machine import choose_backend
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan
from tests.support.devices import StandIn

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import gpu_check
from gpu_checks.accuracy import check_accuracy
from gpu_checks.forms import CHECKED_FORMS, FORMS, KERNEL_FORMS, MEASURED_FORMS, TINY_TILES, Case
from gpu_checks.kernels import measure_kernels
from gpu_checks.loads import settings_for
from gpu_checks.reference import through_fp8
from gpu_checks.repeated import FEW_LAYERS, write_config
from gpu_checks.results import Findings, Report, Result, attempted
from gpu_checks.self_check import self_check_reported
from gpu_checks.speed import measure_speed
from gpu_checks.traffic import workload_for
from gpu_checks.workers import Worker, supervise

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _tiny_tiles(monkeypatch, small_device):
    for name, value in TINY_TILES.items():
        monkeypatch.setattr(f"playhead.backends.triton.tiles.{name}", value)


def layers_of(form):
    return 2 if FORMS[form].by_layer or "hybrid" in form else 1


def result_of(form, folder, check):
    """Runs the checks up to the one that is named."""
    checks = ("determinism" if "differ" in check else "accuracy",)
    case = Case(form, "cpu", layers_of(form), tiny=True, checks=checks)
    with closing(check_accuracy(case, folder)) as results:
        return next(result for result in results if result.name.startswith(check))


def assert_fails(form, folder, check, where=""):
    result = result_of(form, folder, check)
    assert not result.passed
    assert where in result.details["where"]


@slow
@pytest.mark.parametrize("form", CHECKED_FORMS)
def test_the_kernels_pass(form, tmp_path):
    case = Case(form, "cpu", layers_of(form), tiny=True, checks=("accuracy",))
    results = list(check_accuracy(case, tmp_path))
    assert [result.passed for result in results] == [True] * 13, [
        (result.name, result.summary) for result in results if not result.passed
    ]


@slow
@pytest.mark.usefixtures("tensor_cores")
@pytest.mark.parametrize("form", ["awq", "sparse"])
def test_deterministic_inference_passes(tmp_path, form):
    case = Case(form, "cpu", layers_of(form), tiny=True, checks=("determinism",))
    results = list(check_accuracy(case, tmp_path))
    assert [result.passed for result in results] == [True] * 7, results


@slow
def test_one_key_lost_in_decode_is_found(monkeypatch, tmp_path):
    update = WorkLists.update

    def skip_a_key(lists):
        update(lists)
        pieces = lists.arrays["narrow_pieces"]
        tokens, position, first_key = pieces[:, 1], pieces[:, 3], pieces[:, 4]
        first_key[(tokens == 1) & (position >= 17) & (first_key == 0)] += 1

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
        change("HAS_ZEROS", lambda _: False),
        PREFILL,
        "_proj output",
    ),
    "FP8 scales": (
        "fp8-blocks",
        "tiled_linear",
        change("scales", lambda scales: scales.flip(-1)),
        PREFILL,
        "_proj output",
    ),
    "window": ("window", "attend", change("WINDOW", lambda n: n + 1), PREFILL, "o_proj input"),
    "absorbed MLA": (
        "mla",
        "attend",
        change("q_tail", lambda x: x * 0),
        "worst element in decode",
        "o_proj input",
    ),
    "expanded MLA": (
        "mla",
        "expand_latents",
        change("value_weights", lambda x: x.roll(1, 0)),
        PREFILL,
        "o_proj input",
    ),
    "experts' scales": (
        "experts",
        "grouped_linear",
        change("scales", lambda scales: scales.roll(1, 0)),
        PREFILL,
        "model.norm input",
    ),
    "a lost state": (
        "hybrid",
        "scan_steps",
        change("blocks", lambda blocks: blocks * 0),
        "worst element in decode",
        "out_proj input",
    ),
    "other keys selected": (
        "sparse",
        "score_keys",
        change("HEADS", lambda heads: heads - 4),
        PREFILL,
        "indexer selection",
    ),
    "sparse scores": (
        "sparse",
        "attend_sparse",
        change("SCALE", lambda scale: scale * 1.1),
        PREFILL,
        "o_proj input",
    ),
    "no Sinkhorn": (
        "streams",
        "read_streams",
        change("ITERATIONS", lambda _: 1),
        PREFILL,
        "norm input",
    ),
    "decays by channel": (
        "streams",
        "scan_steps",
        change("dt_bias", lambda bias: bias.flip(-1)),
        PREFILL,
        "o_proj input",
    ),
    "Mamba's steps": (
        "mamba",
        "scan_steps",
        change("a_log", lambda a_log: a_log + 1),
        PREFILL,
        "out_proj input",
    ),
    "FP4 scales": (
        "mxfp4",
        "grouped_linear",
        change("scales", lambda scales: scales.roll(1, 0)),
        PREFILL,
        "norm input",
    ),
    "the cache's scales": (
        "fp8-cache",
        "attend",
        change("cache_scales", lambda scales: scales.flip(0)),
        PREFILL,
        "o_proj input",
    ),
    "top-k": ("bf16", "find_cut", change("top_k", lambda k: k * 0), "tokens drawn wrongly"),
    "no adapter": ("bf16", "expand", change("tiles", lambda x: x * 0), f"{PREFILL}, adapter"),
    "a hundredth in one bucket": (
        "int8",
        "tiled_linear",
        only_in_bucket(3, change("scales", lambda scales: scales * 1.01)),
        "worst element in 2 buckets",
        "bucket 3",
    ),
    "a rounding that depends on the bucket": (
        "int8",
        "tiled_linear",
        only_in_bucket(3, change("x", lambda x: x * 1.001)),
        "tokens that differ in chunks",
        "the last 2 apart",
    ),
}


def plant(monkeypatch, kernel, changes):
    call = KernelLaunch.__call__

    def faulty(launch):
        if launch.kernel.__name__ == kernel:
            launch = replace(launch, arguments=launch.arguments | changes(launch.arguments))
        call(launch)

    monkeypatch.setattr(KernelLaunch, "__call__", faulty)


@slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_kernel_is_found(monkeypatch, tmp_path, fault):
    form, kernel, changes, *reported = FAULTS[fault]
    plant(monkeypatch, kernel, changes)
    assert_fails(form, tmp_path, *reported)


@slow
@pytest.mark.parametrize(("bucket", "is_allowed"), [(8, True), (3, False)])
def test_fp8_linears_may_round_their_inputs_only_on_many_rows(
    monkeypatch, tmp_path, bucket, is_allowed
):
    plant(monkeypatch, "tiled_linear", only_in_bucket(bucket, change("x", through_fp8)))
    assert result_of("fp8-blocks", tmp_path, "worst element in 2 buckets").passed is is_allowed


@slow
def test_a_mismatch_at_start_is_reported_at_each_start_and_the_checks_go_on(monkeypatch, tmp_path):
    # The interpreter checks nothing at start unless it is taken for a GPU.
    monkeypatch.setattr("playhead.backends.triton.recording.INTERPRETED", False)
    monkeypatch.setattr("playhead.backends.triton.recording._compile", lambda *given: None)
    cases = SelfCheck._cases
    monkeypatch.setattr(
        SelfCheck, "_cases", lambda s: (c for c in cases(s) if isinstance(c[0].ops[c[1]], RmsNorm))
    )
    plant(monkeypatch, "rms_norm", change("gains", lambda gains: gains * 1.2))
    reported = []
    with self_check_reported(reported.append):
        for folder in (tmp_path / "first", tmp_path / "second"):
            folder.mkdir()
            assert_fails("bf16", folder, PREFILL, "norm output")
    assert [result.passed for result in reported] == [False, False]
    assert "RmsNorm of model.layers.0.input_layernorm does not match" in reported[0].summary
    assert any("and an adapter" in line for line in reported[0].details["failed"])


@slow
def test_a_graph_that_lacks_the_adapters_launches_is_found(monkeypatch, tmp_path):
    StandIn(monkeypatch, "cuda")
    monkeypatch.setattr("gpu_checks.accuracy.Engine", engine_with_a_wrong_graph)
    assert_fails("bf16", tmp_path, "replay against eager in 2 buckets, adapter", "bucket 8")


def engine_with_a_wrong_graph(folder, settings):
    engine = Engine(folder, replace(settings, device="cuda"))
    graphs = engine.core.model.runner.program.body.graphs
    graphs[8, True] = graphs[8, False]
    return engine


def test_an_error_that_is_not_a_number_fails():
    findings = Findings()
    for error in (0.5, float("nan"), 0.1):
        findings.add("somewhere", error, limit=1)
    assert findings.result("a check").passed is False


TASKS = """
import logging, os, threading, time
from pathlib import Path
from gpu_checks.results import Result
from gpu_checks.workers import Turn

def works(case, folder): yield Result("works", True, "", {})
def raises(case, folder): raise MemoryError("none left")
def crashes(case, folder): yield from works(case, folder); os.kill(os.getpid(), 11)
def hangs(case, folder): threading.Event().wait()
def takes_a_turn(case, folder):
    yield Result("ready", None, "ready", {})
    yield Turn()
    yield Result("alone", None, "alone", {})
def hangs_in_its_turn(case, folder): yield Turn(); hangs(case, folder)
def logs(case, folder):
    try: 1 / 0
    except Exception: logging.getLogger("playhead.core.loop").exception("the loop has failed")
    yield from works(case, folder)
def reads_tiles(case, folder):
    from playhead.backends.triton.tuned import read_tuned, tuned_path
    yield Result("tiles", None, str([*read_tuned(tuned_path("a GPU")).values()]), {})
def is_late(case, folder):
    while "alone" not in Path(os.environ["RESULTS"]).read_text(): time.sleep(0.05)
    yield from takes_a_turn(case, folder)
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


@slow
def test_each_kind_of_failure_leaves_its_traceback_and_spares_the_next_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_checks.workers.MOST_SILENT_SECONDS", 2)
    tasks = "crashes", "raises", "logs", "hangs_in_its_turn", "takes_a_turn"
    passed, _ = supervised(tasks, tmp_path, monkeypatch)
    assert passed == [False, False, False, False, True]
    results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    failed = [result for result in results if result["passed"] is False]
    for task, result in zip(tasks[:4], failed, strict=True):
        assert f"in {task}\n" in result["details"]["traceback"]


def test_a_case_takes_the_tiles_that_were_tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYHEAD_CACHE_DIR", str(tmp_path / "cache"))
    write_tuned(tuned_path("a GPU"), {Problem("int4", "float16", 16, 128, 128): "mm"})
    assert supervised(["reads_tiles"], tmp_path, monkeypatch) == ([True], [(None, "['mm']")])


def test_a_case_that_is_late_goes_on_after_the_others_turns(tmp_path, monkeypatch):
    (tmp_path / "tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)
    report, case = Report(tmp_path / "results.jsonl", {}, 0), Case("bf16", "cuda")
    monkeypatch.setenv("RESULTS", str(report.out))
    with Worker("tasks:is_late") as late, Worker("tasks:takes_a_turn") as ready:
        ready.advance(case, report, time.monotonic() + 500)
        now = time.monotonic()
        assert supervise([(late, case), (ready, case)], report, 1, now + 0.2, now + 500)
    names = [json.loads(line)["name"] for line in report.out.read_text().splitlines()]
    assert names == ["ready", "alone", "ready", "alone"]


def test_an_exception_in_one_check_keeps_its_results_and_becomes_a_failure():
    def check():
        yield Result("first", True, "", {})
        raise MemoryError("none left")

    first, second = attempted("second", check)
    assert (first.passed, second.passed, second.name) == (True, False, "second")
    assert second.summary.startswith("MemoryError('none left') at test_gpu_check.py:")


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
def test_a_long_prompts_attention_counts_as_expanded_and_decodes_as_absorbed(tmp_path):
    case = Case("v2-lite", "cpu", tiny=True, loads=("decode-1", "prefill"))
    rows = measured(measure_kernels, case, tmp_path)
    heads, latent, head, pairs = 2, 64, 16, sum(range(1, 9))
    expanded = rows["prefill, ExpandedAttention 32+32+32"]
    assert expanded["flops"] == 2 * heads * (pairs * 3 * head + 8 * latent * 2 * head)
    assert expanded["torch_seconds"] > 0
    assert rows["prefill, LatentAttention 128+64+16+32"]["flops"] == 0
    absorbed = rows["decode-1, LatentAttention 128+64+16+32"]
    assert absorbed["flops"] == 2 * heads * 17 * (2 * latent + head)
    assert "decode-1, ExpandedAttention 32+32+32" not in rows


@slow
def test_a_hybrid_is_measured_whole_and_op_by_op(tmp_path):
    case = Case("9b-hybrid", "cpu", layers=2, tiny=True, loads=("decode-64", "prefill"))
    whole = measured(measure_speed, replace(case, profiles=False), tmp_path)
    assert min(whole[load]["tokens_per_second"] for load in case.loads) > 0
    rows = measured(measure_kernels, case, tmp_path)
    for load in case.loads:
        [scan] = [row for name, row in rows.items() if name.startswith(f"{load}, DeltaRule")]
        assert scan["bytes"] > 2 * 2 * 16 * 16 * 4  # Two heads' states, read and written.


# The kinds of op that only this form has, or has in a shape of its own.
OPS = {
    "8b-nvfp4": {"Linear", "RotaryAttention"},
    "gpt-oss": {"Grouped"},
    "nemotron": {"Mamba2"},
    "v3.2": {"LayerNorm", "Select", "SparseAttention"},
    "glm-flash": {"DeltaRule", "ReadStreams", "WriteStreams"},
    "v4-flash": {"Select", "SparseAttention"},
}


@slow
@pytest.mark.parametrize("form", [name for name in KERNEL_FORMS if name not in MEASURED_FORMS])
def test_the_newer_ops_are_timed_against_their_rooflines_and_pytorch(tmp_path, monkeypatch, form):
    monkeypatch.setattr("gpu_checks.kernels._SAMPLERS", {})
    case = Case(form, "cpu", layers_of(form), tiny=True, loads=("decode-64", "prefill"))
    results = [each for each in measure_kernels(case, tmp_path) if isinstance(each, Result)]
    assert not [each.summary for each in results if each.passed is False]
    rows = [each.details for each in results if "op" in each.details]
    assert not [row["torch_error"] for row in rows if "torch_error" in row]
    compared = {row["op"].split()[0] for row in rows if row["torch_seconds"] and row["bytes"]}
    assert compared >= OPS[form]


def planned_bytes(case, settings, folder):
    write_config(case, folder)
    model, memory = configure_model(str(folder), settings), DeviceMemory(79 << 30, 79 << 30)
    plan = make_plan(model.bind(None), settings, choose_backend(settings, Host(1, 1 << 30)), memory)
    return plan.memory.total - plan.memory.reserve


@pytest.mark.parametrize("form", CHECKED_FORMS)
def test_a_checked_form_leaves_room_for_its_reference_at_its_real_size(tmp_path, form):
    case = Case(form, "cuda", layers=2)
    assert planned_bytes(case, workload_for(case).settings, tmp_path) < 5 << 30


def test_each_wave_of_the_kernels_run_fits_one_card_at_its_real_size(tmp_path):
    depths = {name: form.sizes["num_hidden_layers"] for name, form in KERNEL_FORMS.items()}
    cases = [Case(name, "cuda", min(FEW_LAYERS, depth)) for name, depth in depths.items()]
    sizes = [planned_bytes(case, settings_for(case), tmp_path) for case in cases]
    for first in range(0, len(sizes), gpu_check.WAVE):
        assert sum(sizes[first : first + gpu_check.WAVE]) < 60 << 30


def test_each_wave_gets_an_equal_share_of_the_time_that_is_left(monkeypatch):
    now, waves = [0], []

    def supervise(work, report, jobs, ready_by, deadline):
        waves.append((work, deadline))
        now[0] += 60
        return work != [6]

    monkeypatch.setattr(gpu_check, "supervise", supervise)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert not gpu_check._measure_in_waves([*range(7)], None, 1, deadline=500)
    assert waves == [([0, 1, 2, 3, 4, 5], 250), ([6], 500)]


HASTENED = """
from gpu_checks.kernels import measure_kernels as kernels
from gpu_checks.speed import measure_speed as speed
from tests.support.interpreter import hasten_interpreter
hasten_interpreter()
"""


def run(flags, folder, monkeypatch):
    """Runs the command at toy size, and returns the lines of its JSON."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (folder / "hastened.py").write_text(HASTENED)
    monkeypatch.syspath_prepend(folder)
    for name in ("kernels", "speed"):
        monkeypatch.setitem(gpu_check._TASKS, name, f"hastened:{name}")
    out = folder / "results.jsonl"
    assert gpu_check.main([*flags.split(), "--tiny", "--device", "cpu", "--out", str(out)]) == 0
    return [json.loads(line) for line in out.read_text().splitlines()]


@slow
def test_the_speed_run_measures_each_load_with_and_without_adapters(tmp_path, monkeypatch):
    flags = "--speed --peer --forms 14b-awq --loads decode-64 prefill --set random_seed=1"
    lines = run(flags, tmp_path, monkeypatch)
    assert all(line["settings"] == {"random_seed": 1} for line in lines)
    details = {line["name"]: line["details"] for line in lines}
    for load in ("decode-64", "prefill", "decode-64, 8 adapters", "prefill, 8 adapters"):
        assert details[load]["tokens_per_second"] > 0
        assert details[f"{load}, slowest kernels"]["slowest"]
    assert details["decode-64, 8 adapters"]["bytes"] > details["decode-64"]["bytes"]
    assert "Loading weights" in details["start, with its kernels compiled"]["phases"]
    for load, tokens in (("decode-64", 2), ("prefill", 8)):
        peer = details[f"{load}, Transformers' generate"]
        assert peer["tokens_per_second"] * peer["step_seconds"] == pytest.approx(tokens)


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
