"""GLM-4.5 to 4.7: DeepSeek-V3's experts and MTP layer, with plain attention and partial RoPE."""

from playhead.checkpoint.config import Config
from playhead.models.deepseek import SharedExperts, v3_routing
from playhead.models.dense import Variant
from playhead.models.model import Model
from playhead.models.rope import Rotary, read_rotary

_DEFAULTS = {
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}


class _Glm4Moe(SharedExperts):
    """Its lists of each layer's RoPE and window end with the MTP layer's."""

    def read_rotaries(self) -> list[Rotary | None]:
        return [read_rotary(self.config, self.head_dim, partial=True)] * (self.layers + 1)

    def read_windows(self) -> list[int]:
        return [*super().read_windows(), 0]


def build(config: Config) -> Model:
    mtp_layers = config.integer("num_mtp_layers", 1, least=0)  # As Transformers 5 writes it.
    config = config.with_defaults(_DEFAULTS | {"num_nextn_predict_layers": mtp_layers})
    variant = Variant(qkv_bias=config.flag("attention_bias"), head_norms=config.flag("use_qk_norm"))
    return _Glm4Moe(config, variant, v3_routing(config)).build()
