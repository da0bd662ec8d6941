"""Gemma 3: norms on both sides of each block, GELU, and two RoPE bases."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model
from playhead.models.multimodal import seeing
from playhead.models.rope import Rotary, read_rotary
from playhead.models.vision.base import Vision
from playhead.models.vision.gemma3 import Gemma3Vision

# Transformers 4 leaves out of a text_config every field that has its default.
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


class _Gemma3(DenseDecoder):
    gelu = True
    norm_offset = 1

    def look_up(self) -> Value:
        return self.g.scale(super().look_up(), self.width**0.5)

    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        mixed = self.attention(self.norm(x, f"{name}.input_layernorm"), i)
        x = g.add(x, self.norm(mixed, f"{name}.post_attention_layernorm"))
        fed = self.feed_forward(self.norm(x, f"{name}.pre_feedforward_layernorm"), i)
        return g.add(x, self.norm(fed, f"{name}.post_feedforward_layernorm"))

    def score_scale(self) -> float:
        return float(self.config.number("query_pre_attn_scalar", 256) ** -0.5)

    def is_windowed(self, i: int) -> bool:
        return (i + 1) % self.config.integer("sliding_window_pattern", 6) != 0

    def read_rotaries(self) -> list[Rotary | None]:
        config, nested = self.config, self.config.section("rope_parameters")
        nested.expect("rope_type", "default")  # Transformers 5.2 writes it beside the two kinds.
        for field in nested.fields.keys() - {"full_attention", "sliding_attention", "rope_type"}:
            nested.expect(field)

        def read(kind: str, theta: float, older: Config) -> Rotary:
            rope = {**nested.section(kind).fields, **older.fields}
            fields = {"rope_parameters": rope, "rope_scaling": None, "rope_theta": theta}
            return read_rotary(config.with_fields(fields), self.head_dim)

        far = read(
            "full_attention", config.number("rope_theta", 1e6), config.section("rope_scaling")
        )
        near = read("sliding_attention", config.number("rope_local_base_freq", 1e4), Config({}, ""))
        return [near if window else far for window in self.windows]

    @property
    def context(self) -> int:
        return self.config.integer("max_position_embeddings")  # It counts the scaling already.


def build(config: Config) -> Model:
    if not config.has("text_config"):
        return _build_text(config, root="", sees=False)

    def build_text(vision: Vision | None) -> Model:
        model = _build_text(config.section("text_config"), "language_model.", sees=bool(vision))
        return replace(model, spare=("vision_tower.", "multi_modal_projector."))

    return seeing(config, Gemma3Vision, build_text)


def _build_text(config: Config, root: str, sees: bool) -> Model:
    config = config.with_defaults(_DEFAULTS)
    config.expect("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    config.expect("use_bidirectional_attention", False)
    for field in ("attn_logit_softcapping", "final_logit_softcapping"):
        config.expect(field)
    bias, window = config.flag("attention_bias"), config.integer("sliding_window")
    variant = Variant(qkv_bias=bias, output_bias=bias, head_norms=True, window=window, root=root)
    return _Gemma3(config, replace(variant, takes_embeddings=sees, two_way=sees)).build()
