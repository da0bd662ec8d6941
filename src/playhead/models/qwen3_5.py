"""Qwen3.5: layers of the gated delta rule, with gated attention in every fourth."""

from collections.abc import Mapping
from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.model import Model
from playhead.models.mtp import MtpModules, record_with_mtp
from playhead.models.multimodal import seeing, text_part
from playhead.models.rope import Rotary, read_rotary, with_axes
from playhead.models.vision.qwen3_5 import Qwen35Vision

DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32768,
}
_MTP = MtpModules("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_SPARE = ("visual.", "mtp.")


class Qwen35(DenseDecoder):
    """The hybrid decoder, from a config of its own or from one that also has a vision tower.

    Its lists of each layer's kind, RoPE and window end with the MTP layer's.
    """

    norm_offset = 1

    def __init__(self, config: Config, defaults: Mapping[str, float], sees: bool = False) -> None:
        config, root = text_part(config)
        config = config.with_defaults(defaults)
        config.expect("attn_output_gate", True)
        config.expect("output_gate_type", "silu", "swish", "sigmoid")
        config.expect("use_sliding_window", False)
        bias = config.flag("attention_bias")
        variant = Variant(qkv_bias=bias, output_bias=bias, root=root, takes_embeddings=sees)
        super().__init__(config, variant)
        self.delta_key_heads = config.integer("linear_num_key_heads", 16)
        self.delta_heads = config.integer("linear_num_value_heads", 32)
        self.key_dim = config.integer("linear_key_head_dim", 128)
        self.value_dim = config.integer("linear_value_head_dim", 128)
        if self.delta_heads % self.delta_key_heads:
            config.refuse("linear_num_key_heads", "must divide linear_num_value_heads")
        self.is_recurrent = [*self._read_layer_types(), False]

    def build(self) -> Model:
        has_mtp = self.config.integer("mtp_num_hidden_layers", 1, least=0) > 0
        return replace(super().build(), spare=_SPARE, with_mtp=self._with_mtp if has_mtp else None)

    def attention(self, x: Value, i: int) -> Value:
        if self.is_recurrent[i]:
            return self.delta_net(x, f"{self.layer_name(i)}.linear_attn")
        return self.gated_attention(x, i)

    def delta_net(self, x: Value, name: str) -> Value:
        g, config = self.g, self.config
        qkv, z, b, a = self.project_delta(x, name)
        mixed = g.conv(qkv, f"{name}.conv1d", config.integer("linear_conv_kernel_dim", 4))
        y = g.delta_rule(mixed, a, b, name, self.delta_key_heads, self.value_dim)
        y = g.rms_norm(y, f"{name}.norm", self.eps, self.value_dim)  # The one that is not 1 + w.
        is_sigmoid = config.text("output_gate_type", "silu") == "sigmoid"
        y = self.sigmoid_gate(y, z) if is_sigmoid else g.gated(z, y)
        return g.linear(y, f"{name}.out_proj", self.width)

    def project_delta(self, x: Value, name: str) -> tuple[list[Value], Value, Value, Value]:
        """Returns the convolution's inputs, the output's gate, and each head's b and a."""
        g, heads = self.g, self.delta_heads
        keys, values = self.delta_key_heads * self.key_dim, heads * self.value_dim
        qkv = g.linear(x, f"{name}.in_proj_qkv", 2 * keys + values)
        z = g.linear(x, f"{name}.in_proj_z", values)
        # These two are tiny, and their errors would build up in the state.
        b, a = (g.linear(x, f"{name}.in_proj_{part}", heads, rounds=False) for part in "ba")
        return [qkv], z, b, a

    def gated_attention(self, x: Value, i: int) -> Value:
        g, dim, bias = self.g, self.head_dim, self.variant.qkv_bias
        name = f"{self.layer_name(i)}.self_attn"
        both = g.linear(x, f"{name}.q_proj", 2 * self.heads * dim, bias)
        k, v = (g.linear(x, f"{name}.{part}_proj", self.key_heads * dim, bias) for part in "kv")
        q, gate = g.split(both, [dim, dim], self.heads)
        q, k = self.norm(q, f"{name}.q_norm", dim), self.norm(k, f"{name}.k_norm", dim)
        y = self.attend(q, k, v, i)
        return g.linear(self.sigmoid_gate(y, gate), f"{name}.o_proj", self.width, bias)

    def sigmoid_gate(self, x: Value, gate: Value) -> Value:
        return self.g.elementwise(lambda x, gate: x * gate.sigmoid(), x, gate)

    def layer_name(self, i: int) -> str:
        return "mtp.layers.0" if i == self.layers else super().layer_name(i)

    def read_rotaries(self) -> list[Rotary | None]:
        rotary = read_rotary(self.config, self.head_dim, partial=True)
        if self.variant.takes_embeddings:
            rotary = with_axes(rotary, self.config)
        return [rotary] * (self.layers + 1)

    def read_windows(self) -> list[int]:
        return [0] * (self.layers + 1)

    def _read_layer_types(self) -> list[bool]:
        """Reads whether each layer is recurrent."""
        known = "linear_attention", "full_attention"
        if kinds := read_layer_kinds(self.config, self.layers, known):
            return [kind == "linear_attention" for kind in kinds]
        interval = self.config.integer("full_attention_interval", 4)
        return [(i + 1) % interval != 0 for i in range(self.layers)]

    def _with_mtp(self, drafts: int) -> Model:
        """Builds the model with its first MTP layer, which makes every draft."""
        self.config.expect("mtp_use_dedicated_embeddings", False)
        graph, drafting = record_with_mtp(self, _MTP, drafts)
        others = range(1, min(64, self.config.integer("mtp_num_hidden_layers", 1)))
        spare = ("visual.", *(f"mtp.layers.{i}." for i in others))
        return Model(graph, self.context, spare, drafting)


def build(config: Config) -> Model:
    return seeing(
        config, Qwen35Vision, lambda vision: Qwen35(config, DEFAULTS, bool(vision)).build()
    )
