"""What adapters cost: to requests that use them, and to requests that do not."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

from launch import MODEL, Server, launch, paired_ratio, playhead
from random_adapters import lora_flags, write_adapters

from playhead.cli.bench.workloads import WORKLOADS


def base_cost(server: Server, adapters: list[Path], runs: int) -> float:
    """On one server, because two get memory of different speeds. Short runs drift the least."""
    short, ratios = replace(WORKLOADS["single"], output_tokens=24), []
    for _ in range(runs):
        loaded = server.rate(short)
        for folder in adapters:
            server.post("/unload_lora_adapter", lora_name=folder.name)
        ratios.append(loaded / server.rate(short))
        for folder in adapters:
            server.post("/load_lora_adapter", lora_name=folder.name, lora_path=str(folder))
    return median(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    batch = WORKLOADS["batch"]
    with tempfile.TemporaryDirectory() as root:
        adapters = write_adapters(args.model, Path(root))
        for kind in ("auto", "int4"):
            command = playhead(args.model, "--quantization", kind, *lora_flags(adapters))
            with launch("playhead", command) as server:
                spread = paired_ratio(
                    (server, replace(batch, adapters=8)), (server, batch), args.runs
                )
                print(f"{kind}  batch over 8 adapters / batch on the base  {spread:.3f}")
                base = base_cost(server, adapters, 5 * args.runs)
                print(f"{kind}  single on the base, 8 loaded / none loaded  {base:.3f}", flush=True)


if __name__ == "__main__":
    main()
