"""Measures Transformers' own `generate` under each load, as a peer."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, DynamicCache

from gpu_checks.forms import Case, Load
from gpu_checks.results import Result, attempted
from gpu_checks.timing import synchronize
from gpu_checks.workers import Turn

_STEPS = 16  # Of decode.


def measure_transformers(case: Case, folder: Path) -> Iterator[Result | Turn]:
    config = AutoConfig.for_model(case.form.model_type, **case.config(), eos_token_id=None)
    MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]  # This imports the model, which needs no turn.
    # It would plan anew for each length, which costs a real user more than it gains.
    torch.backends.cuda.enable_cudnn_sdp(False)
    synchronize(case.device)
    yield Turn()
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, case.dtype))  # type: ignore[no-untyped-call]
    for load in case.loads:
        name = f"{load}, Transformers' generate"
        yield from attempted(name, partial(_measure, name, model.eval(), case.load(load)))


def _measure(name: str, model: Any, load: Load) -> Iterator[Result]:
    _seconds(model, load, 2)  # To warm up.
    seconds = _seconds(model, load, 1)
    if load.cached:  # The difference leaves out what `generate` does once.
        seconds = (_seconds(model, load, 1 + _STEPS) - seconds) / _STEPS
    rate = load.streams * load.tokens / seconds
    details = {"tokens_per_second": rate, "step_seconds": seconds}
    yield Result(name, None, f"{rate:,.0f} tokens/s", details)


def _seconds(model: Any, load: Load, new_tokens: int) -> float:
    """The cached tokens have random keys and values, as they have in the engine."""
    config, cache = model.config, DynamicCache(config=model.config)
    shape = 2, load.streams, config.num_key_value_heads, load.cached, config.head_dim
    for layer in range(config.num_hidden_layers if load.cached else 0):
        keys, values = torch.randn(shape, device=model.device, dtype=model.dtype)
        cache.update(keys, values, layer)
    size = load.streams, load.cached + load.tokens
    ids = torch.randint(config.vocab_size, size, device=model.device)
    synchronize(model.device.type)
    started = time.perf_counter()
    model.generate(ids, past_key_values=cache, max_new_tokens=new_tokens, do_sample=False)
    synchronize(model.device.type)
    return time.perf_counter() - started
