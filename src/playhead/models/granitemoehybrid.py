"""Granite 4.0: Granite with Mamba-2 in most layers, and a shared MLP beside any experts."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Routing, Value
from playhead.models import llama
from playhead.models.experts import count_experts, route, run_experts
from playhead.models.granite import Granite
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.mamba import Mamba, MambaFields
from playhead.models.model import Model
from playhead.models.rope import Rotary

_DEFAULTS = {
    "max_position_embeddings": 2048,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
}
_MAMBA = MambaFields(
    heads="mamba_n_heads",
    head_dim="mamba_d_head",
    groups="mamba_n_groups",
    state_size="mamba_d_state",
    taps="mamba_d_conv",
    conv_bias="mamba_conv_bias",
    bias="mamba_proj_bias",
)


class _GraniteHybrid(Granite):
    def __init__(self, config: Config) -> None:
        config.expect("normalization_function", "rmsnorm")
        config.expect("position_embedding_type", "rope", "nope")
        super().__init__(config, replace(llama.biased(config), mlp_bias=False))
        field = "layers_block_type" if config.has("layers_block_type") else "layer_types"
        kinds = read_layer_kinds(config, self.layers, ("linear_attention", "full_attention"), field)
        self.kinds = kinds or ["linear_attention"] * self.layers

    def attention(self, x: Value, i: int) -> Value:
        if self.kinds[i] == "full_attention":
            return super().attention(x, i)
        return self._mamba().record(self.g, x, f"{self.layer_name(i)}.mamba", self.eps)

    def feed_forward(self, x: Value, i: int) -> Value:
        g, config, name = self.g, self.config, self.layer_name(i)
        inner = config.integer("shared_intermediate_size")
        gate, up = g.split(g.linear(x, f"{name}.shared_mlp.input_linear", 2 * inner), [inner] * 2)
        y = g.linear(g.gated(gate, up), f"{name}.shared_mlp.output_linear", self.width)
        if not (count := count_experts(config, "num_local_experts")):
            return y
        weights, ids = route(g, x, f"{name}.mlp", config, count, Routing(normalises=True))
        each = run_experts(g, x, ids, f"{name}.mlp", count, config.integer("intermediate_size"))
        return g.add(g.combine(each, weights), y)

    def read_rotaries(self) -> list[Rotary | None]:
        has_rope = self.config.text("position_embedding_type", "nope") == "rope"
        return super().read_rotaries() if has_rope else [None] * self.layers

    def read_windows(self) -> list[int]:
        return [0] * self.layers

    def _mamba(self) -> Mamba:
        config, inner = self.config, self.config.integer("mamba_expand", 2) * self.width
        if config.fields.get(_MAMBA.head_dim, "auto") == "auto":
            config = config.with_fields({_MAMBA.head_dim: inner // config.integer(_MAMBA.heads)})
        mamba = Mamba.read(config, _MAMBA)
        if mamba.heads * mamba.head_dim != inner:
            config.refuse(_MAMBA.head_dim, "times mamba_n_heads must be mamba_expand * hidden_size")
        return mamba


def build(config: Config) -> Model:
    return _GraniteHybrid(config.with_defaults(_DEFAULTS)).build()
