"""Qwen3-MoE: Qwen3, with experts in place of the MLP."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models import qwen2, qwen3
from playhead.models.dense import DenseDecoder
from playhead.models.experts import count_experts, routed
from playhead.models.model import Model


class _Qwen3Moe(DenseDecoder):
    def feed_forward(self, x: Value, i: int) -> Value:
        config = self.config
        count = count_experts(config, "num_experts", "num_local_experts")
        off_step = (i + 1) % config.integer("decoder_sparse_step", 1)
        if not count or off_step or i in config.numbers("mlp_only_layers", allow_zero=True):
            return super().feed_forward(x, i)
        routing = Routing(normalises=config.flag("norm_topk_prob"))
        return routed(self.g, x, f"{self.layer_name(i)}.mlp", config, count, routing)


def build(config: Config) -> Model:
    config = config.with_defaults({**qwen2.DEFAULTS, "num_key_value_heads": 4})
    return _Qwen3Moe(config, replace(qwen3.variant(config), first_windowed_layer=0)).build()
