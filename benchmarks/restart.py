"""The time to a long prompt's first token: cold, and from `--hicache-dir` after a restart."""

import argparse
import os
import random
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from launch import VOCAB, launch, playhead


def first_token(model: str, prompt: list[int], *flags: str) -> tuple[float, int]:
    """Starts a server, and returns the seconds to its first token and the tokens that it found."""
    with launch("playhead", playhead(model, *flags)) as server:
        started = time.perf_counter()
        server.post("/v1/completions", model=model, prompt=prompt, max_tokens=1)
        return time.perf_counter() - started, int(server.metric("cached_tokens_total"))


def drop_from_memory(folder: str) -> None:
    """Has the system forget its copies of the files, as after a reboot."""
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--dir", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    prompt = random.Random(0).choices(range(100, VOCAB), k=args.tokens)
    runs: dict[str, list[tuple[float, int]]] = {}
    for _ in range(args.runs):
        with TemporaryDirectory(dir=args.dir) as folder:
            tiered = "--hicache-dir", folder
            for name, flags in (("cold", ()), ("cold, saving", tiered), ("restarted", tiered)):
                runs.setdefault(name, []).append(first_token(args.model, prompt, *flags))
            drop_from_memory(folder)
            runs.setdefault("rebooted", []).append(first_token(args.model, prompt, *tiered))
    cold = median(seconds for seconds, _ in runs["cold"])
    for name, results in runs.items():
        seconds, found = (median(column) for column in zip(*results, strict=True))
        print(f"{name:<13} {seconds:6.3f} s  {cold / seconds:5.1f}x  {found:,.0f} tokens found")


if __name__ == "__main__":
    main()
