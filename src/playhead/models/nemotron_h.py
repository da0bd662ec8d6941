"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention, an MLP or experts."""

from dataclasses import replace

from playhead.checkpoint.config import Config
from playhead.graph.ops import Value
from playhead.models.deepseek import v3_routing
from playhead.models.dense import DenseDecoder, Variant
from playhead.models.experts import count_experts, route
from playhead.models.layer_kinds import read_layer_kinds
from playhead.models.mamba import Mamba, MambaFields
from playhead.models.model import Model
from playhead.models.mtp import MtpModules, record_with_mtp
from playhead.models.rope import Rotary

_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1,
}
_MAMBA = MambaFields(
    heads="mamba_num_heads",
    head_dim="mamba_head_dim",
    groups="n_groups",
    state_size="ssm_state_size",
    taps="conv_kernel",
    conv_bias="use_conv_bias",
    bias="use_bias",
)
# Each of these takes the place of the usual field in a config that has it.
_OLDER_FIELDS = {
    "groups": "mamba_n_groups",
    "taps": "mamba_d_conv",
    "conv_bias": "mamba_conv_bias",
    "step_limits": "mamba_dt_limit",
}
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}


class _NemotronH(DenseDecoder):
    def __init__(self, config: Config) -> None:
        self.kinds = _read_kinds(config)
        eps = config.number("layer_norm_epsilon", 1e-5, allow_zero=True)
        usual = {"num_hidden_layers": len(self.kinds), "rms_norm_eps": eps}
        super().__init__(config.with_fields(usual), Variant(mlp_bias=config.flag("mlp_bias")))
        older = {name: field for name, field in _OLDER_FIELDS.items() if config.has(field)}
        self.mamba = Mamba.read(config, _MAMBA._replace(**older))

    def build(self) -> Model:
        has_mtp = self.config.integer("num_nextn_predict_layers", 0, least=0) > 0
        with_mtp = self._with_mtp if has_mtp else None
        return replace(super().build(), spare=("mtp.",), with_mtp=with_mtp)

    def layer(self, x: Value, i: int) -> Value:
        if i < self.layers:
            return self.block(x, self.layer_name(i), self.kinds[i], i)
        for j, kind in enumerate(self._mtp_kinds()):
            x = self.block(x, f"mtp.layers.{j}", kind, i)
        return x

    def block(self, residual: Value, name: str, kind: str, i: int) -> Value:
        g, x, mixer = self.g, self.norm(residual, f"{name}.norm"), f"{name}.mixer"
        match kind:
            case "linear_attention":
                y = self.mamba.record(g, x, mixer, self.eps)
            case "full_attention":
                q, k, v = self.project_heads(x, mixer)
                # It has the module's name, by which an FP8 cache finds its scales.
                scale, first_key = self.score_scale(), int(i == self.layers)
                y = g.attention(q, k, v, mixer, self.key_heads, scale, first_key=first_key)
                y = g.linear(y, f"{mixer}.o_proj", self.width)
            case "mlp":
                y = self.mlp(x, mixer, self.config.integer("intermediate_size"))
            case _:
                y = self.experts(x, mixer)
        return g.add(residual, y)

    def mlp(self, x: Value, name: str, inner: int) -> Value:
        g, bias = self.g, self.variant.mlp_bias
        y = self._squared_relu(g.linear(x, f"{name}.up_proj", inner, bias))
        return g.linear(y, f"{name}.down_proj", self.width, bias)

    def experts(self, x: Value, name: str) -> Value:
        """The routed ones may work in a narrower, latent space. The router reads the full width."""
        g, config, bias = self.g, self.config, self.variant.mlp_bias
        config.expect("n_shared_experts", 1)
        count = count_experts(config, "n_routed_experts", "num_local_experts")
        weights, ids = route(g, x, name, config, count, v3_routing(config))
        inner = config.integer("moe_intermediate_size")
        latent = config.integer("moe_latent_size", 0, least=0)
        y = g.linear(x, f"{name}.fc1_latent_proj", latent, bias) if latent else x
        each, width = [f"{name}.experts.{i}" for i in range(count)], y.width
        y = self._squared_relu(g.experts(y, ids, [f"{e}.up_proj" for e in each], (inner, width)))
        y = g.combine(g.experts(y, ids, [f"{e}.down_proj" for e in each], (width, inner)), weights)
        y = g.linear(y, f"{name}.fc2_latent_proj", self.width, bias) if latent else y
        shared = config.integer("moe_shared_expert_intermediate_size")
        return g.add(y, self.mlp(x, f"{name}.shared_experts", shared))

    def read_rotaries(self) -> list[Rotary | None]:
        return []

    def read_windows(self) -> list[int]:
        return []

    def _squared_relu(self, x: Value) -> Value:
        return self.g.elementwise(lambda x: x.relu() * x, x, in_mlp=True)

    def _mtp_kinds(self) -> list[str]:
        """The MTP layer is several of this family's, of which one attends."""
        config = self.config.with_defaults({"mtp_hybrid_override_pattern": "*E"})
        return _read_kinds(config, "mtp_")

    def _with_mtp(self, drafts: int) -> Model:
        self.config.expect("num_nextn_predict_layers", 1)
        kinds = self._mtp_kinds()
        if kinds.count("full_attention") != 1 or "linear_attention" in kinds:
            self.config.refuse(_kinds_field(self.config, "mtp_"), "must attend once, with no Mamba")
        first = (f"mtp.layers.0.{part}" for part in ("enorm", "hnorm", "eh_proj"))
        names = MtpModules._make([*first, f"mtp.layers.{len(kinds) - 1}.final_layernorm"])
        graph, drafting = record_with_mtp(self, names, drafts)
        return Model(graph, self.context, drafting=drafting)


def _kinds_field(config: Config, prefix: str) -> str:
    lists = (prefix + field for field in ("layer_types", "layers_block_type"))
    return next(filter(config.has, lists), f"{prefix}hybrid_override_pattern")


def _read_kinds(config: Config, prefix: str = "") -> list[str]:
    """Reads the layers' kinds from a list, or from a string with a letter for each."""
    field = _kinds_field(config, prefix)
    if not field.endswith("pattern"):
        kinds = read_layer_kinds(config, len(config.texts(field)), _LETTERS.values(), field)
    elif _LETTERS.keys() >= set(config.text(field)):
        kinds = [_LETTERS[letter] for letter in config.text(field)]
    else:
        config.refuse(field, f"must give each layer one of: {' '.join(_LETTERS)}")
    if not any(kind.endswith("attention") for kind in kinds):
        config.refuse(field, "must have a layer of attention or of Mamba")
    return kinds


def build(config: Config) -> Model:
    config.expect("mlp_hidden_act", "relu2")
    config.expect("mamba_hidden_act", "silu", "swish")
    # Transformers skips these three, and other engines apply them.
    config.expect("attention_bias", False)
    config.expect("sliding_window")
    config.expect("block_configs")
    return _NemotronH(config.with_defaults(_DEFAULTS)).build()
