"""The requests that the correctness run sends: of every length and kind of sampling, together."""

from dataclasses import dataclass, replace
from typing import Any

from gpu_checks.forms import Case
from gpu_checks.models import random_prompt
from playhead import Completion, Engine, SamplingParams, Settings

ADAPTER = "adapter"

SCORED = SamplingParams(ignore_eos=True, score_prompt=True, top_logprobs=3, seed=1, temperature=1)
_FAVOURED = {5: 8, 6: 8, 7: 8}  # So that tokens repeat, and the penalties decide.
_SAMPLING: list[dict[str, Any]] = [
    {"top_k": 3},
    {"temperature": 0, "logit_bias": _FAVOURED, "frequency_penalty": 1, "presence_penalty": 1},
    {"temperature": 0.7, "top_p": 0.3},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 0},
    {"min_p": 0.3, "logit_bias": _FAVOURED, "repetition_penalty": 1.5},
    {},
]

Replies = dict[str | None, list[Completion]]  # By adapter, in the order of their lengths.


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    params: SamplingParams
    adapter: str | None


@dataclass(frozen=True)
class Workload:
    settings: Settings
    prompt_lengths: tuple[int, ...]
    new_tokens: int
    few_rows: int  # Up to here, an FP8 linear must leave its inputs as they are.
    last_chunks: tuple[int, ...]  # Of a prompt that is cut on purpose. Each takes another tile.

    def requests(self, model: Any) -> list[Request]:
        """Every other one has the adapter."""
        return [
            Request(
                random_prompt(model, length),
                replace(SCORED, max_tokens=self.new_tokens, **_SAMPLING[i % len(_SAMPLING)]),
                ADAPTER if i % 2 else None,
            )
            for i, length in enumerate(self.prompt_lengths)
        ]


# Prompts that decode across the edges of pages, tiles and the window. The long ones take the paths
# for many rows, and the last two, which are longer than a step, take them after cached tokens.
_REAL = Workload(
    # More threads would only slow the other forms, which compile at the same time.
    Settings(max_total_tokens=16384, cuda_graph_max_bs_prefill=1024, threads=4),
    (*range(1, 37), 63, 120, 250, 257, 500, 520, 1010, 1015, 1600, 1650),
    new_tokens=24,
    few_rows=64,
    last_chunks=(1, 20, 50, 100, 200, 400),
)
_TINY = Workload(
    Settings(
        backend="triton", max_total_tokens=256, cuda_graph_bs=(3,), cuda_graph_max_bs_prefill=8
    ),
    (1, 2, 17),
    new_tokens=3,
    few_rows=3,
    last_chunks=(2,),
)


def workload_for(case: Case) -> Workload:
    workload = _TINY if case.tiny else _REAL
    settings = replace(workload.settings, device=case.device, dtype=case.dtype)
    return replace(workload, settings=replace(settings, **case.overrides))


def serve_together(engine: Engine, requests: list[Request]) -> Replies:
    engine.core.loop.flush_cache()  # Or they would decode from the pages of an earlier run.
    streams = [engine.stream(each.prompt, each.params, adapter=each.adapter) for each in requests]
    replies: Replies = {None: [], ADAPTER: []}
    for request, stream in zip(requests, streams, strict=True):
        outputs = list(stream)
        whole = outputs[-1]._replace(
            tokens=tuple(token for output in outputs for token in output.tokens),
            prompt_scores=tuple(score for output in outputs for score in output.prompt_scores),
        )
        replies[request.adapter].append(Completion(request.prompt, [whole]))
    return replies
