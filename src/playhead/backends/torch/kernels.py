"""The ops of `graph/ops.py`, each stated as plainly as PyTorch allows."""

from itertools import pairwise

import torch
from torch import Tensor

from playhead.step import PAGE_SIZE, StepBuffers


def token_ids(step: StepBuffers, count: int) -> Tensor:
    return torch.from_numpy(step.history[step.token_seats[:count], step.token_positions[:count]])


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    runs = x.view(len(x), -1, len(weight))
    return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).flatten(1)


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return torch.nn.functional.silu(gate) * up


def angles(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    turned = positions[:, None] * frequencies
    return torch.cat([turned.cos(), turned.sin()], -1) * scale


def rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].chunk(2, -1)
    a, b = x.view(len(x), -1, cos_sin.shape[1]).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1)


def attention(
    step: StepBuffers, cache: Tensor, scale: float, window: int, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """`cache` is [slot, key or value, head, dim]. Padding writes to the spare page."""
    count, (key_heads, dim) = len(q), cache.shape[2:]
    written = torch.stack([k, v], 1).view(count, 2, key_heads, dim)
    cache[torch.from_numpy(step.token_slots[:count])] = written.to(cache.dtype)

    out = torch.zeros_like(q)
    for first, end in pairwise(step.sequence_offsets[: step.counts[1] + 1].tolist()):
        positions = torch.from_numpy(step.token_positions[first:end])
        oldest = max(0, int(positions[0]) + 1 - window) if window else 0
        past = torch.arange(oldest, int(positions[-1]) + 1)
        pages = torch.from_numpy(step.page_table[step.token_seats[first]])
        keys, values = cache[pages[past // PAGE_SIZE] * PAGE_SIZE + past % PAGE_SIZE].unbind(1)

        age = positions[:, None] - past
        seen = (age >= 0) & (age < window) if window else age >= 0
        queries = q[first:end].view(end - first, key_heads, -1, dim)
        scores = torch.einsum("thgd,shd->hgts", queries * scale, keys.float())
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        out[first:end] = torch.einsum("hgts,shd->thgd", weights, values.float()).flatten(1)
    return out
