"""Qwen3.5-MoE: Qwen3.5, with routed experts and a gated shared one in place of the MLP."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models import qwen3_5
from playhead.models.experts import COUNT_FIELDS, count_experts, routed
from playhead.models.model import Model
from playhead.models.multimodal import seeing
from playhead.models.vision.qwen3_5 import Qwen35Vision

DEFAULTS = qwen3_5.DEFAULTS | {"num_key_value_heads": 2}


class Qwen35Moe(qwen3_5.Qwen35):
    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, f"{self.layer_name(i)}.mlp"
        if not self.has_experts(i):
            return super().feed_forward(x, i)
        routing = Routing(normalises=config.flag("norm_topk_prob", True))
        y = routed(g, x, name, config, count_experts(config, *COUNT_FIELDS), routing)
        inner = config.integer("shared_expert_intermediate_size", 512)
        shared = self.mlp(x, f"{name}.shared_expert", inner)
        gate = g.linear(x, f"{name}.shared_expert_gate", 1, rounds=False)
        return g.add(y, g.combine(shared, g.elementwise(lambda gate: gate.sigmoid(), gate)))

    def has_experts(self, i: int) -> bool:
        return True


def build(config: Config) -> Model:
    return seeing(config, Qwen35Vision, lambda vision: _build_text(config, bool(vision)))


def _build_text(config: Config, sees: bool) -> Model:
    model = Qwen35Moe(config, DEFAULTS, sees)
    # Transformers skips these in this family, and other engines apply them.
    model.config.expect("norm_topk_prob", True)
    model.config.expect("mlp_only_layers", [])
    model.config.expect("decoder_sparse_step", 1)
    return model.build()
