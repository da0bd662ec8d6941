"""What adapters cost: to requests that use them, and to requests that do not."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from launch import MODEL, launch, paired_ratio, playhead
from random_adapters import lora_flags, write_adapters

from playhead.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=7)
    args = parser.parse_args()
    single, batch = WORKLOADS["single"], WORKLOADS["batch"]
    with tempfile.TemporaryDirectory() as root:
        adapters = lora_flags(write_adapters(args.model, Path(root)))
        for kind in ("auto", "int4"):
            command = playhead(args.model, "--quantization", kind)
            with launch("bare", command) as bare, launch("loaded", command + adapters) as loaded:
                cases = {
                    "batch over 8 adapters / batch on the base": (
                        (loaded, replace(batch, adapters=8)),
                        (loaded, batch),
                    ),
                    "single on the base, 8 loaded / none loaded": (
                        (loaded, single),
                        (bare, single),
                    ),
                }
                for label, (first, second) in cases.items():
                    print(
                        f"{kind}  {label}  {paired_ratio(first, second, args.runs):.3f}", flush=True
                    )


if __name__ == "__main__":
    main()
