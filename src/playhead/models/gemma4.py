"""Gemma 4: wider heads in the full layers, shared keys, inputs for each layer, experts."""

from collections.abc import Mapping
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.layouts import TOWERS
from playhead.graph.ops import Routing, Value, Weight
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts, run_experts
from playhead.models.model import Model
from playhead.models.multimodal import seeing, text_part
from playhead.models.rope import Rotary, read_proportional_rotary, read_rotary
from playhead.models.vision.base import Vision
from playhead.models.vision.gemma4 import Gemma4UnifiedVision, Gemma4Vision

_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
}
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
_DEFAULT_ROPE = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class _Gemma4(DenseDecoder):
    gelu = True

    def __init__(
        self, config: Config, defaults: Mapping[str, float], vision: Vision | None
    ) -> None:
        config, root = text_part(config)
        config = config.with_defaults(defaults)
        config.expect("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        config.expect("use_bidirectional_attention", "vision", False)
        config.expect("attn_logit_softcapping")
        self.by_layer = (
            config.section("per_layer_config") if "per_layer_config" in config.fields else None
        )
        bias, window = config.flag("attention_bias"), config.integer("sliding_window")
        variant = Variant(qkv_bias=bias, output_bias=bias, window=window, root=root)
        if vision:
            variant = replace(variant, takes_embeddings=True, two_way=vision.two_way)
        self.vision = vision
        super().__init__(config.with_fields({"per_layer_config": None}), variant)
        self.first_sharer = self.layers - config.integer("num_kv_shared_layers", 0, least=0)
        if set(self.windows[: max(0, self.first_sharer)]) != set(self.windows):
            config.refuse("num_kv_shared_layers", "must leave a layer of each kind to share from")
        self.latest: dict[int, tuple[str, Value, Value]] = {}  # By window: a layer, keys, values.

    def build(self) -> Model:
        sharers = (self.layer_name(i) for i in range(self.first_sharer, self.layers))
        unread = [f"{name}.self_attn.{part}_" for name in sharers for part in "kv"]
        return replace(super().build(), spare=(*TOWERS, *unread))

    def look_up(self) -> Value:
        return self.g.scale(super().look_up(), self.width**0.5)

    def embed(self) -> Value:
        x = super().embed()
        size = self.config.integer("hidden_size_per_layer_input", 0, least=0)
        self.layer_inputs = self.embed_for_layers(x, size) if size else []
        return x

    def embed_for_layers(self, x: Value, size: int) -> list[Value]:
        """Returns each layer's own input, from a second table and a projection of the first."""
        g, name, vocab = self.g, f"{self.variant.root}model", self.config.integer("vocab_size")
        rows = self.config.integer("vocab_size_per_layer_input", 262144)
        if rows < vocab:
            self.config.refuse("vocab_size_per_layer_input", "must not be below vocab_size")
        alias = None
        if self.vision:  # An image's tokens take the padding's row of this table.
            alias = self.vision.placeholder, self.config.integer("pad_token_id", 0, least=0)
            if alias[1] > alias[0]:
                self.config.refuse("pad_token_id", "must not be above image_token_id")
        looked_up = g.embed(f"{name}.embed_tokens_per_layer", rows, self.layers * size, alias)
        y = g.linear(x, f"{name}.per_layer_model_projection", self.layers * size)
        y = self.norm(g.scale(y, self.width**-0.5), f"{name}.per_layer_projection_norm", size)
        both = g.elementwise(lambda y, own: (y + own * size**0.5) * 0.5**0.5, y, looked_up)
        return g.split(both, [size] * self.layers)

    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        y = self.attention(self.norm(x, f"{name}.input_layernorm"), i)
        x = g.add(x, self.norm(y, f"{name}.post_attention_layernorm"))
        y = self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), i)
        if self.config.flag("enable_moe_block"):
            y = self.norm(y, f"{name}.post_feedforward_layernorm_1")
            y = g.add(y, self.norm(self.experts(x, name), f"{name}.post_feedforward_layernorm_2"))
        y = self.norm(y, f"{name}.post_feedforward_layernorm")
        if self.layer_inputs:
            x, own = g.add(x, y), self.layer_inputs[i]
            gate = g.linear(x, f"{name}.per_layer_input_gate", own.width)
            y = g.elementwise(lambda gate, own: gate.gelu() * own, gate, own)
            y = g.linear(y, f"{name}.per_layer_projection", self.width)
            y = self.norm(y, f"{name}.post_per_layer_input_norm")
        scalar = Weight(f"{name}.layer_scalar", (1,))
        return g.elementwise(lambda x, y, scalar: (x + y) * scalar, x, y, scalar)

    def attention(self, x: Value, i: int) -> Value:
        g, name, window = self.g, f"{self.layer_name(i)}.self_attn", self.windows[i]
        (key_heads, dim), bias, rotary = self._heads(i), self.variant.qkv_bias, self.rotaries[i]
        assert rotary
        q = g.linear(x, f"{name}.q_proj", self.heads * dim, bias)
        if i < self.first_sharer:
            k = v = g.linear(x, f"{name}.k_proj", key_heads * dim, bias)
            if window or not self.config.flag("attention_k_eq_v"):
                v = g.linear(x, f"{name}.v_proj", key_heads * dim, bias)
            k = g.rope(self.norm(k, f"{name}.k_norm", dim), self.angles[rotary], dim)
            self.latest[window] = name, k, g.rms(v, self.eps, dim)
        q = g.rope(self.norm(q, f"{name}.q_norm", dim), self.angles[rotary], dim)
        owner, k, v = self.latest[window]
        two_way = self.variant.two_way and window > 0  # The full layers stay causal.
        y = g.attention(q, k, v, owner, key_heads, scale=1.0, window=window, two_way=two_way)
        return g.linear(y, f"{name}.o_proj", self.width, bias)

    def feed_forward(self, x: Value, i: int) -> Value:
        is_doubled = i >= self.first_sharer and self.config.flag("use_double_wide_mlp")
        inner = self.config.integer("intermediate_size") * (2 if is_doubled else 1)
        return self.mlp(x, f"{self.layer_name(i)}.mlp", inner)

    def experts(self, x: Value, name: str) -> Value:
        g, config, router = self.g, self.config, f"{name}.router"
        count, chosen = count_experts(config, "num_experts"), config.integer("top_k_experts")
        if chosen > count:
            config.refuse("top_k_experts", "is more than there are to choose from")
        gains = Weight(f"{router}.scale", (self.width,))
        y = g.elementwise(lambda x, w: x * w * self.width**-0.5, g.rms(x, self.eps), gains)
        routing, scales = Routing(normalises=True), f"{router}.per_expert_scale"
        weights, ids = g.route(y, f"{router}.proj", count, chosen, routing, scales)
        x = self.norm(x, f"{name}.pre_feedforward_layernorm_2")
        inner = config.integer("moe_intermediate_size")
        return g.combine(run_experts(g, x, ids, name, count, inner, gelu=True), weights)

    def logits(self, x: Value) -> Value:
        logits, field = super().logits(x), "final_logit_softcapping"
        return (
            self.soft_capped(logits, self.config.number(field))
            if self.config.has(field)
            else logits
        )

    def is_windowed(self, i: int) -> bool:
        return (i + 1) % 6 != 0

    def read_windows(self) -> list[int]:
        return [*super().read_windows()[:-1], 0]  # Transformers makes the last layer a full one.

    def read_rotaries(self) -> list[Rotary | None]:
        self.config.expect("rope_scaling")
        by_kind = self.config.section("rope_parameters")
        for field in sorted(by_kind.fields.keys() - _DEFAULT_ROPE.keys()):
            by_kind.expect(field, "default")

        def read(i: int) -> Rotary:
            kind = "sliding_attention" if self.windows[i] else "full_attention"
            own = by_kind.with_defaults(_DEFAULT_ROPE).section(kind)
            config, (_, dim) = (
                self.config.with_fields({"rope_parameters": own.fields}),
                self._heads(i),
            )
            is_proportional = own.text("rope_type", "default") == "proportional"
            return (read_proportional_rotary if is_proportional else read_rotary)(config, dim)

        return [read(i) for i in range(self.layers)]

    def _heads(self, i: int) -> tuple[int, int]:
        """Reads a layer's key heads and their size, as released or as Transformers saves them."""
        config, names = self.config, ("num_key_value_heads", "head_dim")
        key_heads, dim = self.key_heads, self.head_dim
        if self.by_layer is not None:
            key = next((key for key in self.by_layer.fields if key.zfill(4) == f"{i:04}"), str(i))
            config = self.by_layer.section(key)
            for field in sorted(config.fields.keys() - set(names)):
                config.expect(field)
            key_heads, dim = config.integer(names[0], key_heads), config.integer(names[1], dim)
        elif not self.windows[i]:
            names = "num_global_key_value_heads", "global_head_dim"
            dim = config.integer(names[1], 512)
            if config.flag("attention_k_eq_v"):
                key_heads = config.integer(names[0], key_heads)
        if self.heads % key_heads:
            config.refuse(names[0], "must divide num_attention_heads")
        if dim % 2 or dim > 4096:
            config.refuse(names[1], "must be even, and at most 4096")
        return key_heads, dim


def build(config: Config) -> Model:
    return seeing(config, Gemma4Vision, lambda vision: _Gemma4(config, _DEFAULTS, vision).build())


def build_unified(config: Config) -> Model:
    def build_text(vision: Vision | None) -> Model:
        return _Gemma4(config, _UNIFIED_DEFAULTS, vision).build()

    return seeing(config, Gemma4UnifiedVision, build_text)
