"""Start-up with --enable-torch-compile and no padding, at two request limits, cold and warm."""

import argparse
import os
import tempfile
import time
from statistics import median

from launch import launch, paired_ratio, playhead

from playhead.cli.bench.workloads import WORKLOADS

LIMITS = (4, 160)


def seconds_to_ready(command: list[str]) -> float:
    started = time.perf_counter()
    with launch("playhead", command):
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    interpreted = playhead(args.model, "--backend", "torch", "--disable-cuda-graph-padding")
    compiled = [*interpreted, "--enable-torch-compile"]
    times: dict[tuple[str, int], list[float]] = {}
    with tempfile.TemporaryDirectory() as root:
        for run in range(args.runs):
            for limit in LIMITS:
                os.environ["PLAYHEAD_CACHE_DIR"] = f"{root}/{run}-{limit}"
                for cache in ("cold", "warm"):
                    command = [*compiled, "--max-running-requests", str(limit)]
                    times.setdefault((cache, limit), []).append(seconds_to_ready(command))
        for cache in ("cold", "warm"):
            few, many = (median(times[cache, limit]) for limit in LIMITS)
            print(
                f"{cache}  {few:.1f} s and {many:.1f} s at {LIMITS}: {many / few:.2f}x", flush=True
            )
        with launch("compiled", compiled) as first, launch("interpreted", interpreted) as second:
            for workload in (WORKLOADS["single"], WORKLOADS["batch"]):
                gain = paired_ratio((first, workload), (second, workload), args.runs)
                print(f"{workload.name}, compiled / interpreted  {gain:.2f}x")


if __name__ == "__main__":
    main()
