"""MXFP4, NVFP4 and Model Optimizer's exports, against compressed-tensors and Transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, Settings, SettingsError
from playhead.backends.device.sizes import weight_bytes
from playhead.runtime.plan.model import configure_model
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import edit_json, random_ids, save_checkpoint, save_tokenizer
from tests.support.engines import bits, open_engine
from tests.support.families import random_family
from tests.support.fp4 import (
    respell,
    save_as_modelopt,
    save_compressed,
    save_gpt_oss_in_mxfp4,
    stack_experts,
)
from tests.support.quantised import dequantised_reference, held_weights, unpacked_weights
from tests.support.reference import errors, largest_error, scored_reply

PROMPT = random_ids(40)
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
# A dense layer and one of experts. Two ranks cut the experts' 96 inputs within a group of 32.
SIZES = {"hidden_size": 64, "intermediate_size": 160, "head_dim": 16, "mlp_only_layers": [0]}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
MIXED_LAYERS = {
    "model.layers.0.mlp": {"quant_algo": "FP8"},
    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    **{f"model.layers.{i}.self_attn": {"quant_algo": "FP8"} for i in range(2)},
}


def with_awq_scales(folder):
    """Gives two linears scales for their inputs, one of which is merged with others."""
    tensors, unpacked = load_file(folder / "model.safetensors"), unpacked_weights(folder)
    for module in ("model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"):
        scales = 0.5 + torch.rand(unpacked[f"{module}.weight"].shape[1])
        tensors[f"{module}.pre_quant_scale"] = scales
        unpacked[f"{module}.weight"] *= scales
    save_file(tensors, folder / "model.safetensors")
    save_file(unpacked, folder / "unpacked.st")
    return folder


def as_deepseek_v4(source, target):
    """FP8 blocks whose scales are e8m0, and MXFP4 experts that are stored as signed bytes."""
    unpacked, stored = unpacked_weights(source), load_file(source / "model.safetensors")

    def change(name, tensor):
        if name.endswith("weight_packed"):
            yield name.removesuffix("_packed"), tensor.view(torch.int8)
        elif not name.endswith("weight_scale"):
            yield name, tensor
        elif ".experts." in name:
            yield f"{name}_inv", tensor.view(torch.float8_e8m0fnu)
        else:
            scales, weight = tensor.to(torch.float8_e8m0fnu), name.removesuffix("_scale")
            spread = scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
            rows, columns = stored[weight].shape
            unpacked[weight] = stored[weight].float() * spread[:rows, :columns]
            yield f"{name}_inv", scales

    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    respell(source, target, change, quantization_config=config, expert_dtype="fp4")
    save_file(unpacked, target / "unpacked.st")
    return target


MAKERS = {
    "nvfp4": lambda get, to: save_compressed(get("source"), to, "NVFP4A16"),
    "mxfp4": lambda get, to: save_compressed(get("source"), to, "MXFP4A16"),
    "mxfp8": lambda get, to: save_compressed(get("source"), to, "MXFP8A16"),
    "mixed": lambda get, to: save_compressed(get("source"), to, "FP8", "NVFP4A16"),
    "modelopt": lambda get, to: save_as_modelopt(get("nvfp4"), to, quant_algo="NVFP4"),
    "modelopt-stacked": lambda get, to: stack_experts(shutil.copytree(get("modelopt"), to)),
    "modelopt-awq": lambda get, to: with_awq_scales(
        save_as_modelopt(get("nvfp4"), to, quant_algo="NVFP4_AWQ", has_zero_point=False)
    ),
    "modelopt-mixed": lambda get, to: save_as_modelopt(
        get("mixed"), to, quant_algo="MIXED_PRECISION", quantized_layers=MIXED_LAYERS
    ),
    "deepseek-v4": lambda get, to: as_deepseek_v4(
        save_compressed(get("source"), to.with_name("blocks"), "FP8_BLOCK", "MXFP4A16"), to
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("fp4")

    @cache
    def get(name):
        if name == "source":
            return save_checkpoint(root / name, "Qwen3Moe", torch.float32, **SIZES, **EXPERTS)
        return MAKERS[name](get, root / name)

    return get


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    model = random_family("gpt_oss", hidden_size=96, intermediate_size=64)
    save_gpt_oss_in_mxfp4(model, folder)
    save_tokenizer(folder)
    return folder, model


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("name", MAKERS)
def test_each_format_is_held_without_loss_and_matches_transformers(saved, name, backend):
    with open_engine(saved(name), backend=backend, **EXACT) as engine:
        held, reply = held_weights(engine), scored_reply(engine, PROMPT, 3)
    for key, expected in unpacked_weights(saved(name)).items():
        # NVFP4's two scales are multiplied in another order.
        rtol = 0 if name in ("mxfp4", "mxfp8", "deepseek-v4") else 2**-21
        torch.testing.assert_close(held[key], expected, rtol=rtol, atol=0, msg=key)
    assert largest_error(dequantised_reference(saved("source"), saved(name)), reply) < 1e-4


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(("backend", "name"), [("triton", "modelopt-awq")])
def test_merged_linears_keep_their_own_global_scales(saved, backend, name):
    tensors = load_file(saved(name) / "model.safetensors")
    merged = (tensors[f"model.layers.1.self_attn.{x}_proj.weight_scale_2"] for x in "qkv")
    assert len(set(map(float, merged))) == 3
    with open_engine(saved(name), backend=backend, **EXACT) as engine:
        reply = scored_reply(engine, PROMPT[:2], max_tokens=0)
    assert largest_error(dequantised_reference(saved("source"), saved(name)), reply) < 1e-4


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_gpt_oss_matches_transformers_reading_of_its_experts(gpt_oss, backend):
    folder, model = gpt_oss
    with open_engine(folder, backend=backend, quantization="mxfp4", **EXACT) as engine:
        reply = scored_reply(engine, PROMPT[: 2 if backend == "triton" else None], max_tokens=0)
    assert largest_error(model, reply) < 1e-4


@pytest.mark.parametrize("name", ["mxfp4", "modelopt-awq"])
def test_with_rounded_inputs_no_batch_shape_changes_a_bit(saved, name):
    replies = []
    for chunk, threads in [(512, 2), (1, 1), (3, 2), (7, 1)]:
        settings = {"dtype": "auto", "chunked_prefill_size": chunk, "threads": threads}
        with open_engine(saved(name), **settings) as engine:
            replies.append(scored_reply(engine, PROMPT, 3))
    assert all(bits(reply) == bits(replies[0]) for reply in replies)
    found = errors(dequantised_reference(saved("source"), saved(name)), replies[0])
    assert 1e-3 < found.median() < 0.03


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("modelopt-awq", 1),
        *(pytest.param(n, 2, marks=pytest.mark.slow) for n in ("mxfp4", "nvfp4")),
    ],
)
def test_an_adapter_and_ranks_match_peft_on_the_dequantised_weights(saved, tmp_path, name, ranks):
    def model():
        return dequantised_reference(saved("source"), saved(name))

    save_adapter(tmp_path, model(), target_modules=["q_proj", "k_proj", "o_proj"], use_dora=True)
    with open_engine(saved(name), tp_size=ranks, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        reply = scored_reply(engine, PROMPT, 3, adapter="x")
    assert largest_error(adapted_reference(model(), tmp_path), reply) < 0.005


@pytest.mark.parametrize("name", [*MAKERS, "gpt_oss"])
def test_a_config_alone_tells_how_weights_are_held(saved, gpt_oss, name):
    folder = gpt_oss[0] if name == "gpt_oss" else saved(name)
    configured = configure_model(str(folder), Settings())
    expected, bound = (configured.bind(w).graph for w in (None, configured.open_weights()))
    held = [[(w.dtype, weight_bytes(w)) for w in each.weights()] for each in (expected, bound)]
    assert held[0] == held[1]


def test_wildcards_leave_modules_out_of_the_plan(saved, tmp_path):
    folder = shutil.copytree(saved("source"), tmp_path / "model")
    ignored = ["lm_head", "model.layers.0*", "*.self_attn.[kv]_*", "model.layers.1.mlp.experts"]
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4", "ignore": ignored}
    edit_json(folder / "config.json", quantization_config=config)
    weights = configure_model(str(folder), Settings()).bind(None).graph.weights()
    assert {each.name for each in weights if each.dtype == "fp4"} == {
        f"model.layers.1.self_attn.{kind}_proj.weight" for kind in "qo"
    }


def test_the_flag_may_name_the_quantiser_or_its_numbers(saved):
    for name, flags in {
        "modelopt-mixed": ["modelopt", "modelopt_fp4", "modelopt_mixed", "nvfp4", "fp8"],
        "nvfp4": ["compressed-tensors", "nvfp4"],
        "deepseek-v4": ["fp8", "mxfp4"],
    }.items():
        for flag in flags:
            assert configure_model(str(saved(name)), Settings(quantization=flag)).format
    with pytest.raises(SettingsError, match="in modelopt form"):
        configure_model(str(saved("modelopt")), Settings(quantization="mxfp4"))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quant_algo": "NVFP4_SVD"}, "quant_algo = 'NVFP4_SVD'"),
        ({"quant_algo": "NVFP4", "group_size": 64}, "group_size = 64"),
        ({"quant_algo": "NVFP4_AWQ", "has_zero_point": True}, "has_zero_point = True"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers must list"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}},
            },
            "quantized_layers.a.quant_algo = 'W4A8_AWQ'",
        ),
    ],
)
def test_an_algorithm_that_is_not_applied_is_refused_by_name(folder, fields, named):
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    with pytest.raises(ModelError, match=f"hf_quant_config.json: quantization.{named}"):
        open_engine(folder)


def all_ones(tensor):
    return (tensor.view(torch.uint8) | 0xFF).view(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "part", "change", "problem"),
    [
        ("nvfp4", "weight_global_scale", None, "is missing"),
        ("nvfp4", "weight_global_scale", torch.zeros_like, "not zero"),
        ("nvfp4", "weight_scale", all_ones, "holds NaN"),
        ("mxfp4", "weight_scale", all_ones, "holds NaN"),
        ("mxfp4", "weight_scale", lambda t: t[:, 1:], "for each 16 or 32 inputs"),
        ("mxfp4", "weight_packed", lambda t: t[:, 1:], "config.json implies"),
        ("modelopt", "weight_scale_2", lambda t: t / 0, "not finite"),
        ("modelopt-awq", "pre_quant_scale", lambda t: t[1:], "config.json implies"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(saved, tmp_path, name, part, change, problem):
    key = f"model.layers.0.mlp.down_proj.{part}"

    def damage(name, tensor):
        if name != key or change:
            yield name, change(tensor).contiguous() if name == key else tensor

    with pytest.raises(ModelError, match=f"{key}.*{problem}"):
        open_engine(respell(saved(name), tmp_path / "model", damage))
