"""The ops of `graph/ops.py`, each stated as plainly as PyTorch allows."""

from collections.abc import Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import linear, pad, silu

from playhead.backends.device.weights import Matrix
from playhead.backends.torch.backend import FLOATS_AT_A_TIME
from playhead.graph.ops import Attention
from playhead.step import PAGE_SIZE, StepBuffers


def embed(ids: Tensor, table: Matrix) -> Tensor:
    """Ids that only an adapter has give zeros."""
    rows = table.select(ids.clamp(max=table.outputs - 1)).floats()
    return torch.where(ids[:, None] < table.outputs, rows, 0).contiguous()


def rms_norm(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    runs = x.float().unflatten(1, (-1, len(gains)))
    normed = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * gains
    return normed.flatten(1).to(x.dtype)


def project(x: Tensor, matrix: Matrix, bias: Tensor | None, width: int) -> Tensor:
    if matrix.scales is None:
        y = linear(x, matrix.data)
    else:
        some = max(1, FLOATS_AT_A_TIME // matrix.inputs)
        parts = [matrix.select(slice(i, i + some)) for i in range(0, matrix.outputs, some)]
        y = torch.cat([linear(x, part.floats().to(x.dtype)) for part in parts], 1)
    if bias is not None:
        y = (y + bias).to(x.dtype)
    return y if width == matrix.outputs else pad(y, (0, width - matrix.outputs))


def gated(gate: Tensor, up: Tensor) -> Tensor:
    return silu(gate) * up


def angles(positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
    turned = positions[:, None] * frequencies
    return torch.cat([turned.cos(), turned.sin()], -1) * scale


def rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    cos, sin = cos_sin[:, None].float().chunk(2, -1)
    a, b = x.unflatten(1, (-1, cos_sin.shape[1])).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(1).to(x.dtype)


def attention(
    op: Attention,
    step: StepBuffers,
    on_device: Mapping[str, Tensor],
    cache: Tensor,
    operands: list[Tensor],
) -> Tensor:
    """Lengths come from the host's buffers, so that nothing waits for the device."""
    (q, k, v), window = operands, op.window
    written = torch.stack([k, v], 1).view(len(q), *cache.shape[1:])
    cache[on_device["token_slots"][: len(q)]] = written.to(cache.dtype)

    out, pages = torch.zeros_like(q), cache.unflatten(0, (-1, PAGE_SIZE))
    for first, end in pairwise(step.sequence_offsets[: step.counts[1] + 1].tolist()):
        start = int(step.token_positions[first])
        oldest, length = max(0, start + 1 - window) if window else 0, start + end - first
        table = on_device["page_table"][int(step.token_seats[first])]
        held = pages.index_select(0, table[oldest // PAGE_SIZE : (length - 1) // PAGE_SIZE + 1])
        held = held.flatten(0, 1).narrow(0, oldest % PAGE_SIZE, length - oldest)
        keys, values = held.float().permute(1, 2, 0, 3)
        past = torch.arange(oldest, length, device=q.device)
        some = max(1, FLOATS_AT_A_TIME * op.head_dim // q.shape[1] // len(past))
        for tokens in (slice(i, min(end, i + some)) for i in range(first, end, some)):
            age = on_device["token_positions"][tokens, None] - past
            hidden = (age < 0) | (age >= window) if window else age < 0
            out[tokens] = _attend(q[tokens].float() * op.scale, keys, values, hidden)
    return out


def _attend(q: Tensor, keys: Tensor, values: Tensor, hidden: Tensor) -> Tensor:
    """Keys and values are [head, position, dim], and `hidden` is [token, position]."""
    heads, _, dim = keys.shape
    queries = q.view(len(q), heads, -1, dim).transpose(0, 1).flatten(1, 2)
    scores = (queries @ keys.mT).unflatten(1, (len(q), -1))
    weights = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(-1).flatten(1, 2)
    return (weights @ values).unflatten(1, (len(q), -1)).transpose(0, 1).flatten(1)
