"""What `Engine.choose` costs beyond its prompt: with many labels, and for each row of a table.

Every prompt is new to the cache, but for the instruction that the table's rows share. Each figure
is a median over pairs of runs.
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from playhead import AsyncEngine, Chat, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = [
    f"{desk} {matter}"
    for desk in ("billing", "shipping", "technical support", "legal", "sales")
    for matter in ("question", "complaint", "refund request", "follow-up")
]
WORDS = (Path(__file__).parents[1] / "LICENSE").read_text().split()
Ask = Callable[[Chat], Awaitable[object]]


def words(count: int, chance: random.Random) -> str:
    return " ".join(chance.choices(WORDS, k=count))


async def compare(
    engine: AsyncEngine, title: str, chats: Callable[[], list[Chat]], asks: list[Ask], runs: int
) -> None:
    """Prints the time and the tokens that the second way of asking takes, beside the first's."""
    seconds: list[list[float]] = [[], []]
    tokens = [0.0, 0.0]
    counter = partial(engine.core.loop.metrics.registry.get_sample_value, labels={})
    for _ in range(runs):
        rows = chats()
        for index, ask in enumerate(asks):
            await engine.flush_cache()
            before, started = counter("playhead_step_tokens_total") or 0, time.perf_counter()
            await asyncio.gather(*map(ask, rows))
            seconds[index].append(time.perf_counter() - started)
            tokens[index] += ((counter("playhead_step_tokens_total") or 0) - before) / len(rows)
    ratio = statistics.median(second / first for first, second in zip(*seconds, strict=True))
    first, second = map(statistics.median, seconds)
    print(
        f"{title}: {ratio:.2f}x ({second:.2f} s against {first:.2f} s; "
        f"{tokens[1] / runs:.0f} tokens computed for each prompt against {tokens[0] / runs:.0f})",
        flush=True,
    )


async def run(args: argparse.Namespace) -> None:
    chance = random.Random(0)
    instruction = {"role": "system", "content": words(args.instruction_words, chance)}

    def long_prompt() -> list[Chat]:
        return [Chat([{"role": "user", "content": words(args.prompt_words, chance)}])]

    def table() -> list[Chat]:
        texts = [words(20, chance) for _ in range(args.rows)]
        return [Chat([instruction, {"role": "user", "content": text}]) for text in texts]

    async with AsyncEngine(args.model) as engine:
        one, twenty, four = (
            partial(engine.choose, choices=labels) for labels in (LABELS[:1], LABELS, LABELS[::5])
        )
        first_token = partial(engine.generate, params=SamplingParams(max_tokens=1))
        await twenty(long_prompt()[0])  # Warms up.
        await compare(engine, "20 labels / 1 label", long_prompt, [one, twenty], args.runs)
        title = f"{args.rows} rows: 4 labels / a reply's first token"
        await compare(engine, title, table, [first_token, four], args.runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--prompt-words", type=int, default=360, help="360 are about 500 tokens")
    parser.add_argument("--instruction-words", type=int, default=220)
    asyncio.run(run(parser.parse_args()))


if __name__ == "__main__":
    main()
