"""Measures one case: its start, its memory against the plan, and its tokens a second."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from gpu_checks.forms import Case
from gpu_checks.models import random_model, random_prompt, save_model
from gpu_checks.results import Result
from playhead import Engine, SamplingParams, Settings
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton.backend import TritonBackend
from playhead.progress import format_bytes

# Requests, tokens in and tokens out. A load with one out counts the tokens in.
_LOADS = {"single": (1, 16, 96), "prefill": (1, 2048, 1), "batch": (64, 64, 64)}
_TINY_LOADS = {"single": (1, 2, 2)}


def measure_speed(case: Case, folder: Path) -> Iterator[Result]:
    model = random_model(case)
    save_model(case, model, folder)
    model.to(getattr(torch, case.dtype))
    settings = Settings(
        device=case.device, dtype=case.dtype, max_total_tokens=32768, disable_radix_cache=True
    )
    if case.tiny:
        settings = replace(settings, backend="triton", max_total_tokens=256)

    runtime = Runtime(PLATFORMS[case.device])
    before, started = runtime.memory(), time.perf_counter()
    with Engine(folder, settings) as engine:
        seconds, ready = time.perf_counter() - started, runtime.memory()
        summary = f"{seconds:.1f} s, {engine.loaded.summary['Graph']}"
        yield Result("start, with compiling and capture", None, summary, {"seconds": seconds})
        backend, plan = engine.loaded.backend, engine.loaded.plan
        if before and ready:
            planned = plan.memory.total - plan.memory.reserve
            yield _memory("all memory", before.free - ready.free, planned)
        yield from _throughput(engine, model, case)
        if ready and isinstance(backend, TritonBackend):
            with_graphs = runtime.memory()
            backend.runtime.release_graphs()
            without = runtime.memory()
            assert with_graphs
            assert without
            freed = without.free - with_graphs.free
            yield _memory("memory freed with the graphs", freed, backend.graph_bytes(plan.layout))


def _memory(name: str, used: int, planned: int) -> Result:
    summary = f"{format_bytes(used)}, planned {format_bytes(planned)}"
    return Result(name, None, summary, {"bytes": used, "planned_bytes": planned})


def _throughput(engine: Engine, model: Any, case: Case) -> Iterator[Result]:
    loads, runs = (_TINY_LOADS, 1) if case.tiny else (_LOADS, 3)
    runner, weights = engine.loaded.runner, engine.loaded.plan.memory.weights
    memory = torch.ones(weights // 4, device=model.device)
    reading = _seconds(lambda: float(sum(memory.sum() for _ in range(8))), runs)
    bandwidth = 8 * memory.nbytes / reading
    for label, (count, length, new) in loads.items():
        ids = torch.tensor(random_prompt(model, count * length), device=model.device).view(
            count, -1
        )
        params = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True)
        ours = partial(engine.generate_many, ids.tolist(), params)
        replayed = _seconds(ours, runs)
        runner.eager = True
        eager = _seconds(ours, 1)
        runner.eager = False
        theirs = _seconds(partial(_generate, model, ids, new), 1)

        rate = count * (length if new == 1 else new) / replayed
        details = {
            "tokens_per_second": rate,
            "times_eager": eager / replayed,
            "times_transformers": theirs / replayed,
        }
        summary = f"{rate:,.0f} tokens/s, {eager / replayed:.2f}x eager"
        summary += f", {theirs / replayed:.2f}x Transformers"
        if count == 1 and new > 1:
            share = details["share_of_bandwidth"] = rate * weights / bandwidth
            summary += f", {share:.0%} of the read bandwidth of {bandwidth / 1e9:,.0f} GB/s"
        yield Result(label, None, summary, details)


def _generate(model: Any, ids: torch.Tensor, new: int) -> object:
    return model.generate(ids, max_new_tokens=new, do_sample=False).tolist()


def _seconds(work: Callable[[], object], runs: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    once()
    return median(once() for _ in range(runs))
