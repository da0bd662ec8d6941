"""The head's last op, with the same noise as the native kernel."""

import numpy as np
import torch
from torch import Tensor

from playhead.step import StepBuffers

_MASK_32, _MASK_64 = (1 << 32) - 1, (1 << 64) - 1


def sample(step: StepBuffers, padded: Tensor, vocabs: list[int]) -> None:
    logits = [row[:vocab] for row, vocab in zip(padded, vocabs, strict=True)]
    rows = step.row_tokens[: step.counts[2]]
    places = list(
        zip(step.token_seats[rows].tolist(), step.token_positions[rows].tolist(), strict=True)
    )
    for row, (seat, position) in enumerate(places):
        logprobs = logits[row].log_softmax(-1)
        if logprobs.isnan().any():
            step.sampled_ids[row], step.sampled_logprobs[row] = 0, np.nan
            continue
        if position + 1 < step.prompt_length[seat]:
            token = int(step.history[seat, position + 1])
        else:
            token = _draw(step, seat, position, _penalised(step, seat, position, logits[row]))
        step.sampled_ids[row], step.sampled_logprobs[row] = token, logprobs[token].item()
        if count := min(int(step.top_count[seat]), len(logprobs)):
            top = logits[row].argsort(descending=True, stable=True)[:count]
            step.top_ids[row, :count] = top.numpy()
            step.top_logprobs[row, :count] = logprobs[top].numpy()
    # Only now, because the rows that check one draft read each other's places in the history.
    for row, (seat, position) in enumerate(places):
        if position + 1 >= step.prompt_length[seat]:
            step.history[seat, position + 1] = step.sampled_ids[row]


def _penalised(step: StepBuffers, seat: int, position: int, logits: Tensor) -> Tensor:
    biases = step.bias_count[seat]
    logits = logits.index_add(
        0,
        torch.from_numpy(step.bias_ids[seat, :biases]),
        torch.from_numpy(step.bias_values[seat, :biases]),
    )
    history = torch.from_numpy(step.history[seat, : position + 1]).long()
    seen, penalty = logits[history], float(step.repetition_penalty[seat])
    logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
    counts = history[step.prompt_length[seat] :].bincount(minlength=len(logits))
    frequency, presence = float(step.frequency_penalty[seat]), float(step.presence_penalty[seat])
    return logits - (frequency * counts + presence * (counts > 0))


def _draw(step: StepBuffers, seat: int, position: int, logits: Tensor) -> int:
    temperature, top_k = float(step.temperature[seat]), int(step.top_k[seat])
    if temperature == 0:
        return int(logits.argmax())
    odds = ((logits - logits.max()) / temperature).exp()
    if 0 < top_k < len(logits):
        odds[logits < logits.topk(top_k).values[-1]] = 0
    least = float(step.min_p[seat])
    if step.top_p[seat] < 1:
        falling = odds.sort(descending=True).values
        mass = falling.double().cumsum(0)
        least = max(least, float(falling[(mass < float(step.top_p[seat]) * mass[-1]).sum()]))
    odds[odds < least] = 0
    return int((odds / _noise(int(step.seed[seat]), position, len(logits))).argmax())


def _noise(seed: int, position: int, vocab: int) -> Tensor:
    """Exponential noise keyed by seed, position and token id. Dividing by it is Gumbel-max."""
    key = seed + (position + 1) * 0x9E3779B97F4A7C15 & _MASK_64
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    key = (key ^ key >> 27) * 0x94D049BB133111EB & _MASK_64
    key ^= key >> 31
    bits = _scramble(_scramble(torch.arange(vocab) + (key & _MASK_32) & _MASK_32) ^ key >> 32)
    uniform = ((bits >> 1).float() + 0.5) * 2.0**-31
    return -torch.log1p(-uniform.clamp(max=1 - 2.0**-24))


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B & _MASK_32
    x = (x ^ x >> 13) * 0xC2B2AE35 & _MASK_32
    return x ^ x >> 16
