"""Serves a model from two network namespaces, asks it once, and then signals the last rank.

`on_two_hosts` runs it as a program in a namespace of its own, which prints what it saw as JSON.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from signal import Signals

import pytest

from tests.support.servers import launched, playhead

FIRST, SECOND = "192.0.2.1", "192.0.2.2"  # The two ends of a cable that leads nowhere else.


def on_two_hosts(model, *flags, signal="SIGKILL"):
    isolate = ["unshare", "--map-root-user", "--net"]
    pair = "ip link add name near type veth peer name far"
    if subprocess.run(" ".join([*isolate, pair]), shell=True, capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    command = [*isolate, sys.executable, "-m", __name__, signal, model, *flags]
    return json.loads(subprocess.check_output(command, timeout=200))


def connect(pid):
    """Joins this namespace to that process's."""
    while Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net"):
        time.sleep(0.01)
    subprocess.run(f"ip link add name near type veth peer name far netns {pid}".split(), check=True)
    for inside, end, address in (("", "near", FIRST), (f"nsenter -t {pid} -n", "far", SECOND)):
        for order in (f"addr add {address}/24 dev {end}", f"link set {end} up", "link set lo up"):
            subprocess.run(f"{inside} ip {order}".split(), check=True)


def main():
    os.environ["PLAYHEAD_NODE_SECRET"] = "only the nodes know this"
    shared = [*sys.argv[2:], "--dtype=float32", "--nnodes=2", f"--dist-init-addr={FIRST}:5000"]
    with subprocess.Popen(
        ["unshare", "--net", *playhead("serve", *shared, "--node-rank=1")]
    ) as node:
        try:
            connect(node.pid)
            with launched(*shared) as server:
                reply = server.post("/v1/completions", prompt="the fox", temperature=0, logprobs=0)
                ranks = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split()
                info = server.http.get("/server_info").json()
                os.kill(int(ranks[-1]), Signals[sys.argv[1]])
                exits = server.process.wait(30), node.wait(30)
                log = server.process.stderr.read()
        finally:
            node.kill()
    logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    strays = [pid for pid in ranks if Path(f"/proc/{pid}").exists()]
    seen = {"logprobs": logprobs, "info": info, "exits": exits, "log": log, "strays": strays}
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
