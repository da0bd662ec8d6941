"""The checks of one case: mixed traffic, then every bucket, then deterministic inference."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpu_checks.checkpoints import Lora
from gpu_checks.determinism import check_same_bits
from gpu_checks.forms import Case
from gpu_checks.models import merged, random_model, random_prompt, save_adapter, save_model
from gpu_checks.reference import computed_ids, logprobs_of, narrowed, op_errors, round_cache
from gpu_checks.results import Findings, Result, attempted
from gpu_checks.start import release_memory
from gpu_checks.taps import Taps, tapped
from gpu_checks.traffic import ADAPTER, SCORED, Replies, Workload, serve_together, workload_for
from playhead import Completion, Engine

# Limits on the worst element, in epsilons of the 16-bit type times the largest value of its row.
_LINEAR_LIMIT = 3
_BETWEEN_LINEARS_LIMIT = 12  # Attention rounds several times: that of Transformers reaches 4.
_BETWEEN = "input", "selection"
# An FP8 linear of many rows may round its inputs to e4m3, each by up to 1/16. Its outputs are then
# allowed that share of their row's largest value besides. Random inputs use up to 0.045 of it.
_FP8_ALLOWANCE = 1 / 16


def check_accuracy(case: Case, folder: Path) -> Iterator[Result]:
    model, workload = random_model(case), workload_for(case)
    save_model(case, model, folder)
    lora = save_adapter(model, folder / ADAPTER)
    if case.has_fp8_cache:
        round_cache(model, getattr(torch, case.dtype))

    def judged(checks: Callable[[_Judge], Iterator[Result]], **settings: Any) -> Iterator[Result]:
        release_memory(case)
        with Engine(folder, replace(workload.settings, **settings)) as engine:
            engine.load_adapter(ADAPTER, folder / ADAPTER)
            yield from checks(_Judge(case, workload, engine, model, lora))

    if "accuracy" in case.checks:
        yield from attempted("accuracy", partial(judged, _Judge.accuracy))
    if (
        "determinism" in case.checks and case.device != "mps"
    ):  # Only the triton backend has the mode.
        same_bits = partial(judged, _Judge.determinism, enable_deterministic_inference=True)
        yield from attempted("determinism", same_bits)


@dataclass(frozen=True)
class _Judge:
    case: Case
    workload: Workload
    engine: Engine
    model: Any
    lora: Lora

    def accuracy(self) -> Iterator[Result]:
        has_taps = self.engine.core.model.backend.name == "triton"
        if has_taps:
            yield from attempted("worst element", self._op_by_op)
            release_memory(self.case)  # The taps took more than all else.
        replies = serve_together(self.engine, self.workload.requests(self.model))
        yield from self._by_adapter("mean error", partial(self._whole_model, replies))
        if has_taps:
            yield from self._by_adapter("buckets", self._buckets)

    def determinism(self) -> Iterator[Result]:
        """The mode has tiles of its own, so its answers are also held to Transformers."""
        requests = self.workload.requests(self.model)
        crowd = serve_together(self.engine, requests)
        for result in self._by_adapter("mean error", partial(self._whole_model, crowd)):
            yield result._replace(name=f"deterministic {result.name}")
        yield from check_same_bits(self.engine, requests, crowd, self.workload.last_chunks)

    def _by_adapter(
        self, name: str, check: Callable[[str | None], Iterator[Result]]
    ) -> Iterator[Result]:
        for adapter in (None, ADAPTER):
            with merged(self.model, self.lora) if adapter else nullcontext():
                for result in attempted(name, partial(check, adapter)):
                    yield result._replace(name=f"{result.name}, {adapter or 'base'}")

    def _op_by_op(self) -> Iterator[Result]:
        with tapped(self.engine, checks_draws=True) as taps:
            replies = serve_together(self.engine, self.workload.requests(self.model))
        wrong = Findings()
        wrong.add(f"of {taps.draws} rows", taps.wrong_draws, limit=0)
        yield wrong.result("tokens drawn wrongly")
        yield from self._by_adapter("worst element", partial(self._ops, taps, replies))

    def _ops(self, taps: Taps, replies: Replies, adapter: str | None) -> Iterator[Result]:
        findings = {"prefill": Findings(), "decode": Findings()}
        for reply in replies[adapter]:
            for point, errors, limit in self._op_errors(taps, reply):
                for phase, some in _by_phase(errors, reply).items():
                    findings[phase].add(point, float(some.max()), limit)
        for phase, found in findings.items():
            yield found.result(f"worst element in {phase}")

    def _whole_model(self, replies: Replies, adapter: str | None) -> Iterator[Result]:
        """Unaided, its mean error must be about that of Transformers in the same 16-bit type."""
        narrow = narrowed(self.model, getattr(torch, self.case.dtype), self._may_round_inputs)
        errors: dict[str, list[Tensor]] = {"prefill": [], "decode": []}
        for reply in replies[adapter]:
            exact = logprobs_of(self.model, reply)
            both = torch.stack([exact.new_tensor(_logprobs(reply)), logprobs_of(narrow, reply)], 1)
            for phase, some in _by_phase((both - exact[:, None]).abs(), reply).items():
                errors[phase].append(some)
        for phase, listed in errors.items():
            ours, theirs = torch.cat(listed).mean(0).tolist()
            findings = Findings()
            findings.add("logprobs", ours, limit=2 * theirs + 0.002)
            yield findings.result(f"mean error in {phase}")

    def _buckets(self, adapter: str | None) -> Iterator[Result]:
        """Each bucket has launches of its own. The base fills it, and the adapter barely does."""
        capacity = self.engine.core.model.plan.layout.capacity
        sizes = sorted({*capacity.buckets, *capacity.row_buckets})
        params, worst, replays = replace(SCORED, max_tokens=1), Findings(), Findings()
        for smaller, bucket in pairwise([0, *sizes]):
            prompt = random_prompt(self.model, smaller + 1 if adapter else bucket)
            self.engine.core.loop.flush_cache()
            replayed = self.engine.generate(prompt, params, adapter=adapter)
            self.engine.core.loop.flush_cache()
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
        values = taps.of_request(len(reply.prompt_ids), len(computed_ids(reply)))
        by_point = op_errors(self.model, reply, values)
        for tap, (_, launched_rows) in values.items():
            if self._may_round_inputs and tap.module.endswith("_proj") and tap.side == "output":
                may_round = torch.from_numpy(launched_rows > self.workload.few_rows)
                by_point[" ".join(tap)].sub_(_FP8_ALLOWANCE * may_round).clamp_(min=0)
        for point, errors in by_point.items():
            limit = _BETWEEN_LINEARS_LIMIT if point.endswith(_BETWEEN) else _LINEAR_LIMIT
            yield point, errors / torch.finfo(getattr(torch, self.case.dtype)).eps, limit

    @property
    def _may_round_inputs(self) -> bool:
        return self.case.form.is_fp8 and not self.engine.settings.enable_deterministic_inference


def _by_phase(rows: Tensor, reply: Completion) -> dict[str, Tensor]:
    return {"prefill": rows[: len(reply.prompt_ids)], "decode": rows[len(reply.prompt_ids) :]}


def _logprobs(reply: Completion) -> list[float]:
    return [score.logprob for score in reply.choices[0].prompt_scores + reply.choices[0].tokens]
