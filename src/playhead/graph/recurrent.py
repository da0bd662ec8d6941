"""The ops of recurrent layers, which keep a fixed amount of state for each sequence."""

from dataclasses import dataclass, field

from playhead.graph.ops import Op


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
    lookahead: int = 0  # How many of a span's last positions may be computed again.

    @property
    def heads(self) -> int:
        return self.inputs[1].width

    @property
    def key_dim(self) -> int:
        return (self.inputs[0].width - self.outputs[0].width) // (2 * self.key_heads)

    @property
    def value_dim(self) -> int:
        return self.outputs[0].width // self.heads
