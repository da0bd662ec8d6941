"""LFM2: short gated convolutions, with attention in a few of the layers."""

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.graph.ops.recurrent import MOST_TAPS
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model
from playhead.step import round_up

_DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "rope_theta": 1e6,
    "block_ffn_dim_multiplier": 1,
}


class _Lfm2(DenseDecoder):
    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        mix = self.short_conv if self._is_conv(i) else self.attention
        x = g.add(x, mix(self.norm(x, f"{name}.operator_norm"), i))
        return g.add(x, self.feed_forward(self.norm(x, f"{name}.ffn_norm"), i))

    def short_conv(self, x: Value, i: int) -> Value:
        g, name, bias = self.g, f"{self.layer_name(i)}.conv", self.config.flag("conv_bias")
        if not 1 < (taps := self.config.integer("conv_L_cache", 3)) <= MOST_TAPS:
            self.config.refuse("conv_L_cache", f"must be from 2 to {MOST_TAPS}")
        b, c, x = g.split(g.linear(x, f"{name}.in_proj", 3 * self.width, bias), [self.width] * 3)
        y = g.conv(
            [g.elementwise(lambda b, x: b * x, b, x)], f"{name}.conv", taps, bias, silu=False
        )
        y = g.elementwise(lambda c, y: c * y, c, y)
        return g.linear(y, f"{name}.out_proj", self.width, bias)

    def attention(self, x: Value, i: int) -> Value:
        dim, name = self.head_dim, f"{self.layer_name(i)}.self_attn"
        q, k, v = self.project_heads(x, name)
        q, k = self.norm(q, f"{name}.q_layernorm", dim), self.norm(k, f"{name}.k_layernorm", dim)
        return self.g.linear(self.attend(q, k, v, i), f"{name}.out_proj", self.width)

    def feed_forward(self, x: Value, i: int) -> Value:
        g, name, inner = self.g, f"{self.layer_name(i)}.feed_forward", self._mlp_width()
        gate, up = g.linear(x, f"{name}.w1", inner), g.linear(x, f"{name}.w3", inner)
        return g.linear(g.gated(gate, up), f"{name}.w2", self.width)

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, "model.embedding_norm")

    def read_windows(self) -> list[int]:
        return [0] * self.layers

    def _is_conv(self, i: int) -> bool:
        config = self.config
        if kinds := read_layer_kinds(config, self.layers, ("conv", "full_attention")):
            return kinds[i] == "conv"
        attending = config.numbers("full_attn_idxs", allow_zero=True)
        return config.has("full_attn_idxs") and i not in attending

    def _mlp_width(self) -> int:
        config = self.config
        width = config.integer(
            "block_ff_dim" if config.has("block_ff_dim") else "intermediate_size"
        )
        if not config.flag("block_auto_adjust_ff_dim", True):
            return width
        width = 2 * width // 3
        if not config.has("block_ffn_dim_multiplier"):
            return width
        width = int(width * config.number("block_ffn_dim_multiplier"))
        return round_up(width, config.integer("block_multiple_of", 256))


def build(config: Config) -> Model:
    config.expect("block_use_swiglu", True)
    usual_names = {
        "rms_norm_eps": config.number("norm_eps", 1e-5, allow_zero=True),
        "tie_word_embeddings": config.flag(
            "tie_embedding", config.flag("tie_word_embeddings", True)
        ),
    }
    return _Lfm2(config.with_defaults(_DEFAULTS).with_fields(usual_names), Variant()).build()
