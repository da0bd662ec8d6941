"""EAGLE-3: one layer, which drafts a token a pass from a few of the target's hidden states.

Position i of its pages has the keys of the pair (hidden state i - 1, token i), as with MTP.
"""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.checkpoint.drafters import PREFIX
from playhead.graph.ops import Graph, Value
from playhead.models import llama
from playhead.models.drafters.decoder import DrafterDecoder, flattened
from playhead.models.model import Model

ARCHITECTURES = (
    "LlamaForCausalLMEagle3",
    "Eagle3LlamaForCausalLM",
    "Eagle3MiniMaxM2ForCausalLM",
    "Eagle3Qwen3ForCausalLM",
    "Eagle3Speculator",
    "Eagle3DraftModel",
)

_TAPS = "eagle_aux_hidden_state_layer_ids"
# Fields of other trainers' variants, with the value at which each changes nothing.
_PLAIN = {
    "num_hidden_layers": 1,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
}


def describes(config: Config) -> bool:
    names = config.texts("architectures")
    is_original = names == ["LlamaForCausalLM"] and config.has("draft_vocab_size")
    return is_original or any(name in ARCHITECTURES for name in names)


def join(target: Model, config: Config, drafts: int) -> Model:
    # SGLang, and the trainers that write these sections, count the layers whose outputs are read.
    # vLLM and speculators, whose field is at the top, count those whose inputs are.
    at_top = {_TAPS: config.fields[_TAPS]} if config.has(_TAPS) else {}
    config, of_outputs = flattened(config, "eagle_config").with_fields(at_top), not at_top
    eagle = _Eagle3(target, config, drafts)
    field = "target_layer_ids" if config.has("target_layer_ids") and of_outputs else _TAPS
    usual = [layer - of_outputs for layer in (2, target.layers // 2, target.layers - 3)]
    return eagle.joined(sorted(eagle.read_taps(field, of_outputs, usual)))


class _Eagle3(DrafterDecoder):
    def __init__(self, target: Model, config: Config, drafts: int) -> None:
        for field, value in _PLAIN.items():
            config.expect(field, value)
        layer = config.section("transformer_layer_config")  # Only speculators' format has it.
        layer.expect("model_type", "llama", "qwen3")
        is_qwen = layer.text("model_type", "") == "qwen3"
        is_qwen = is_qwen or "Eagle3Qwen3ForCausalLM" in config.texts("architectures")
        is_windowed = "sliding_attention" in config.texts("layer_types")
        is_windowed = is_windowed or config.flag("use_sliding_window")
        window = config.integer("sliding_window") if is_windowed else 0
        variant = replace(llama.biased(config), head_norms=is_qwen, window=window)
        super().__init__(target, config, variant)
        self.ring = drafts + 1
        self.norms_residual = config.flag("norm_before_residual", bool(layer.fields))

    def fill(self, hidden: list[Value]) -> None:
        g, config = self.g, self.config
        config.expect("num_aux_hidden_states", len(hidden))
        is_each_normed = config.flag("fc_norm") or config.flag("use_aux_norm")
        if config.flag("norm_before_fc"):
            whole = self.norm(g.join(*hidden), f"{PREFIX}input_norm")
            hidden = g.split(whole, [x.width for x in hidden]) if is_each_normed else [whole]
        if is_each_normed:
            hidden = [self.norm(x, f"{PREFIX}fc_norm.{i}") for i, x in enumerate(hidden)]
        joined = g.join(*hidden) if len(hidden) > 1 else hidden[0]
        state = g.linear(joined, f"{PREFIX}fc", self.width, config.flag("bias"))
        previous = g.previous_hidden(self.width, state)
        g.save_hidden(state, self.ring)
        pair, _ = self._pair(self.start(), previous)
        self.store(pair, 0)

    def draft(self) -> Graph:
        g, name = self.g, self.layer_name(0)
        pair, x = self._pair(self.start(), g.previous_hidden(self.width))
        x = g.add(x, self.mix(pair, 0, first_key=1))  # Position 0 has no state before it.
        x = g.add(x, self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), 0))
        normed = self.final_norm(x)
        g.save_hidden(normed if self.config.flag("norm_output") else x, self.ring)
        return g.sample(self.logits(g.take_rows(normed)))

    def _pair(self, embedded: Value, state: Value) -> tuple[Value, Value]:
        """Returns the input of the layer's attention, and its residual."""
        name = self.layer_name(0)
        embedded = self.norm(embedded, f"{name}.input_layernorm")
        normed = self.norm(state, f"{name}.hidden_norm")
        return self.g.join(embedded, normed), normed if self.norms_residual else state
