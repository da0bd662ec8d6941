"""Writes the config.json of each family of models, from a GGUF file's keys."""

from playhead.checkpoint.gguf.keys import Fields, Keys

_SOFTMAX, _SIGMOID = 1, 2  # The values of expert_gating_func.
_YARN = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
_EXPERTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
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
        return _decoder(keys, "MixtralForCausalLM") | keys.renamed(_EXPERTS)
    return _decoder(keys, "LlamaForCausalLM")


def mistral3(keys: Keys) -> Fields:
    if not keys.has("attention.temperature_scale"):
        return llama(keys)
    fields = _decoder(keys, "Ministral3ForCausalLM")
    fields["rope_parameters"] |= {
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", allow_zero=True),
        "mscale": 1.0,
        "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True),
    }
    return fields


def smollm3(keys: Keys) -> Fields:
    fields = _decoder(keys, "SmolLM3ForCausalLM")
    if keys.has("attention.rope_pattern"):
        fields["no_rope_layers"] = keys.by_layer("attention.rope_pattern")
    return fields


def granite(keys: Keys) -> Fields:
    fields = _decoder(keys, "GraniteForCausalLM")
    keys.expect("rope.scaling.finetuned", True)  # Here it says whether there is RoPE.
    return (
        fields | {"attention_multiplier": fields["head_dim"] ** -0.5} | keys.renamed(_MULTIPLIERS)
    )


def phi3(keys: Keys) -> Fields:
    fields = _decoder(keys, "Phi3ForCausalLM", partial=True)
    if long := keys.factors("rope_factors_long.weight"):
        fields["rope_parameters"] |= {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": keys.factors("rope_factors_short.weight"),
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
        }
    return fields | {"sliding_window": keys.integer("attention.sliding_window", 0, least=0)}


def qwen2(keys: Keys) -> Fields:
    return _decoder(keys, "Qwen2ForCausalLM")


def qwen3(keys: Keys) -> Fields:
    return _decoder(keys, "Qwen3ForCausalLM")


def qwen3_moe(keys: Keys) -> Fields:
    return _decoder(keys, "Qwen3MoeForCausalLM") | _qwen_experts(keys)


def qwen35(keys: Keys, architecture: str = "Qwen3_5ForCausalLM") -> Fields:
    heads, interval = keys.integer("ssm.time_step_rank"), keys.integer("full_attention_interval", 4)
    recurrent = [int((i + 1) % interval != 0) for i in range(keys.layers)]
    if keys.has("attention.recurrent_layers"):
        recurrent = keys.by_layer("attention.recurrent_layers")
    return _decoder(keys, architecture, partial=True) | {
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
    fields = _decoder(keys, "Gemma3ForCausalLM", theta=1e6)
    # No key has the scores' scale. Only the 27B model, of 62 layers, does not go by a head's size.
    scalar = fields["hidden_size"] // fields["num_attention_heads"]
    return fields | {
        **_windows(keys, period=6),
        "query_pre_attn_scalar": scalar if keys.layers == 62 else fields["head_dim"],
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
        },
        **keys.renamed({"final_logit_softcapping": "final_logit_softcapping"}),
    }


def gemma4(keys: Keys) -> Fields:
    windows, wide = _windows(keys, period=6), keys.integer("attention.key_length")
    dim, key_heads = (
        keys.integer("attention.key_length_swa"),
        keys.by_layer("attention.head_count_kv"),
    )
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.expect(key, wide)
        keys.expect(f"{key}_swa", dim)
    full = [i for i, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    # The converter stops a pair of a head's numbers from turning by slowing it 1e30 times.
    factors = keys.factors("rope_freqs.weight") or [1] * (wide // 2)
    turning = sum(factor < 1e20 for factor in factors)
    if factors[:turning] != [1] * turning or len(factors) != wide // 2:
        keys.refuse("rope.dimension_count", "does not fit tensor 'rope_freqs.weight'")
    inner = keys.by_layer("feed_forward_length")
    fields = _sizes(keys, "Gemma4ForCausalLM") | windows
    return fields | {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_key_value_heads": key_heads[0],
        "head_dim": dim,
        "per_layer_config": {
            str(i): {"num_key_value_heads": key_heads[i], "head_dim": wide if i in full else dim}
            for i in range(keys.layers)
        },
        "attention_k_eq_v": bool(full)
        and not keys.stores("attn_v.weight", full[0])
        and not keys.stores("attn_qkv.weight", full[0]),
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0, least=0),
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": (*keys.shape("per_layer_token_embd.weight"), None)[0],
        "enable_moe_block": keys.stores("ffn_gate_inp.weight"),
        "rope_parameters": {
            "sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": keys.number("rope.freq_base", 1e6),
                "partial_rotary_factor": _fraction(2 * turning, wide),
            },
        },
        **keys.renamed(
            _EXPERTS | {"expert_count": "num_experts", "expert_used_count": "top_k_experts"}
        ),
        **keys.renamed({"final_logit_softcapping": "final_logit_softcapping"}),
    }


def deepseek2(keys: Keys) -> Fields:
    """DeepSeek-V2 and V3, and GLM-4.7-Flash."""
    usual = _SIGMOID if keys.stores("exp_probs_b.bias") else _SOFTMAX
    keys.expect("expert_gating_func", _SOFTMAX, _SIGMOID)
    is_v3 = keys.integer("expert_gating_func", usual) == _SIGMOID
    fields = _sizes(keys, f"DeepseekV{3 if is_v3 else 2}ForCausalLM") | _shared_experts(keys)
    if not is_v3 and fields["n_group"] > 1:
        fields["topk_method"] = "group_limited_greedy"
    # Newer files describe the cache with the usual keys, and the heads with keys of their own.
    keys.ignore("attention.head_count_kv", "attention.key_length", "attention.value_length")
    own = "_mla" if keys.has("attention.key_length_mla") else ""
    turned, rope = keys.integer("rope.dimension_count"), _rope(keys)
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


def glm4_moe(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID)
    fields = _decoder(keys, "Glm4MoeForCausalLM", partial=True) | _shared_experts(keys)
    return fields | {"use_qk_norm": keys.stores("attn_q_norm.weight")}


def minimax_m2(keys: Keys) -> Fields:
    keys.expect("expert_gating_func", _SIGMOID)
    return _decoder(keys, "MiniMaxM2ForCausalLM", partial=True) | keys.renamed(_EXPERTS)


def lfm2(keys: Keys) -> Fields:
    fields, key_heads = _decoder(keys, "Lfm2ForCausalLM"), keys.by_layer("attention.head_count_kv")
    return fields | {
        "layer_types": ["full_attention" if heads else "conv" for heads in key_heads],
        "norm_eps": fields["rms_norm_eps"],
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": keys.stores("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def gpt_oss(keys: Keys) -> Fields:
    fields = _decoder(keys, "GptOssForCausalLM") | keys.renamed(_EXPERTS)
    fields["rope_parameters"].setdefault("truncate", False)  # Older files lack the key.
    return fields | _windows(keys, period=2)


def _sizes(keys: Keys, architecture: str) -> Fields:
    """Returns the fields that every family has."""
    return {
        "architectures": [architecture],
        "vocab_size": keys.shape("token_embd.weight")[0],
        "num_hidden_layers": keys.layers,
        "hidden_size": keys.integer("embedding_length"),
        "num_attention_heads": keys.common("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", allow_zero=True),
        "tie_word_embeddings": not keys.shape("output.weight"),
        "attention_bias": keys.stores("attn_q.bias") or keys.stores("attn_qkv.bias"),
        "mlp_bias": keys.stores("ffn_up.bias"),
    }


def _decoder(keys: Keys, architecture: str, partial: bool = False, theta: float = 1e4) -> Fields:
    """Returns the fields of a decoder whose heads are alike. RoPE may turn a `partial` head."""
    fields, rope = _sizes(keys, architecture), _rope(keys, theta)
    heads = fields["num_attention_heads"]
    dim = keys.integer("attention.key_length", fields["hidden_size"] // heads)
    keys.expect("attention.value_length", dim)
    if partial:
        fields["partial_rotary_factor"] = _fraction(keys.integer("rope.dimension_count", dim), dim)
    else:
        keys.expect("rope.dimension_count", dim)
    if factors := keys.factors("rope_freqs.weight"):
        # Llama 3's scaling is stored as its effect, which LongRoPE can express.
        keys.expect("rope.scaling.type", "none", "linear")
        factors = [factor * rope.get("factor", 1) for factor in factors]
        rope = {"rope_type": "longrope", "rope_theta": rope["rope_theta"], "attention_factor": 1}
        rope |= {"short_factor": factors, "long_factor": factors}
    if keys.has("feed_forward_length") and any(keys.by_layer("feed_forward_length")):
        fields["intermediate_size"] = keys.common("feed_forward_length")
    key_heads = keys.common("attention.head_count_kv", heads)
    return fields | {"num_key_value_heads": key_heads, "head_dim": dim, "rope_parameters": rope}


def _rope(keys: Keys, theta: float = 1e4) -> Fields:
    keys.expect("rope.scaling.type", "none", "linear", "yarn", "longrope")
    keys.ignore("rope.scaling.finetuned")
    kind = keys.text("rope.scaling.type", "linear")
    older = keys.number("rope.scale_linear", 0, allow_zero=True)
    factor = keys.number("rope.scaling.factor", older, allow_zero=True)
    rope: Fields = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base", theta)}
    rope |= keys.renamed(
        {"rope.scaling.original_context_length": "original_max_position_embeddings"}
    )
    if kind in ("linear", "yarn") and factor:
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope |= keys.renamed(_YARN)
        # The key holds either of two fields. Below 1 it is `attn_factor`, which Transformers skips.
        if (scale := keys.number("rope.scaling.yarn_attn_factor", 0.5)) >= 1:
            rope["attention_factor"] = scale
    return rope


def _fraction(part: int, whole: int) -> float:
    """Returns a quotient that loses no dimension when it is multiplied and rounded down."""
    return 1 if part == whole else (part + 0.5) / whole


def _windows(keys: Keys, period: int) -> Fields:
    """Reads which layers have the sliding window. By default all but each period's last do."""
    window, key = (
        keys.integer("attention.sliding_window", 0, least=0),
        "attention.sliding_window_pattern",
    )
    if isinstance(keys.fields.get(key), list):
        slides = keys.by_layer(key)
    else:
        period = keys.integer(key, period)
        slides = [(i + 1) % period for i in range(keys.layers)]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or 1, "layer_types": kinds}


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
