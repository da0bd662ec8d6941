"""`tenants` on one server and on two replicas. Run it where there is only loopback:

unshare --map-root-user --net python -m tests.support.loopback python benchmarks/replicas.py
"""

import os
import sys
import tempfile
from pathlib import Path

from launch import VOCAB, launch, playhead
from random_adapters import lora_flags, write_adapters

from playhead.cli.bench.measure import compare
from playhead.cli.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = 3
CASES = {
    "one server": "",
    "two replicas": "--dp-size 2",
    "two replicas in turn": "--dp-size 2 --load-balance-method round_robin",
}


def main() -> None:
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        sys.exit(__doc__)
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as root:
        adapters = lora_flags(write_adapters(MODEL, Path(root)))
        for name, flags in CASES.items():
            with launch(name, playhead(MODEL, *flags.split(), *adapters)) as server:
                [result] = compare(
                    [server.target], [WORKLOADS["tenants"]], RUNS, VOCAB, lambda done: None
                )
                hits = server.metric("cached_tokens_total") / server.metric("prompt_tokens_total")
            print(f"{name}: {result.tokens_per_second:.0f} tokens/s, hit rate {hits:.1%}")


if __name__ == "__main__":
    main()
