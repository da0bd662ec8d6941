"""Two ranks against one on the same cores: what the collectives cost."""

from launch import launch, paired_ratio, playhead

from playhead.cli.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # The smaller ones have an odd number of heads.
RUNS = 3


def main() -> None:
    command = playhead(MODEL, "--max-total-tokens", "4096")
    with launch("two", [*command, "--tp-size", "2"]) as two, launch("one", command) as one:
        for name in ("single", "batch"):
            ratio = paired_ratio((two, WORKLOADS[name]), (one, WORKLOADS[name]), RUNS)
            print(f"{name}, two ranks / one  {ratio:.2f}")


if __name__ == "__main__":
    main()
