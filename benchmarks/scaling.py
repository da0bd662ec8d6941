"""Ten times the prompt, the clients or the queue; and sharing the cores with busy processes."""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from ceilings import prefill_flops
from launch import MODEL, launch, playhead

from playhead import Settings
from playhead.cli.bench.workloads import WORKLOADS, Workload
from playhead.engine.loading import describe_model
from playhead.runtime.plan.host import read_host

SHORT = Workload("short", clients=1, requests=1, input_tokens=16, output_tokens=32)
TINY = replace(SHORT, input_tokens=2, output_tokens=2)
PAIRS = {
    "prompt": [replace(SHORT, input_tokens=n, output_tokens=1) for n in (800, 8000)],
    "clients": [replace(SHORT, clients=n, requests=n) for n in (6, 60)],
    "queue": [replace(TINY, clients=n, requests=n) for n in (100, 1000)],
}
NEIGHBOURS = 2


def cost(model: str, workload: Workload) -> tuple[float, int]:
    """Seconds, and the memory that a fresh server grows by."""
    with launch("playhead", playhead(model)) as server:
        server.measure(TINY)
        before, started = server.memory("VmHWM"), time.perf_counter()
        server.measure(workload)
        return time.perf_counter() - started, server.memory("VmHWM") - before


def share_beside_neighbours(model: str, workload: Workload, runs: int) -> float:
    shares = []
    with launch("playhead", playhead(model)) as server:
        for _ in range(runs):
            alone = server.rate(workload)
            with ExitStack() as stack:
                for _ in range(NEIGHBOURS):
                    busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                    stack.callback(stack.enter_context(busy).kill)
                shares.append(server.rate(workload) / alone)
    return median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*PAIRS, "neighbours"])
    args = parser.parse_args()
    graph = describe_model(args.model, Settings()).model.graph
    for name, pair in PAIRS.items():
        if args.only and name not in args.only:
            continue
        small, large = (w.requests * prefill_flops(graph, w.input_tokens) for w in pair)
        (short, little), (long, much) = (cost(args.model, workload) for workload in pair)
        print(
            f"{name}: work {large / small:.1f}x, time {long / short:.1f}x, "
            f"memory {little / 1e6:.0f} to {much / 1e6:.0f} MB",
            flush=True,
        )
    if not args.only or "neighbours" in args.only:
        fair = read_host().cores / (read_host().cores + NEIGHBOURS)
        for workload in (WORKLOADS["single"], WORKLOADS["batch"]):
            share = share_beside_neighbours(args.model, workload, args.runs)
            print(f"{workload.name} beside busy processes: {share:.0%}; a fair share is {fair:.0%}")


if __name__ == "__main__":
    main()
