"""Scenario A7, and adapters on experts and on the other families' own modules."""

import json

import pytest
import torch
from safetensors.torch import save_file

from playhead import SamplingParams
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import HYBRIDS, MLA, random_ids, save_checkpoint
from tests.support.engines import open_engine
from tests.support.hardware import BACKENDS
from tests.support.quantised import (
    GPTQ,
    hold_in,
    pack_with_auto_round,
    pack_with_compressed_tensors,
    unpacked_weights,
)
from tests.support.reference import (
    errors,
    largest_error,
    load_reference,
    reference_logprobs,
    scored_reply,
)

PROMPT = random_ids(18)
KV_B = {"target_modules": ["kv_b_proj"]}
STACKED = ["experts.gate_up_proj", "experts.down_proj"]
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = {
    "target_modules": ["embed_tokens", "up_proj"],
    "modules_to_save": ["input_layernorm", "q_norm"],
}

CASES = {
    "a7": ("DeepseekV3", MLA, KV_B),
    "a7-dora": ("DeepseekV3", MLA, KV_B | {"use_dora": True}),
    "a7-bias": ("DeepseekV3", MLA, KV_B | {"lora_bias": True, "r": 20}),
    "a7-saved": (
        "DeepseekV3",
        MLA,
        {"target_modules": ["o_proj"], "modules_to_save": ["kv_b_proj"]},
    ),
    "experts": (
        "DeepseekV3",
        MLA,
        {
            "target_modules": ["q_a_proj", "kv_a_proj_with_mqa"],
            "target_parameters": [*STACKED, "gate.weight"],
            "rank_pattern": {"experts.down_proj": 3},
        },
    ),
    "qwen3.5": (
        "Qwen3_5",
        HYBRIDS["Qwen3_5"] | TWO_LAYERS,
        {"target_modules": "all-linear", "use_dora": True, "modules_to_save": ["norm"]},
    ),
    "qwen3-next": (
        "Qwen3Next",
        HYBRIDS["Qwen3Next"] | TWO_LAYERS,
        {
            "target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"],
            "target_parameters": STACKED,
        },
    ),
    "phi3": ("Phi3", {"pad_token_id": None}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "gemma3": ("Gemma3", {}, GEMMA),
    "granite": (
        "Granite",
        {"logits_scaling": 2, "embedding_multiplier": 3},
        {"target_modules": ["lm_head", "embed_tokens"]},
    ),
}


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("next" in name)) for name in CASES]
)
@pytest.mark.sampled
def test_prefill_decode_and_a_cache_hit_match_peft(tmp_path, name):
    architecture, fields, options = CASES[name]
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0} if fields is MLA else {}
    base = save_checkpoint(tmp_path / "base", architecture, **fields | one_layer)
    adapter = save_adapter(tmp_path / "x", base, strength=0.6, **options)
    reference = adapted_reference(base, adapter)
    moved = reference_logprobs(reference, PROMPT) - reference_logprobs(load_reference(base), PROMPT)
    assert moved.abs().max() > 0.1
    for backend in BACKENDS:
        with open_engine(base, backend=backend, kv_cache_dtype="float32") as engine:
            engine.load_adapter("x", adapter)
            assert largest_error(reference, scored_reply(engine, PROMPT, 2, "x")) < 0.01, backend
            hit = engine.generate(PROMPT, SamplingParams(max_tokens=1, temperature=0), adapter="x")
        best = reference_logprobs(reference, PROMPT)[-1].max().item()
        assert hit.cached_tokens == 16
        assert hit.choices[0].tokens[0].logprob == pytest.approx(best, abs=0.01)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantised")
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "q_lora_rank": 32, "kv_lora_rank": 32}
    sizes |= {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "qk_nope_head_dim": 10,
        "v_head_dim": 16,
    }
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    source = save_checkpoint(root / "source", "DeepseekV3", torch.float16, **MLA | sizes)
    pack_with_auto_round([(source, root / "gptq", GPTQ | {"desc_act": True})])
    blocks = {"strategy": "block", "block_structure": [32, 64], "type": "float", "num_bits": 8}
    pack_with_compressed_tensors(source, root / "fp8", "float-quantized", **blocks)
    return root


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
@pytest.mark.parametrize("form", ["gptq", "fp8"])
@pytest.mark.sampled
def test_quantised_experts_with_an_adapter_on_each_one_by_name(quantised, tmp_path, form, backend):
    """As Transformers 4 had them, when each expert was a module."""
    weights, tensors = unpacked_weights(quantised / form), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in weights if ".experts." in name and ".3." not in name]:
        down, up = (torch.randn(4, n, generator=generator) / 8 for n in weights[name].shape[::-1])
        tensors[name.replace("weight", "lora_A.weight")] = down
        tensors[name.replace("weight", "lora_B.weight")] = up.T.contiguous()
        weights[name] = weights[name] + 2 * up.T @ down
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    with open_engine(quantised / form, backend=backend, kv_cache_dtype="float32") as engine:
        engine.load_adapter("x", tmp_path)
        reply = scored_reply(engine, PROMPT[:5], 1, "x")
    found = errors(hold_in(load_reference(quantised / "source"), weights), reply)
    assert found.mean() < 0.03 if (form, backend) == ("gptq", "cpu") else found.max() < 0.005
