"""The ops of `graph/ops/`, each stated as plainly as PyTorch allows."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, pad, silu

from playhead.backends.device.sizes import FLOATS_AT_A_TIME
from playhead.backends.device.weights import Matrix
from playhead.backends.torch.cache import from_cached, to_cached
from playhead.checkpoint.tensors import Array
from playhead.graph.ops import Attention, Gated, GatedLinear
from playhead.step import PAGE_SIZE
from playhead.step_buffers import StepBuffers


def unaliased(ids: Tensor, alias: tuple[int, int] | None) -> Tensor:
    return ids.masked_fill(ids == alias[0], alias[1]) if alias else ids


def embed(ids: Tensor, table: Matrix) -> Tensor:
    """Looks up rows of the table. Ids that only an adapter has give zeros."""
    rows = table.select(ids.clamp(max=table.outputs - 1)).floats()
    return torch.where(ids[:, None] < table.outputs, rows, 0).contiguous()


def rms_norm(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    runs = x.float().unflatten(1, (-1, len(gains)))
    normed = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * gains
    return normed.flatten(1).to(x.dtype)


def project(x: Tensor, matrix: Matrix, bias: Tensor | None, width: int) -> Tensor:
    if matrix.scales is None:
        y = linear(x, matrix.data.to(x.dtype))
    else:
        some = max(1, FLOATS_AT_A_TIME // matrix.inputs)
        parts = [matrix.select(slice(i, i + some)) for i in range(0, matrix.outputs, some)]
        y = torch.cat([linear(x, part.floats().to(x.dtype)) for part in parts], 1)
    if bias is not None:
        y = (y + bias).to(x.dtype)
    return y if width == matrix.outputs else pad(y, (0, width - matrix.outputs))


def gated(op: Gated | GatedLinear, gate: Tensor, up: Tensor) -> Tensor:
    if op.limit < torch.inf:
        gate, up = gate.clamp(max=op.limit), up.clamp(-op.limit, op.limit)
    return (gelu(gate, approximate="tanh") if op.gelu else silu(gate)) * up


def split(x: Tensor, sizes: tuple[int, ...], heads: int) -> list[Tensor]:
    parts = x.unflatten(1, (heads, -1)).split(list(sizes), 2)
    return [part.flatten(1).contiguous() for part in parts]


def rope_positions(positions: Tensor, offsets: Tensor, axes: Tensor | None) -> Tensor:
    """Returns each token's position for each frequency, or one column if they have no `axes`."""
    return positions[:, None] if axes is None else positions[:, None] + offsets[:, axes]


def angles(positions: Tensor, long_rope: Tensor, sets: Tensor, scale: float) -> Tensor:
    radians = positions * (sets[long_rope] if len(sets) > 1 else sets)
    return torch.cat([radians.cos(), radians.sin()], -1) * scale


def rope(
    x: Tensor, cos_sin: Tensor, head_dim: int, interleaved: bool, at_end: bool = False
) -> Tensor:
    cos, sin = cos_sin[:, None].float().chunk(2, -1)
    heads = x.unflatten(1, (-1, head_dim))
    if at_end:
        rest, rotated = heads[..., : -cos_sin.shape[1]], heads[..., -cos_sin.shape[1] :]
        a, b = rotated[..., ::2], rotated[..., 1::2]
        pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2)
        return torch.cat([rest, pairs], -1).flatten(1).to(x.dtype)
    rotated, rest = heads[..., : cos_sin.shape[1]], heads[..., cos_sin.shape[1] :]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(1).to(x.dtype)


def previous_hidden(
    step: StepBuffers, states: Tensor, pieces: Array, x: Tensor | None, out: Tensor
) -> None:
    out.zero_()
    for first, end, seat, start in sequences(step):
        if start:
            out[first] = _ring(step, states, pieces, seat, start - 1)[: out.shape[1]]
        if x is not None:
            out[first + 1 : end] = x[first : end - 1]


def save_hidden(step: StepBuffers, states: Tensor, pieces: Array, x: Tensor) -> None:
    for first, end, seat, start in sequences(step):
        for token in range(first, end)[-len(pieces) :]:
            _ring(step, states, pieces, seat, start + token - first)[: x.shape[1]] = x[token]


def _ring(step: StepBuffers, states: Tensor, pieces: Array, seat: int, position: int) -> Tensor:
    """Returns the floats of a seat's state from where it saves a position's hidden state."""
    column, offset = pieces[position % len(pieces)].tolist()
    return states[int(step.state_table[seat, column]), offset:]


def sequences(step: StepBuffers) -> Iterator[tuple[int, int, int, int]]:
    """Yields each sequence's first token, end, seat and first position."""
    for first, end in pairwise(step.sequence_offsets[: step.counts[1] + 1].tolist()):
        yield first, end, int(step.token_seats[first]), int(step.token_positions[first])


def store(cache: Tensor, slots: Tensor, k: Tensor, v: Tensor, scales: Tensor | None) -> None:
    slots, stored = slots[: len(k)], to_cached(torch.cat([k, v], 1), cache.dtype, scales)
    cache[slots // PAGE_SIZE, slots % PAGE_SIZE] = stored


def attention(
    op: Attention,
    step: StepBuffers,
    on_device: Mapping[str, Tensor],
    cache: Tensor,
    operands: list[Tensor],
    sinks: Tensor | None,
    scales: Tensor | None,
) -> Tensor:
    """Writes keys and values to the cache, and attends over each sequence's past.

    Lengths come from the host's buffers, so that nothing waits for the device.
    """
    (q, k, v, *q_tail), window, dim = operands, op.window, op.head_dim
    store(cache, on_device["token_slots"], k, v, scales)
    out, heads = torch.zeros_like(q), op.heads
    q = torch.cat([part.unflatten(1, (heads, -1)) for part in (q, *q_tail)], 2).flatten(1)

    for first, end, seat, start in sequences(step):
        oldest, length = max(op.first_key, start + 1 - window if window else 0), start + end - first
        table = on_device["page_table"][seat, oldest // PAGE_SIZE : (length - 1) // PAGE_SIZE + 1]
        held = cache.index_select(0, table).flatten(0, 1)[oldest % PAGE_SIZE :][: length - oldest]
        held = from_cached(held, scales)
        if q_tail:
            keys, values = held[None], held[None, :, :dim]
        else:
            keys, values = held.unflatten(1, (2, -1, dim)).permute(1, 2, 0, 3)
        past = torch.arange(oldest, length, device=q.device)
        some = max(1, FLOATS_AT_A_TIME // heads // length)
        for tokens in (slice(i, min(end, i + some)) for i in range(first, end, some)):
            age = on_device["token_positions"][tokens, None] - past
            ahead = on_device["token_ahead"][tokens, None] if op.two_way else 0
            hidden = (age < -ahead) | (age >= (window or length))
            out[tokens] = attend(q[tokens].float() * op.scale, keys, values, hidden, sinks)
    return out


def attend(
    q: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Attends with keys and values as [head, position, dim], and `hidden` [token, position]."""
    heads, _, dim = keys.shape
    queries = q.view(len(q), heads, -1, dim).transpose(0, 1).flatten(1, 2)
    scores = (queries @ keys.mT).unflatten(1, (len(q), queries.shape[1] // len(q)))
    weights = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(-1)
    if sinks is not None:  # The share of the softmax that the keys have beside a sink.
        weights *= (scores.logsumexp(-1) - sinks.to(scores).view(heads, 1, -1)).sigmoid()[..., None]
    return (
        (weights.flatten(1, 2) @ values)
        .unflatten(1, (len(q), queries.shape[1] // len(q)))
        .transpose(0, 1)
        .flatten(1)
    )
