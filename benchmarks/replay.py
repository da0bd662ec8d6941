"""The time that a busy server spends outside the replay, and what replay gains over eager."""

import argparse
import gc
import subprocess
import sys
import threading
from dataclasses import replace
from statistics import median

from launch import MODEL, launch, paired_ratio, playhead

from playhead import AsyncEngine, Settings
from playhead.cli.bench.profile import Timed
from playhead.cli.bench.workloads import WORKLOADS
from playhead.server.app import create_app
from playhead.server.http.guard import Traffic
from playhead.server.http.listening import reserve_address, start_listening
from playhead.server.http.uvicorn_server import DrainingServer
from playhead.server.service import Service


def share_outside(model: str, quantization: str, runs: int) -> float:
    """By the replay loop's own clock, so waiting for the GIL afterwards counts as outside."""
    log: list[list[float]] = []
    with (
        reserve_address("127.0.0.1", 0) as listener,
        AsyncEngine(model, Settings(quantization=quantization)) as engine,
    ):
        runner = engine.core.model.runner
        body, head = Timed(runner.program.body, log), Timed(runner.program.head, log)
        runner.program = replace(runner.program, body=body, head=head)
        app = create_app(Service(engine, [model]), traffic := Traffic())
        server = DrainingServer(app, traffic, engine.close, drain_seconds=0)
        gc.freeze()
        client = [sys.executable, "-m", "playhead", "bench", start_listening(listener)]
        client += ["--clients", "16", "--input-tokens", "16", "--output-tokens", "128"]
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        shares = []
        for _ in range(runs):
            log.clear()
            subprocess.run([*client, "--runs", "1"], check=True, capture_output=True)
            steady = log[len(log) // 4 : -len(log) // 4]  # All 16 are decoding.
            inside = sum(times[-1] - times[0] for times in steady)
            shares.append(1 - inside / (steady[-1][-1] - steady[0][0]))
        server.stop()
        thread.join()
    return median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    for kind in ("auto", "int4"):
        print(f"{kind}  outside the replay  {share_outside(args.model, kind, args.runs):.1%}")
        command = playhead(args.model, "--quantization", kind)
        with (
            launch("replayed", command) as replayed,
            launch("eager", [*command, "--disable-cuda-graph"]) as eager,
        ):
            for workload in (WORKLOADS["single"], WORKLOADS["batch"]):
                gain = paired_ratio((replayed, workload), (eager, workload), args.runs)
                print(f"{kind}  {workload.name}, replayed / eager  {gain:.3f}", flush=True)


if __name__ == "__main__":
    main()
