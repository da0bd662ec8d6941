"""The newer families' released sizes and fields, without their towers', under `playhead plan`."""

import json

import pytest

from playhead.cli.main import main
from tests.support.releases import DEEPSEEK_V32, GLM_5_2


def sizes(model_type, layers, width, inner, heads, key_heads, vocab, **fields):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocab,
        **fields,
    }


def wrapped(architecture, model_type, text, **fields):
    name = f"{architecture}ForConditionalGeneration"
    return {"architectures": [name], "model_type": model_type, "text_config": text, **fields}


def gemma4(layers, *shape, period=6, kind="gemma4", **fields):
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    full = {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"}
    sliding = {"rope_theta": 1e4, "rope_type": "default"}
    text = sizes(f"{kind}_text", layers, *shape, 262144, head_dim=256, global_head_dim=512) | {
        "layer_types": kinds * (layers // period),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "final_logit_softcapping": 30.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "vocab_size_per_layer_input": 262144,
    }
    architecture = kind.title().replace("_", "")
    return wrapped(architecture, kind, text | fields, tie_word_embeddings=True)


def muse(name, layers, *shape, **fields):
    slides = [(layers - 1 - i) % 4 != 0 for i in range(layers)]
    text = sizes(f"muse_{name}_text", layers, *shape, 202048, sliding_window=2048) | {
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides],
        "layer_rope_theta": [5e5 * own for own in slides],
        "rope_parameters": {"rope_theta": 5e5, "rope_type": "default"},
    }
    return wrapped(f"Muse{name.title()}", f"muse_{name}", text | fields)


MIXTRAL = sizes("mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8, sliding_window=None)
GLM_AIR = sizes("glm4_moe", 46, 4096, 10944, 96, 8, 151552, head_dim=128, attention_bias=True) | {
    "partial_rotary_factor": 0.5,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": None,
    "rope_theta": 1000000,
    "num_nextn_predict_layers": 1,
}
MINIMAX = sizes("minimax_m2", 62, 3072, 1536, 48, 8, 200064, head_dim=128, rotary_dim=64) | {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_minimax_m2.MiniMaxM2Config"},
    "attn_type_list": [1] * 62,
    "num_local_experts": 256,
    "qk_norm_type": "per_layer",
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    **dict.fromkeys(("use_mtp", "use_qk_norm", "use_routing_bias"), True),
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "float8_e4m3fn",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
    },
}
GPT_OSS = sizes("gpt_oss", 24, 2880, 2880, 64, 8, 201088, head_dim=64, num_local_experts=32) | {
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "experts_per_token": 4,
    "initial_context_length": 4096,
    "rope_theta": 150000,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "truncate": False}
    | {"beta_fast": 32.0, "beta_slow": 1.0, "original_max_position_embeddings": 4096},
}
DEVSTRAL = sizes("ministral3", 40, 5120, 32768, 32, 8, 131072, head_dim=128) | {
    "rope_parameters": {
        **dict.fromkeys(("type", "rope_type"), "yarn"),
        **dict.fromkeys(("beta_slow", "mscale", "mscale_all_dim"), 1.0),
        "rope_theta": 1e8,
        "factor": 48.0,
        "original_max_position_embeddings": 8192,
        "beta_fast": 32.0,
        "llama_4_scaling_beta": 0.1,
    }
}
LFM2 = sizes("lfm2", 16, 2048, 12288, 32, 8, 65536, block_ff_dim=12288, tie_embedding=True) | {
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "layer_types": ["full_attention" if i in (2, 5, 8, 10, 12, 14) else "conv" for i in range(16)],
}
SPARK = {"moe_hidden_size": 4096, "moe_intermediate_size": 4096, "num_local_experts": 256}
SPARK |= {"num_shared_experts": 0}
LARGE = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024}
LARGE |= {"use_bidirectional_attention": "vision"}
A4B = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
A4B |= {"moe_intermediate_size": 704, "num_global_key_value_heads": 2}
E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 256}

LARGE_12B = LARGE | {"kind": "gemma4_unified", "num_global_key_value_heads": 1}
LARGE_31B = LARGE | {"num_global_key_value_heads": 4}
NEMOTRON_NANO = sizes("nemotron_h", 52, 2688, 1856, 32, 2, 131072, head_dim=128) | {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "sliding_window": None,
    "max_position_embeddings": 262144,
}
NEMOTRON_SUPER = NEMOTRON_NANO | {
    "hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME",
    "num_hidden_layers": 88,
    "hidden_size": 4096,
    "mamba_num_heads": 128,
    "n_routed_experts": 512,
    "num_experts_per_tok": 22,
    "moe_latent_size": 1024,
    "moe_intermediate_size": 2688,
    "moe_shared_expert_intermediate_size": 5376,
    "num_nextn_predict_layers": 1,
    "mtp_hybrid_override_pattern": "*E",
}
GRANITE_TINY = sizes("granitemoehybrid", 40, 1536, 512, 12, 4, 100352, mamba_n_heads=48) | {
    "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "num_local_experts": 64,
    "num_experts_per_tok": 6,
    "shared_intermediate_size": 1024,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
}
DEEPSEEK_V32_BF16 = {k: v for k, v in DEEPSEEK_V32.items() if k != "quantization_config"}

# FP8 is stored with a scale for each block, and held with one for each row of 128 in it.
# Each one's config, and the bytes of its text model. MiniMax's and LFM2's are those of their files.
# The others have two for each parameter that Transformers counts outside towers and MTP layers.
PUBLISHED = {
    "Mixtral-8x7B": (MIXTRAL, 2 * 46_702_792_704),
    "GLM-4.5-Air": (GLM_AIR, 2 * 106_852_245_504),
    "MiniMax-M2.7": (MINIMAX, 214.32 * 2**30 * (1 + 4 / 128)),
    "DeepSeek-V3.2-BF16": (DEEPSEEK_V32_BF16, 2 * 671_877_929_216),
    "GLM-5.2": (GLM_5_2, 2 * 743_377_000_704),
    "Devstral-Small-2": (wrapped("Mistral3", "mistral3", DEVSTRAL), 2 * 23_572_403_200),
    "gpt-oss-20b-BF16": (GPT_OSS, 2 * 20_914_757_184),
    "LFM2.5-1.2B": (LFM2, 2_340_681_216),
    "granite-4.0-h-tiny": (GRANITE_TINY, 2 * 6_939_037_248),
    "Nemotron-3-Nano": (NEMOTRON_NANO, 2 * 31_577_937_344),
    "Nemotron-3-Super": (NEMOTRON_SUPER, 2 * 120_668_687_360),
    "Muse-Glimmer-30B": (muse("glimmer", 52, 6656, 19968, 32, 2), 2 * 27_854_780_928),
    "Muse-Spark-Open": (muse("spark", 62, 8192, 16384, 128, 16, **SPARK), 2 * 819_990_536_192),
    "gemma-4-E2B": (gemma4(35, 1536, 6144, 8, 1, period=5, **E2B), 2 * 4_628_569_344),
    "gemma-4-12B": (gemma4(48, 3840, 15360, 16, 8, **LARGE_12B), 2 * 11_907_350_272),
    "gemma-4-26B-A4B": (gemma4(30, 2816, 2112, 16, 8, **LARGE, **A4B), 2 * 25_233_141_760),
    "gemma-4-31B": (gemma4(60, 5376, 21504, 32, 16, **LARGE_31B), 2 * 30_697_345_280),
}
MANY_EXPERTS = ("GLM-4.5-Air", "MiniMax-M2.7", "Muse-Spark-Open", "gemma-4-26B-A4B")
MANY_EXPERTS += ("DeepSeek-V3.2-BF16", "GLM-5.2")
MANY_EXPERTS += ("granite-4.0-h-tiny", "Nemotron-3-Super")


def plan(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    return main(["plan", str(folder), "--device", "cuda", "--device-memory", "2TiB", *flags])


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in MANY_EXPERTS)) for n in PUBLISHED]
)
def test_the_plan_has_the_published_size(tmp_path, capsys, name):
    config, size = PUBLISHED[name]
    assert plan(tmp_path, config, "--json") == 0
    planned = json.loads(capsys.readouterr().out)["memory"]["weights"]
    assert planned == pytest.approx(size, rel=0.002 if "quantization_config" in config else 0.001)


def test_triton_is_refused_a_float32_cache_for_heads_of_512(tmp_path, capsys):
    assert plan(tmp_path, PUBLISHED["gemma-4-E2B"][0], "--kv-cache-dtype", "float32") != 0
    assert "head_dim up to 256 with a float32 KV cache" in capsys.readouterr().err


def test_gpt_oss_in_mxfp4_takes_the_size_of_its_files(tmp_path, capsys):
    config = GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
    # A device pads rows of 2,880 inputs to 2,944.
    # Under `auto`, some CPUs hold the 16-bit weights in 12.
    for device, dtype, padding in (("cpu", "float32", 0.002), ("cuda", "auto", 0.025)):
        assert plan(tmp_path, config, "--json", "--device", device, "--dtype", dtype) == 0
        planned = json.loads(capsys.readouterr().out)["memory"]["weights"]
        assert 1 <= planned / 13_761_264_768 < 1 + padding
