"""Compares RoPE, the writes to the cache and attention with the `torch` backend's."""

from collections.abc import Iterator
from functools import partial
from math import log2, sqrt

import torch
from torch import Tensor

from playhead.backends.device.runtime import torch_dtype
from playhead.backends.torch import adapters, kernels
from playhead.backends.torch.cache import from_cached, spread
from playhead.backends.triton.self_check.trial import Comparison, Trial
from playhead.backends.triton.tiles import ABSORBED_SPAN
from playhead.graph import ops
from playhead.step import PAGE_SIZE

_SCORE_DEVIATION = 3  # Flatter attention would hide a lost key.
_VALUE_SPREAD = 0.25
_FP8_ERROR, _LEAST_FP8 = 2**-4, 2**-6  # Of rounding, and the least number to which that applies.


def compare_rope(trial: Trial, op: ops.FusedRope) -> Iterator[Comparison]:
    [x] = map(trial.picked, trial.random_inputs())
    angles = _angles(trial, op, op.shift, op.axes)
    expected = kernels.rope(x.float(), angles, op.head_dim, op.interleaved, op.at_end)
    yield Comparison(trial.run()[0], expected)


def compare_attention(trial: Trial, op: ops.Attention) -> Iterator[Comparison]:
    """Compares attention, from the queries and keys as the kernel has rounded them.

    Real head norms give scores so large that the last bit of a key would change the result.
    """
    q, _, _, *q_tail = inputs = trial.random_inputs()
    for part in (q, *q_tail):
        part *= _sharpening(op.scale * sqrt(op.head_dim))
    queries, keys, values, *_ = (trial.picked(x).float() for x in inputs)
    if isinstance(op, ops.RotaryAttention):
        queries, keys = (_rotated(trial, op, x, i) for i, x in enumerate((queries, keys)))
    with trial.random_cache(op) as cache:
        [found] = trial.run()
        slots = trial.picked(trial.frame.memory.tables(op, trial.frame.buffers)["token_slots"])
        stored = cache[slots // PAGE_SIZE, slots % PAGE_SIZE]
        held = [_held(trial, op, cache, seat) for seat in range(len(trial.step.spans))]
    yield Comparison(trial.picked(q), queries)
    yield _compare_stored(stored, torch.cat([keys, values], 1), trial.cache_scales(op))

    dtype = torch_dtype(trial.frame.attention.product_dtype)
    rounded = _by_head([trial.picked(part).to(dtype) for part in (q, *q_tail)], op.heads)
    expected = []
    for seat, own in enumerate(held):
        if q_tail:
            keys, values = own[None], own[None, :, : op.head_dim]
        else:
            keys, values = own.unflatten(1, (2, -1, op.head_dim)).permute(1, 2, 0, 3)
        expected.append(_attend(trial, op, seat, rounded, keys, values))
    yield Comparison(found, torch.cat(expected), torch.tensor([_VALUE_SPREAD]), dtype)


def compare_expanded(trial: Trial, op: ops.ExpandedAttention) -> Iterator[Comparison]:
    """Checks that it writes the first span's rows if that is long, and leaves the others."""
    q, q_tail, out = trial.random_inputs()
    absorbed, expected = op.absorbed, trial.picked(out).float().cpu()
    key_weights = trial.weights.grouped(op.keys).data  # [head, latent, key]
    value_weights = trial.weights.grouped(op.values).data  # [head, value, latent]
    largest = max(float(each.float().norm().nan_to_num()) for each in key_weights)
    q *= _sharpening(absorbed.scale * largest)
    with trial.random_cache(absorbed) as cache:
        trial.run()
        latents, tails = _held(trial, absorbed, cache, 0).tensor_split([absorbed.head_dim], 1)

    if trial.step.spans[0].tokens > ABSORBED_SPAN:
        # Absorbing the weights into a few queries is far cheaper than expanding every key.
        by_head = trial.picked(q).float().unflatten(1, (op.heads, -1))
        taken = [x @ w.float().T for x, w in zip(by_head.unbind(1), key_weights, strict=True)]
        queries = _by_head([torch.cat(taken, 1), trial.picked(q_tail).float()], op.heads)
        keys = torch.cat([latents, tails], 1)[None]
        mixed = _attend(trial, absorbed, 0, queries, keys, latents[None]).to(q.device)
        heads = zip(mixed.unflatten(1, (op.heads, -1)).unbind(1), value_weights, strict=True)
        expected[: len(mixed)] = torch.cat([x @ w.float().T for x, w in heads], 1)
    norms = torch.cat([each.float().norm(dim=1) for each in value_weights])
    yield Comparison(trial.picked(out), expected, norms)


def _compare_stored(stored: Tensor, expected: Tensor, scales: Tensor | None) -> Comparison:
    if stored.dtype != torch.uint8:
        return Comparison(stored, expected)
    scaled = expected if scales is None else expected / spread(scales, expected)
    scaled = scaled.clamp(-ops.LARGEST_FP8, ops.LARGEST_FP8)
    return Comparison(from_cached(stored), scaled, torch.tensor([_LEAST_FP8]), tolerance=_FP8_ERROR)


def _sharpening(deviation: float) -> float:
    """Returns the power of two for queries that brings the scores near the wanted deviation."""
    return 2.0 ** min(10, round(log2(_SCORE_DEVIATION / (deviation or 1))))


def _angles(
    trial: Trial,
    op: ops.FusedRope | ops.RotaryAttention,
    shift: int = 0,
    axes: tuple[int, ...] = (),
) -> Tensor:
    buffers = trial.frame.buffers
    positions, seats = (trial.picked(buffers[f"token_{name}"]) for name in ("positions", "seats"))
    sets = torch.tensor(op.frequencies, dtype=torch.float32, device=positions.device)
    chosen = torch.tensor(axes, device=positions.device) if axes else None
    offsets = trial.picked(buffers["rope_offsets"])
    positions = kernels.rope_positions(positions + shift, offsets, chosen)
    return kernels.angles(positions, buffers["long_rope"][seats], sets, op.magnitude)


def _rotated(trial: Trial, op: ops.RotaryAttention, x: Tensor, norm: int) -> Tensor:
    if op.norms:
        normed = kernels.rms_norm(x, trial.weights.vector(op.norms[norm].weight), op.eps)
        x = trial.patched(op.norms[norm], normed, x, partial(adapters.rms_norm, op.eps))
    return kernels.rope(x, _angles(trial, op), op.head_dim, interleaved=False)


def _held(trial: Trial, op: ops.Attention, cache: Tensor, seat: int) -> Tensor:
    """Returns a sequence's cache on the host, where no setting can select TF32 for the scores."""
    slots = torch.from_numpy(trial.step.slots(seat)).to(cache.device)
    held = cache[slots // PAGE_SIZE, slots % PAGE_SIZE]
    return from_cached(held, trial.cache_scales(op)).cpu().double()


def _by_head(parts: list[Tensor], heads: int) -> Tensor:
    """Puts each head's tail after its query, on the host."""
    return torch.cat([x.unflatten(1, (heads, -1)) for x in parts], 2).flatten(1).cpu().double()


def _attend(
    trial: Trial, op: ops.Attention, seat: int, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """Computes attention for the compared rows that are one sequence's."""
    step = trial.step.buffers
    own = step.token_seats[trial.rows] == seat
    if not own.any():
        return values.new_empty(0, op.heads * values.shape[2]).float()
    past = torch.arange(keys.shape[1], device=keys.device)
    age = torch.from_numpy(step.token_positions[trial.rows[own]])[:, None] - past
    ahead = torch.from_numpy(step.token_ahead[trial.rows[own]])[:, None] * op.two_way
    hidden = (age < -ahead) | (age >= (op.window or len(past))) | (past < op.first_key)
    sinks = trial.weights.vector(op.sinks) if op.sinks else None
    scaled = queries[torch.from_numpy(own)] * op.scale
    return kernels.attend(scaled, keys, values, hidden, sinks).float()
