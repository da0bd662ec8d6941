"""Runs workloads on servers in turn, and reduces the timings to figures."""

import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import numpy as np

from playhead.cli.bench.client import Target, Timing
from playhead.cli.bench.workloads import WARM_UP, Call, Workload, make_calls
from playhead.cli.connection import ServerError
from playhead.progress import Advance

PERCENTILES = (50, 90, 99)
# A server may go on working after its last reply, which must not count against the next one.
_SETTLING_SECONDS = 0.5


@dataclass(frozen=True)
class Result:
    """The figures for one workload on one server. Latencies are pooled over the runs."""

    workload: str
    server: str
    counts: str  # "prompt" or "output" tokens.
    tokens_per_second: float  # The median of `runs`.
    runs: Sequence[float]
    ttft_ms: Mapping[str, float]
    inter_token_ms: Mapping[str, float]
    cached_share: float


def compare(
    targets: Sequence[Target],
    workloads: Sequence[Workload],
    runs: int,
    vocab: int,
    advance: Advance,
) -> list[Result]:
    """Runs each workload on each server.

    Servers take turns within each run, so that a drifting machine treats them alike.
    """
    for target in targets:
        for workload in workloads:
            if len(target.adapters) < workload.adapters:
                raise ServerError(
                    f"{target.name}: {workload.name} needs {workload.adapters} adapters, "
                    f"but {len(target.adapters)} are loaded"
                )
    # Fresh prompts each time, or a second benchmark would find the first one's in the cache.
    seed = secrets.token_hex()
    for target in targets:
        target.complete(make_calls(WARM_UP, vocab, seed)[0])
    results = []
    for workload in workloads:
        timed: list[list[list[Timing]]] = [[] for _ in targets]
        for run in range(runs):
            calls = make_calls(workload, vocab, f"{seed}/{run}")
            for target, so_far in zip(targets, timed, strict=True):
                started = time.monotonic()
                if workload.warm:
                    _drive(target, _prefixes(workload, calls), workload.clients, lambda done: None)
                so_far.append(_drive(target, calls, workload.clients, advance))
                if len(targets) > 1:
                    time.sleep(min(_SETTLING_SECONDS, (time.monotonic() - started) / 4))
        results += [_reduce(workload, t.name, each) for t, each in zip(targets, timed, strict=True)]
    return results


def _prefixes(workload: Workload, calls: list[Call]) -> list[Call]:
    """Returns a call for each client, since some servers cache a prefix for each of their slots."""
    end = workload.prefix_tokens + 1  # A prompt's last token is not always cached.
    return [Call(call.prompt[:end], 1, call.adapter) for call in calls[: workload.clients]]


def _drive(target: Target, calls: list[Call], clients: int, advance: Advance) -> list[Timing]:
    pool, timings = ThreadPoolExecutor(clients), []
    try:
        for future in as_completed([pool.submit(target.complete, call) for call in calls]):
            timings.append(future.result())
            advance(1)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return timings


def _reduce(workload: Workload, server: str, runs: list[list[Timing]]) -> Result:
    def rate(run: list[Timing]) -> float:
        tokens = sum(t.prompt_tokens if workload.counts_prompts else t.output_tokens for t in run)
        return tokens / (max(t.arrivals[-1] for t in run) - min(t.sent for t in run))

    rates, timings = [*map(rate, runs)], [timing for run in runs for timing in run]
    return Result(
        workload.name,
        server,
        "prompt" if workload.counts_prompts else "output",
        median(rates),
        rates,
        _percentiles([t.arrivals[0] - t.sent for t in timings]),
        _percentiles([b - a for t in timings for a, b in pairwise(t.arrivals)]),
        sum(t.cached_tokens for t in timings) / sum(t.prompt_tokens for t in timings),
    )


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in PERCENTILES if seconds}
