"""The ops of recurrent layers, which keep a fixed amount of state for each sequence."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np

from playhead.graph.ops.base import Op
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.state import Recurrent
from playhead.step import ceil_div

MOST_TAPS = 16
_PIECE_CHANNELS = 256  # Small enough to fill the gaps that larger pieces leave in blocks.
_LANES = 16  # Floats in the widest vector of a CPU.


@dataclass(frozen=True, kw_only=True)
class Conv(Op):
    """A causal, depthwise convolution of its inputs side by side, with zeros before position 0.

    It has one module, or one for each input. A weight is [channel, 1, tap], and the last tap takes
    the token itself. Each piece of its state is a ring of some channels of one input, by position.
    """

    layer: str = field(compare=False)
    silu: bool
    lookahead: int = 0  # How many of a span's last positions may be computed again.

    @property
    def taps(self) -> int:
        return self.modules[0].weight.shape[2]

    @property
    def ring(self) -> int:
        """The positions that it keeps."""
        return self.taps - 1 + self.lookahead

    @property
    def piece_channels(self) -> int:
        widest = max(x.width for x in self.inputs)
        return min(_PIECE_CHANNELS, ceil_div(widest, _LANES) * _LANES)

    @property
    def state(self) -> Recurrent:
        pieces = sum(ceil_div(x.width, self.piece_channels) for x in self.inputs)
        return Recurrent(pieces, self.ring * self.piece_channels)

    def output_widths(self) -> tuple[int, ...]:
        self.require(1 < self.taps <= MOST_TAPS, f"it has {self.taps} taps, not 2 to {MOST_TAPS}")
        channels = sum(module.weight.shape[0] for module in self.modules)
        self.require(sum(x.width for x in self.inputs) == channels, f"it has {channels} channels")
        return (channels,)

    def claim(self, rank: Rank) -> Claims:
        return rank.joined(self.outputs[0], self.inputs)

    def shard(self, rank: Rank) -> Self:
        if self.outputs[0] not in rank.columns:
            return self
        pairs = zip(self.modules, self.inputs if self.modules[1:] else self.outputs, strict=True)
        return replace(self, modules=tuple(m.of_outputs(rank.columns[x]) for m, x in pairs))

    def cost(self, load: Load) -> Cost:
        rows = self.taps + sum(self.taps - 1 + min(len(span), self.ring) for span in load.spans)
        channels = self.outputs[0].width
        return Cost(4 * rows * channels, 2 * load.rows * self.taps * channels)


@dataclass(frozen=True, kw_only=True)
class Scan(Op):
    """An op whose heads each keep a matrix S, zero at first, which keys write to and queries read.

    Its first input has the queries, keys and values side by side. The others are gates, of which
    the last has one number for each head. Its modules are vectors, by head or by gate.

    The pieces of its state are each head's S, and then the heads' logs. A log is a ring by position
    of the inputs that the stored S has not taken in: k, v and the gates, as they were given.

    A block of the cache is no smaller than a piece, so each S may be `cut` by column into several.
    """

    layer: str = field(compare=False)
    key_heads: int  # Consecutive value heads share one.
    value_dim: int
    lookahead: int = 0  # How many of a span's last positions may be computed again.
    cuts: int = 1  # The pieces of one head's S.

    operations: ClassVar[int]  # For each token and number of S.

    @property
    def starts(self) -> tuple[int, int, int]:
        """The columns of the first input at which the queries, the keys and the values start."""
        raise NotImplementedError

    @property
    def heads(self) -> int:
        return self.inputs[-1].width

    @property
    def key_dim(self) -> int:
        return (self.inputs[0].width - self.heads * self.value_dim) // (2 * self.key_heads)

    @property
    def gates(self) -> int:
        """The numbers that the gates have for one head."""
        return sum(gate.width for gate in self.inputs[1:]) // self.heads

    @property
    def entry_floats(self) -> int:
        """The size of one position in a log."""
        return ceil_div(self.key_dim + self.value_dim + self.gates, 4) * 4

    @property
    def piece_columns(self) -> int:
        return self.value_dim // self.cuts

    @property
    def piece_floats(self) -> int:
        matrix = self.key_dim * ceil_div(self.piece_columns, _LANES) * _LANES
        return max(matrix, self.lookahead * self.entry_floats)

    @property
    def logs_per_piece(self) -> int:
        return self.piece_floats // (self.lookahead * self.entry_floats) if self.lookahead else 1

    @property
    def state(self) -> Recurrent:
        logs = ceil_div(self.heads, self.logs_per_piece) if self.lookahead else 0
        return Recurrent(self.heads * self.cuts + logs, self.piece_floats)

    def output_widths(self) -> tuple[int, ...]:
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        fits = self.heads % self.key_heads == 0 and self.inputs[0].width == 2 * keys + values
        problem = f"it has {self.key_heads} key heads, and values of {self.value_dim}"
        self.require(fits and keys > 0, problem)
        return (values,)

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.key_heads

    def claim(self, rank: Rank) -> Claims:
        mixed, *gates = self.inputs
        keys = rank.heads(self.key_heads, self.key_dim)
        values = rank.heads(self.heads, self.value_dim)
        parts = [start + own for start, own in zip(self.starts, (keys, keys, values), strict=True)]
        claims = {gate: rank.even(gate.width) for gate in gates}
        return claims | {mixed: np.sort(np.concatenate(parts)), self.outputs[0]: values}

    def shard(self, rank: Rank) -> Self:
        vectors = tuple(m.of_outputs(rank.even(m.weight.size)) for m in self.modules)
        return replace(self, modules=vectors, key_heads=rank.head_count(self.key_heads))

    def cost(self, load: Load) -> Cost:
        """A span reads and writes its state once."""
        floats = self.heads * self.key_dim * self.value_dim
        return Cost(2 * 4 * floats * len(load.spans), self.operations * floats * load.rows)


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Scan):
    """The gated delta rule. It takes queries, keys and values side by side, then a and b.

    Its modules are `A_log`, by head, and `dt_bias`. That and a have a number for each head, or for
    each of its key's channels, which are the rows of S. With q and k scaled to unit length, each
    token does, in float32:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_dim)

    With a lower bound, the first is S *= exp(lower_bound * sigmoid(exp(A_log) * (a + dt_bias))).
    """

    lower_bound: float | None = None

    operations = 7

    @property
    def starts(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_dim
        return 0, keys, 2 * keys

    @property
    def decays(self) -> int:
        """The decays of one head."""
        return self.inputs[1].width // self.heads

    def cut(self, most: int) -> Self:
        """Returns it with each S in up to so many pieces, which changes no result.

        Their columns are a power of two, so no kernel's strip spans two. Each still holds a log.
        """
        cuts, least = 1, max(_LANES, ceil_div(self.lookahead * self.entry_floats, self.key_dim))
        while self.value_dim.bit_count() == 1 and 2 * cuts <= min(most, self.value_dim // least):
            cuts *= 2
        return replace(self, cuts=cuts)

    def output_widths(self) -> tuple[int, ...]:
        widths = super().output_widths()
        fits = self.inputs[1].width in (self.heads, self.heads * self.key_dim)
        self.require(fits, "it takes a decay for each head, or for each channel of its key")
        self.require((self.lower_bound or 0) <= 0, "the log of a decay cannot be above zero")
        return widths


@dataclass(frozen=True, kw_only=True)
class Mamba2(Scan):
    """Mamba-2's selective scan. It takes x, B and C side by side, then dt.

    Those three are its values, keys and queries, and a key head is what its paper calls a group.
    Its modules are `A_log`, `dt_bias` and `D`, by head. Each token does, in float32:

        step = clamp(softplus(dt + dt_bias), *step_limits)
        S = exp(-exp(A_log) * step) * S + outer(B, step * x)
        result = C @ S + D * x
    """

    step_limits: tuple[float, float] = (0, math.inf)

    operations = 5

    @property
    def starts(self) -> tuple[int, int, int]:
        values = self.heads * self.value_dim
        return values + self.key_heads * self.key_dim, values, 0
