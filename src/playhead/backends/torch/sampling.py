"""The head's last op, with the same noise as the native kernel."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from playhead.checkpoint.tensors import Array
from playhead.step_buffers import StepBuffers

_MASK_32 = (1 << 32) - 1


def sample(
    step: StepBuffers, lists: Mapping[str, Array], on_device: Mapping[str, Tensor], padded: Tensor
) -> None:
    """Settings come from the host's buffers, and token ids never leave the device."""
    names, drawn = ("row_seats", "row_positions", "row_vocabs"), []
    listed = zip(*(lists[name][: step.counts[2]].tolist() for name in names), strict=True)
    for row, (seat, position, vocab) in enumerate(listed):
        logits, history = padded[row, :vocab].float(), on_device["history"][seat]
        tops, rank = int(step.top_count[seat]), on_device["ranks"][row].zero_()
        own = logprobs = logits.log_softmax(-1)
        if position + 1 < step.prompt_length[seat]:
            token = history[position + 1]
            if step.prompt_top_count[seat] >= 0:
                tops = int(step.prompt_top_count[seat])
                rank.copy_(_rank(token, logits))
        else:
            scores = _penalised(step, on_device, seat, history[: position + 1], logits)
            if mask := int(step.row_masks[row]):
                allowed = _unpacked(on_device["masks"][mask - 1])[:vocab]
                scores = scores.masked_fill(~allowed, -torch.inf)
                own = torch.where(scores.max() > -torch.inf, logprobs, torch.nan)
            if step.temperature[seat] == 0:
                token = scores.argmax()
            else:
                scores = _truncated(step, seat, scores)
                ids = torch.arange(vocab, device=scores.device)
                token = (scores.exp() / noise(lists["row_keys"][row], ids)).argmax()
            if step.processed[seat]:
                logits, logprobs = scores, scores.log_softmax(-1)
                own = torch.where(own.isnan(), own, logprobs)
            drawn.append((history[position + 1], token))
        on_device["sampled_ids"][row] = token
        on_device["sampled_logprobs"][row] = own[token[None]][0]
        if count := min(tops, vocab):
            top = logits.argsort(descending=True, stable=True)[:count]
            on_device["top_ids"][row, :count] = top
            on_device["top_logprobs"][row, :count] = logprobs[top]
        if count := int(step.listed_count[seat]):
            wanted = on_device["listed_ids"][seat, :count]
            on_device["listed_logprobs"][row, :count] = logprobs[wanted]
    # Only now, because the rows that check one draft read each other's places in the history.
    for place, token in drawn:
        place.copy_(token)


def _penalised(
    step: StepBuffers, on_device: Mapping[str, Tensor], seat: int, history: Tensor, logits: Tensor
) -> Tensor:
    if count := step.bias_count[seat]:
        ids, biases = (on_device[name][seat, :count] for name in ("bias_ids", "bias_values"))
        logits = logits.index_add(0, ids, biases)
    if (penalty := float(step.repetition_penalty[seat])) != 1:
        damped = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits = torch.where(_counts(history, logits) > 0, damped, logits)
    frequency, presence = float(step.frequency_penalty[seat]), float(step.presence_penalty[seat])
    if frequency or presence:
        counts = _counts(history[step.prompt_length[seat] :], logits)
        logits = logits - (frequency * counts + presence * (counts > 0))
    return logits


def _unpacked(words: Tensor) -> Tensor:
    return (words[:, None] >> torch.arange(32, device=words.device) & 1).flatten().bool()


def _counts(ids: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).index_add_(0, ids, like.new_ones(len(ids)))


def _rank(token: Tensor, logits: Tensor) -> Tensor:
    """Returns a token's place from 1. Ties go to the lower id, as among the top logprobs."""
    own, ids = logits[token[None]], torch.arange(len(logits), device=logits.device)
    return 1 + ((logits > own) | (logits == own) & (ids < token)).sum()


def _truncated(step: StepBuffers, seat: int, logits: Tensor) -> Tensor:
    """Returns the logits that are drawn from, after temperature and the cuts. The best is 0."""
    scaled = (logits - logits.max()) / float(step.temperature[seat])
    if 0 < (top_k := int(step.top_k[seat])) < len(logits):
        scaled = scaled.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    odds = scaled.exp()
    cut = odds < float(step.min_p[seat])
    if (top_p := float(step.top_p[seat])) < 1:
        falling = odds.sort(descending=True).values
        mass = falling.cumsum(0)
        cut |= odds < torch.where(mass >= top_p * mass[-1], falling, 0).max()
    return scaled.masked_fill(cut, -torch.inf)


def noise(key: Array, ids: Tensor) -> Tensor:
    """Returns exponential noise by seed, position and token id. Dividing by it is Gumbel-max."""
    low, high = key.view(np.uint32).tolist()
    bits = _scramble(_scramble(ids + low & _MASK_32) ^ high)
    uniform = ((bits >> 1).float() + 0.5) * 2.0**-31
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK_32
    return x ^ x >> 16
