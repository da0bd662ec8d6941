"""Decode time against context with sparse attention, beside the same model attending densely.

The model has DeepSeek-V3.2's attention and indexer, random weights, and little else. Its KV cache
is filled with random keys in place of a prefill, so the selected ones are scattered evenly over the
context, which is the hardest case for memory.
"""

import argparse
import os
from collections import Counter
from dataclasses import replace
from functools import cache
from statistics import median

import numpy as np
from numpy.typing import NDArray

from playhead import Settings
from playhead.backends.cpu.backend import CpuBackend
from playhead.checkpoint.config import Config
from playhead.checkpoint.tensors import Tensor
from playhead.cli.bench.profile import Timed
from playhead.graph import ops
from playhead.models import build_model
from playhead.runtime.plan.plan import lay_out
from playhead.runtime.runner import Runner
from playhead.step import Admission, Capacity, Sampling, Span, pages_for

CONFIG = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "vocab_size": 1024,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 128,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_routed_experts": 0,
    "num_nextn_predict_layers": 0,
    "index_topk": 2048,
}
TIMED_OPS = {ops.Select: "indexer", ops.SparseAttention: "attention"}


@cache
def noise() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(1 << 22, np.float32)


def random_numbers(count: int, dtype: str, size: float = 1) -> NDArray[np.generic]:
    """Returns normal numbers in a 16-bit type. NumPy has no bfloat16, so those are its bits."""
    numbers = noise()[: (1 << 22) - 3] * size  # An odd period, so that no two rows are alike.
    if dtype == "bfloat16":
        return np.resize((numbers.view(np.uint32) >> 16).astype(np.uint16), count)
    return np.resize(numbers.astype(dtype), count)


def read(weight: ops.Weight) -> Tensor:
    if not weight.is_matrix:
        return Tensor("float32", np.full(weight.shape, "bias" not in weight.name, np.float32))
    numbers = random_numbers(weight.size, weight.dtype, weight.shape[1] ** -0.5)
    return Tensor(weight.dtype, numbers.reshape(weight.shape))


def in_bfloat16(module: ops.Module) -> ops.Module:
    weight = module.weight
    return replace(module, weight=replace(weight, dtype="bfloat16")) if weight.is_matrix else module


class Steps:
    """Times made-up steps of one request."""

    def __init__(self, backend: CpuBackend, selected: int, context: int, tokens: int) -> None:
        model = build_model(Config(CONFIG | {"index_topk": selected}, "config.json"))
        model = model.map_graphs(lambda graph: graph.map_modules(in_bfloat16))
        capacity = Capacity(tokens, 1, seats=1, context=context, blocks=1 + pages_for(context))
        layout, _ = lay_out(model, capacity, Settings(), backend)
        program = backend.record(layout, read)
        program.cache[:] = random_numbers(program.cache.size, layout.cache_dtype)
        self._ops, self._log = layout.graph.ops, list[list[float]]()
        body, head = Timed(program.body, self._log), Timed(program.head, self._log)
        self._runner = Runner(replace(program, body=body, head=head), layout)
        self._random = np.random.default_rng(0)

    def milliseconds(self, context: int, tokens: int, runs: int) -> dict[str, float]:
        """Returns the median time a token: of the whole step, and of each of `TIMED_OPS`."""
        end, found = context + tokens, []
        for _ in range(1 + runs):
            ids = self._random.integers(1024, size=end).tolist()
            pages = range(1, 1 + pages_for(end))
            self._log.clear()
            self._runner.run([Span(0, context, end, 1, 0, pages, Admission(ids, end, Sampling()))])
            seconds = np.concatenate([np.diff(times) for times in self._log])
            totals = Counter({"step": seconds.sum()})
            for op, own in zip(self._ops, seconds, strict=True):
                totals[TIMED_OPS.get(type(op), "")] += own
            found.append(totals)
        parts = "step", *TIMED_OPS.values()
        return {part: 1e3 * median(run[part] for run in found[1:]) / tokens for part in parts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", type=int, nargs="+", default=[2048, 20480])
    parser.add_argument("--tokens", type=int, default=1, help="in a step: more time a prefill")
    parser.add_argument("--runs", type=int, default=31)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    backend, longest = CpuBackend(args.threads), max(args.contexts) + args.tokens + 1
    print(f"{backend.description}; milliseconds a token, for {CONFIG['num_hidden_layers']} layers")
    print("| Keys | Context | Step | Indexer | Attention |\n|---|---|---|---|---|")
    for keys, selected in (("The best 2,048", 2048), ("All", longest)):
        steps = Steps(backend, selected, longest, args.tokens)
        for context in args.contexts:
            times = steps.milliseconds(context, args.tokens, args.runs).values()
            print(f"| {keys} | {context:,} | {' | '.join(f'{each:.1f}' for each in times)} |")


if __name__ == "__main__":
    main()
