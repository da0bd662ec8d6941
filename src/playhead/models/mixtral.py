"""Mixtral: Mistral, with experts in place of the MLP."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts, route, run_experts
from playhead.models.model import Model

_DEFAULTS = {
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


class Mixtral(DenseDecoder):
    routing = Routing(normalises=True)

    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, f"{self.layer_name(i)}.mlp"
        count = count_experts(config, "num_local_experts", "num_experts")
        weights, ids = route(g, x, name, config, count, self.routing)
        inner = config.integer("intermediate_size")
        return g.combine(run_experts(g, x, ids, name, count, inner), weights)


def build(config: Config) -> Model:
    window = config.integer("sliding_window", 0, least=0)
    return Mixtral(config.with_defaults(_DEFAULTS), Variant(window=window)).build()
