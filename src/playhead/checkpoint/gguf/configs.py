"""Writes the config.json of each family of models, from a GGUF file's keys."""

from playhead.checkpoint.gguf.decoder import (
    fraction,
    read_decoder,
    read_rope,
    read_sizes,
    read_windows,
)
from playhead.checkpoint.gguf.keys import Fields, Keys

_SOFTMAX, _SIGMOID = 1, 2  # The values of expert_gating_func.
_EXPERTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_GEMMA4 = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
}
_INDEXER = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
_NEMOTRON = {
    "ssm.time_step_rank": "mamba_num_heads",
    "ssm.group_count": "n_groups",
    "ssm.state_size": "ssm_state_size",
    "ssm.conv_kernel": "conv_kernel",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "moe_latent_size": "moe_latent_size",
}
# A Nemotron layer's kind, by a tensor that only it has. Any other layer attends.
_NEMOTRON_LETTERS = {"ssm_in.weight": "M", "ffn_gate_inp.weight": "E", "ffn_up.weight": "-"}
_GRANITE_MAMBA = {
    "ssm.time_step_rank": "mamba_n_heads",
    "ssm.group_count": "mamba_n_groups",
    "ssm.state_size": "mamba_d_state",
    "ssm.conv_kernel": "mamba_d_conv",
    "expert_shared_feed_forward_length": "shared_intermediate_size",
}
_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


def llama(keys: Keys) -> Fields:
    """Also Mistral, whose sliding window the converter drops, and Mixtral."""
    if keys.integer("expert_count", 0, least=0):
        return read_decoder(keys, "MixtralForCausalLM") | keys.renamed(_EXPERTS)
    return read_decoder(keys, "LlamaForCausalLM")


def mistral3(keys: Keys) -> Fields:
    if not keys.has("attention.temperature_scale"):
        return llama(keys)
    fields = read_decoder(keys, "Ministral3ForCausalLM")
    fields["rope_parameters"] |= {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", allow_zero=True),
        "mscale": 1.0,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True),
    }
    return fields


def smollm3(keys: Keys) -> Fields:
    fields = read_decoder(keys, "SmolLM3ForCausalLM")
    if keys.has("attention.rope_pattern"):
        fields["no_rope_layers"] = keys.by_layer("attention.rope_pattern")
    return fields


def granite(keys: Keys) -> Fields:
    keys.expect("rope.scaling.finetuned", True)  # Here it says whether there is RoPE.
    return _multiplied(keys, "GraniteForCausalLM")


def granite_hybrid(keys: Keys) -> Fields:
    fields = _multiplied(keys, "GraniteMoeHybridForCausalLM") | {"num_local_experts": 0}
    key_heads = keys.by_layer("attention.head_count_kv")
    return fields | {
        **keys.renamed(_EXPERTS | _GRANITE_MAMBA),
        "layer_types": ["full_attention" if heads else "linear_attention" for heads in key_heads],
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "mamba_expand": keys.integer("ssm.inner_size") // fields["hidden_size"],
        "mamba_conv_bias": keys.stores("ssm_conv1d.bias"),
        "mamba_proj_bias": keys.stores("ssm_in.bias"),
    }


def nemotron_h(keys: Keys) -> Fields:
    def letter(i: int) -> str:
        return next((own for name, own in _NEMOTRON_LETTERS.items() if keys.stores(name, i)), "*")

    keys.expect("rope.scaling.finetuned", False)
    keys.expect("expert_gating_func", _SIGMOID)
    keys.ignore("attention.layer_norm_epsilon")  # Some files have the one number twice.
    fields = read_decoder(keys, "NemotronHForCausalLM", partial=True) | _shared_experts(keys)
    return fields | {
        **keys.renamed(_NEMOTRON),
        "hybrid_override_pattern": "".join(map(letter, range(keys.layers))),
        "layer_norm_epsilon": fields["rms_norm_eps"],
        "mamba_head_dim": keys.integer("ssm.inner_size") // keys.integer("ssm.time_step_rank"),
        "use_conv_bias": keys.stores("ssm_conv1d.bias"),
        "use_bias": keys.stores("ssm_in.bias"),
        "mlp_bias": keys.stores("ffn_up.bias") or keys.stores("ffn_up_shexp.bias"),
    }


def phi3(keys: Keys) -> Fields:
    fields = read_decoder(keys, "Phi3ForCausalLM", partial=True)
    if long := keys.factors("rope_factors_long.weight"):
        fields["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": keys.factors("rope_factors_short.weight"),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
        }
    return fields | {"sliding_window": keys.integer("attention.sliding_window", 0, least=0)}


def qwen2(keys: Keys) -> Fields:
    return read_decoder(keys, "Qwen2ForCausalLM")


def qwen3(keys: Keys) -> Fields:
    return read_decoder(keys, "Qwen3ForCausalLM")


def qwen3_moe(keys: Keys) -> Fields:
    return read_decoder(keys, "Qwen3MoeForCausalLM") | _qwen_experts(keys)


def qwen35(keys: Keys, architecture: str = "Qwen3_5ForCausalLM") -> Fields:
    heads, interval = keys.integer("ssm.time_step_rank"), keys.integer("full_attention_interval", 4)
    recurrent = [int((i + 1) % interval != 0) for i in range(keys.layers)]
    if keys.has("attention.recurrent_layers"):
        recurrent = keys.by_layer("attention.recurrent_layers")
    return read_decoder(keys, architecture, partial=True) | {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_num_key_heads": keys.integer("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.integer("ssm.inner_size") // heads,
        "mtp_num_hidden_layers": keys.mtp_layers,
    }


def qwen35_moe(keys: Keys) -> Fields:
    return qwen35(keys, "Qwen3_5MoeForCausalLM") | _qwen_experts(keys)


def qwen3_next(keys: Keys) -> Fields:
    return qwen35(keys, "Qwen3NextForCausalLM") | _qwen_experts(keys)


def gemma3(keys: Keys) -> Fields:
    fields = read_decoder(keys, "Gemma3ForCausalLM", theta=1e6)
    # No key has the scores' scale. Only the 27B model, of 62 layers, does not go by a head's size.
    scalar = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        **read_windows(keys, period=6),
        "query_pre_attn_scalar": scalar if keys.layers == 62 else fields["head_dim"],
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        },
        **keys.renamed({"final_logit_softcapping": "final_logit_softcapping"}),
    }


def gemma4(keys: Keys) -> Fields:
    fields = read_sizes(keys, "Gemma4ForCausalLM") | read_windows(keys, period=6)
    wide, narrow = keys.integer("attention.key_length"), keys.integer("attention.key_length_swa")
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.expect(key, wide)
        keys.expect(f"{key}_swa", narrow)
    # The converter stops a pair of a head's numbers from turning by slowing it 1e30 times.
    factors = keys.factors("rope_freqs.weight")
    turning = sum(factor < 1e20 for factor in factors)
    if factors[:turning] != [1] * turning or len(factors) != wide // 2:
        keys.refuse_tensor("rope_freqs.weight", "must turn a head's first pairs, and stop the rest")
    full = [i for i, kind in enumerate(fields["layer_types"]) if kind == "full_attention"]
    has_values = any(keys.stores(f"attn_{part}.weight", i) for i in full for part in ("v", "qkv"))
    inner, key_heads = map(keys.by_layer, ("feed_forward_length", "attention.head_count_kv"))
    return fields | {
        **keys.renamed(_EXPERTS | _GEMMA4),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": key_heads[0],
        "head_dim": narrow,
        "per_layer_config": {
            str(i): {"num_key_value_heads": heads, "head_dim": wide if i in full else narrow}
            for i, heads in enumerate(key_heads)
        },
        "attention_k_eq_v": not has_values,
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": (*keys.shape("per_layer_token_embd.weight"), None)[0],
        "enable_moe_block": keys.stores("ffn_gate_inp.weight"),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": keys.number("rope.freq_base", 1e6),
                "partial_rotary_factor": fraction(2 * turning, wide),
            },
        },
    }


def deepseek2(keys: Keys) -> Fields:
    """DeepSeek-V2 and V3, and GLM-4.7-Flash."""
    usual = _SIGMOID if keys.stores("exp_probs_b.bias") else _SOFTMAX
    keys.expect("expert_gating_func", _SOFTMAX, _SIGMOID)
    is_v3 = keys.integer("expert_gating_func", usual) == _SIGMOID
    fields = read_sizes(keys, f"DeepseekV{3 if is_v3 else 2}ForCausalLM") | _shared_experts(keys)
    if not is_v3 and fields["n_group"] > 1:
        fields["topk_method"] = "group_limited_greedy"
    # Newer files describe the cache with the usual keys, and the heads with keys of their own.
    keys.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    own = "_mla" if keys.has("attention.key_length_mla") else ""
    turned, rope = keys.integer("rope.dimension_count"), read_rope(keys)
    if weight := keys.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * weight, 6))
    return fields | {
        "intermediate_size": keys.common("feed_forward_length"),
        "attention_bias": keys.stores("attn_output.bias"),
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0, least=0),
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": keys.integer(f"attention.key_length{own}") - turned,
        "v_head_dim": keys.integer(f"attention.value_length{own}"),
        "rope_parameters": rope,
    }


def deepseek32(keys: Keys) -> Fields:
    # It is released with no chat template, and the type finds Playhead's own.
    names = {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
    return deepseek2(keys) | keys.renamed(_INDEXER) | names


def glm_dsa(keys: Keys) -> Fields:
    key = "attention.indexer.types"
    if not keys.has(key) and keys.integer("context_length") >= 1 << 20:
        keys.refuse(key, "is missing, and GLM-5.2 shares indexers; convert the model again")
    kinds = ["full" if own else "shared" for own in keys.by_layer(key, 1)]
    own = {"architectures": ["GlmMoeDsaForCausalLM"], "indexer_types": kinds}
    return deepseek2(keys) | keys.renamed(_INDEXER) | own


def glm4_moe(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID)
    fields = read_decoder(keys, "Glm4MoeForCausalLM", partial=True) | _shared_experts(keys)
    return fields | {"use_qk_norm": keys.stores("attn_q_norm.weight")}


def minimax_m2(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID)
    return read_decoder(keys, "MiniMaxM2ForCausalLM", partial=True) | keys.renamed(_EXPERTS)


def lfm2(keys: Keys) -> Fields:
    fields, key_heads = (
        read_decoder(keys, "Lfm2ForCausalLM"),
        keys.by_layer("attention.head_count_kv"),
    )
    return fields | {
        "layer_types": ["full_attention" if heads else "conv" for heads in key_heads],
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": keys.stores("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def muse_glimmer(keys: Keys) -> Fields:
    fields = read_decoder(keys, "MuseGlimmerForConditionalGeneration") | read_windows(
        keys, period=4
    )
    # Its heads' norms have no weights. The converter makes some, to hold the scores' scale.
    gains = [
        {gain for i in range(keys.blocks) for gain in keys.factors(f"blk.{i}.{norm}.weight")}
        for norm in ("attn_q_norm", "attn_k_norm")
    ]
    if [len(each) for each in gains] != [1, 1]:
        keys.refuse_tensor("blk.0.attn_q_norm.weight", "and all like it must repeat one number")
    theta = fields["rope_parameters"]["rope_theta"]
    return fields | {
        "qk_scale_factor": gains[0].pop() * gains[1].pop(),
        "output_multiplier": keys.number("logit_scale"),
        "final_logit_softcapping": keys.number("final_logit_softcapping"),
        "layer_rope_theta": [theta * ("sliding" in kind) for kind in fields["layer_types"]],
    }


def gpt_oss(keys: Keys) -> Fields:
    fields = read_decoder(keys, "GptOssForCausalLM") | keys.renamed(_EXPERTS)
    fields["rope_parameters"].setdefault("truncate", False)  # Older files lack the key.
    return fields | read_windows(keys, period=2)


def _multiplied(keys: Keys, architecture: str) -> Fields:
    fields = read_decoder(keys, architecture)
    usual = {"attention_multiplier": fields["head_dim"] ** -0.5}
    return fields | usual | keys.renamed(_MULTIPLIERS)


def _qwen_experts(keys: Keys) -> Fields:
    shared = {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
    dense = [i for i in range(keys.layers) if keys.stores("ffn_down.weight", i)]
    return keys.renamed(_EXPERTS | shared) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _shared_experts(keys: Keys) -> Fields:
    return keys.renamed(_EXPERTS) | {
        "n_shared_experts": keys.integer("expert_shared_count", 0, least=0),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, least=0),
        "n_group": keys.integer("expert_group_count", 1, least=0) or 1,
        "topk_group": keys.integer("expert_group_used_count", 1, least=0) or 1,
        "norm_topk_prob": keys.flag("expert_weights_norm"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1),
        "num_nextn_predict_layers": keys.mtp_layers,
    }
