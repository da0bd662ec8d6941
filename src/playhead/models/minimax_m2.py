"""MiniMax-M2: Mixtral, with sigmoid routing, partial RoPE, and norms across all of the heads."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models.dense import Variant
from playhead.models.mixtral import Mixtral
from playhead.models.model import Model
from playhead.models.rope import Rotary, read_rotary

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
}
# The releases have these fields. Transformers skips them, and computes as if they were so.
_ASSUMED = {
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "shared_intermediate_size": 0,
    "sliding_window": None,
}


class _MiniMaxM2(Mixtral):
    routing = Routing(sigmoid=True, normalises=True)

    def project_heads(self, x: Value, name: str) -> list[Value]:
        q, k, v = super().project_heads(x, name)
        return [self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm"), v]

    def read_rotaries(self) -> list[Rotary | None]:
        # The half keeps a quotient that was rounded down from losing a dimension.
        turned = min(self.config.integer("rotary_dim", self.head_dim) + 0.5, self.head_dim)
        config = self.config.with_defaults({"partial_rotary_factor": turned / self.head_dim})
        return [read_rotary(config, self.head_dim, partial=True)] * self.layers


def build(config: Config) -> Model:
    for field, value in _ASSUMED.items():
        config.expect(field, value)
    if set(config.numbers("attn_type_list", allow_zero=True)) - {1}:
        config.refuse("attn_type_list", "is not supported; each layer must be 1, full attention")
    return _MiniMaxM2(config.with_defaults(_DEFAULTS), Variant()).build()
