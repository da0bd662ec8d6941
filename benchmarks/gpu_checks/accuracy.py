"""The checks of one case: mixed traffic first, then every bucket, without and with an adapter."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpu_checks.forms import Case
from gpu_checks.models import merge_adapter, random_model, random_prompt, save_adapter, save_model
from gpu_checks.reference import computed_ids, logprobs_of, op_errors
from gpu_checks.results import Findings, Result
from gpu_checks.taps import Taps, tapped
from playhead import Completion, Engine, SamplingParams, Settings

ADAPTER = "adapter"

# Limits on the worst element, in epsilons of the 16-bit type times the largest value of its row.
_LINEAR_LIMIT = 3
_BETWEEN_LINEARS_LIMIT = 12  # Attention rounds several times: that of Transformers reaches 4.

_SCORED = SamplingParams(ignore_eos=True, score_prompt=True, top_logprobs=3, seed=1, temperature=1)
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


@dataclass(frozen=True)
class _Workload:
    settings: Settings
    prompt_lengths: tuple[int, ...]
    new_tokens: int


# Prompts that decode across the edges of pages, tiles and the window, and one longer than a step.
_REAL = _Workload(
    Settings(max_total_tokens=32768, cuda_graph_max_bs_prefill=2048, disable_radix_cache=True),
    (*range(1, 37), 63, 120, 250, 257, 500, 1010, 1015, 1500, 2900, 3000),
    new_tokens=24,
)
_TINY = _Workload(
    replace(
        _REAL.settings,
        backend="triton",
        max_total_tokens=256,
        cuda_graph_bs=(3,),
        cuda_graph_max_bs_prefill=8,
    ),
    (1, 2, 15),
    new_tokens=3,
)


def check_accuracy(case: Case, folder: Path) -> Iterator[Result]:
    model, workload = random_model(case), _TINY if case.tiny else _REAL
    save_model(case, model, folder)
    lora = save_adapter(model, folder / ADAPTER)
    settings = replace(workload.settings, device=case.device, dtype=case.dtype)
    with Engine(folder, replace(settings, **case.settings)) as engine:
        engine.load_adapter(ADAPTER, folder / ADAPTER)
        judge = _Judge(engine, model, getattr(torch, case.dtype))
        has_taps = engine.loaded.backend.name == "triton"
        if has_taps:
            with tapped(engine, checks_draws=True) as taps:
                tapped_replies = _traffic(engine, model, workload)
            wrong = Findings()
            wrong.add(f"of {taps.draws} rows", taps.wrong_draws, limit=0)
            yield wrong.result("tokens drawn wrongly")
        replayed = _traffic(engine, model, workload)

        for adapter in (None, ADAPTER):
            if adapter:
                merge_adapter(model, lora)
            results = judge.whole_model(replayed[adapter])
            if has_taps:
                by_op = judge.ops(taps, tapped_replies[adapter])
                results = chain(by_op, results, judge.buckets(adapter))
            for result in results:
                yield result._replace(name=f"{result.name}, {adapter or 'base'}")


def _traffic(engine: Engine, model: Any, workload: _Workload) -> dict[str | None, list[Completion]]:
    """Runs requests of every length and kind of sampling together. Half have the adapter."""
    streams = []
    for i, length in enumerate(workload.prompt_lengths):
        params = replace(_SCORED, max_tokens=workload.new_tokens, **_SAMPLING[i % len(_SAMPLING)])
        prompt, adapter = random_prompt(model, length), ADAPTER if i % 2 else None
        streams.append((prompt, adapter, engine.stream(prompt, params, adapter=adapter)))
    replies: dict[str | None, list[Completion]] = {None: [], ADAPTER: []}
    for prompt, adapter, stream in streams:
        outputs = list(stream)
        whole = outputs[-1]._replace(
            tokens=tuple(token for output in outputs for token in output.tokens),
            prompt_scores=tuple(score for output in outputs for score in output.prompt_scores),
        )
        replies[adapter].append(Completion(prompt, [whole]))
    return replies


@dataclass(frozen=True)
class _Judge:
    engine: Engine
    model: Any
    dtype: torch.dtype

    def ops(self, taps: Taps, replies: Sequence[Completion]) -> Iterator[Result]:
        findings = {"prefill": Findings(), "decode": Findings()}
        for reply in replies:
            for point, errors, limit in self._op_errors(taps, reply):
                for phase, some in _by_phase(errors, reply).items():
                    findings[phase].add(point, float(some.max()), limit)
        for phase, found in findings.items():
            yield found.result(f"worst element in {phase}")

    def whole_model(self, replies: Sequence[Completion]) -> Iterator[Result]:
        """Unaided, its mean error must be about that of Transformers in the same 16-bit type."""
        # Only its parameters: its buffers hold RoPE's frequencies.
        rounded = {
            id(parameter): torch.nn.Parameter(parameter.to(self.dtype), requires_grad=False)
            for parameter in self.model.parameters()
        }
        narrow = copy.deepcopy(self.model, memo=rounded)
        errors: dict[str, list[Tensor]] = {"prefill": [], "decode": []}
        for reply in replies:
            exact = logprobs_of(self.model, reply)
            both = torch.stack([exact.new_tensor(_logprobs(reply)), logprobs_of(narrow, reply)], 1)
            for phase, some in _by_phase((both - exact[:, None]).abs(), reply).items():
                errors[phase].append(some)
        for phase, listed in errors.items():
            ours, theirs = torch.cat(listed).mean(0).tolist()
            findings = Findings()
            findings.add("logprobs", ours, limit=2 * theirs + 0.002)
            yield findings.result(f"mean error in {phase}")

    def buckets(self, adapter: str | None) -> Iterator[Result]:
        """Each bucket has launches of its own. The base fills it, and the adapter barely does."""
        capacity = self.engine.loaded.plan.layout.capacity
        sizes = sorted({*capacity.buckets, *capacity.row_buckets})
        params, worst, replays = replace(_SCORED, max_tokens=1), Findings(), Findings()
        for smaller, bucket in pairwise([0, *sizes]):
            prompt = random_prompt(self.model, smaller + 1 if adapter else bucket)
            replayed = self.engine.generate(prompt, params, adapter=adapter)
            with tapped(self.engine) as taps:
                eager = self.engine.generate(prompt, params, adapter=adapter)
            difference = torch.tensor(_logprobs(replayed)) - torch.tensor(_logprobs(eager))
            replays.add(f"bucket {bucket}", float(difference.abs().max()), limit=0)
            for point, errors, limit in self._op_errors(taps, eager):
                worst.add(f"bucket {bucket}: {point}", float(errors.max()), limit)
        yield worst.result(f"worst element in {len(sizes)} buckets")
        yield replays.result(f"replay against eager in {len(sizes)} buckets")

    def _op_errors(self, taps: Taps, reply: Completion) -> Iterator[tuple[str, Tensor, float]]:
        """Yields each point, its error at each position in epsilons, and its limit."""
        values = taps.values(len(reply.prompt_ids), len(computed_ids(reply)))
        for point, errors in op_errors(self.model, reply, values).items():
            limit = _BETWEEN_LINEARS_LIMIT if point.endswith("input") else _LINEAR_LIMIT
            yield point, errors / torch.finfo(self.dtype).eps, limit


def _by_phase(rows: Tensor, reply: Completion) -> dict[str, Tensor]:
    return {"prefill": rows[: len(reply.prompt_ids)], "decode": rows[len(reply.prompt_ids) :]}


def _logprobs(reply: Completion) -> list[float]:
    return [score.logprob for score in reply.choices[0].prompt_scores + reply.choices[0].tokens]
