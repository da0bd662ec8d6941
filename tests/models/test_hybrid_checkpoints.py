"""Qwen3.5 and Qwen3-Next as they are published: their configs, layouts, formats and adapters."""

import copy
import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from playhead import Chat, ModelError, RequestError, Settings
from playhead.cli.main import main
from playhead.runtime.plan.model import configure_model
from tests.checkpoint.test_layouts import SMALL, reply, rewrite, saved
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import (
    HYBRIDS,
    SIZES,
    edit_json,
    random_ids,
    randomise,
    save_checkpoint,
)
from tests.support.engines import bits, open_engine
from tests.support.mtp import save_with_mtp
from tests.support.quantised import (
    AWQ,
    GPTQ,
    dequantised_reference,
    held_weights,
    pack_with_auto_round,
    pack_with_compressed_tensors,
    unpacked_weights,
)
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.rounding import rounding_reference, watching_inputs
from tests.support.speculation import speculating

PROMPT = random_ids(40)
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
VISION |= {"out_hidden_size": 72, "num_position_embeddings": 4, "patch_size": 2}


def with_vision(family, **fields):
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    text = copy.deepcopy(SIZES | HYBRIDS[family])
    config = kind.config_class(text_config=text, vision_config=VISION, **fields)
    return randomise(kind._from_config(config, experts_implementation="eager"))


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, name): t for name, t in tensors.items()}


@pytest.mark.parametrize(("family", "tied"), [("Qwen3_5", True), ("Qwen3_5Moe", False)])
def test_the_text_of_a_model_with_vision_loads_under_each_prefix(tiny, tmp_path, family, tied):
    model = with_vision(family, tie_word_embeddings=tied)
    published = saved(model, tmp_path / "published", tiny, save_original_format=False)
    names = load_file(published / "model.safetensors").keys()
    assert {"model.language_model.norm.weight", "model.visual.pos_embed.weight"} <= names
    expected = reply(published)
    assert largest_error(model, expected) < 0.002

    folders = [saved(model, tmp_path / "saved", tiny)]
    if not tied:  # The class for text alone keeps the prefix that it loaded, and loses the tower.
        folders.append(saved(load_reference(published), tmp_path / "text alone", tiny))
    for prefix in ("model.", "language_model.model.", "model.language_model.language_model."):
        folders.append(shutil.copytree(published, tmp_path / prefix))
        rewrite(folders[-1], renamed(r"^model\.language_model\.", prefix))
    for folder in folders:
        assert bits(reply(folder)) == bits(expected), folder.name


def test_an_image_is_refused_and_says_why(tiny, tmp_path):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with (
        open_engine(saved(with_vision("Qwen3_5"), tmp_path, tiny), **SMALL) as engine,
        pytest.raises(RequestError, match=r"preprocessor_config\.json is missing"),
    ):
        engine.generate(Chat([{"role": "user", "content": [image]}]))


def test_stacked_experts_may_be_beside_an_mtp_layer_that_has_them_one_by_one(tiny, tmp_path):
    apart = tmp_path / "apart"
    model, _ = save_with_mtp(apart, "Qwen3_5Moe")
    mtp = {n: t for n, t in load_file(apart / "model.safetensors").items() if n.startswith("mtp.")}
    mixed = saved(model.bfloat16(), tmp_path / "mixed", tiny, save_original_format=False)
    rewrite(mixed, lambda tensors: tensors | mtp)
    both = {"model.layers.0.mlp.experts.down_proj", "mtp.layers.0.mlp.experts.0.down_proj.weight"}
    assert both <= load_file(mixed / "model.safetensors").keys()
    assert bits(reply(mixed)) == bits(reply(mixed, **speculating("NEXTN"))) == bits(reply(apart))


def test_a_sigmoid_output_gate_is_applied_although_transformers_skips_the_field(tmp_path):
    folder = save_checkpoint(tmp_path, "Qwen3_5", **HYBRIDS["Qwen3_5"], output_gate_type="sigmoid")
    reference, found = load_reference(folder), reply(folder)
    assert largest_error(reference, found) > 0.1
    for layer in reference.model.layers[::2]:
        layer.linear_attn.norm.activation = "sigmoid"
    assert largest_error(reference, found) < 0.002


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("moe"), "Qwen3_5Moe", **HYBRIDS["Qwen3_5Moe"])


@pytest.mark.parametrize(
    "fields",
    [
        {"attn_output_gate": False},
        {"output_gate_type": "tanh"},
        {"hidden_act": "gelu"},
        {"use_sliding_window": True},
        {"layer_types": ["linear_attention", "sliding_attention", "linear_attention"]},
        {"linear_num_key_heads": 4},
        {"norm_topk_prob": False},
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2},
        {"mtp_use_dedicated_embeddings": True},
        {"rope_parameters": {"partial_rotary_factor": 0.3}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_applied_is_refused_by_name(moe, tmp_path, fields):
    edit_json(shutil.copy(moe / "config.json", tmp_path / "config.json"), **fields)
    with pytest.raises(ModelError, match=next(iter(fields))):
        configure_model(str(tmp_path), Settings(**speculating("NEXTN")))


def test_mtp_from_a_checkpoint_that_was_saved_without_it_is_refused_by_the_tensor(moe):
    with pytest.raises(ModelError, match=r"'mtp\..* is missing"):
        open_engine(moe, **speculating("NEXTN"))


def test_an_adapter_of_the_model_with_vision_serves_under_either_prefix(tiny, tmp_path):
    model = with_vision("Qwen3_5Moe")
    base = saved(model, tmp_path / "base", tiny)
    options = {
        "target_modules": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj", "linear_fc1"],
        "target_parameters": [
            "experts.gate_up_proj",
            "model.language_model.layers.0.mlp.experts.down_proj",
        ],
        "rank_pattern": {"^model.language_model.layers.0.mlp.experts.gate_up_proj": 3},
    }
    adapter = save_adapter(tmp_path / "x", copy.deepcopy(model), **options)
    assert any("visual" in key for key in load_file(adapter / "adapter_model.safetensors"))
    options = {"target_modules": ["in_proj_z", "in_proj_b"], "target_parameters": ["down_proj"]}
    of_text = save_adapter(tmp_path / "y", base, **options)
    with open_engine(base, **SMALL) as engine:
        for name, folder, reference in (("x", adapter, model), ("y", of_text, base)):
            engine.load_adapter(name, folder)
            found = scored_reply(engine, PROMPT, adapter=name)
            assert largest_error(adapted_reference(reference, folder), found) < 0.01, name


def test_an_adapter_that_changes_the_convolution_is_refused(moe, tmp_path):
    adapter = save_adapter(tmp_path, moe, target_modules=["q_proj"], modules_to_save=["conv1d"])
    with open_engine(moe, **SMALL) as engine, pytest.raises(ModelError, match="layer's conv1d"):
        engine.load_adapter("x", adapter)


# Sizes that the packers accept. All experts are chosen, since rounding can tip a near tie.
PACKABLE = {"hidden_size": 96, "head_dim": 16, "num_experts": 2, "moe_intermediate_size": 32}
PACKABLE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "num_attention_heads": 8}
PACKABLE |= {"shared_expert_intermediate_size": 64, "linear_num_value_heads": 4}
# As Qwen's own GPTQ releases have it.
DYNAMIC = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*mtp.*": {}}


def save_packable(folder, family="Qwen3_5Moe"):
    return save_checkpoint(folder, family, torch.float16, **HYBRIDS[family] | PACKABLE)


@pytest.fixture(
    scope="module",
    params=[
        "fp8",
        "compressed",
        *(pytest.param(f, marks=pytest.mark.slow) for f in ("gptq", "awq")),
    ],
)
def quantised(request, tmp_path_factory):
    """The format's name, a checkpoint in floats, and that checkpoint in the format."""
    form, root = request.param, tmp_path_factory.mktemp("quantised")
    source = save_packable(root / "source", "Qwen3Next" if form == "awq" else "Qwen3_5Moe")
    packed = root / form
    if form == "fp8":
        blocks = {"strategy": "block", "block_structure": [32, 32], "type": "float", "num_bits": 8}
        pack_with_compressed_tensors(source, packed, "float-quantized", **blocks)
        rewrite(packed, renamed("weight_scale$", "weight_scale_inv"))
        config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
        edit_json(packed / "config.json", quantization_config=config)
    elif form == "compressed":
        groups = {"strategy": "group", "group_size": 32, "num_bits": 4}
        pack_with_compressed_tensors(source, packed, "pack-quantized", **groups)
    else:
        config = AWQ if form == "awq" else GPTQ | {"sym": True, "dynamic": DYNAMIC}
        pack_with_auto_round([(source, packed, config)])
    return form, source, packed


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_quantised_projections_beside_float_ones_match_their_values(quantised, backend):
    form, source, packed = quantised
    settings = SMALL | {"dtype": "auto"} if backend == "cpu" and form != "fp8" else SMALL
    with open_engine(packed, backend=backend, **settings) as engine:
        if backend == "cpu" and form != "fp8":
            held, unpacked = held_weights(engine), unpacked_weights(packed)
            assert all(torch.allclose(held[name], unpacked[name]) for name in unpacked)
            assert error_beside_rounding(source, engine) < 0.005
        else:
            found = scored_reply(engine, PROMPT[:4] if backend == "triton" else PROMPT, 2)
            assert largest_error(dequantised_reference(source, packed), found) < 0.005


def error_beside_rounding(source, engine):
    """The integer kernels round their inputs, so the reference does the same."""
    with watching_inputs(engine) as inputs:
        found = scored_reply(engine, PROMPT, 0)
    return largest_error(rounding_reference(source, engine, inputs), found)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_weights_rounded_at_load_leave_the_gates_in_floats(tmp_path, kind):
    folder = save_packable(tmp_path)
    with open_engine(folder, quantization=kind, **SMALL) as engine:
        held = held_weights(engine)
        assert error_beside_rounding(folder, engine) < 0.005
    stored = load_file(folder / "model.safetensors")
    exact = {name.split(".")[-2] for name in held if torch.equal(held[name], stored[name].float())}
    assert exact == {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate"}


def published(family, layers, width, heads, key_heads, value_heads, tied=False, **sizes):
    """A config with the fields that Qwen3.5's releases have."""
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
    model_type = family.lower().replace("moe", "_moe")
    text = {
        "model_type": f"{model_type}_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": 256,
        "attn_output_gate": True,
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": rope | {"rope_theta": 10000000, "partial_rotary_factor": 0.25},
    }
    return {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": text | sizes,
        "tie_word_embeddings": tied,
        "vision_config": {"model_type": model_type},
    }


EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
EXPERTS |= {"num_experts_per_tok": 8}
A3B = published("Qwen3_5Moe", 40, 2048, 16, 2, 32, num_experts=256, **EXPERTS)
NEXT = EXPERTS | {
    "architectures": ["Qwen3NextForCausalLM"],
    "model_type": "qwen3_next",
    "torch_dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 5120,
    "num_hidden_layers": 48,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "max_position_embeddings": 262144,
    "partial_rotary_factor": 0.25,
    "rope_scaling": None,
    "rope_theta": 10000000,
    "use_sliding_window": False,
}
# Each one's config, and the parameters that llama.cpp counts in its text model, without MTP.
PUBLISHED = {
    "Qwen3.5-0.8B": (
        published("Qwen3_5", 24, 1024, 8, 2, 16, True, intermediate_size=3584),
        752.39e6,
    ),
    "Qwen3.5-27B": (published("Qwen3_5", 64, 5120, 24, 4, 48, intermediate_size=17408), 26.90e9),
    "Qwen3.5-35B-A3B": (A3B, 34.66e9),
    "Qwen3-Next-80B-A3B": (NEXT, 79.67e9),
}


def planned_weights(folder, config, capsys):
    (folder / "config.json").write_text(json.dumps(config))
    main(["plan", str(folder), "--device", "cuda", "--device-memory", "288GiB", "--json"])
    return json.loads(capsys.readouterr().out)["memory"]["weights"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("A3B" in name)) for name in PUBLISHED]
)
def test_the_plan_has_the_published_size(tmp_path, capsys, name):
    config, parameters = PUBLISHED[name]
    assert planned_weights(tmp_path, config, capsys) == pytest.approx(2 * parameters, rel=0.003)


def test_the_plan_leaves_in_floats_what_a_gptq_release_does(tmp_path, capsys):
    rules = DYNAMIC | {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "dynamic": rules}
    config = published("Qwen3_5Moe", 4, 2048, 16, 2, 32, num_experts=32, **EXPERTS)
    plain = planned_weights(tmp_path, config, capsys)
    packed = planned_weights(tmp_path, config | {"quantization_config": gptq}, capsys)
    routed = 4 * 32 * 3 * 512 * 2048  # A device keeps four bytes for each group's scale and zero.
    assert plain - packed == pytest.approx(routed * (2 - 1 / 2 - 4 / 128), rel=0.02)
