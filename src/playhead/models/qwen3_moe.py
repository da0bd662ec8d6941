"""Qwen3-MoE: Qwen3, with experts in place of the MLP."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models import qwen2, qwen3
from playhead.models.dense import DenseDecoder
from playhead.models.experts import COUNT_FIELDS, count_experts, is_sparse_layer, routed
from playhead.models.model import Model


class _Qwen3Moe(DenseDecoder):
    def feed_forward(self, x: Value, i: int) -> Value:
        config = self.config
        if not is_sparse_layer(config, i):
            return super().feed_forward(x, i)
        count = count_experts(config, *COUNT_FIELDS)
        routing = Routing(normalises=config.flag("norm_topk_prob"))
        return routed(self.g, x, f"{self.layer_name(i)}.mlp", config, count, routing)


def build(config: Config) -> Model:
    config = config.with_defaults({**qwen2.DEFAULTS, "num_key_value_heads": 4})
    return _Qwen3Moe(config, replace(qwen3.variant(config), first_windowed_layer=0)).build()
