"""The pre-norm decoder that Llama and its relatives share."""

from dataclasses import dataclass

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.graph.recorder import Recorder
from playhead.models.model import Model
from playhead.models.rope import read_rotary

_MOST_LAYERS = 1024


@dataclass(frozen=True)
class Variant:
    """How one architecture departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    window: int = 0
    first_windowed_layer: int = 0


class DenseDecoder:
    def __init__(self, config: Config, variant: Variant) -> None:
        config.expect("hidden_act", "silu", "swish")
        config.expect("is_causal", True)
        config.expect("dual_chunk_attention_config")
        config.expect("per_layer_config", {})
        self.config = config
        self.variant = variant
        self.width = config.integer("hidden_size")
        self.heads = config.integer("num_attention_heads")
        self.key_heads = config.integer("num_key_value_heads", self.heads)
        self.head_dim = config.integer("head_dim", self.width // self.heads)
        self.eps = config.number("rms_norm_eps", 1e-6, allow_zero=True)
        if self.heads % self.key_heads:
            config.refuse("num_key_value_heads", "must divide num_attention_heads")
        if self.head_dim % 2 or self.head_dim > 4096:
            config.refuse("head_dim", "must be even, and at most 4096")
        self.g = Recorder()

    def build(self) -> Model:
        g, vocab = self.g, self.config.integer("vocab_size")
        rotary = read_rotary(self.config, self.head_dim)

        x = g.embed("model.embed_tokens", vocab, self.width)
        angles = g.angles(rotary.frequencies, rotary.scale)
        for i, window in enumerate(self.windows()):
            layer = f"model.layers.{i}"
            normed = g.rms_norm(x, f"{layer}.input_layernorm", self.eps)
            x = g.add(x, self.attention(normed, f"{layer}.self_attn", angles, window))
            normed = g.rms_norm(x, f"{layer}.post_attention_layernorm", self.eps)
            x = g.add(x, self.mlp(normed, f"{layer}.mlp"))

        x = g.rms_norm(g.take_rows(x), "model.norm", self.eps)
        tied_to = "model.embed_tokens" if self.config.flag("tie_word_embeddings") else None
        return Model(g.sample(g.linear(x, "lm_head", vocab, tied_to=tied_to)), rotary.context)

    def attention(self, x: Value, name: str, angles: Value, window: int) -> Value:
        g, dim, bias = self.g, self.head_dim, self.variant.qkv_bias
        q = g.linear(x, f"{name}.q_proj", self.heads * dim, bias)
        k = g.linear(x, f"{name}.k_proj", self.key_heads * dim, bias)
        v = g.linear(x, f"{name}.v_proj", self.key_heads * dim, bias)
        if self.variant.head_norms:
            q = g.rms_norm(q, f"{name}.q_norm", self.eps, size=dim)
            k = g.rms_norm(k, f"{name}.k_norm", self.eps, size=dim)
        q, k = g.rope(q, angles), g.rope(k, angles)
        mixed = g.attention(q, k, v, self.key_heads, dim**-0.5, window)
        return g.linear(mixed, f"{name}.o_proj", self.width, self.variant.output_bias)

    def mlp(self, x: Value, name: str) -> Value:
        g, inner, bias = self.g, self.config.integer("intermediate_size"), self.variant.mlp_bias
        gate = g.linear(x, f"{name}.gate_proj", inner, bias)
        up = g.linear(x, f"{name}.up_proj", inner, bias)
        return g.linear(g.gated(gate, up), f"{name}.down_proj", self.width, bias)

    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0."""
        config, window = self.config, self.variant.window
        layers = config.integer("num_hidden_layers")
        if layers > _MOST_LAYERS:
            config.refuse("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
        if not config.has("layer_types"):
            return [window * (i >= self.variant.first_windowed_layer) for i in range(layers)]
        known = {"full_attention": 0, **({"sliding_attention": window} if window else {})}
        kinds = config.texts("layer_types")
        if len(kinds) != layers or not known.keys() >= set(kinds):
            config.refuse("layer_types", f"must give each layer one of: {', '.join(known)}")
        return [known[kind] for kind in kinds]
