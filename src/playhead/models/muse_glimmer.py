"""Muse Glimmer's text: gated attention, norms on both sides of each block, and capped logits."""

from collections.abc import Mapping
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.layouts import TOWERS
from playhead.graph.ops import Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model
from playhead.models.multimodal import text_part
from playhead.models.rope import Rotary, read_rotary, rope_section

DEFAULTS = {
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "sliding_window": 2048,
    "rms_norm_eps": 1e-5,
    "post_norm_eps": 1e-8,
    "qk_scale_factor": 3.87,
    "output_multiplier": 26**-0.5,
    "final_logit_softcapping": 20,
}


class MuseGlimmer(DenseDecoder):
    norm_offset = 1

    def __init__(self, config: Config, defaults: Mapping[str, float]) -> None:
        config, root = text_part(config)
        config = config.with_defaults(defaults)
        config.expect("hidden_activation", "silu", "swish")
        bias, window = config.flag("attention_bias"), config.integer("sliding_window", 0, least=0)
        super().__init__(config, Variant(bias, bias, window=window, root=root))
        self.post_eps = config.number("post_norm_eps", allow_zero=True)

    def build(self) -> Model:
        return replace(super().build(), spare=TOWERS)

    def embed(self) -> Value:
        return self.g.rms(super().embed(), self.eps)

    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        y = self.attention(self.norm(x, f"{name}.input_layernorm"), i)
        x = g.add(x, g.rms_norm(y, f"{name}.post_attention_layernorm", self.post_eps, offset=1))
        y = self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), i)
        return g.add(
            x, g.rms_norm(y, f"{name}.post_feedforward_layernorm", self.post_eps, offset=1)
        )

    def attention(self, x: Value, i: int) -> Value:
        g, dim, name = self.g, self.head_dim, f"{self.layer_name(i)}.self_attn"
        q, k, v = self.project_heads(x, name)
        gate = g.linear(x, f"{name}.gate_proj", q.width)
        y = self.attend(g.rms(q, self.eps, dim), g.rms(k, self.eps, dim), v, i)
        y = g.elementwise(lambda y, gate: y * gate.sigmoid(), y, gate)
        return g.linear(y, f"{name}.o_proj", self.width, self.variant.output_bias)

    def score_scale(self) -> float:
        return self.config.number("qk_scale_factor") * super().score_scale()

    def final_norm(self, x: Value) -> Value:
        return self.g.rms_norm(x, f"{self.variant.root}model.norm", self.eps)  # w, not 1 + w.

    def logits(self, x: Value) -> Value:
        cap, factor = map(self.config.number, ("final_logit_softcapping", "output_multiplier"))
        return self.soft_capped(super().logits(x), cap, factor)

    def is_windowed(self, i: int) -> bool:
        """All but every fourth layer, counting from the last."""
        return (self.layers - 1 - i) % 4 != 0

    def read_rotaries(self) -> list[Rotary | None]:
        config, field = self.config, "layer_rope_theta"
        rotary = read_rotary(config, self.head_dim)
        if not config.has(field):
            return [rotary if self.is_windowed(i) else None for i in range(self.layers)]
        thetas = config.numbers(field, self.layers, allow_zero=True)[: self.layers]
        theta = rope_section(config)[0].number("rope_theta", config.number("rope_theta", 1e4))
        if set(thetas) - {0, theta}:  # Transformers would only tell them from 0.
            config.refuse(field, f"must give each layer 0, for no RoPE, or rope_theta, {theta:g}")
        return [rotary if own else None for own in thetas]


def build(config: Config) -> Model:
    return MuseGlimmer(config, DEFAULTS).build()
