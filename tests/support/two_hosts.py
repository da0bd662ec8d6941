"""Serves a model from two network namespaces, asks it once, and then kills the last rank.

Run it in a namespace of its own, with the model and its flags. It prints what it saw, as JSON.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.support.servers import launched, playhead

FIRST, SECOND = "192.0.2.1", "192.0.2.2"  # The two ends of a cable that leads nowhere else.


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
    shared = [*sys.argv[1:], "--dtype=float32", "--nnodes=2", f"--dist-init-addr={FIRST}:5000"]
    with subprocess.Popen(
        ["unshare", "--net", *playhead("serve", *shared, "--node-rank=1")]
    ) as node:
        try:
            connect(node.pid)
            with launched(*shared) as server:
                reply = server.post("/v1/completions", prompt="the fox", temperature=0, logprobs=0)
                ranks = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split()
                os.kill(int(ranks[-1]), signal.SIGKILL)
                exits = server.process.wait(30), node.wait(30)
                log = server.process.stderr.read()
        finally:
            node.kill()
    logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
    print(json.dumps({"logprobs": logprobs, "exits": exits, "log": log}))


if __name__ == "__main__":
    main()
