"""What speculation gains on a text that is edited, and what it costs where drafts fail."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from playhead import Chat, Engine, SamplingParams, Settings

TEXT = """def read_scores(path):
    scores = {}
    with open(path, encoding="utf-8") as handle:
        for line in handle:
            name, _, value = line.strip().partition(",")
            if not name or not value:
                continue
            scores.setdefault(name, []).append(float(value))
    averages = {name: sum(values) / len(values) for name, values in scores.items()}
    ranking = sorted(averages, key=averages.get, reverse=True)
    for place, name in enumerate(ranking, start=1):
        print(f"{place:>3}. {name:<20} {averages[name]:6.2f}")
    return ranking
"""
EDIT = f"Rename `handle` to `file` in this function. Reply with the code only.\n\n{TEXT}"
STORY = "Tell me a strange story."

# The prompt, the clients, and how it is sampled. At this heat, text is hard to guess.
LOADS = {
    "edit": (EDIT, 1, SamplingParams(max_tokens=150, temperature=0)),
    "failing": (STORY, 1, SamplingParams(max_tokens=96, temperature=1.5, ignore_eos=True)),
    "16 clients": (STORY, 16, SamplingParams(max_tokens=32, temperature=0.8, ignore_eos=True)),
}


def seconds(engine: Engine, load: str, run: int) -> float:
    """The whole request, its prompt included: a salt keeps that out of the cache."""
    text, clients, params = LOADS[load]
    chat, started = Chat([{"role": "user", "content": text}]), time.perf_counter()
    each = [
        replace(params, seed=100 * run + i, cache_salt=f"{load}{run}/{i}") for i in range(clients)
    ]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda params: engine.generate(chat, params), each))
    return time.perf_counter() - started


def drafts(engine: Engine) -> list[float]:
    read = engine.loop.metrics.registry.get_sample_value
    return [read(f"playhead_spec_{kind}_tokens_total") or 0 for kind in ("accepted", "draft")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    plain = Settings(max_total_tokens=4096)
    methods = {
        "NGRAM": replace(plain, speculative_algorithm="NGRAM"),
        "off": plain,
        "STANDALONE": replace(plain, speculative_draft_model_path=args.draft),
    }
    with ExitStack() as stack:
        engines = {name: stack.enter_context(Engine(args.model, s)) for name, s in methods.items()}
        for load in args.loads:
            before = {name: drafts(engine) for name, engine in engines.items()}
            runs = [
                {name: seconds(e, load, run) for name, e in engines.items()}
                for run in range(args.runs)
            ]
            for name in ("NGRAM", "STANDALONE"):
                right, checked = (
                    a - b for a, b in zip(drafts(engines[name]), before[name], strict=True)
                )
                gains = [run["off"] / run[name] for run in runs]
                spread = f"{min(gains):.2f} to {max(gains):.2f}"
                print(
                    f"{load:<11}{name:<11}{median(gains):.2f}x ({spread}), "
                    f"{right:.0f} of {checked:.0f} drafts right",
                    flush=True,
                )


if __name__ == "__main__":
    main()
