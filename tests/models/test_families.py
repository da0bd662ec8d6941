"""The architectures that are more than a variant of Llama, on every backend."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from playhead import EngineError, ModelError, SamplingParams
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import (
    HYBRIDS,
    MLA,
    SIZES,
    edit_json,
    random_ids,
    random_model,
    randomise,
    save_checkpoint,
    save_tokenizer,
)
from tests.support.engines import bits, open_engine
from tests.support.hardware import is_interpreted
from tests.support.quantised import held_weights, hold_in
from tests.support.reference import (
    errors,
    largest_error,
    load_reference,
    reference_logprobs,
    scored_reply,
)

PROMPT = random_ids(300)
TOLERANCE = 0.002
EXACT = {"kv_cache_dtype": "float32", "chunked_prefill_size": 100}

YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64}
YARN = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "rope_theta": 1e4}}
HALF_YARN = {"rope_parameters": YARN["rope_parameters"] | {"partial_rotary_factor": 0.5}}
NEXT = {"norm_topk_prob": False, "mlp_only_layers": [1]}
DIRECT = {"q_lora_rank": None}
V2 = MLA | {"topk_method": "greedy", "n_shared_experts": 2}
GLM = {name: value for name, value in MLA.items() if name != "first_k_dense_replace"}
MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
GEMMA = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
THETAS = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3000.0},
}
PHI = {"pad_token_id": None, "head_dim": 12, "original_max_position_embeddings": 512}
LONG = {"rope_type": "longrope", "short_factor": [1.5, 2, 3], "long_factor": [4, 9, 20]}
LONG_PHI = PHI | {"rope_parameters": LONG | {"partial_rotary_factor": 0.5, "rope_theta": 1e4}}
MULTIPLIERS = {"embedding_multiplier": 6, "attention_multiplier": 0.1, "logits_scaling": 0.6}

# name: architecture, the fields, and what takes away the feature under test
CASES = {
    "v2": (
        "DeepseekV2",
        V2 | DIRECT | {"routed_scaling_factor": 3.0},
        {"routed_scaling_factor": 1.0},
    ),
    "v2-yarn": ("DeepseekV2", V2 | YARN | {"mlp_bias": True}, {"rope_parameters": None}),
    "v2-groups": ("DeepseekV2", V2 | {"topk_method": "group_limited_greedy"}, V2),
    "v3": ("DeepseekV3", MLA | {"attention_bias": True}, {"n_group": 1, "topk_group": 1}),
    "v3-yarn": ("DeepseekV3", MLA | DIRECT | YARN, {"rope_parameters": None}),
    "v3-halves": ("DeepseekV3", MLA | {"rope_interleave": False}, {"rope_interleave": True}),
    "v3-many": (
        "DeepseekV3",
        MLA | {"n_routed_experts": 300, "moe_intermediate_size": 3},
        {"topk_group": 4},
    ),
    "glm": ("Glm4MoeLite", GLM | {"norm_topk_prob": False}, {"norm_topk_prob": True}),
    "glm-yarn": ("Glm4MoeLite", GLM | DIRECT | YARN, {"rope_parameters": None}),
    "qwen3-moe": ("Qwen3Moe", MOE | {"norm_topk_prob": True}, {"norm_topk_prob": False}),
    "qwen3-moe-part": ("Qwen3Moe", MOE | {"mlp_only_layers": [1]}, {"mlp_only_layers": []}),
    "qwen3.5": (
        "Qwen3_5",
        HYBRIDS["Qwen3_5"] | {"attention_bias": True, "linear_conv_kernel_dim": 3},
        {"partial_rotary_factor": 1.0},
    ),
    "qwen3.5-moe-yarn": (
        "Qwen3_5Moe",
        HYBRIDS["Qwen3_5Moe"] | HALF_YARN,
        {"rope_parameters": None},
    ),
    "qwen3-next": ("Qwen3Next", HYBRIDS["Qwen3Next"] | NEXT, {"norm_topk_prob": True}),
    "gemma3": (
        "Gemma3",
        GEMMA | {"query_pre_attn_scalar": 9, "rope_parameters": THETAS},
        {"rope_parameters": None},
    ),
    "phi3": ("Phi3", PHI | {"sliding_window": 9}, {"sliding_window": None}),
    "phi3-longrope": ("Phi3", LONG_PHI, {"rope_parameters": None}),
    "granite": ("Granite", MULTIPLIERS | {"residual_multiplier": 0.3}, {"residual_multiplier": 1}),
    "smollm3": (
        "SmolLM3",
        {"no_rope_layer_interval": 2, "pad_token_id": None},
        {"no_rope_layer_interval": 3},
    ),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    architecture, fields, without = CASES[request.param]
    folder = save_checkpoint(tmp_path_factory.mktemp("case"), architecture, torch.float32, **fields)
    reference, plain = load_reference(folder), random_model(architecture, **fields | without)
    moved = reference_logprobs(reference, PROMPT) - reference_logprobs(plain, PROMPT)
    assert moved.abs().max() > 10 * TOLERANCE
    return folder, reference


@pytest.mark.on_device
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_logprobs_match_transformers(case, backend, request):
    folder, reference = case
    prompt, new = PROMPT, 12
    if is_interpreted(backend):
        request.getfixturevalue("small_device")
        prompt, new = PROMPT[:11], 2
    with open_engine(folder, backend=backend, **EXACT) as engine:
        assert largest_error(reference, scored_reply(engine, prompt, new)) < TOLERANCE


def test_no_chunk_and_no_thread_count_changes_a_bit(case):
    replies = []
    for chunk, threads in [(512, 1), (1, 2), (7, 5)]:
        with open_engine(case[0], chunked_prefill_size=chunk, threads=threads) as engine:
            replies.append(bits(scored_reply(engine, PROMPT)))
    assert replies[0] == replies[1] == replies[2]


def test_the_cache_holds_only_the_latent_and_the_rotated_key(tmp_path):
    with open_engine(save_checkpoint(tmp_path, "DeepseekV3", **MLA)) as engine:
        plan = engine.core.model.plan
    per_token = 2 * (MLA["kv_lora_rank"] + MLA["qk_rope_head_dim"]) * 2
    assert plan.memory.cache / plan.cache_tokens == pytest.approx(per_token, rel=0.04)


def test_yarn_with_an_attn_factor_matches_transformers(tmp_path):
    folder = save_checkpoint(tmp_path, "Qwen3")
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    scaling["attn_factor"] = 0.878
    edit_json(folder / "config.json", ["rope_parameters"], rope_scaling=scaling, rope_theta=1e4)
    with open_engine(folder, **EXACT) as engine:
        assert largest_error(load_reference(folder), scored_reply(engine, PROMPT)) < TOLERANCE


def test_gemma_3_in_the_older_layout_gives_the_same_bits(tmp_path):
    folder, replies = save_checkpoint(tmp_path, "Gemma3", **CASES["gemma3"][1]), []
    older = {"rope_theta": 3000, "rope_local_base_freq": 50, "sliding_window_pattern": 2}
    for _ in range(2):
        with open_engine(folder) as engine:
            replies.append(bits(scored_reply(engine, PROMPT)))
        scaling = {"rope_type": "linear", "factor": 8}
        edit_json(
            folder / "config.json",
            ["rope_parameters", "layer_types"],
            **older,
            rope_scaling=scaling,
        )
    assert replies[0] == replies[1]


def test_the_text_of_a_gemma_3_with_vision_matches_transformers(tmp_path):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA, vision_config=vision)
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_engine(tmp_path, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT)) < TOLERANCE
        options = {
            "target_modules": ["v_proj", "lm_head"],
            "rank_pattern": {"^model.lang.*v_proj": 3},
        }
        adapter = save_adapter(tmp_path / "x", copy.deepcopy(model), **options)
        engine.load_adapter("x", adapter)
        reply = scored_reply(engine, PROMPT, adapter="x")
    assert largest_error(adapted_reference(model, adapter), reply) < 0.01


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_router_logits_are_float32_among_16_bit_activations(tmp_path, backend):
    """A large part that all of a row's logits share changes no softmax, unless they are rounded."""
    fields = V2 | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 300}
    base = save_checkpoint(tmp_path / "base", "DeepseekV2", torch.float16, **fields)
    tensors = load_file(base / "model.safetensors")
    tensors["model.layers.0.mlp.gate.weight"][:, 0] = 4096
    save_file(tensors, base / "model.safetensors")
    adapter = save_adapter(
        tmp_path / "x", base, target_modules=[], target_parameters=["gate.weight"]
    )
    with open_engine(base, backend=backend, dtype="float16") as engine:
        engine.load_adapter("x", adapter)
        plain, adapted = (scored_reply(engine, PROMPT[:5], 1, adapter=a) for a in (None, "x"))
    assert largest_error(load_reference(base), plain) < 0.01
    assert largest_error(adapted_reference(base, adapter), adapted) < 0.01
    assert largest_error(load_reference(base), adapted) > 0.03


def test_a_row_whose_routing_is_not_finite_fails_alone(tmp_path):
    folder = save_checkpoint(tmp_path / "base", "DeepseekV3", **MLA)
    adapter = save_adapter(
        tmp_path / "x", folder, target_modules=["kv_a_proj_with_mqa"], lora_alpha=1e12
    )
    params = SamplingParams(max_tokens=3, seed=1)
    with open_engine(folder) as engine:
        engine.load_adapter("x", adapter)
        before = bits(engine.generate(PROMPT[:9], params))
        with pytest.raises(EngineError, match="not finite"):
            engine.generate(PROMPT[:9], params, adapter="x")
        assert bits(engine.generate(PROMPT[:9], params)) == before


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"architectures": ["OtherSparseForCausalLM"], "index_topk": 2048},
            "OtherSparse.*sparse attention",
        ),
        ({"index_topk": 2048}, "index_topk.*deepseek_v32"),
        (
            {"architectures": ["KimiLinearForCausalLM"], "layer_types": ["linear_attention"]},
            "Kimi.*linear attention",
        ),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"n_group": 3}, "n_group"),
        ({"num_experts_per_tok": 5}, "num_experts_per_tok"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"n_shared_experts": 0}, "shared_experts.*unused"),
        ({"llama_4_scaling": {"beta": 0.1}}, "llama_4_scaling"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, fields, named):
    folder = save_checkpoint(tmp_path, "DeepseekV3", **MLA)
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ModelError, match=named):
        open_engine(folder)


def test_4_bit_experts_match_transformers_over_the_same_rounded_weights(tmp_path):
    """All are chosen, since rounding the inputs can tip a near tie between two."""
    every = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 8, "first_k_dense_replace": 0}
    folder = save_checkpoint(tmp_path, "DeepseekV3", **MLA | every)
    with open_engine(folder, quantization="int4") as engine:
        reference = hold_in(load_reference(folder), held_weights(engine))
        assert errors(reference, scored_reply(engine, PROMPT)).mean() < 0.03
