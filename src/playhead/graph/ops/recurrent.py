"""The ops of recurrent layers, which keep a fixed amount of state for each sequence."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from playhead.graph.ops.base import Op
from playhead.graph.ops.rank import Claims, Rank


@dataclass(frozen=True, kw_only=True)
class Conv(Op):
    """A causal, depthwise convolution of its inputs side by side, with zeros before position 0.

    The module's weight is [channel, 1, tap], and the last tap takes the token itself.
    """

    layer: str = field(compare=False)
    silu: bool
    lookahead: int = 0  # How many of a span's last positions may be computed again.

    @property
    def taps(self) -> int:
        return self.modules[0].weight.shape[2]

    def output_widths(self) -> tuple[int, ...]:
        channels = self.modules[0].weight.shape[0]
        self.require(sum(x.width for x in self.inputs) == channels, f"it has {channels} channels")
        return (channels,)

    def claim(self, rank: Rank) -> Claims:
        return rank.joined(self.outputs[0], self.inputs)

    def shard(self, rank: Rank) -> Self:
        if (channels := rank.columns.get(self.outputs[0])) is None:
            return self
        return replace(self, modules=(self.modules[0].of_outputs(channels),))


@dataclass(frozen=True, kw_only=True)
class DeltaRule(Op):
    """The gated delta rule. It takes queries, keys and values side by side, then a and b.

    Its modules are `A_log` and `dt_bias`. Each value head has a state S, zero at first, and with q
    and k scaled to unit length each token does, in float32:

        S *= exp(-exp(A_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S / sqrt(key_dim)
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
