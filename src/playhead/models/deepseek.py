"""DeepSeek-V2 and V3, and GLM-4 MoE Lite: latent attention, experts, and an MTP layer."""

from dataclasses import replace
from functools import partial

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts, routed
from playhead.models.model import Model
from playhead.models.mtp import MtpModules, record_with_mtp

_LATENT_EPS = 1e-6  # The norms inside attention do not follow rms_norm_eps.
_SHARED = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "rope_interleave": True,
}
_V2 = _SHARED | {"max_position_embeddings": 2048, "n_shared_experts": 2}
_V3 = _SHARED | {
    "max_position_embeddings": 4096,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_GLM = _V3 | {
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
        if not (kinds := self.config.texts("mlp_layer_types")):
            return i < self.config.integer("first_k_dense_replace", 0, least=0)
        if len(kinds) != self.layers or not set(kinds) <= {"dense", "sparse"}:
            self.config.refuse("mlp_layer_types", "must give each layer one of: dense, sparse")
        return i < self.layers and kinds[i] == "dense"

    def _with_mtp(self, spare: tuple[str, ...], drafts: int) -> Model:
        name = self.layer_name(self.layers)
        parts = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        modules = MtpModules(*(f"{name}.{part}" for part in parts))
        graph, drafting = record_with_mtp(self, modules, drafts)
        copies = f"{name}.embed_tokens.", f"{name}.shared_head.head."
        return Model(graph, self.context, (*copies, *spare[1:]), drafting)


class _Latent(SharedExperts):
    """A decoder with MLA. Its `head_dim` is the part of a head that RoPE turns."""

    def __init__(self, config: Config, routing: Routing) -> None:
        if config.has("index_topk"):
            config.refuse("index_topk", "is not supported: it makes attention sparse")
        config.expect("num_key_value_heads", config.integer("num_attention_heads"))
        config = config.with_fields({"head_dim": config.integer("qk_rope_head_dim")})
        bias = config.flag("attention_bias")
        super().__init__(config, Variant(bias, bias, mlp_bias=config.flag("mlp_bias")), routing)

    def attention(self, x: Value, i: int) -> Value:
        """MLA, with `kv_b_proj` absorbed: its keys meet the queries, and its values the result."""
        g, config, heads = self.g, self.config, self.heads
        name = f"{self.layer_name(i)}.self_attn"
        rotary, bias = self.rotaries[0], self.variant.qkv_bias
        plain, turned = config.integer("qk_nope_head_dim"), self.head_dim
        rank, value = config.integer("kv_lora_rank"), config.integer("v_head_dim")
        if query_rank := config.integer("q_lora_rank", 0, least=0):
            q = g.linear(x, f"{name}.q_a_proj", query_rank, bias)
        else:
            q = g.linear(x, f"{name}.q_proj", heads * (plain + turned))
        both = g.linear(x, f"{name}.kv_a_proj_with_mqa", rank + turned, bias)
        latent, k_tail = g.split(both, [rank, turned])
        latent = g.rms_norm(latent, f"{name}.kv_a_layernorm", _LATENT_EPS)
        if query_rank:
            q = g.rms_norm(q, f"{name}.q_a_layernorm", _LATENT_EPS)
            q = g.linear(q, f"{name}.q_b_proj", heads * (plain + turned))
        q, q_tail = g.split(q, [plain, turned], heads)

        assert rotary
        paired, angles = config.flag("rope_interleave"), self.angles[rotary]
        q_tail, k_tail = (g.rope(tail, angles, turned, paired) for tail in (q_tail, k_tail))
        per_head = partial(g.per_head, module=f"{name}.kv_b_proj", heads=heads, size=plain + value)
        q = per_head(q, inputs=rank, rows=range(plain), transposed=True)
        scale = (plain + turned) ** -0.5 * rotary.score_factor
        # MTP pairs each token with the state before it, so it has nothing at position 0.
        mixed = g.latent_attention(q, latent, k_tail, q_tail, name, scale, int(i == self.layers))
        mixed = per_head(mixed, inputs=rank, rows=range(plain, plain + value), transposed=False)
        return g.linear(mixed, f"{name}.o_proj", self.width, bias)


def build_v2(config: Config) -> Model:
    config = config.with_defaults(_V2)
    config.expect("scoring_func", "softmax")
    config.expect("topk_method", "greedy", "group_limited_greedy")
    config.expect("norm_topk_prob", False)
    routing = Routing(scale=config.number("routed_scaling_factor", 1))
    if config.text("topk_method", "greedy") != "greedy":
        groups, kept = config.integer("n_group"), config.integer("topk_group")
        routing = replace(routing, groups=groups, kept_groups=kept)
    return _Latent(config, routing).build()


def build_v3(config: Config) -> Model:
    config = config.with_defaults(_V3)
    return _Latent(config, v3_routing(config)).build()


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
