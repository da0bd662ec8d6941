"""lm-eval on a multiple-choice task, with the prefix cache and without it.

The task is made here: sums with four choices each, after the same five examples. lm-eval sends the
whole prompt for every choice. It is slow to start, so the time is that of the server's steps.
"""

import argparse
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from launch import launch, playhead

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTES = {"local-completions": "/v1/completions", "sglang-generate": "/generate"}
EXAMPLES = 5
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "DO_NOT_TRACK": "1", "NO_PROXY": "*"}


def write_task(folder: Path, questions: int) -> None:
    draw = random.Random(0)
    for split, count in (("train", EXAMPLES), ("test", questions)):
        rows = []
        for _ in range(count):
            had, bought = draw.sample(range(2, 9), 2)
            totals = draw.sample(range(had + bought - 1, had + bought + 3), 4)
            question = f"Question: A shop has {had} boxes of apples in the morning, and buys "
            question += f"{bought} more at noon. How many does it have in the evening?\nAnswer:"
            options = [f"{total} boxes" for total in totals]
            row = {"question": question, "options": options, "answer": totals.index(had + bought)}
            rows.append(json.dumps(row))
        (folder / f"{split}.jsonl").write_text("\n".join(rows))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"train": "train.jsonl", "test": "test.jsonl"}},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": EXAMPLES,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))


def evaluate(args: argparse.Namespace, folder: Path, url: str, name: str) -> list[object]:
    """Runs lm-eval, and returns the scores of each question's choices."""
    command = [args.lm_eval.absolute(), "--model", args.api, "--batch_size", "8"]
    command += ["--model_args", f"model={args.model},base_url={url}{ROUTES[args.api]}"]
    command += ["--tasks", "sums", "--include_path", ".", "--log_samples", "--output_path", name]
    env = os.environ | OFFLINE | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    [samples] = (folder / name).rglob("samples_sums_*.jsonl")
    return [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lm_eval", type=Path, help="the lm_eval program")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--api", choices=ROUTES, default="local-completions")
    parser.add_argument("--questions", type=int, default=12)
    args = parser.parse_args()
    scores, seconds = {}, {}
    with TemporaryDirectory() as folder:
        write_task(Path(folder), args.questions)
        for name, flags in (("cached", []), ("uncached", ["--disable-radix-cache"])):
            with launch("playhead", playhead(args.model, *flags)) as server:
                scores[name] = evaluate(args, Path(folder), server.url, name)
                seconds[name] = server.metric("step_duration_seconds_sum")
                sent, found = (server.metric(f"{of}_tokens_total") for of in ("prompt", "cached"))
            print(
                f"{name}: {seconds[name]:.2f} s, computing {sent - found:.0f} of {sent:.0f} tokens"
            )
    if scores["cached"] != scores["uncached"]:
        sys.exit("the scores differ")
    print(f"{seconds['uncached'] / seconds['cached']:.1f} times as fast, with the same scores")


if __name__ == "__main__":
    main()
