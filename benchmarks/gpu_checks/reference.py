"""Holds what an engine computed to Transformers in float32.

Rounding errors grow from layer to layer until they would hide a fault. So at each norm and each
linear, Transformers' value is compared with the engine's and then replaced by it. Every op is thus
judged on the very inputs that it had, and its worst element can be held to a few roundings.
So is each indexer's selection, since a near tie may put either of two keys in it.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from gpu_checks.forms import GROUP
from gpu_checks.models import CACHE_SCALES
from gpu_checks.taps import Point, Tapped
from playhead import Completion
from playhead.checkpoint.spellings import without_forget_gate

_LARGEST_FP8 = 448
_ROWS_AT_A_TIME = 256  # Of logits.
# Router logits that are closer than this may fall in either order, and so pick another expert.
_ROUTING_TIE = 1e-3


def computed_ids(reply: Completion) -> list[int]:
    """The tokens that went through the model: all but the last one drawn."""
    return [*reply.prompt_ids, *reply.choices[0].token_ids][:-1]


def op_errors(model: Any, reply: Completion, values: dict[Point, Tapped]) -> dict[str, Tensor]:
    """Returns each point's worst error in each row, as a share of that row's largest value."""
    ids = torch.tensor(computed_ids(reply), device=model.device)
    errors: dict[str, Tensor] = {}
    tied = torch.zeros_like(ids, dtype=torch.bool)

    def compare(point: Point, theirs: Tensor) -> None:
        ours, expected = values[point].values, theirs.reshape(len(ids), -1)
        error = (ours - expected).abs().amax(1) / expected.abs().amax(1)
        if point.side == "input" and "norm" in point.module:  # The experts' sum first shows here.
            error.masked_fill_(tied, 0)
            tied.fill_(False)
        errors[" ".join(point)] = error
        theirs.copy_(ours.view_as(theirs))  # In place, so that the residual takes it too.

    def before(point: Point, module: Any, inputs: tuple[Tensor, ...]) -> None:
        compare(point, inputs[0])

    def after(point: Point, module: Any, inputs: object, output: Tensor) -> None:
        compare(point, output)

    def note_ties(router: Any, inputs: tuple[Tensor, ...]) -> None:
        x, bias = inputs[0].reshape(len(ids), -1), getattr(router, "bias", None)
        logits = torch.nn.functional.linear(x, router.weight, bias)
        best = logits.topk(model.config.num_experts_per_tok + 1).values
        tied.copy_(best[:, -2] - best[:, -1] < _ROUTING_TIE)

    def select(scores: Tensor, count: int) -> Tensor:
        point = next(selections)
        errors[" ".join(point)], chosen = _judge_selection(scores[0], values[point].values)
        return chosen[None]

    modules = {
        without_forget_gate(name).replace("norm_f", "norm"): module  # As the graph names them.
        for name, module in model.named_modules()
    }
    selections = (point for point in values if point.side == "selection")
    with ExitStack() as hooks:
        for point in values:
            module = modules[point.module]
            if point.side == "selection":
                source = sys.modules[type(module).__module__]
                hooks.enter_context(patch.object(source, "select_topk_indices", select))
            elif point.side == "input":
                hooks.enter_context(module.register_forward_pre_hook(partial(before, point)))
            else:
                hooks.enter_context(module.register_forward_hook(partial(after, point)))
        for name, module in modules.items():
            if name.endswith(("mlp.gate", "mlp.router")):
                hooks.enter_context(module.register_forward_pre_hook(note_ties))
        hidden = _hidden_states(model, reply)
    assert len(errors) == len(values), "Transformers has not called every module"
    errors["logprobs"] = torch.cat(list(_logprob_errors(model, hidden, reply)))
    return dict(zip(errors, torch.stack([*errors.values()]).cpu(), strict=True))


def _judge_selection(scores: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Returns how far each row's worst chosen key is from the best ones, as a share of its largest
    score, and the choice with -1 past its end. A key that is hidden or repeated is infinitely far.
    """
    best = scores.topk(min(chosen.shape[1], scores.shape[1])).values
    chosen, is_key = chosen[:, : best.shape[1]], best.isfinite()
    if not best.numel():
        return best.sum(1), chosen
    inside = chosen.clamp(0, scores.shape[1] - 1)
    is_valid = (inside == chosen) & (chosen.diff(prepend=chosen[:, :1] - 1) > 0)
    own = scores.gather(1, inside).where(is_valid, -torch.inf)
    least = best.where(is_key, torch.inf).amin(1, keepdim=True)
    shortfall = (least - own).where(is_key, 0).amax(1).clamp(min=0)
    size = scores.nan_to_num(neginf=0).abs().amax(1).clamp(min=1e-30)
    return shortfall / size, inside.where(is_key, -1)


def round_cache(model: Any, dtype: torch.dtype) -> None:
    """Has the model keep its keys and values in FP8. Latents reach that by way of `dtype`."""
    is_latent = hasattr(model.config, "kv_lora_rank")
    scales = [CACHE_SCALES[kind] for kind in ("kk" if is_latent else "kv")]

    def rounded(x: Tensor, scale: float) -> Tensor:
        scaled = (x.to(dtype) if is_latent else x).float() / scale
        numbers = scaled.clamp(-_LARGEST_FP8, _LARGEST_FP8).to(torch.float8_e4m3fn)
        return (numbers.float() * scale).to(x.dtype)

    def with_cache(module: Any, given: Any, named: dict[str, Any]) -> Any:
        cache: Any = transformers.DynamicCache(config=module.config)
        update = cache.update
        cache.update = lambda *parts, **rest: update(
            *map(rounded, parts, scales), *parts[2:], **rest
        )
        return given, named | {"cache": cache}

    model.model.register_forward_pre_hook(with_cache, with_kwargs=True)


def narrowed(model: Any, dtype: torch.dtype, fp8_inputs: bool) -> Any:
    """Copies the model in a 16-bit type. Its projections may round their inputs to FP8 too."""
    # Only its parameters: its buffers hold RoPE's frequencies.
    rounded = {
        id(parameter): torch.nn.Parameter(parameter.to(dtype), requires_grad=False)
        for parameter in model.parameters()
    }
    narrow = copy.deepcopy(model, memo=rounded)
    for name, module in narrow.named_modules():
        if fp8_inputs and name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, inputs: through_fp8(inputs[0]))
    return narrow


def through_fp8(x: Tensor) -> Tensor:
    """Rounds each group of a row to e4m3, with a scale of its own, as FP8 tensor cores need."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / _LARGEST_FP8
    rounded: Tensor = (groups / scales).to(torch.float8_e4m3fn).float() * scales
    return rounded.flatten(-2).to(x.dtype)


def logprobs_of(model: Any, reply: Completion) -> Tensor:
    """Returns the model's own logprob for each token of a reply and its prompt, but the first."""
    ids = torch.tensor([*reply.prompt_ids, *reply.choices[0].token_ids][1:], device=model.device)
    blocks = zip(
        _logits(model, _hidden_states(model, reply)), ids.split(_ROWS_AT_A_TIME), strict=True
    )
    return torch.cat(
        [logits.log_softmax(1).gather(1, own[:, None])[:, 0] for logits, own in blocks]
    )


def _hidden_states(model: Any, reply: Completion) -> Tensor:
    ids = torch.tensor([computed_ids(reply)], device=model.device)
    hidden: Tensor = model.model(ids, use_cache=False).last_hidden_state[0]
    return hidden


def _logits(model: Any, hidden: Tensor) -> Iterator[Tensor]:
    for rows in hidden.split(_ROWS_AT_A_TIME):
        yield model.lm_head(rows).float()


def _logprob_errors(model: Any, hidden: Tensor, reply: Completion) -> Iterator[Tensor]:
    """Each reported logprob must be its token's, and the top ones must be the highest."""
    scores = reply.choices[0].prompt_scores + reply.choices[0].tokens
    pairs = [[(score.id, score.logprob), *score.top] for score in scores]
    reported = torch.tensor(pairs, device=model.device).split(_ROWS_AT_A_TIME)
    for logits, rows in zip(_logits(model, hidden), reported, strict=True):
        ids, found, logprobs = rows[..., 0].long(), rows[..., 1], logits.log_softmax(1)
        highest = logprobs.topk(found.shape[1] - 1).values
        wrong = torch.cat([found - logprobs.gather(1, ids), found[:, 1:] - highest], 1)
        yield wrong.abs().amax(1) / logits.abs().amax(1)
