"""The convolution and the scans, token by token and in float32.

Positions come from the host's buffers, so that nothing waits for the device.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from playhead.backends.device.memory import StepMemory
from playhead.backends.torch.kernels import sequences
from playhead.graph.ops import Conv, DeltaRule, Mamba2, Pool, Weight
from playhead.graph.ops.recurrent import Scan
from playhead.step_buffers import StepBuffers

Advanced = tuple[Tensor, Tensor]  # The state after a token, and the token's result.
# It takes the state, and a token's q, k, v and gates, all of them by value head.
Advance = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Advanced]


@dataclass(frozen=True)
class Pieces:
    """One layer's state for each seat, as [piece, float]. Indexing it gives a copy."""

    blocks: Tensor  # The pool, as a row of floats for each block.
    places: Tensor  # Each piece's column of the table, and its offset in that block.
    table: Tensor
    floats: int

    @classmethod
    def of(cls, op: Conv | Scan | Pool, memory: StepMemory, buffers: Mapping[str, Tensor]) -> Self:
        return cls(memory.states, memory.pieces(op.layer), buffers["state_table"], op.state.floats)

    def __getitem__(self, seat: int) -> Tensor:
        return self.blocks[self._index(seat)]

    def __setitem__(self, seat: int, pieces: Tensor) -> None:
        self.blocks[self._index(seat)] = pieces

    def _index(self, seat: int) -> tuple[Tensor, Tensor]:
        columns, offsets = self.places.long().split(1, 1)
        within = torch.arange(self.floats, device=offsets.device)
        return self.table[seat].long()[columns], offsets + within


def conv_weights(op: Conv, vector: Callable[[Weight], Tensor]) -> tuple[Tensor, Tensor | None]:
    """Returns the weights and the bias of all the convolution's channels."""
    biases = [vector(module.bias) for module in op.modules if module.bias]
    return torch.cat([vector(m.weight) for m in op.modules]), torch.cat(biases) if biases else None


def conv(
    op: Conv,
    weights: Tensor,
    bias: Tensor | None,
    step: StepBuffers,
    pieces: Pieces,
    inputs: Sequence[Tensor],
) -> Tensor:
    """`weights` is [channel, 1, tap]. Rows of padding give zeros."""
    size, past, device = op.piece_channels, op.taps - 1, weights.device
    # Each input starts a piece, so a ring has these among its columns.
    columns, width = [], 0
    for part in inputs:
        columns.append(torch.arange(width, width + part.shape[1], device=device))
        width += part.shape[1] + -part.shape[1] % size
    channels, x = torch.cat(columns), torch.cat([*inputs], 1).float()
    out = torch.zeros_like(x)

    for first, end, seat, start in sequences(step):
        ring = pieces[seat].unflatten(1, (op.ring, size)).transpose(0, 1).flatten(1)
        earlier = torch.arange(max(0, start - past), start, device=device)
        before = pad(ring[earlier[:, None] % op.ring, channels], (0, 0, past - len(earlier), 0))
        windows = torch.cat([before, x[first:end]]).unfold(0, op.taps, 1)
        y = (windows * weights[:, 0]).sum(2)
        y = y if bias is None else y + bias
        out[first:end] = silu(y) if op.silu else y

        kept = torch.arange(max(first, end - op.ring), end, device=device)
        ring[(kept[:, None] + start - first) % op.ring, channels] = x[kept]
        pieces[seat] = ring.unflatten(1, (-1, size)).transpose(0, 1).flatten(1)
    return out


def scan(
    op: Scan, vectors: Sequence[Tensor], step: StepBuffers, pieces: Pieces, inputs: Sequence[Tensor]
) -> Tensor:
    """A head's state is [value dim, key dim]. Rows of padding give zeros."""
    advance = _RULES[type(op)](op, *(vector.view(op.heads, -1) for vector in vectors))
    queries, entries = _by_head(op, [x.float() for x in inputs])
    out = queries.new_zeros(len(queries), op.heads, op.value_dim)

    for first, end, seat, start in sequences(step):
        stored_from, stored_to = int(step.state_from[seat]), int(step.state_to[seat])
        held = pieces[seat]
        stored = held[: op.heads * op.cuts, : op.piece_columns * op.key_dim]
        stored = stored.view(op.heads, op.value_dim, op.key_dim)
        state = stored if stored_from else torch.zeros_like(stored)
        for position in range(stored_from, start + end - first):
            token = first + max(0, position - start)  # A logged one's result is overwritten.
            entry = entries[token] if position >= start else held[_log_entries(op, held, position)]
            k, v, gates = entry.split([op.key_dim, op.value_dim, op.gates], 1)
            state, out[token] = advance(state, queries[token], k, v, gates)
            if position + 1 == stored_to:
                stored.copy_(state)
        for position in range(max(start, stored_to), start + end - first):
            held[_log_entries(op, held, position)] = entries[first + position - start]
        pieces[seat] = held
    return out.flatten(1)


def _delta_rule(op: DeltaRule, a_log: Tensor, dt_bias: Tensor) -> Advance:
    rate = a_log.exp()

    def advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Advanced:
        a, beta, k = gates[:, :-1] + dt_bias, gates[:, -1:].sigmoid(), _unit(k)[:, None]
        bound = op.lower_bound
        log_decays = -rate * softplus(a) if bound is None else bound * (rate * a).sigmoid()
        state = state * log_decays.exp()[:, None]
        state = state + (beta * (v - (state * k).sum(2)))[..., None] * k
        return state, (state * (_unit(q) * op.key_dim**-0.5)[:, None]).sum(2)

    return advance


def _mamba2(op: Mamba2, a_log: Tensor, dt_bias: Tensor, skip: Tensor) -> Advance:
    rate = a_log.exp()

    def advance(state: Tensor, c: Tensor, b: Tensor, x: Tensor, dt: Tensor) -> Advanced:
        step = softplus(dt + dt_bias).clamp(*op.step_limits)
        state = state * (-rate * step).exp()[:, None] + (step * x)[..., None] * b[:, None]
        return state, (state * c[:, None]).sum(2) + skip * x

    return advance


_RULES: dict[type[Scan], Callable[..., Advance]] = {DeltaRule: _delta_rule, Mamba2: _mamba2}


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _by_head(op: Scan, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns each token's queries and its entries for the logs, by value head."""
    (mixed, *gates), (*starts, first_value) = inputs, op.starts
    q, k = (
        mixed.narrow(1, start, op.key_heads * op.key_dim)
        .unflatten(1, (op.key_heads, -1))
        .repeat_interleave(op.heads // op.key_heads, 1)
        for start in starts
    )
    v = mixed.narrow(1, first_value, op.heads * op.value_dim)
    return q, torch.cat([k, *(x.unflatten(1, (op.heads, -1)) for x in (v, *gates))], 2)


def _log_entries(op: Scan, held: Tensor, position: int) -> tuple[Tensor, Tensor]:
    """Returns the index into a seat's pieces of each head's entry for a position."""
    heads = torch.arange(op.heads, device=held.device)[:, None]
    entry = heads % op.logs_per_piece * op.lookahead + position % op.lookahead
    within = torch.arange(op.key_dim + op.value_dim + op.gates, device=held.device)
    return op.heads * op.cuts + heads // op.logs_per_piece, entry * op.entry_floats + within
