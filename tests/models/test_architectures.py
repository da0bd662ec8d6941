"""Each architecture against Transformers, for prompt scoring and for decode."""

import pytest
import torch

from playhead import ModelError
from tests.support.checkpoints import SMOLLM2, edit_json, random_ids, random_model, save_checkpoint
from tests.support.engines import open_engine
from tests.support.reference import largest_error, load_reference, reference_logprobs, scored_reply

PROMPT = random_ids(300)  # Past every window and original length here, and one block of keys.
TOLERANCES = {"float16": 0.03, "float32": 0.002}


def rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **fields}}


YARN = {"factor": 16.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}

# name: architecture, the fields under test, and what they become with the feature removed
CASES = {
    "llama": ("Llama", rope("default", rope_theta=500.0), rope("default")),
    "llama-biases": ("Llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "llama-tied": ("Llama", {"tie_word_embeddings": True}, {}),
    "llama-eps": ("Llama", {"rms_norm_eps": 0.01}, {}),
    "llama-ungrouped": ("Llama", {"num_key_value_heads": 6}, {}),
    "rope-linear": ("Llama", rope("linear", factor=4.0), {}),
    "rope-llama3": ("Llama", rope("llama3", **YARN, low_freq_factor=1, high_freq_factor=4), {}),
    "rope-yarn": ("Qwen2", rope("yarn", **YARN), {}),
    "rope-yarn-betas": (
        "Llama",
        rope("yarn", **YARN, beta_fast=4, beta_slow=0.2, truncate=False),
        rope("yarn", **YARN),
    ),
    "rope-yarn-mscale": (
        "Llama",
        rope("yarn", **YARN, mscale=0.5, mscale_all_dim=1.5),
        rope("yarn", **YARN),
    ),
    "rope-yarn-factor": ("Llama", rope("yarn", **YARN, attention_factor=0.8), rope("yarn", **YARN)),
    "mistral": ("Mistral", {"sliding_window": 24}, {"sliding_window": None}),
    "qwen2": ("Qwen2", WINDOW, {}),
    "qwen3": ("Qwen3", {**WINDOW, "attention_bias": True}, {"attention_bias": True}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    architecture, fields, without = CASES[request.param]
    folder = save_checkpoint(tmp_path_factory.mktemp("case"), architecture, **fields)
    reference = load_reference(folder)
    plain = random_model(architecture, **without).bfloat16().float()
    moved = reference_logprobs(reference, PROMPT) - reference_logprobs(plain, PROMPT)
    assert moved.abs().max() > 10 * max(TOLERANCES.values())
    return folder, reference


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("cache", TOLERANCES)
def test_logprobs_match_transformers(case, backend, cache):
    folder, reference = case
    with open_engine(folder, backend=backend, kv_cache_dtype=cache, chunked_prefill_size=100) as e:
        assert largest_error(reference, scored_reply(e, PROMPT)) < TOLERANCES[cache]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_weight_types_match_transformers(tmp_path, dtype):
    folder = save_checkpoint(tmp_path, "Qwen2", dtype)
    with open_engine(folder, kv_cache_dtype="float32") as engine:
        assert largest_error(load_reference(folder), scored_reply(engine, PROMPT)) < 0.002


@pytest.mark.parametrize("cache", TOLERANCES)
def test_the_real_smollm2_matches_transformers(cache):
    prompt = (
        "It was the best of times, it was the worst of times, it was the age of wisdom, it was "
        "the age of foolishness.\n\ndef fibonacci(n):\n    return n if n < 2 else fibonacci(n - 1)"
        " + fibonacci(n - 2)\n\nThe capital of France is Paris, and 17 + 25 = 42. "
    ) * 4
    with open_engine(SMOLLM2, kv_cache_dtype=cache) as engine:
        reply = scored_reply(engine, prompt, max_tokens=32)
    assert len(reply.prompt_ids) > 256
    assert largest_error(load_reference(SMOLLM2), reply) < TOLERANCES[cache]


def test_an_unknown_architecture_is_refused_with_the_known_ones(folder):
    edit_json(folder / "config.json", architectures=["MambaForCausalLM"])
    with pytest.raises(ModelError, match=r"MambaForCausalLM.*LlamaForCausalLM.*Qwen3ForCausalLM"):
        open_engine(folder)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (rope("proportional", factor=2.0), "rope_parameters.rope_type"),
        (rope("default", alpha=1000.0), "rope_parameters.alpha"),
        (rope("linear"), "rope_parameters.factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantization_config"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_a_field_that_cannot_be_applied_is_refused_by_name(folder, fields, named):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ModelError, match=named):
        open_engine(folder)
