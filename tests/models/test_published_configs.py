"""What published configs have beyond sizes, on tiny models, against Transformers."""

import json

import pytest
import torch
import transformers

from playhead import ModelError, SettingsError
from playhead.checkpoint.config import Config
from playhead.models import build_model
from tests.support.checkpoints import MLA, edit_json, random_ids, save_checkpoint
from tests.support.engines import open_engine
from tests.support.reference import largest_error, load_reference, scored_reply

PROMPT = random_ids(90)
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", **YARN, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FACTORS = {"short_factor": [1.5] * 10, "long_factor": [float(i) for i in range(1, 11)]}
DEEPSEEK = {"ep_size": 1, "moe_layer_freq": 1, "seq_aux": True, "aux_loss_alpha": 0.001}
DEEPSEEK_YARN = {"type": "yarn", **YARN, "beta_fast": 32, "beta_slow": 1}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
NO_PAD = {"pad_token_id": None}
UNSLOTH = {"unsloth_fixed": True, "unsloth_version": "2025.1.5"}
CHUNKS = {"chunk_size": 128, "local_size": 8, "original_max_position_embeddings": 128}

# name: the architecture, the sizes that it needs, and the fields as Transformers 4 wrote them
CONFIGS = {
    "Llama 2": ("Llama", {}, {"pretraining_tp": 2, "rope_scaling": None, "rope_theta": 10000}),
    "Llama 3.1 from Unsloth": (
        "Llama",
        {},
        {"rope_scaling": LLAMA3 | {"type": "llama3"}} | UNSLOTH,
    ),
    "SmolLM2": ("Llama", {}, {"is_llama_config": True, "rope_interleaved": False}),
    "an early LLaMA": ("Llama", {}, {"architectures": ["LLaMAForCausalLM"]}),
    "saved from FSDP": ("Qwen2", {}, {"architectures": ["FSDPQwen2ForCausalLM"]}),
    "a type that overrules the class": (
        "Mistral",
        {},
        {"architectures": ["LlamaForCausalLM"], "sliding_window": 9},
    ),
    "dynamic scaling": ("Llama", {}, {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    "scaling switched off": ("Llama", {}, {"rope_scaling": LLAMA3 | {"rope_type": "default"}}),
    "YaRN's own releases": (
        "Mistral",
        {},
        {"rope_scaling": {"type": "yarn", **YARN, "finetuned": True}},
    ),
    "YaRN with vLLM's fields": (
        "Qwen3",
        {},
        {
            "rope_scaling": {
                "type": "yarn",
                **YARN,
                "attn_factor": 0.88,
                "extrapolation_factor": 1.0,
            }
        },
    ),
    "LongRoPE in a Llama": (
        "Llama",
        {},
        {"rope_scaling": {"type": "longrope", "original_max_position_embeddings": 64, **FACTORS}},
    ),
    "Mistral 0.3": ("Mistral", {}, {"sliding_window": None, "rope_theta": 1e6}),
    "Ministral": (
        "Mistral",
        {},
        {"sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "Qwen2.5": (
        "Qwen2",
        {},
        {
            "sliding_window": 9,
            "use_sliding_window": False,
            "max_window_layers": 1,
            "use_mrope": False,
        },
    ),
    "the text model of Qwen2.5-VL": (
        "Qwen2",
        {},
        {"rope_scaling": {"type": "default", "mrope_section": [2, 4, 4]}},
    ),
    "Qwen2.5-1M": ("Qwen2", {}, {"dual_chunk_attention_config": CHUNKS}),
    "the older name of a layer type": ("Qwen3", {}, {"layer_types": ["attention"] * 2}),
    "Qwen3-MoE": (
        "Qwen3Moe",
        MOE,
        {"mlp_only_layers": [], "max_window_layers": 2, "shared_expert_intermediate_size": 0},
    ),
    "DeepSeek-V2-Lite": (
        "DeepseekV2",
        MLA | {"n_group": 1, "topk_group": 1},
        DEEPSEEK
        | {"rope_scaling": DEEPSEEK_YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
        | {"scoring_func": "softmax"},
    ),
    "DeepSeek-V3": (
        "DeepseekV3",
        MLA,
        DEEPSEEK
        | {"rope_scaling": DEEPSEEK_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
        | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    ),
    "a null for interleaving": ("DeepseekV3", MLA, {"rope_interleave": None}),
    "YaRN switched off in DeepSeek": (
        "DeepseekV3",
        MLA,
        {"rope_scaling": DEEPSEEK_YARN | {"type": "default", "mscale_all_dim": 1.0}},
    ),
    "GLM-4.7-Flash": (
        "Glm4MoeLite",
        MLA,
        {"partial_rotary_factor": 1.0, "topk_method": "noaux_tc"},
    ),
    "Gemma 3": (
        "Gemma3",
        {},
        {"cache_implementation": "hybrid", "final_logit_softcapping": None, "sliding_window": 9}
        | {"sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "Gemma 3 from Transformers 5.2": (
        "Gemma3",
        {},
        {
            "sliding_window_pattern": 2,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "rope_type": "default",
                "rope_theta": None,
            },
        },
    ),
    "Gemma 3 with its vision cut out": (
        "Gemma3",
        {},
        {"architectures": ["Gemma3ForConditionalGeneration"]},
    ),
    "Phi-4-mini": (
        "Phi3",
        NO_PAD | {"hidden_size": 120},
        {"rope_scaling": {"type": "longrope", **FACTORS}, "original_max_position_embeddings": 64}
        | {"sliding_window": 262144, "lm_head_bias": False, "interpolate_factor": 1},
    ),
    "SmolLM3": ("SmolLM3", NO_PAD, {"no_rope_layers": [1, 0], "max_window_layers": 28}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_is_served_as_transformers_runs_it(tmp_path, name):
    architecture, sizes, fields = CONFIGS[name]
    folder = save_checkpoint(tmp_path, architecture, torch.float32, **sizes)
    newer = ["rope_parameters", "layer_types", "dtype"]
    edit_json(folder / "config.json", newer, torch_dtype="float32", **fields)
    with open_engine(folder, kv_cache_dtype="float32", max_running_requests=2) as engine:
        assert largest_error(load_reference(folder), scored_reply(engine, PROMPT)) < 0.002


@pytest.mark.parametrize(
    ("name", "context"), [("Qwen2.5-1M", 128), ("dynamic scaling", 1024)], ids=str
)
def test_the_context_ends_where_maths_that_is_not_applied_would_start(folder, name, context):
    edit_json(folder / "config.json", ["rope_parameters"], **CONFIGS[name][2])
    with pytest.raises(SettingsError, match=f"at most {context}"):
        open_engine(folder, context_length=context + 1)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_scaling": {"type": "yarn", **YARN, "extrapolation_factor": 0.5}}, "extrapolation"),
        ({"rope_scaling": {"type": "dynamic", "factor": 1.0, "alpha": 1000.0}}, "alpha"),
        ({"rope_scaling": {"type": "yarn", **YARN, "llama_4_scaling_beta": 0.1}}, "llama_4"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifiers are not served"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "architectures"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
    ],
)
def test_what_changes_the_maths_is_refused(folder, fields, named):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ModelError, match=named):
        open_engine(folder)


@pytest.mark.parametrize("kind", [transformers.Gemma3Config, transformers.GraniteSpeechConfig])
def test_a_text_config_that_leaves_out_its_defaults_gets_those_of_transformers(kind):
    whole = json.loads(kind().to_json_string(use_diff=False))
    bare = whole | {"text_config": {"model_type": whole["text_config"]["model_type"]}}
    expected, found = (build_model(Config(fields, "config.json")) for fields in (whole, bare))
    assert repr(found) == repr(expected)
