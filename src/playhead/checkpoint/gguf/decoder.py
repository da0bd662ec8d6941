"""The fields of config.json that most families share, from a GGUF file's keys."""

from playhead.checkpoint.gguf.keys import Fields, Keys

_YARN = {
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}


def read_sizes(keys: Keys, architecture: str) -> Fields:
    """Returns the fields that every family has."""
    # Nemotron's converter writes its epsilon as a LayerNorm's.
    eps = "attention.layer_norm_epsilon"
    if keys.has("attention.layer_norm_rms_epsilon") or not keys.has(eps):
        eps = "attention.layer_norm_rms_epsilon"
    return {
        "architectures": [architecture],
        "vocab_size": keys.shape("token_embd.weight")[0],
        "num_hidden_layers": keys.layers,
        "hidden_size": keys.integer("embedding_length"),
        "num_attention_heads": keys.common("attention.head_count"),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number(eps, allow_zero=True),
        "tie_word_embeddings": not keys.shape("output.weight"),
        "attention_bias": keys.stores("attn_q.bias") or keys.stores("attn_qkv.bias"),
        "mlp_bias": keys.stores("ffn_up.bias"),
    }


def read_decoder(
    keys: Keys, architecture: str, partial: bool = False, theta: float = 1e4
) -> Fields:
    """Returns the fields of a decoder whose heads are alike. RoPE may turn a `partial` head."""
    fields, rope = read_sizes(keys, architecture), read_rope(keys, theta)
    heads = fields["num_attention_heads"]
    dim = keys.integer("attention.key_length", fields["hidden_size"] // heads)
    keys.expect("attention.value_length", dim)
    if partial:
        fields["partial_rotary_factor"] = fraction(keys.integer("rope.dimension_count", dim), dim)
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


def read_rope(keys: Keys, theta: float = 1e4) -> Fields:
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


def fraction(part: int, whole: int) -> float:
    """Returns a quotient that loses no dimension when it is multiplied and rounded down."""
    return 1 if part == whole else (part + 0.5) / whole


def read_windows(keys: Keys, period: int) -> Fields:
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
