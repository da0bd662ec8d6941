"""What speculation gains on a text that is edited, and what it costs where drafts fail."""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

from playhead import Chat, Engine, SamplingParams, Settings
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.tensors import list_tensors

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
STORY = "Once upon a time"

# The prompt, the clients, and how it is sampled. At this heat an n-gram is never right.
LOADS = {
    "edit": (EDIT, 1, SamplingParams(max_tokens=150, temperature=0)),
    "failing": (STORY, 1, SamplingParams(max_tokens=24, temperature=1.5, ignore_eos=True)),
    "16 clients": (STORY, 16, SamplingParams(max_tokens=8, temperature=0.8, ignore_eos=True)),
}


def seconds(engine: Engine, load: str, run: int) -> float:
    """The whole request, its prompt included: a salt keeps that out of the cache."""
    text, clients, params = LOADS[load]
    prompt = Chat([{"role": "user", "content": text}]) if text is EDIT else text
    started = time.perf_counter()
    each = [
        replace(params, seed=100 * run + i, cache_salt=f"{started}/{i}") for i in range(clients)
    ]
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda params: engine.generate(prompt, params), each))
    return time.perf_counter() - started


def drafts(engine: Engine) -> list[float]:
    read = engine.core.loop.metrics.registry.get_sample_value
    return [read(f"playhead_spec_{kind}_tokens_total") or 0 for kind in ("accepted", "draft")]


def gain(engine: Engine, load: str, run: int) -> float:
    """Against the same engine without drafts, because two get memory of different speeds."""
    speculator, taken = engine.core.loop.speculator, {}
    for on in (True, False) if run % 2 else (False, True):
        engine.core.loop.speculator = speculator if on else None
        taken[on] = seconds(engine, load, run)
    engine.core.loop.speculator = speculator
    return taken[False] / taken[True]


def scrambled(model: str, target: Path) -> str:
    """A draft model that costs the same and is never right: its embedding is upside down."""
    folder = open_folder(model)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(folder.require(file), target / file)
    table = list_tensors(target / "model.safetensors")["model.embed_tokens.weight"]
    rows = table.copy().raw[::-1].tobytes()
    with table.path.open("r+b") as stored:
        stored.seek(table.start)
        stored.write(rows)
    return str(target)


def report(model: str, method: str, draft: str | None, loads: list[str], runs: int) -> None:
    settings = Settings(speculative_algorithm=method, speculative_draft_model_path=draft)
    with Engine(model, settings) as engine:
        for load in loads:
            before = drafts(engine)
            gains = [gain(engine, load, run) for run in range(runs)]
            right, checked = (a - b for a, b in zip(drafts(engine), before, strict=True))
            print(
                f"{method:<11}{load:<11}{median(gains):.2f}x ({min(gains):.2f} to "
                f"{max(gains):.2f}), {right:.0f} of {checked:.0f} drafts right",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=LOADS)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        useless = scrambled(args.draft, Path(folder))
        report(args.model, "NGRAM", None, args.loads, args.runs)
        for load in args.loads:
            draft = useless if load == "failing" else args.draft
            report(args.model, "STANDALONE", draft, [load], args.runs)


if __name__ == "__main__":
    main()
