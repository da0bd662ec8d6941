"""Prefill and decode servers that know each other.

`python -m tests.support.disaggregation MODEL`, in a network namespace of its own, serves from two
namespaces, asks, cuts the cable between them, and asks again. It prints what it saw, as JSON.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager

from prometheus_client.parser import text_string_to_metric_families

from tests.support.servers import launched, playhead
from tests.support.two_hosts import SECOND, connect

SECRET = {"PLAYHEAD_NODE_SECRET": "only the two sides know this"}
PREFILL = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": 0}
PROMPTS = [[7] * 70, [8] * 70]


def address_in(summary):
    return re.search(r"taking orders at (\S+)", str(summary))[1].rstrip("',}")


def decoding_for(*engines):
    """Returns the settings of a decode engine with these peers."""
    peers = [address_in(each.summary) for each in engines]
    return {"disaggregation_mode": "decode", "disaggregation_peers": peers}


@contextmanager
def launched_pair(*arguments, decode_flags=()):
    """Yields a prefill server and a decode server, as processes."""
    own = "--disaggregation-mode=prefill", "--disaggregation-bootstrap-port=0"
    with launched(*arguments, *own, env=SECRET) as prefill:
        own = "--disaggregation-mode=decode", "--disaggregation-peers", address_in(prefill.log)
        with launched(*arguments, *own, *decode_flags, env=SECRET) as decode:
            yield prefill, decode


def scraped(server, name, **labels):
    """Returns the sum of a metric's series that have these labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    chosen = (s for s in samples if s.name == f"playhead_{name}")
    return sum(s.value for s in chosen if labels.items() <= s.labels.items())


def main():
    os.environ.update(SECRET)
    shared = [*sys.argv[1:], "--dtype=float32", "--max-total-tokens=1024"]
    far = playhead("serve", *shared, "--disaggregation-mode=prefill", "--host=0.0.0.0")
    seen = []
    with subprocess.Popen(["unshare", "--net", *far], stderr=subprocess.PIPE, text=True) as prefill:
        try:
            connect(prefill.pid)
            own = "--disaggregation-mode=decode", f"--disaggregation-peers={SECOND}"
            with launched(*shared, *own) as decode:
                assert any(line.startswith("Ready") for line in prefill.stderr)
                for prompt in PROMPTS:
                    reply = decode.post("/v1/completions", prompt=prompt, temperature=0, logprobs=0)
                    logprobs = reply.json()["choices"][0]["logprobs"]["token_logprobs"]
                    seen.append([logprobs, scraped(decode, "disaggregation_received_tokens_total")])
                    cut = f"nsenter -t {prefill.pid} -n ip link set far down"
                    subprocess.run(cut.split(), check=True)
        finally:
            prefill.kill()
    print(json.dumps(seen))


if __name__ == "__main__":
    main()
