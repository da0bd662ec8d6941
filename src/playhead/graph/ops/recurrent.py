"""The ops of recurrent layers, which keep a fixed amount of state for each sequence."""

from dataclasses import dataclass, field, replace
from typing import Self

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

    The module's weight is [channel, 1, tap], and the last tap takes the token itself. Each
    piece of its state is a ring of some channels of one input, by position.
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
        channels = self.modules[0].weight.shape[0]
        self.require(sum(x.width for x in self.inputs) == channels, f"it has {channels} channels")
        return (channels,)

    def claim(self, rank: Rank) -> Claims:
        return rank.joined(self.outputs[0], self.inputs)

    def shard(self, rank: Rank) -> Self:
        if (channels := rank.columns.get(self.outputs[0])) is None:
            return self
        return replace(self, modules=(self.modules[0].of_outputs(channels),))

    def cost(self, load: Load) -> Cost:
        rows = self.taps + sum(self.taps - 1 + min(len(span), self.ring) for span in load.spans)
        channels = self.outputs[0].width
        return Cost(4 * rows * channels, 2 * load.rows * self.taps * channels)


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Op):
    """The gated delta rule. It takes queries, keys and values side by side, then a and b.

    Its modules are `A_log` and `dt_bias`. Each value head has a state S, zero at first, and with q
    and k scaled to unit length each token does, in float32:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_dim)

    The pieces of its state are each head's S, and then the heads' logs. A log is a ring by position
    of the inputs that the stored S has not taken in: k, v, a and b, as they were given.
    """

    layer: str = field(compare=False)
    key_heads: int  # Consecutive value heads share one.
    value_dim: int
    lookahead: int = 0  # How many of a span's last positions may be computed again.

    @property
    def heads(self) -> int:
        return self.inputs[1].width

    @property
    def key_dim(self) -> int:
        return (self.inputs[0].width - self.heads * self.value_dim) // (2 * self.key_heads)

    @property
    def entry_floats(self) -> int:
        """The size of one position in a log."""
        return ceil_div(self.key_dim + self.value_dim + 2, 4) * 4

    @property
    def piece_floats(self) -> int:
        matrix = self.key_dim * ceil_div(self.value_dim, _LANES) * _LANES
        return max(matrix, self.lookahead * self.entry_floats)

    @property
    def logs_per_piece(self) -> int:
        return self.piece_floats // (self.lookahead * self.entry_floats) if self.lookahead else 1

    @property
    def state(self) -> Recurrent:
        logs = ceil_div(self.heads, self.logs_per_piece) if self.lookahead else 0
        return Recurrent(self.heads + logs, self.piece_floats)

    def output_widths(self) -> tuple[int, ...]:
        qkv, a, b = (value.width for value in self.inputs)
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        fits = a == b and a % self.key_heads == 0 and keys > 0 and qkv == 2 * keys + values
        self.require(fits, f"it has {self.key_heads} key heads, and values of {self.value_dim}")
        return (values,)

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.key_heads

    def claim(self, rank: Rank) -> Claims:
        qkv, a, b = self.inputs
        keys, width = rank.heads(self.key_heads, self.key_dim), self.key_heads * self.key_dim
        heads, values = rank.even(self.heads), rank.heads(self.heads, self.value_dim)
        own = np.concatenate([keys, width + keys, 2 * width + values])
        return {qkv: own, a: heads, b: heads, self.outputs[0]: values}

    def shard(self, rank: Rank) -> Self:
        rates = tuple(module.of_outputs(rank.even(self.heads)) for module in self.modules)
        return replace(self, modules=rates, key_heads=rank.head_count(self.key_heads))

    def cost(self, load: Load) -> Cost:
        """A span reads and writes its state once. A token scales it, and takes three products."""
        floats = self.heads * self.key_dim * self.value_dim
        return Cost(2 * 4 * floats * len(load.spans), 7 * floats * load.rows)
