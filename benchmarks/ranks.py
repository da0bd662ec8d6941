"""Two ranks on a core each against one process on both: what collectives and stages cost."""

import argparse

from launch import launch, paired_ratio, playhead

from playhead.cli.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # The smaller ones have an odd number of heads.
# The flag, and the workloads that it is meant for. A lone stream keeps only one stage busy.
LAYOUTS = {"tp": ("--tp-size", ["single", "batch"]), "pp": ("--pp-size", ["batch", "prefill"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", nargs="?", choices=LAYOUTS, default="tp")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    flag, workloads = LAYOUTS[args.layout]
    command = playhead(args.model, "--max-total-tokens", "4096")
    with (
        launch("two", [*command, flag, "2", "--threads", "1"]) as two,
        launch("one", [*command, "--threads", "2"]) as one,
    ):
        for name in args.workloads or workloads:
            ratio = paired_ratio((two, WORKLOADS[name]), (one, WORKLOADS[name]), args.runs)
            print(f"{name}, {flag} 2 / one process  {ratio:.2f}")


if __name__ == "__main__":
    main()
