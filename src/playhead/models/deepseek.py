"""DeepSeek-V2 and V3, and GLM-4 MoE Lite: latent attention, experts, and an MTP layer."""

from dataclasses import replace
from functools import partial

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.graph.shared_selection import share_selection
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts, routed
from playhead.models.latent import Mla
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model
from playhead.models.mtp import MtpModules, record_with_mtp

LATENT_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.
_SHARED = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
}
_V2 = _SHARED | {"max_position_embeddings": 2048, "n_shared_experts": 2}
V3 = _SHARED | {
    "max_position_embeddings": 4096,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_GLM = V3 | {
    "max_position_embeddings": 202752,
    "q_lora_rank": 768,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "rms_norm_eps": 1e-5,
}


class SharedExperts(DenseDecoder):
    """A decoder with routed and shared experts after a few dense layers, and MTP layers last."""

    def __init__(self, config: Config, variant: Variant, routing: Routing) -> None:
        config.expect("moe_layer_freq", 1)
        super().__init__(config, variant)
        self.routing = routing

    def build(self) -> Model:
        count = min(64, self.config.integer("num_nextn_predict_layers", 0, least=0))
        spare = tuple(f"{self.layer_name(self.layers + i)}." for i in range(count))
        with_mtp = partial(self._with_mtp, spare) if count else None
        return replace(super().build(), spare=spare, with_mtp=with_mtp)

    def feed_forward(self, x: Value, i: int) -> Value:
        config, name = self.config, f"{self.layer_name(i)}.mlp"
        count = count_experts(config, "n_routed_experts", "num_local_experts", "num_experts")
        if not count or self._is_dense(i):
            return super().feed_forward(x, i)
        y = routed(self.g, x, name, config, count, self.routing, self.gate_limit)
        inner = config.integer("moe_intermediate_size") * config.integer("n_shared_experts", 0, 0)
        return self.g.add(y, self.mlp(x, f"{name}.shared_experts", inner)) if inner else y

    def _is_dense(self, i: int) -> bool:
        kinds = read_layer_kinds(self.config, self.layers, ("dense", "sparse"), "mlp_layer_types")
        if not kinds:
            return i < self.config.integer("first_k_dense_replace", 0, least=0)
        return i < self.layers and kinds[i] == "dense"

    def _with_mtp(self, spare: tuple[str, ...], drafts: int) -> Model:
        name = self.layer_name(self.layers)
        parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        modules = MtpModules(*(f"{name}.{part}" for part in parts))
        graph, drafting = record_with_mtp(self, modules, drafts)
        if self.config.flag("index_share_for_mtp_iteration"):
            drafting = share_selection(drafting)
        copies = f"{name}.embed_tokens.", f"{name}.shared_head.head."
        return Model(graph, self.context, (*copies, *spare[1:]), drafting)


class LatentDecoder(SharedExperts):
    """A decoder with MLA. Its `head_dim` is the part of a head that RoPE turns."""

    def __init__(self, config: Config, routing: Routing) -> None:
        if config.has("llama_4_scaling"):
            config.refuse("llama_4_scaling", "is not supported with latent attention")
        config = config.with_fields({"head_dim": config.integer("qk_rope_head_dim")})
        super().__init__(config, Variant(mlp_bias=config.flag("mlp_bias")), routing)
        self.mla = self.read_mla()

    def read_mla(self) -> Mla:
        if self.config.has("index_topk"):
            self.config.refuse("index_topk", "needs the model_type deepseek_v32 or glm_moe_dsa")
        return Mla(self.config, LATENT_EPS, self.rotaries[0])

    def attention(self, x: Value, i: int) -> Value:
        name, rotary = f"{self.layer_name(i)}.self_attn", self.rotaries[0]
        assert rotary
        # MTP pairs each token with the state before it, so it has nothing at position 0.
        return self.mla.record(self.g, x, name, self.angles[rotary], int(i == self.layers))


def build_v2(config: Config) -> Model:
    config = config.with_defaults(_V2)
    config.expect("scoring_func", "softmax")
    config.expect("topk_method", "greedy", "group_limited_greedy")
    config.expect("norm_topk_prob", False)
    routing = Routing(scale=config.number("routed_scaling_factor", 1))
    if config.text("topk_method", "greedy") != "greedy":
        groups, kept = config.integer("n_group"), config.integer("topk_group")
        routing = replace(routing, groups=groups, kept_groups=kept)
    return LatentDecoder(config, routing).build()


def build_v3(config: Config) -> Model:
    config = config.with_defaults(V3)
    return LatentDecoder(config, v3_routing(config)).build()


def v3_routing(config: Config) -> Routing:
    config.expect("scoring_func", "sigmoid")
    config.expect("topk_method", "noaux_tc")
    return Routing(
        groups=config.integer("n_group", 1),
        kept_groups=config.integer("topk_group", 1),
        sigmoid=True,
        normalises=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
    )


def build_glm(config: Config) -> Model:
    return build_v3(config.with_defaults(_GLM))
