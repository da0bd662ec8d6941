"""Starts servers on loopback for the benchmarks, and stops them again."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, Request, build_opener

from playhead.cli.bench.client import Target
from playhead.cli.bench.measure import Result, compare
from playhead.cli.bench.workloads import Workload

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
VOCAB = 49152


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    target: Target

    def measure(self, workload: Workload) -> Result:
        return compare([self.target], [workload], 1, VOCAB, lambda done: None)[0]

    def rate(self, workload: Workload) -> float:
        return self.measure(workload).tokens_per_second

    def metric(self, name: str) -> float:
        """Summed over any labels."""
        samples = (line.rpartition(" ") for line in _get(f"{self.url}/metrics").splitlines())
        return sum(
            float(value) for key, _, value in samples if key.partition("{")[0] == f"playhead_{name}"
        )

    def post(self, path: str, **body: object) -> None:
        _get(
            Request(
                self.url + path, json.dumps(body).encode(), {"Content-Type": "application/json"}
            )
        )

    def memory(self, kind: str) -> int:
        """VmRSS now, or VmHWM at its peak."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{kind}:")[1].split()[0]) << 10

    def reset_peak_memory(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")


Case = tuple[Server, Workload]


def paired_ratio(first: Case, second: Case, runs: int) -> float:
    """The median over pairs of neighbouring runs, which a drifting machine treats alike."""
    return median(first[0].rate(first[1]) / second[0].rate(second[1]) for _ in range(runs))


def playhead(model: str, *flags: str) -> list[str]:
    return [sys.executable, "-m", "playhead", "serve", model, "--state-dir=none", *flags]


@contextmanager
def launch(name: str, command: Sequence[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    log = None if os.environ.get("VERBOSE") else subprocess.DEVNULL
    with subprocess.Popen([*command, *address], stdout=log, stderr=log) as process:
        try:
            while not _healthy(url):
                if process.poll() is not None:
                    sys.exit(f"{name} has exited; VERBOSE=1 shows its log")
                time.sleep(0.02)
            yield Server(url, process.pid, Target(name, url, None, None))
        finally:
            process.terminate()


def _healthy(url: str) -> bool:
    try:
        _get(f"{url}/health")
    except OSError:
        return False
    return True


def _get(url: str | Request) -> str:
    with build_opener(ProxyHandler({})).open(url) as response:
        return str(response.read().decode())
