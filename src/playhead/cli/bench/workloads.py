"""Loads to put on a server. Prompts are random token ids, so no tokenizer is needed."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """The shape of a load: so many requests of one size, from so many clients at once."""

    name: str
    clients: int
    requests: int
    input_tokens: int
    output_tokens: int
    prefix_tokens: int = 0  # Come before the input, and are shared by one adapter's requests.
    adapters: int = 0
    warm: bool = False  # Each client sends its prefix once before the clock starts.

    @property
    def counts_prompts(self) -> bool:
        """Whether the workload's figure is prompt tokens a second, rather than output tokens."""
        return self.output_tokens == 1


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", clients=1, requests=1, input_tokens=16, output_tokens=96),
        Workload("prefill", clients=1, requests=1, input_tokens=2048, output_tokens=1),
        Workload("batch", clients=16, requests=16, input_tokens=64, output_tokens=64),
        Workload("tenants", 16, 32, 16, 32, prefix_tokens=256, adapters=8),
        Workload("shared", 16, 16, 16, 64, prefix_tokens=2048, warm=True),
    )
}
WARM_UP = Workload("warm-up", clients=1, requests=1, input_tokens=16, output_tokens=4)


@dataclass(frozen=True)
class Call:
    """One request of a workload."""

    prompt: list[int]
    output_tokens: int
    adapter: int | None


def make_calls(workload: Workload, vocab: int, seed: str) -> list[Call]:
    """Draws a workload's requests. The same seed gives the same ones."""
    rng = random.Random(f"{seed}/{workload.name}")
    ids = range(vocab // 32, vocab)  # The lowest are often special tokens.
    groups = max(workload.adapters, 1)
    prefixes = [rng.choices(ids, k=workload.prefix_tokens) for _ in range(groups)]
    calls = [
        Call(
            prefixes[i % groups] + rng.choices(ids, k=workload.input_tokens),
            workload.output_tokens,
            i % groups if workload.adapters else None,
        )
        for i in range(workload.requests)
    ]
    rng.shuffle(calls)
    return calls
