"""A tiny checkpoint of each newer family, with its towers if it is released with any."""

import copy

import torch
import transformers

from tests.support.checkpoints import SIZES, VOCAB, randomise, save_tokenizer

WINDOW = 9
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 38}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
GLM4_MOE = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "routed_scaling_factor": 2.5,
    "attention_bias": True,
    "use_qk_norm": True,
}
_GPT_OSS = {"sliding_window": WINDOW, "swiglu_limit": 1.1, "swiglu_alpha": 1.4}
_MINISTRAL3 = {
    "sliding_window": WINDOW,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 1024 / 7,
        "original_max_position_embeddings": 7,  # Its reciprocal is rounded.
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.4,
    },
}
_MUSE = {
    "sliding_window": WINDOW,
    "attention_bias": True,
    "final_logit_softcapping": 3.0,
    "output_multiplier": 0.7,
    "qk_scale_factor": 1.6,
    "post_norm_eps": 0.05,
}
_MUSE_TOWERS = {"vision_config": _TOWER, "out_hidden_size": 8, "projector_hidden_size": 8}
_SPARK = {
    "mlp_layer_types": ["dense", "sparse"],
    "moe_hidden_size": 26,
    "moe_intermediate_size": 22,
    "routed_scaling_factor": 1.5,
}
_SPARK_AUDIO = {"hidden_sizes": [4] * 4, "depths": [1] * 4, "out_hidden_size": SIZES["hidden_size"]}
_GEMMA4 = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 12,
    "global_head_dim": 24,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_NEMOTRON_H = {
    "hybrid_override_pattern": "ME*-M",
    "num_hidden_layers": 5,
    "mamba_num_heads": 6,
    "mamba_head_dim": 10,
    "n_groups": 2,
    "ssm_state_size": 12,
    "chunk_size": 16,
    "layer_norm_epsilon": 0.01,
    "use_bias": True,
    "mlp_bias": True,
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 22,
    "moe_shared_expert_intermediate_size": 30,
    "moe_latent_size": 26,
    "routed_scaling_factor": 1.5,
}
_GRANITE_HYBRID = {
    "layer_types": ["attention", "mamba"],
    "head_dim": 12,
    "shared_intermediate_size": 30,
    "mamba_n_heads": 4,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "time_step_limit": [0.3, 1.5],
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.8,
    "tie_word_embeddings": True,
}

# With 16 heads, few of the indexer's scores tie at zero, where Transformers promises no order.
_SPARSE = {key: value for key, value in GLM4_MOE.items() if key != "use_qk_norm"} | {
    "num_key_value_heads": SIZES["num_attention_heads"],
    "first_k_dense_replace": 1,
    "q_lora_rank": 14,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "head_dim": 6,
    "v_head_dim": 12,
    "index_n_heads": 16,
    "index_head_dim": 10,
    "index_topk": 11,
}
_STREAMS = {"hc_mult": 3, "hc_sinkhorn_iters": 3, "hc_eps": 0.01, "swiglu_limit": 1.1}
_GLM5_NEXT = {key: value for key, value in _SPARSE.items() if key != "first_k_dense_replace"} | {
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "indexed_attention", "linear_attention"],
    "indexer_types": ["full", "shared", "full"],
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "intermediate_size": 38,
    "qk_rope_head_dim": 0,
    "index_kpool": 4,
    "index_topk": 8,
    "linear_num_heads": 4,
    "linear_head_dim": 12,
    "rms_norm_eps": 0.01,
    "pad_token_id": 0,
}
_GLM5_VISION = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2}
_GLM5_VISION |= {"patch_size": 2, "out_hidden_size": 8, "projection_intermediate_size": 8}
_V4_KINDS = ("heavily_compressed_attention", "compressed_sparse_attention", "sliding_attention")
_V4 = {
    "num_hidden_layers": 3,
    "layer_types": list(_V4_KINDS),
    "compress_rates": dict(zip(_V4_KINDS, (5, 4), strict=False)),
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "num_key_value_heads": 1,
    "partial_rotary_factor": 0.3,
    "rope_parameters": {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 64},
    "sliding_window": WINDOW,
    "q_lora_rank": 14,
    "o_groups": 2,
    "o_lora_rank": 11,
    "index_n_heads": 16,
    "index_head_dim": 10,
    "index_topk": 2,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "intermediate_size": 22,
}

# name: the class, its text model's fields, and for a multimodal class its own fields
FAMILIES = {
    "mixtral": ("MixtralForCausalLM", _EXPERTS | {"sliding_window": WINDOW}, None),
    "glm4_moe": ("Glm4MoeForCausalLM", GLM4_MOE, None),
    "deepseek_v32": ("DeepseekV32ForCausalLM", _SPARSE, None),
    "glm_moe_dsa": (
        "GlmMoeDsaForCausalLM",
        _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
        None,
    ),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        _GLM5_NEXT | _STREAMS,
        {"vision_config": _GLM5_VISION},
    ),
    "deepseek_v4": ("DeepseekV4ForCausalLM", _V4 | _STREAMS, None),
    "minimax_m2": ("MiniMaxM2ForCausalLM", _EXPERTS | {"rotary_dim": 10}, None),
    "gpt_oss": ("GptOssForCausalLM", _EXPERTS | _GPT_OSS, None),
    "ministral3": ("Ministral3ForCausalLM", _MINISTRAL3, None),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        _MINISTRAL3 | {"model_type": "ministral3", "sliding_window": None},
        {"vision_config": _TOWER | {"model_type": "pixtral"}},
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True, "norm_eps": 0.01}
        | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3},
        None,
    ),
    "nemotron_h": ("NemotronHForCausalLM", _NEMOTRON_H, None),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID | _EXPERTS, None),
    "muse_glimmer": ("MuseGlimmerForConditionalGeneration", _MUSE, _MUSE_TOWERS),
    "muse_spark": (
        "MuseSparkForConditionalGeneration",
        _MUSE | _EXPERTS | _SPARK,
        _MUSE_TOWERS | {"audio_config": _SPARK_AUDIO},
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        _GEMMA4
        | {"num_hidden_layers": 4, "layer_types": _GEMMA4["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "intermediate_size": 38}
        | {"hidden_size_per_layer_input": 10, "vocab_size_per_layer_input": VOCAB},
        {
            "vision_config": _TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4},
            "audio_config": _TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
        },
    ),
    "gemma4 with experts": (
        "Gemma4ForCausalLM",
        _GEMMA4
        | _KEYS_AS_VALUES
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "attention_bias": True}
        | {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22},
        None,
    ),
    "gemma4_unified": (
        "Gemma4UnifiedForConditionalGeneration",
        _GEMMA4 | _KEYS_AS_VALUES,
        {
            "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
            "audio_config": {"audio_embed_dim": 8},
        },
    ),
}


def random_family(name, replace=None, **changes):
    """The model in float32, with every parameter and stored buffer perturbed.

    `replace` is a whole config, in place of the family's.
    """
    architecture, text, outer = copy.deepcopy(FAMILIES[name])
    kind, text = getattr(transformers, architecture), text | changes
    fields = SIZES | text if outer is None else outer | {"text_config": SIZES | text}
    fields = copy.deepcopy(replace) or fields
    model = randomise(kind(kind.config_class(**fields, experts_implementation="eager")))
    scalars = (buffer for key, buffer in model.named_buffers() if key.endswith("layer_scalar"))
    for i, scalar in enumerate(scalars):
        scalar.fill_(0.6 + 0.3 * i)
    _sharpen_streams(model)
    return model


def _sharpen_streams(model):
    """Makes the streams differ, GLM's decay remember, and each token have its own experts."""
    generator = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if key.endswith(("_hc.base", "_hc.scale", ".hc_base", ".hc_scale")):
            tensor *= 3
        elif key.endswith("forget_gate.A_log"):
            tensor.add_(3).mul_(0.3)
        elif key.endswith("forget_gate.dt_bias"):
            tensor -= 4
        elif key.endswith("tid2eid"):
            merits = torch.rand(len(tensor), model.config.n_routed_experts, generator=generator)
            tensor.copy_(merits.topk(tensor.shape[1]).indices)


def save_family(folder, name, **options):
    random_family(name).save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def load_family(folder, name):
    kind = getattr(transformers, FAMILIES[name][0])
    return kind.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager").eval()
