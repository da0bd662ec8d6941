"""The pre-norm decoder that Llama and its relatives share. Others override a method or two."""

import math
from dataclasses import dataclass
from typing import ClassVar

from playhead.checkpoint.config import Config
from playhead.graph.ops import Graph, Term, Value
from playhead.graph.recorder import Recorder
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model, Taps
from playhead.models.rope import Rotary, read_rotary

_MOST_LAYERS = 1024
_MASKED_BELOW = 2.0**64


@dataclass(frozen=True)
class Variant:
    """How one architecture departs from the plain decoder."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    window: int = 0
    first_windowed_layer: int = 0
    root: str = ""  # What its modules' names start with.
    takes_embeddings: bool = False
    two_way: bool = False  # The tokens of an image attend to each other.


class DenseDecoder:
    """Records a decoder's graph from its config, with a method for each part that may differ."""

    gelu: ClassVar[bool] = False
    norm_offset: ClassVar[float] = 0
    gate_limit = math.inf  # The clamp of a gated MLP's two projections.

    def __init__(self, config: Config, variant: Variant) -> None:
        if not self.gelu:
            config.expect("hidden_act", "silu", "swish")
        config.expect("is_causal", True)
        config.expect("per_layer_config", {})
        self.config = config
        self.variant = variant
        self.layers = config.integer("num_hidden_layers")
        self.width = config.integer("hidden_size")
        self.heads = config.integer("num_attention_heads")
        self.key_heads = config.integer("num_key_value_heads", self.heads)
        self.head_dim = config.integer("head_dim", self.width // self.heads)
        self.eps = config.number("rms_norm_eps", 1e-6, allow_zero=True)
        if self.layers > _MOST_LAYERS:
            config.refuse("num_hidden_layers", f"must be at most {_MOST_LAYERS}")
        if self.heads % self.key_heads:
            config.refuse("num_key_value_heads", "must divide num_attention_heads")
        if self.head_dim % 2 or self.head_dim > 4096:
            config.refuse("head_dim", "must be even, and at most 4096")
        self.windows = self.read_windows()
        self.rotaries = self.read_rotaries()
        original_lengths = {rotary.short_context for rotary in self.rotaries if rotary} - {0}
        if len(original_lengths) > 1:
            config.refuse("rope_parameters", "must give LongRoPE one original length in all layers")
        self.g = Recorder()

    def build(self) -> Model:
        return Model(self.record(), self.context, layers=self.layers, with_taps=self.record)

    def record(self, taps: Taps | None = None) -> Graph:
        g = self.g = Recorder()
        x, tapped = self.start(), {}
        for i in range(self.layers + 1):
            if taps and i in taps.layers:
                tapped[i] = self.hidden_state(x)
                if i == max(taps.layers):
                    taps.read(g, [tapped[layer] for layer in taps.layers])
            if i < self.layers:
                x = self.layer(x, i)
        return g.sample(self.logits(self.final_norm(g.take_rows(x))))

    def hidden_state(self, x: Value) -> Value:
        """Returns what a drafter takes of the residual between two layers."""
        return x

    @property
    def context(self) -> int:
        lengths = [rotary.context for rotary in self.rotaries if rotary]
        longest = max(lengths, default=self.config.integer("max_position_embeddings"))
        # Dual chunk attention is plain attention for a sequence that fits in one chunk.
        chunks = self.config.section("dual_chunk_attention_config")
        if not chunks.fields:
            return longest
        trained = chunks.integer("original_max_position_embeddings", longest)
        return min(longest, trained, chunks.integer("chunk_size"))

    def start(self) -> Value:
        """Records the embedding, which it returns, and the angles that the layers' RoPE share."""
        x = self.embed()
        distinct = dict.fromkeys(filter(None, self.rotaries))
        self.angles = {
            each: self.g.angles(
                each.frequencies,
                each.scale,
                each.long_frequencies,
                each.short_context,
                axes=each.axes,
            )
            for each in distinct
        }
        return x

    def embed(self) -> Value:
        x = self.look_up()
        return self.g.input_embeddings(x) if self.variant.takes_embeddings else x

    def look_up(self) -> Value:
        """Records the tokens' own embeddings, which an image's or a clip's may replace."""
        name = f"{self.variant.root}model.embed_tokens"
        return self.g.embed(name, self.config.integer("vocab_size"), self.width)

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, f"{self.variant.root}model.norm")

    def logits(self, x: Value) -> Value:
        root, vocab = self.variant.root, self.config.integer("vocab_size")
        tied_to = f"{root}model.embed_tokens" if self.config.flag("tie_word_embeddings") else None
        return self.g.linear(x, f"{root}lm_head", vocab, tied_to=tied_to)

    def soft_capped(self, x: Value, cap: float, factor: float = 1) -> Value:
        """Returns the logits `factor * x`, squeezed to lie between `-cap` and `cap`."""

        def capped(x: Term) -> Term:
            # Zero, except for an id that an adapter's head lacks, which must stay out of reach.
            masked = x.clamp(high=-_MASKED_BELOW) + _MASKED_BELOW
            return (x * (factor / cap)).tanh() * cap + masked

        return self.g.elementwise(capped, x)

    def layer(self, x: Value, i: int) -> Value:
        g, name = self.g, self.layer_name(i)
        x = g.add(x, self.attention(self.norm(x, f"{name}.input_layernorm"), i))
        return g.add(x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), i))

    def layer_name(self, i: int) -> str:
        return f"{self.variant.root}model.layers.{i}"

    def norm(self, x: Value, name: str, size: int | None = None) -> Value:
        return self.g.rms_norm(x, name, self.eps, size, self.norm_offset)

    def attention(self, x: Value, i: int) -> Value:
        dim, name = self.head_dim, f"{self.layer_name(i)}.self_attn"
        q, k, v = self.project_heads(x, name)
        if self.variant.head_norms:
            q, k = self.norm(q, f"{name}.q_norm", dim), self.norm(k, f"{name}.k_norm", dim)
        mixed = self.attend(q, k, v, i)
        return self.g.linear(mixed, f"{name}.o_proj", self.width, self.variant.output_bias)

    def attend(self, q: Value, k: Value, v: Value, i: int) -> Value:
        """Applies the layer's RoPE, if it has any, and attends within its window."""
        g, dim, name = self.g, self.head_dim, f"{self.layer_name(i)}.self_attn"
        if rotary := self.rotaries[i]:
            q, k = g.rope(q, self.angles[rotary], dim), g.rope(k, self.angles[rotary], dim)
        # MTP pairs each token with the state before it, so it has nothing at position 0.
        scale, first_key = self.score_scale(), int(i == self.layers)
        return g.attention(
            q,
            k,
            v,
            name,
            self.key_heads,
            scale,
            self.windows[i],
            first_key,
            two_way=self.variant.two_way,
        )

    def project_heads(self, x: Value, name: str) -> list[Value]:
        heads = {"q": self.heads, "k": self.key_heads, "v": self.key_heads}
        return [
            self.g.linear(x, f"{name}.{kind}_proj", count * self.head_dim, self.variant.qkv_bias)
            for kind, count in heads.items()
        ]

    def score_scale(self) -> float:
        return float(self.head_dim**-0.5)

    def feed_forward(self, x: Value, i: int) -> Value:
        return self.mlp(x, f"{self.layer_name(i)}.mlp", self.config.integer("intermediate_size"))

    def mlp(self, x: Value, name: str, inner: int) -> Value:
        g, bias = self.g, self.variant.mlp_bias
        gate = g.linear(x, f"{name}.gate_proj", inner, bias)
        up = g.linear(x, f"{name}.up_proj", inner, bias)
        gated = g.gated(gate, up, self.gelu, self.gate_limit)
        return g.linear(gated, f"{name}.down_proj", self.width, bias)

    def read_rotaries(self) -> list[Rotary | None]:
        """Reads each layer's RoPE, or None for a layer without it."""
        return [read_rotary(self.config, self.head_dim)] * self.layers

    def read_windows(self) -> list[int]:
        """Reads each layer's sliding window, or 0 for full attention."""
        window = self.variant.window
        known = {"full_attention": 0, **({"sliding_attention": window} if window else {})}
        if kinds := read_layer_kinds(self.config, self.layers, known):
            return [known[kind] for kind in kinds]
        return [window * self.is_windowed(i) for i in range(self.layers)]

    def is_windowed(self, i: int) -> bool:
        """Whether a layer has the sliding window, in a config that lists no layer types."""
        return i >= self.variant.first_windowed_layer
