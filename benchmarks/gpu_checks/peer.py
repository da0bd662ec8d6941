"""Measures Transformers' own `generate` on one stream, as a peer."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_checks.forms import Case
from gpu_checks.results import Result
from gpu_checks.workers import Turn


def measure_transformers(case: Case, folder: Path) -> Iterator[Result | Turn]:
    config = AutoConfig.for_model(case.form.model_type, **case.config(), eos_token_id=None)
    yield Turn()
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, case.dtype))  # type: ignore[no-untyped-call]
    length, steps = case.load("decode-1").cached, 40
    ids = torch.randint(config.vocab_size, (1, length), device=case.device)

    def seconds(new_tokens: int) -> float:
        started = time.perf_counter()
        model.eval().generate(ids, max_new_tokens=new_tokens, do_sample=False).tolist()
        return time.perf_counter() - started

    seconds(1 + steps)  # Attention's library may plan anew for each length that it has not met.
    step = (seconds(1 + steps) - seconds(1)) / steps
    details = {"tokens_per_second": 1 / step, "step_seconds": step}
    yield Result("decode-1, Transformers' generate", None, f"{1 / step:,.0f} tokens/s", details)
