"""Times a weight update against a new start, and how long it stops the steps.

python benchmarks/weight_update.py HuggingFaceTB/SmolLM2-135M-Instruct

It samples one start and a few updates to the model's own folder, whose files are in the page cache.
"""

import argparse
from statistics import median
from time import perf_counter

from playhead import Engine, Settings
from playhead.frontend.weight_commands import UpdateWeights


def main() -> None:
    parser = argparse.ArgumentParser(description="Times a weight update.")
    parser.add_argument("model")
    parser.add_argument("--quantization", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    started = perf_counter()
    with Engine(args.model, Settings(quantization=args.quantization)) as engine:
        print(f"start: {perf_counter() - started:.3f} s, imports aside")
        updater, staging, swapping = engine.core.updater, [], []
        for _ in range(args.rounds):
            started = perf_counter()
            updater.stage(args.model).result()
            staged = perf_counter()
            updater.commit(UpdateWeights(args.model)).result()
            staging.append(staged - started)
            swapping.append(perf_counter() - staged)
    print(f"reading and packing, beside the steps: {median(staging):.3f} s")
    print(f"swapping, and freeing the old weights: {median(swapping):.4f} s")


if __name__ == "__main__":
    main()
