"""What EAGLE-3 and DFlash share: a few decoder layers whose keys are in the target's pages.

The target's own step writes those keys from its hidden states. So a drafter needs no cache of its
own, and a prefix hit, a preemption and the ranks treat its layers as they treat the target's.
"""

from collections.abc import Sequence
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.drafters import COLUMNS, EMBEDDING, HEAD, PREFIX
from playhead.graph.ops import Graph, Value
from playhead.graph.passes import SPARE_IDS
from playhead.graph.recorder import Recorder
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.model import Model, Taps

_WRONG_TARGET = "so the drafter was trained for another model"
# SpecForge's sections that choose other kinds of layer, with the kind that is served.
_LAYER_KINDS = {"attention_config": "gqa", "residual_config": "standard", "ffn_config": "dense"}


def flattened(config: Config, *sections: str) -> Config:
    """Returns a config with some sections' fields at its top, and speculators' layer config too."""
    fields = {**config.section("transformer_layer_config").fields}
    for part in (config, *map(config.section, ("spec_config", *sections))):
        fields |= {name: value for name, value in part.fields.items() if value is not None}
    return config.with_fields(fields)


class DrafterDecoder(DenseDecoder):
    """A drafter's layers. A subclass records how the target fills their pages, and a draft."""

    def __init__(self, target: Model, config: Config, variant: Variant) -> None:
        for section, kind in _LAYER_KINDS.items():
            config.section(section).expect("type", kind)
        config.expect("kv_lora_rank")
        config.expect("use_aux_hidden_state", True)
        # Its RoPE is computed for any position, so its own context limits nothing.
        plain = config.with_defaults({"max_position_embeddings": target.context})
        super().__init__(plain.with_fields({"is_causal": None}), variant)
        self.target = target
        self.vocab = target.graph.vocab
        if config.integer("vocab_size", self.vocab) != self.vocab:
            config.refuse("vocab_size", f"is not the model's {self.vocab}, {_WRONG_TARGET}")
        field = "target_hidden_size" if config.has("target_hidden_size") else "hidden_size"
        if config.integer(field) != (width := target.graph.body[0].outputs[0].width):
            config.refuse(field, f"is not the model's hidden size of {width}, {_WRONG_TARGET}")
        if config.integer("num_target_layers", target.layers) != target.layers:
            config.refuse(
                "num_target_layers", f"is not the model's {target.layers}, {_WRONG_TARGET}"
            )
        if any(r and r.short_context not in (0, target.graph.short_context) for r in self.rotaries):
            config.refuse("rope_parameters", "must give LongRoPE the model's original length")

    def fill(self, hidden: list[Value]) -> None:
        """Records, in the target's step, the writing of each layer's keys and values."""
        raise NotImplementedError

    def draft(self) -> Graph:
        """Records the graph that drafts."""
        raise NotImplementedError

    def joined(self, taps: Sequence[int]) -> Model:
        """Returns the target with both. `taps` are its layers whose inputs the drafter reads."""

        def fill(g: Recorder, hidden: list[Value]) -> None:
            self.g = g
            self.fill(hidden)

        assert self.target.with_taps
        graph = self.target.with_taps(Taps(taps, fill))
        self.g = self.g.sibling()
        return replace(self.target, graph=graph, drafting=self.draft())

    def read_taps(self, field: str, of_outputs: bool, usual: Sequence[int]) -> list[int]:
        """Reads a list of the target's layers, whose inputs or else outputs are meant."""
        listed, layers = self.config.numbers(field, allow_zero=True), self.target.layers
        taps = [int(layer) + of_outputs for layer in listed or usual]
        if not all(0 <= tap <= layers for tap in taps):
            problem = f"does not fit the model's {layers} layers, {_WRONG_TARGET}"
            self.config.refuse(field, problem if listed else f"is needed for {layers} layers")
        return taps

    def layer_name(self, i: int) -> str:
        return f"{PREFIX}layers.{i}"

    def embed(self) -> Value:
        return self.g.embed(EMBEDDING, self.vocab, self.width)

    def final_norm(self, x: Value) -> Value:
        return self.norm(x, f"{PREFIX}norm")

    def logits(self, x: Value) -> Value:
        """Returns logits by the target's ids, though the drafter's head may have only some."""
        g, config = self.g, self.config
        if (own := config.integer("draft_vocab_size", self.vocab)) > self.vocab:
            config.refuse("draft_vocab_size", f"is above the model's {self.vocab}, {_WRONG_TARGET}")
        logits = g.linear(x, HEAD, own)
        factor = config.number("logit_scale", 1) * config.number("output_multiplier", 1)
        cap = config.number("final_logit_softcapping", 0, allow_zero=True)
        logits = self.soft_capped(logits, cap, factor) if cap else g.scale(logits, factor)
        if own == self.vocab:
            return logits
        return g.widen_logits(logits, COLUMNS, self.vocab + SPARE_IDS)

    def store(self, x: Value, i: int) -> None:
        """Writes a layer's keys and values for `x`, which takes no queries and no attention."""
        name = f"{self.layer_name(i)}.self_attn"
        self.g.fill_pages(*self._keys_and_values(x, i), name, self.key_heads, self.windows[i])

    def mix(self, x: Value, i: int, first_key: int = 0, two_way: bool = False) -> Value:
        """Records a layer's attention, over what `store` has written and the span's own keys."""
        g, name = self.g, f"{self.layer_name(i)}.self_attn"
        # The queries come apart, so that a device joins the same two matrices in both graphs.
        k, v = self._keys_and_values(x, i)
        q = g.linear(x, f"{name}.q_proj", self.heads * self.head_dim, self.variant.qkv_bias)
        q, scale, window = self._turned(q, i, "q_norm"), self.score_scale(), self.windows[i]
        y = g.attention(q, k, v, name, self.key_heads, scale, window, first_key, two_way=two_way)
        return g.linear(y, f"{name}.o_proj", self.width, self.variant.output_bias)

    def _keys_and_values(self, x: Value, i: int) -> tuple[Value, Value]:
        name, width = f"{self.layer_name(i)}.self_attn", self.key_heads * self.head_dim
        k = self.g.linear(x, f"{name}.k_proj", width, self.variant.qkv_bias)
        v = self.g.linear(x, f"{name}.v_proj", width, self.variant.qkv_bias)
        return self._turned(k, i, "k_norm"), v

    def _turned(self, x: Value, i: int, norm: str) -> Value:
        if self.variant.head_norms:
            x = self.norm(x, f"{self.layer_name(i)}.self_attn.{norm}", self.head_dim)
        rotary = self.rotaries[i]
        assert rotary
        return self.g.rope(x, self.angles[rotary], self.head_dim)
