"""What GLM-5.3-Flash and DeepSeek-V4 have beyond the other families: releases, variants and MTP."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, SettingsError
from playhead.checkpoint.config import Config
from playhead.graph.sharding import shard
from playhead.models import build_model
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match, params
from tests.models.test_newer_families import EXACT, save_lora
from tests.support.checkpoints import SIZES, edit_json, random_ids, save_tokenizer
from tests.support.drafters import zlab_dflash2
from tests.support.engines import (
    assert_same_bits_crowded_and_cached,
    bits,
    metric,
    open_engine,
)
from tests.support.families import load_family, random_family, save_family
from tests.support.reference import largest_error, scored_reply
from tests.support.releases import DEEPSEEK_V4_FLASH, GLM_5_3_FLASH, GLM_TEXT
from tests.support.speculation import always_draft, speculating
from tests.support.streams import GlmMtp, V4Mtp, edit_text_config

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
SHARING = "glm with a shared selection"
SMALL_V4 = {
    "num_hidden_layers": 3,
    "compress_ratios": [0, 128, 4, 0],
    "num_hash_layers": 1,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "vocab_size": SIZES["vocab_size"],
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 9,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
}


def error_of(folder, model, prompt=PROMPT, **settings):
    with open_engine(folder, chunked_prefill_size=13, **EXACT | settings) as engine:
        return largest_error(model, scored_reply(engine, prompt, 3))


def in_fp8(weight, size, power_of_two=False):
    """Returns the codes, a scale for each block, and what they stand for."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % size, 0, -len(weight) % size))
    scales = padded.unflatten(1, (-1, size)).unflatten(0, (-1, size)).abs().amax((1, 3)) / 448
    scales = scales.log2().ceil().exp2() if power_of_two else scales
    spread = torch.kron(scales, torch.ones(size, size))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def in_fp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - FP4).abs().argmin(-1)
    low, high = codes.flatten(1).byte().unflatten(1, (-1, 2)).unbind(2)
    return (low | high << 4).view(torch.int8), scales[..., 0], (FP4[codes] * scales).flatten(1)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
def test_glm_is_read_as_its_release_stores_it(tmp_path, backend):
    tensors = load_file(file := save_family(tmp_path, "glm5_next") / "model.safetensors")
    layer = "model.language_model.layers"
    published = ["0.hc_attn_fn", "2.self_attn.q_conv1d.weight", "2.self_attn.A_log"]
    assert {f"{layer}.{name}" for name in published} < tensors.keys()
    packed, is_fp8 = dict(tensors), rf"{layer}\.(.*mlp.*|[01]\.self_attn\.(q_|kv_a|o_).*)_proj"
    for name in filter(re.compile(rf"{is_fp8}\w*\.weight").fullmatch, list(tensors)):
        packed[name], packed[f"{name}_scale_inv"], tensors[name] = in_fp8(tensors[name], 32)
    save_file(tensors, file)
    model = load_family(tmp_path, "glm5_next")
    save_file(packed, file)

    linear = {"num_heads": 4, "head_dim": 12, "gate_lower_bound": -5.0, "kda_layers": [2]}
    kinds = ["deepseek_sparse_attention"] * 2 + ["linear_attention"]
    own = ("linear_num_heads", "linear_head_dim", "linear_lower_bound")
    edit_text_config(tmp_path, own, linear_attn_config=linear, layer_types=kinds, mhc=True)
    fp8 = GLM_5_3_FLASH["quantization_config"] | {"weight_block_size": [32, 32]}
    edit_json(tmp_path / "config.json", quantization_config=fp8)
    assert error_of(tmp_path, model, backend=backend) < 0.002


@pytest.mark.parametrize(
    "fields",
    [
        {"linear_lower_bound": None, "hc_mult": 1, "index_kpool": 1},
        {"index_kpool_always_select_tail": False, "index_kpool": 1, "hc_sinkhorn_iters": 1},
        {"linear_lower_bound": -2.0, "linear_conv_kernel_dim": 2, "index_kpool": 16}
        | {"index_topk": 16, "hc_mult": 4, "hc_sinkhorn_iters": 20},
    ],
    ids=["softplus decay", "no open group", "groups of 16"],
)
def test_glms_variants_match_transformers(tmp_path, fields):
    model = random_family("glm5_next", **fields)
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    # With no positions and no pooling, a repeated token's keys would tie.
    assert error_of(tmp_path, model, [*range(10, 80)]) < 0.002


@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
def test_deepseek_v4_is_read_as_its_release_stores_it(tmp_path, backend):
    """With its own config's fields, no prefix, FP4 experts, and scales that are powers of two."""
    fields = DEEPSEEK_V4_FLASH | SMALL_V4
    plain = {name: value for name, value in fields.items() if name != "quantization_config"}
    random_family("deepseek_v4", replace=plain).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    tensors, packed = load_file(file := tmp_path / "model.safetensors"), {}
    for saved, tensor in tensors.items():
        name = saved.removeprefix("model.").replace("embed_tokens", "embed")
        name = name.replace("hc_head.hc", "hc_head").replace("attn.norm", "attn.kv_norm")
        packed[name] = tensor
        if re.search(r"\.(w[123]|w[qo]_[ab]|attn\.wkv)\.weight", name):
            is_routed = ".experts." in name
            packed[name], scales, tensors[saved] = (
                in_fp4(tensor) if is_routed else in_fp8(tensor, 128, power_of_two=True)
            )
            packed[name.replace("weight", "scale")] = scales.to(torch.float8_e8m0fnu)
    published = {"embed.weight", "head.weight", "hc_head_fn", "layers.0.ffn.gate.tid2eid"}
    published |= {"layers.2.attn.indexer.compressor.norm.weight", "layers.1.attn.compressor.ape"}
    assert published | {"layers.2.attn.indexer.wq_b.scale"} < packed.keys()
    save_file(tensors, file)
    model = load_family(tmp_path, "deepseek_v4")
    save_file(packed, file)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert error_of(tmp_path, model, random_ids(270), backend=backend) < 0.005


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("glm", "cpu"),
        (SHARING, "cpu"),
        ("deepseek_v4", "cpu"),
        pytest.param(SHARING, "torch", marks=pytest.mark.slow),
        pytest.param(SHARING, "triton", marks=pytest.mark.slow),
        pytest.param("deepseek_v4", "torch", marks=pytest.mark.slow),
    ],
)
def test_mtp_drafts_match_plain_pytorch_cold_and_cached(tmp_path, monkeypatch, kind, backend):
    always_draft(monkeypatch)
    family, shares = "deepseek_v4" if kind == "deepseek_v4" else "glm5_next", kind == SHARING
    model = load_family(save_family(tmp_path, family), family)
    mtp = V4Mtp(model) if family == "deepseek_v4" else GlmMtp(model, shares)
    mtp.add_to(tmp_path)
    if family == "glm5_next":
        edit_text_config(tmp_path, num_nextn_predict_layers=1, index_share_for_mtp_iteration=shares)
    prompt, count = (PROMPT[:17], 5) if backend == "triton" else (PROMPT, 9)
    settings = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
    with open_engine(tmp_path, backend=backend, **settings, **EXACT) as engine:
        assert_drafts_match(engine, mtp.target, mtp, prompt, count)


@pytest.mark.parametrize("method", ["NEXTN", "DFLASH"])
def test_glms_own_drafters_compose_with_int4_an_adapter_a_crowd_the_cache_and_preemption(
    tmp_path, monkeypatch, method
):
    always_draft(monkeypatch)
    folder = save_family(tmp_path / "model", "glm5_next")
    save_lora(tmp_path / "x", folder, "glm5_next")
    GlmMtp(load_family(folder, "glm5_next"), shares=True).add_to(folder)
    edit_text_config(folder, num_nextn_predict_layers=1, index_share_for_mtp_iteration=True)
    lengths = zip([5, 6, 7, 19], [None, "x"] * 2, strict=True)
    hot = replace(params(36), temperature=4)  # The noise then makes a random drafter often right.
    jobs = [(random_ids(length, length), hot, name) for length, name in lengths]
    with open_engine(folder, quantization="int4", disable_radix_cache=True) as engine:
        engine.load_adapter("x", tmp_path / "x")
        alone = [bits(engine.generate(prompt, own, adapter=name)) for prompt, own, name in jobs]

    settings = speculating(method, zlab_dflash2([0, 1]).save(tmp_path / "drafter"))
    settings |= {"quantization": "int4", "max_total_tokens": 96, "chunked_prefill_size": 11}
    with open_engine(folder, **settings) as engine:
        engine.load_adapter("x", tmp_path / "x")
        assert_same_bits_crowded_and_cached(engine, jobs, alone)
    assert metric(engine, "preemptions_total") > 0
    assert metric(engine, "spec_accepted_tokens_total") > 0
    assert metric(engine, "eager_steps_total") == 0


@pytest.mark.parametrize(("row", "problem"), [([1, 1], "different"), ([0, 5], "from 0 to 4")])
def test_a_table_of_experts_is_checked_before_it_is_used(tmp_path, row, problem):
    tensors = load_file(file := save_family(tmp_path, "deepseek_v4") / "model.safetensors")
    [table] = (tensor for name, tensor in tensors.items() if name.endswith("tid2eid"))
    table[7] = torch.tensor(row)
    save_file(tensors, file)
    with pytest.raises(ModelError, match=rf"tid2eid' has .* in row 7; .*{problem}"):
        open_engine(tmp_path)


def test_deepseek_v4_is_refused_ranks_that_would_cut_a_group_of_heads():
    graph = build_model(Config(DEEPSEEK_V4_FLASH | SMALL_V4, "config.json")).graph
    with pytest.raises(SettingsError, match=r"--tp-size 4 .*o_a_proj"):
        shard(graph, 1, 4)


@pytest.mark.parametrize(
    ("released", "field", "value"),
    [
        (GLM_TEXT, "mhc", False),
        (GLM_TEXT, "hc_mult", 9),
        (GLM_TEXT, "qk_rope_head_dim", 64),
        (GLM_TEXT, "index_kpool_compress", False),
        (GLM_TEXT, "swiglu_limit", None),
        (GLM_TEXT, "layer_types", ["sliding_attention"] * 45),
        (GLM_TEXT, "indexer_types", ["full"] * 3 + ["shared"] * 42),
        (GLM_TEXT, "linear_attn_config", {"kda_layers": [0]}),
        (GLM_TEXT, "linear_attn_config", {"gate_lower_bound": 5}),
        (DEEPSEEK_V4_FLASH, "scoring_func", "softmax"),
        (DEEPSEEK_V4_FLASH, "compress_ratios", [8] * 43),
        (DEEPSEEK_V4_FLASH, "o_groups", 7),
        (DEEPSEEK_V4_FLASH, "q_head_norm", False),
        (DEEPSEEK_V4_FLASH, "hc_pre_from_prev_sublayer", True),
        (DEEPSEEK_V4_FLASH, "n_shared_experts", 2),
        (DEEPSEEK_V4_FLASH, "index_head_dim", 32),
        (DEEPSEEK_V4_FLASH, "mlp_layer_types", ["dense"] * 43),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_applied_is_refused_by_name(released, field, value):
    with pytest.raises(ModelError, match=field):
        build_model(Config(released | {field: value}, "config.json"))
