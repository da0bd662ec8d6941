"""Measures a whole model: its start, its memory against the plan, and its tokens a second."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch

from gpu_checks.forms import Case
from gpu_checks.loads import MOST_STEPS, HeldStep, fill_cache, held_step, settings_for
from gpu_checks.repeated import FEW_LAYERS, RepeatedModel
from gpu_checks.results import Result, attempted, failure
from gpu_checks.start import Start, release_memory
from gpu_checks.timing import Ceilings, measure_ceilings, synchronize
from gpu_checks.workers import Turn
from playhead import Engine, Settings
from playhead.runtime.runner import play

_SLOWEST_LISTED = 10
_SLOWEST_PRINTED = 4


def measure_speed(case: Case, folder: Path) -> Iterator[Result | Turn]:
    """A few layers compile all the kernels, beside the other cases. The rest needs the device."""
    model, settings = RepeatedModel(case, folder), settings_for(case)
    model.write_adapters()
    yield _first_start(case, model, settings)
    release_memory(case)

    yield Turn()
    ceilings = measure_ceilings(case)
    yield ceilings.result()
    with Start(case) as start:
        engine = model.open(settings, case.layers, show_progress=True)
    yield start.time_result("start, with its kernels compiled", engine)
    yield from start.memory_results(engine)

    fill_cache(engine)
    runs = [_Run(case, engine, name, ()) for name in case.loads]
    yield from _throughputs(runs, ceilings)
    if case.form.adapters:
        started = time.perf_counter()
        adapters = model.load_adapters(engine)
        seconds = time.perf_counter() - started
        yield Result(
            f"loading {len(adapters)} adapters", None, f"{seconds:.1f} s", {"seconds": seconds}
        )
        adapted = [replace(run, adapters=adapters) for run in runs]
        yield from _throughputs(adapted, ceilings)
        runs += adapted
    # These come last, since launches stay slower once the profiler has run.
    for run in reversed(runs) if case.profiles else ():
        yield from attempted(f"{run.name}, slowest kernels", run.slowest_kernels)


def _throughputs(runs: Sequence["_Run"], ceilings: Ceilings) -> Iterator[Result]:
    for run in runs:
        yield from attempted(run.name, partial(run.throughput, ceilings))


def _first_start(case: Case, model: RepeatedModel, settings: Settings) -> Result:
    layers = min(FEW_LAYERS, case.config()["num_hidden_layers"])
    # If it is paused while another case has its turn, it should hold little memory.
    settings = replace(settings, max_total_tokens=min(settings.max_total_tokens or 1, 16384))
    with Start(case) as start:
        engine = model.open(settings, layers, show_progress=True)
    with engine:
        return start.time_result(f"first start, {layers} layers, beside other cases", engine)


@dataclass(frozen=True)
class _Run:
    """One load on one engine."""

    case: Case
    engine: Engine
    load: str
    adapters: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.load}, {len(self.adapters)} adapters" if self.adapters else self.load

    def throughput(self, ceilings: Ceilings) -> Iterator[Result]:
        is_decode = self.case.load(self.load).tokens == 1
        yield self._decode(ceilings) if is_decode else self._prefill(ceilings)

    def slowest_kernels(self) -> Iterator[Result]:
        load, name = self.case.load(self.load), f"{self.name}, slowest kernels"
        with held_step(self.engine, load, adapters=self.adapters) as step:
            try:
                kernels = _profile(step, self.case.device, replays=3 if load.tokens == 1 else 1)
            except Exception as error:  # Some machines forbid it.
                yield failure(name, error)._replace(passed=None)
                return
        summary = ", ".join(
            f"{kernel['name']:.24} {1e3 * kernel['seconds']:.2f}"
            for kernel in kernels[:_SLOWEST_PRINTED]
        )
        details = {
            "launches": sum(kernel["count"] for kernel in kernels),
            "seconds": sum(kernel["seconds"] for kernel in kernels),
            "slowest": kernels[:_SLOWEST_LISTED],
        }
        yield Result(name, None, f"{summary} ms" if kernels else "the profiler saw none", details)

    def _decode(self, ceilings: Ceilings) -> Result:
        load = self.case.load(self.load)
        warm_up, steps = (0, 2) if self.case.tiny else (8, MOST_STEPS)
        with held_step(self.engine, load, steps, self.adapters) as step:
            steady = [each for each in step.steps if each.is_full][warm_up:]
            walls = [later.started - earlier.started for earlier, later in pairwise(steady)]
            wall = mean(walls)
            device = median(each.device_seconds for each in steady)
            context = median(span.end for span in step.spans)
            experts = step.experts_in_use()
            read = step.adapter_bytes + sum(step.cost(op, experts).bytes for op in step.ops())
            eager = _eager_seconds(step, self.case.device, 1 if self.case.tiny else 3)
        share = read / wall / ceilings.bytes_per_second
        details = {
            "tokens_per_second": load.streams / wall,
            "step_seconds": wall,
            "median_step_seconds": median(walls),
            "device_seconds": device,
            "eager_seconds": eager,
            "last_context": context,
            "bytes": read,
            "experts_in_use": list(experts.values()),
            "share_of_bandwidth": share,
            "device_share_of_bandwidth": read / device / ceilings.bytes_per_second,
        }
        summary = (
            f"{load.streams / wall:,.0f} tokens/s; a step {1e3 * wall:.2f} ms, device "
            f"{1e3 * device:.2f}, eager {1e3 * eager:.2f}; {read / 1e9:.1f} GB at {share:.0%} of "
            "the bandwidth"
        )
        return Result(self.name, None, summary, details)

    def _prefill(self, ceilings: Ceilings) -> Result:
        load = self.case.load(self.load)
        with held_step(self.engine, load, adapters=self.adapters):
            pass  # A graph's first replay also uploads it.
        with held_step(self.engine, load, adapters=self.adapters) as step:
            device = sum(each.device_seconds for each in step.steps)
            costs = [step.cost(op, {}) for op in step.ops()]
        flops = sum(cost.flops + cost.integer_ops for cost in costs)
        # The operations are those of the last chunk, if the prompt was cut.
        share = flops / step.steps[-1].device_seconds / ceilings.flops_per_second
        details = {
            "tokens_per_second": load.tokens / step.seconds,
            "seconds": step.seconds,
            "device_seconds": device,
            "steps": len(step.steps),
            "flops": flops,
            "share_of_mm_rate": share,
        }
        summary = (
            f"{load.tokens / step.seconds:,.0f} tokens/s; {1e3 * step.seconds:.1f} ms, device "
            f"{1e3 * device:.1f}; {share:.0%} of the torch.mm rate"
        )
        return Result(self.name, None, summary, details)


def _eager_seconds(step: HeldStep, device: str, repeats: int) -> float:
    """Times the step with its ops launched one by one, as `--disable-cuda-graph` has them."""

    def launch(times: int) -> None:
        for _ in range(times):
            play(step.program.body, eager=True)
            play(step.program.head, eager=True)
        synchronize(device)

    launch(1)  # The first also makes the lists of launches.
    started = time.perf_counter()
    launch(repeats)
    return (time.perf_counter() - started) / repeats


def _profile(step: HeldStep, device: str, replays: int) -> list[dict[str, Any]]:
    """Returns each kernel's launches and time in one step, the slowest first.

    A kernel may start early and wait for the one before it, so its time counts from that one's end.
    """
    kind = device.upper()
    activities = [getattr(torch.profiler.ProfilerActivity, kind)]
    with torch.profiler.profile(activities=activities, acc_events=True) as run:
        for _ in range(replays):
            step.replay()
        synchronize(device)
    times: dict[str, list[float]] = defaultdict(list)
    events, last_end = [each for each in run.events() if each.device_type.name == kind], 0.0
    for event in sorted(events, key=lambda each: each.time_range.end):
        start, end = event.time_range.start, event.time_range.end
        times[event.name].append((end - max(start, last_end)) / 1e6)
        last_end = end
    return [
        {"name": name[:200], "count": len(each) / replays, "seconds": sum(each) / replays}
        for name, each in sorted(times.items(), key=lambda pair: -sum(pair[1]))
    ]
