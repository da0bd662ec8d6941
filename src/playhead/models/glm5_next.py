"""GLM-5.3-Flash's text: the delta rule with a decay for each channel, and sparse MLA with no RoPE.

Its residual has hyper-connections, but that of its MTP layer is plain.
"""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models.deepseek import v3_routing
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.latent import SparseMla, read_sharing
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model
from playhead.models.multimodal import text_part
from playhead.models.rope import Rotary
from playhead.models.streams import HyperConnected

_DEFAULTS = {
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 32,
    "index_kpool": 16,
    "index_kpool_always_select_tail": True,
    "linear_lower_bound": -5.0,
}
_KINDS = ("linear_attention", "indexed_attention", "full_attention")  # The last is indexed too.
_MOST_TAPS = 16


class _Glm5Next(HyperConnected):
    def __init__(self, config: Config, root: str) -> None:
        for field in ("mhc", "mla_use_nope", "index_kpool_compress"):
            config.expect(field, True)
        config.expect("qk_rope_head_dim", 0)
        config.expect("moe_router_dtype", "float32")
        config = config.with_fields({"head_dim": 2})  # It is 0 as published, and nothing reads it.
        super().__init__(config, Variant(root=root), v3_routing(config))

        linear = config.section("linear_attn_config")
        self.delta_heads = linear.integer("num_heads", config.integer("linear_num_heads", 64))
        self.delta_dim = linear.integer("head_dim", config.integer("linear_head_dim", 128))
        taps = config.integer("linear_conv_kernel_dim", 4)
        self.taps = linear.integer("short_conv_kernel_size", taps)
        if self.taps > _MOST_TAPS:
            config.refuse("linear_conv_kernel_dim", f"must be at most {_MOST_TAPS}")
        self.lower_bound = _read_lower_bound(config)
        self.recurrent = self._read_recurrent_layers()
        self.mla = SparseMla(config, self.eps, None, self._read_sharing(), pools=True)

    def build(self) -> Model:
        model = super().build()
        return replace(model, spare=(*model.spare, "visual."))

    def _with_mtp(self, spare: tuple[str, ...], drafts: int) -> Model:
        return super()._with_mtp((*spare, "visual."), drafts)

    def layer(self, x: Value, i: int) -> Value:
        return super().layer(x, i) if i < self.layers else DenseDecoder.layer(self, x, i)

    def final_norm(self, x: Value) -> Value:
        return super().final_norm(self.hidden_state(x))

    def attention(self, x: Value, i: int) -> Value:
        name = f"{self.layer_name(i)}.self_attn"
        if i in self.recurrent:
            return self._delta_rule(x, name)
        return self.mla.record(self.g, x, name, None, first_key=int(i == self.layers))

    def _delta_rule(self, x: Value, name: str) -> Value:
        """Records Kimi's delta attention. What sets the decay and beta is never rounded at load."""
        g, heads, dim = self.g, self.delta_heads, self.delta_dim
        parts = [g.linear(x, f"{name}.{kind}_proj", heads * dim) for kind in "qkv"]
        decay, gate = (g.linear(x, f"{name}.{kind}_a_proj", dim, rounds=False) for kind in "fg")
        beta = g.linear(x, f"{name}.b_proj", heads, rounds=False)
        decay = g.linear(decay, f"{name}.f_b_proj", heads * dim, rounds=False)
        gate = g.linear(gate, f"{name}.g_b_proj", heads * dim)
        qkv = g.conv(parts, [f"{name}.{kind}_conv1d" for kind in "qkv"], self.taps)
        mixed = g.delta_rule(qkv, decay, beta, name, heads, dim, self.lower_bound)
        mixed = self.norm(mixed, f"{name}.o_norm", dim)
        mixed = g.elementwise(lambda y, gate: y * gate.sigmoid(), mixed, gate)
        return g.linear(mixed, f"{name}.o_proj", self.width)

    def read_rotaries(self) -> list[Rotary | None]:
        return []

    def read_windows(self) -> list[int]:
        return []

    def _read_recurrent_layers(self) -> set[int]:
        recurrent = {i for i in range(self.layers) if i % 4 != 3}
        if kinds := read_layer_kinds(self.config, self.layers, _KINDS):
            recurrent = {i for i, kind in enumerate(kinds) if kind == "linear_attention"}
        linear = self.config.section("linear_attn_config")
        listed = {i for i in linear.numbers("kda_layers", allow_zero=True) if i < self.layers}
        if linear.has("kda_layers") and listed != recurrent:
            linear.refuse("kda_layers", "must list the linear_attention layers of layer_types")
        return recurrent

    def _read_sharing(self) -> frozenset[str]:
        """Names the attention modules that take an earlier one's selection."""
        indexed = [i for i in range(self.layers) if i not in self.recurrent]
        shares = read_sharing(self.config)
        if indexed and shares[indexed[0]]:
            self.config.refuse("indexer_types", "must give the first indexed layer an indexer")
        return frozenset(f"{self.layer_name(i)}.self_attn" for i in indexed if shares[i])


def _read_lower_bound(config: Config) -> float | None:
    """Reads the least logarithm of a decay. Without one, the decay has Qwen's form."""
    linear = config.section("linear_attn_config")
    section, field = config, "linear_lower_bound"
    if "gate_lower_bound" in linear.fields:
        section, field = linear, "gate_lower_bound"
    if (bound := section.fields[field]) is None:
        is_safe = config.has("linear_attn_config") and linear.flag("safe_gate", True)
        return -5 if is_safe else None
    if type(bound) not in (int, float) or not -1e38 < bound < 0:
        section.refuse(field, "must be a negative number")
    return float(bound)


def build(config: Config) -> Model:
    text, root = text_part(config)
    return _Glm5Next(text.with_defaults(_DEFAULTS), root).build()
