"""A row for each of llama.cpp's architectures: its config, its names, and what was changed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from playhead.checkpoint.config import Config
from playhead.checkpoint.gguf import configs
from playhead.checkpoint.gguf.keys import Fields, Keys

# Each table has GGUF's name and the original's: of a module, or of a tensor that is no `.weight`
# or `.bias` in both. "{}" is an expert's number.
_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"nextn.{part}": part for part in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{part}": f"shared_head.{part}" for part in ("head", "norm")},
}
_PHI3 = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_QWEN35 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_QWEN35_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_GEMMA3 = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4 = _GEMMA3 | {
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_GEMMA4_OUTSIDE = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_MLA = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
}
_SPARSE_MLA = _MLA | {
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
}
_KV_B = {"attn_k_b": ("attn_v_b", "attn_kv_b")}
_MAMBA = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_GRANITE_HYBRID = {
    **{name: f"mamba.{own}" for name, own in _MAMBA.items()},
    "ffn_gate_up": "shared_mlp.input_linear",
    **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
}
_SHARED_MLP = {f"ffn_gate{end}": (f"ffn_up{end}", "ffn_gate_up") for end in ("", "_shexp")}
_NEMOTRON = {
    **{name: re.sub(r"^(self_attn|mlp)\.", "mixer.", own) for name, own in _IN_LAYERS.items()},
    **{name: f"mixer.{own}" for name, own in _MAMBA.items()},
    "attn_norm": "norm",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
# Its MTP block is two of the original's layers: one of attention, and one of experts.
_NEMOTRON_MTP = {
    **{
        name: f"mtp.layers.{int(name.startswith(('ffn', 'exp')))}.{own}"
        for name, own in _NEMOTRON.items()
    },
    "post_attention_norm": "mtp.layers.1.norm",
    "nextn.shared_head_norm": "mtp.layers.1.final_layernorm",
}
_LFM2 = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
}
_LFM2_OUTSIDE = dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")
_MUSE = _GEMMA3 | {"attn_gate": "self_attn.gate_proj"}
_GPT_OSS = {"attn_sinks.weight": "self_attn.sinks", "ffn_gate_inp": "mlp.router"}


@dataclass(frozen=True)
class Family:
    """How llama.cpp's converter writes one architecture."""

    config: Callable[[Keys], Fields]
    in_layers: Mapping[str, str] = field(default_factory=dict)  # Beside the usual names.
    outside_layers: Mapping[str, str] = field(default_factory=dict)
    around_mtp: Mapping[str, str] | None = None  # If MTP's modules are under `mtp.`.
    pairs_rope: bool = False  # The two numbers that RoPE turns together are made neighbours.
    shifts_norms: bool = False  # 1 is added to the weights of norms.
    unshifted: str = "ssm_norm"  # But not to this one's.
    tiles_heads: bool = False  # The delta rule's value heads take their key heads in turn.
    # For a module that is the first part of one that was cut in two: the second, and the whole.
    splits: Mapping[str, tuple[str, str]] = field(default_factory=dict)

    def shifts(self, norm: str) -> bool:
        return self.shifts_norms and norm != self.unshifted

    @cached_property
    def layer_names(self) -> Mapping[str, str]:
        return {**_IN_LAYERS, **self.in_layers}

    @cached_property
    def other_names(self) -> Mapping[str, str]:
        return {**_OUTSIDE_LAYERS, **self.outside_layers}


_QWEN_HYBRID = Family(configs.qwen35, _QWEN35, {}, _QWEN35_MTP, shifts_norms=True, tiles_heads=True)

FAMILIES = {
    "llama": Family(configs.llama, pairs_rope=True),
    "mistral3": Family(configs.mistral3, pairs_rope=True),
    "smollm3": Family(configs.smollm3, pairs_rope=True),
    "granite": Family(configs.granite, pairs_rope=True),
    "granitehybrid": Family(
        configs.granite_hybrid, _GRANITE_HYBRID, pairs_rope=True, splits=_SHARED_MLP
    ),
    "nemotron_h": Family(configs.nemotron_h, _NEMOTRON, pairs_rope=True),
    "nemotron_h_moe": Family(configs.nemotron_h, _NEMOTRON, {}, _NEMOTRON_MTP, pairs_rope=True),
    "phi3": Family(configs.phi3, _PHI3),
    "qwen2": Family(configs.qwen2),
    "qwen3": Family(configs.qwen3),
    "qwen3moe": Family(configs.qwen3_moe),
    "qwen35": _QWEN_HYBRID,
    "qwen35moe": replace(_QWEN_HYBRID, config=configs.qwen35_moe),
    "qwen3next": replace(
        _QWEN_HYBRID,
        config=configs.qwen3_next,
        tiles_heads=False,
        splits={"attn_qkv": ("attn_gate", "ssm_in")},
    ),
    "gemma3": Family(configs.gemma3, _GEMMA3, shifts_norms=True),
    "gemma4": Family(configs.gemma4, _GEMMA4, _GEMMA4_OUTSIDE),
    "deepseek2": Family(configs.deepseek2, _MLA, splits=_KV_B),
    "deepseek32": Family(configs.deepseek32, _SPARSE_MLA, splits=_KV_B),
    "glm-dsa": Family(configs.glm_dsa, _SPARSE_MLA, splits=_KV_B),
    "glm4moe": Family(configs.glm4_moe),
    "minimax-m2": Family(configs.minimax_m2),
    "lfm2": Family(configs.lfm2, _LFM2, _LFM2_OUTSIDE),
    "muse-glimmer": Family(
        configs.muse_glimmer, _MUSE, pairs_rope=True, shifts_norms=True, unshifted="output_norm"
    ),
    "gpt-oss": Family(configs.gpt_oss, _GPT_OSS),
}


def read_family(metadata: Config) -> Family:
    key = "general.architecture"
    if metadata.has("granite.ssm.conv_kernel"):  # A Granite 4.0 in which every layer attends.
        return FAMILIES["granitehybrid"]
    if metadata.text(key) == "clip":
        metadata.refuse(key, "is a vision or audio encoder; give the language model's file")
    if metadata.text(key) not in FAMILIES:
        metadata.refuse(key, f"is not supported; the known ones are {', '.join(FAMILIES)}")
    return FAMILIES[metadata.text(key)]
