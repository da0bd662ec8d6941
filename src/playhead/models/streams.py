"""The decoder with hyper-connections, which GLM-5.3-Flash and DeepSeek-V4 share."""

from collections.abc import Callable
from functools import reduce
from operator import add

from playhead.checkpoint.config import Config
from playhead.graph.ops import MOST_STREAMS, Mixing, Routing, Value
from playhead.models.deepseek import SharedExperts
from playhead.models.dense import Variant

_MOST_ITERATIONS = 1000


class HyperConnected(SharedExperts):
    """A decoder whose residual is several streams side by side, and whose MLPs are clamped."""

    def __init__(self, config: Config, variant: Variant, routing: Routing) -> None:
        config = config.with_defaults({"swiglu_limit": 10})
        super().__init__(config, variant, routing)
        self.gate_limit = config.number("swiglu_limit")
        streams, iterations = config.integer("hc_mult", 4), config.integer("hc_sinkhorn_iters", 20)
        if streams > MOST_STREAMS:
            config.refuse("hc_mult", f"must be at most {MOST_STREAMS}")
        if iterations > _MOST_ITERATIONS:
            config.refuse("hc_sinkhorn_iters", f"must be at most {_MOST_ITERATIONS}")
        eps = config.number("hc_eps", 1e-6, allow_zero=True)
        self.mixing = Mixing(streams, iterations, eps, self.eps)

    def layer(self, x: Value, i: int) -> Value:
        if i == 0:  # Each stream starts as the embedding.
            x = self.g.join(*[x] * self.mixing.streams)
        x = self._block(x, i, "attn", "input_layernorm", self.attention)
        return self._block(x, i, "ffn", "post_attention_layernorm", self.feed_forward)

    def hidden_state(self, x: Value) -> Value:
        """Returns the mean of the streams."""
        if (count := x.width // self.width) == 1:
            return x
        streams = self.g.split(x, [self.width] * count)
        return self.g.elementwise(lambda *rows: reduce(add, rows) * (1 / count), *streams)

    def _block(
        self, streams: Value, i: int, kind: str, norm: str, block: Callable[[Value, int], Value]
    ) -> Value:
        name = self.layer_name(i)
        x, gates = self.g.read_streams(streams, f"{name}.hc_{kind}_", self.mixing)
        return self.g.write_streams(streams, block(self.norm(x, f"{name}.{norm}"), i), gates)
