"""The speed of `shared`, as a share of the speed of the same requests with no prefix."""

import argparse
from dataclasses import replace

from launch import MODEL, launch, paired_ratio, playhead

from playhead.cli.bench.workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--quantization", nargs="+", default=["auto", "int4"])
    args = parser.parse_args()
    shared = WORKLOADS["shared"]
    bare = replace(shared, prefix_tokens=0, warm=False)
    for kind in args.quantization:
        with launch("playhead", playhead(args.model, "--quantization", kind)) as server:
            share = paired_ratio((server, shared), (server, bare), args.runs)
        print(f"{kind}  shared / the same with no prefix  {share:.3f}", flush=True)


if __name__ == "__main__":
    main()
