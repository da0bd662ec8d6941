"""Mixtral, GLM-4.5, MiniMax-M2, Ministral 3, LFM2, Muse and Gemma 4, against Transformers."""

import json
import re
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, SamplingParams, SettingsError
from playhead.checkpoint.config import Config
from playhead.graph.sharding import shard
from playhead.models import build_model
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match, params
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import VOCAB, edit_json, random_ids, randomise, save_tokenizer
from tests.support.engines import (
    assert_same_bits_crowded_and_cached,
    bits,
    metric,
    open_engine,
)
from tests.support.families import FAMILIES, WINDOW, load_family, random_family, save_family
from tests.support.mtp import Mtp, add_mtp
from tests.support.reference import errors, largest_error, scored_reply
from tests.support.speculation import always_draft, speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32", "max_running_requests": 4}
# Every linear of the text model's layers but the routers, and Gemma 4's for its layers' inputs.
# PEFT cannot adapt DeepSeek-V4's `o_a_proj`, which is a matrix for each group of heads.
TEXT_LINEARS = (
    r"model\.(language_model\.)?"
    r"(layers.*((?<!o_a)_proj|_linear|w\d)|.*per_layer_\w*(gate|projection))"
)
STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, and its model in Transformers."""

    @cache
    def save(family):
        folder = save_family(tmp_path_factory.mktemp("family"), family)
        return folder, load_family(folder, family)

    return save


def save_lora(folder, base, family):
    model = load_family(base, family)
    names = [name for name, _ in model.named_parameters()]
    stacks = [stack for stack in STACKS if any(name.endswith(stack) for name in names)]
    options = {"target_parameters": stacks} if stacks else {}
    if family == "nemotron_h":  # PEFT refuses it: Mamba's fused kernels would skip the update.
        options["exclude_modules"] = ["out_proj"]
    save_adapter(folder, model, strength=0.1, target_modules=TEXT_LINEARS, **options)
    tensors = load_file(file := folder / "adapter_model.safetensors")
    # As Playhead holds them, so that no near tie between experts goes another way.
    save_file({key: tensor.half() for key, tensor in tensors.items()}, file)
    return adapted_reference(load_family(base, family), folder)


def config_of(folder, **changes):
    """The folder's config, with changes to its text model's fields."""
    fields = json.loads((folder / "config.json").read_text())
    fields.get("text_config", fields).update(changes)
    return Config(fields, "config.json")


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    "backend", ["cpu", "torch", pytest.param("triton", marks=pytest.mark.slow)]
)
@every_family
def test_logprobs_match_transformers_past_the_window_in_odd_chunks(saved, family, backend):
    folder, model = saved(family)
    length, chunk, new = (WINDOW + 3, 7, 1) if backend == "triton" else (75, 13, 6)
    with open_engine(folder, backend=backend, chunked_prefill_size=chunk, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, random_ids(length), new)) < 0.002


@pytest.mark.slow
@pytest.mark.usefixtures("small_device")
def test_triton_takes_gemma_4s_heads_of_512_in_a_16_bit_cache(tmp_path):
    # Smaller gains for the keys, since Gemma 4 does not scale its scores down.
    model = random_family("gemma4_unified", global_head_dim=512, num_attention_heads=2)
    model.model.language_model.layers[1].self_attn.k_norm.weight.data /= 16
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_engine(tmp_path, backend="triton", **EXACT | {"kv_cache_dtype": "float16"}) as engine:
        assert largest_error(model, scored_reply(engine, random_ids(20), 2)) < 0.03


@every_family
def test_in_int4_the_bits_survive_a_crowd_the_cache_preemption_drafts_and_an_adapter(
    saved, tmp_path, monkeypatch, family
):
    always_draft(monkeypatch)
    folder, _ = saved(family)
    adapted = save_lora(tmp_path, folder, family)
    with open_engine(folder, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        exact = scored_reply(engine, PROMPT, 3, adapter="x")
    assert largest_error(adapted, exact) < 0.01

    lengths = zip([5, 6, 7, 8, 9, 17], [None, "x"] * 3, strict=True)
    jobs = [(random_ids(length, length), params(36), name) for length, name in lengths]
    with open_engine(folder, quantization="int4", disable_radix_cache=True) as engine:
        engine.load_adapter("x", tmp_path)
        alone = [bits(engine.generate(prompt, own, adapter=name)) for prompt, own, name in jobs]
        rounded = errors(adapted, scored_reply(engine, PROMPT, 3, adapter="x"))
    assert 0.005 < rounded.median() < 0.4

    settings = speculating("NGRAM", speculative_num_steps=3, chunked_prefill_size=11)
    with open_engine(folder, quantization="int4", max_total_tokens=80, **settings) as engine:
        engine.load_adapter("x", tmp_path)
        steps = assert_same_bits_crowded_and_cached(engine, jobs, alone)
    assert max(len({span.adapter for span in step}) for step in steps) == 2
    assert metric(engine, "preemptions_total") > 0
    assert (
        0 < metric(engine, "spec_accepted_tokens_total") < metric(engine, "spec_draft_tokens_total")
    )
    assert metric(engine, "eager_steps_total") == 0


@pytest.mark.slow
@every_family
def test_two_ranks_match_transformers_and_peft(saved, tmp_path, family):
    folder, model = saved(family)
    adapted = save_lora(tmp_path, folder, family)
    with open_engine(folder, tp_size=2, chunked_prefill_size=13, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        assert largest_error(model, scored_reply(engine, PROMPT, 3)) < 0.002
        assert largest_error(adapted, scored_reply(engine, PROMPT, 3, adapter="x")) < 0.01


def test_a_norm_across_key_heads_is_refused_more_ranks_than_it_has_heads(saved):
    graph = build_model(config_of(saved("minimax_m2")[0])).graph
    with pytest.raises(SettingsError, match=r"--tp-size 6 .*k_norm"):
        shard(graph, 0, 6)


def test_a_rank_holds_its_share_of_gpt_oss_and_one_rank_adds_the_last_biases(saved):
    graph = build_model(config_of(saved("gpt_oss")[0])).graph
    for rank in range(2):
        held = {module.name: module for module in shard(graph, rank, 2).modules()}
        up, down = (held[f"model.layers.1.mlp.experts.4.{kind}_proj"] for kind in ("up", "down"))
        assert (up.weight.shape, up.bias.shape, down.weight.shape) == ((19, 72), (19,), (72, 19))
        assert (down.bias is not None) == (rank == 0)
        assert held["model.layers.1.self_attn.sinks"].weight.shape == (3,)


def one_by_one(tensors):
    """Unstacks the experts, as quantisers do."""
    if any(name.endswith("_proj_bias") for name in tensors):  # gpt-oss has the one layout.
        yield from tensors.items()
        return
    for name, tensor in tensors.items():
        block, _, kind = name.rpartition(".")
        for i, own in enumerate(tensor) if name.endswith(tuple(STACKS)) else ():
            parts = kind.split("_")[:-1]
            for part, rows in zip(parts, own.chunk(len(parts)), strict=True):
                yield f"{block}.{i}.{part}_proj.weight", rows.clone()
        if not name.endswith(tuple(STACKS)):
            yield name, tensor


@every_family
def test_the_names_that_transformers_holds_give_the_same_bits(saved, tmp_path, family):
    def reply(folder):
        with open_engine(folder, **EXACT) as engine:
            return bits(scored_reply(engine, PROMPT, 1))

    expected = reply(saved(family)[0])
    assert reply(save_family(tmp_path, family, save_original_format=False)) == expected
    stacked = load_file(file := tmp_path / "model.safetensors")
    if (split := dict(one_by_one(stacked))).keys() != stacked.keys():
        save_file(split, file)
        assert reply(tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "block", "published"),
    [
        ("minimax_m2", [128, 128], "model.layers.0.block_sparse_moe.experts.0.w1.weight"),
        ("mistral3", None, "language_model.model.layers.0.mlp.up_proj.weight"),
    ],
)
def test_fp8_is_read_as_the_releases_store_it(tmp_path, family, block, published):
    tensors = load_file(file := save_family(tmp_path, family) / "model.safetensors")
    assert published in tensors
    packed = dict(tensors)
    for name in filter(re.compile(r"model\.layers.*(_proj|w\d)\.weight").search, tensors):
        scale = tensors[name].abs().max() / 448
        packed[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        packed[f"{name}_scale_inv"] = scale.view(1, 1) if block else scale
        if not block:
            packed[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
        tensors[name] = packed[name].float() * scale
    save_file(tensors, file)
    model = load_family(tmp_path, family)
    save_file(packed, file.with_name("packed.safetensors"))
    own = {"fmt": "float8_e4m3fn"} if block else {"activation_scheme": "static"}
    fp8 = {"quant_method": "fp8", "weight_block_size": block, **own}
    edit_json(
        tmp_path / "config.json", quantization_config=fp8, transformers_weights="packed.safetensors"
    )
    with open_engine(tmp_path, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT, 3)) < 0.005


def test_mistral_small_is_a_plain_mistral_in_the_same_wrapper(tmp_path):
    model = random_family("mistral3", model_type="mistral", rope_parameters={"rope_theta": 1e9})
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_engine(tmp_path, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT, 3)) < 0.002


def test_an_adapter_with_mixtrals_published_names_is_read(saved, tmp_path):
    """PEFT wrote these before Transformers 5 renamed the block and stacked its experts."""
    folder, _ = saved("mixtral")
    model, name = load_family(folder, "mixtral"), "model.layers.1.block_sparse_moe.experts"
    experts, tensors = model.model.layers[1].mlp.experts, {}
    torch.manual_seed(0)
    for i in range(5):
        weights = (*experts.gate_up_proj.data[i].chunk(2), experts.down_proj.data[i])
        for kind, weight in zip(("w1", "w3", "w2"), weights, strict=True):
            down, up = torch.randn(4, weight.shape[1]) / 8, torch.randn(weight.shape[0], 4) / 4
            weight += up @ down
            key = f"base_model.model.{name}.{i}.{kind}"
            tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["w1", "w2", "w3"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with open_engine(folder, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        assert largest_error(model, scored_reply(engine, PROMPT, 3, adapter="x")) < 0.01


@pytest.mark.parametrize(
    ("backend", "vocab"), [("cpu", None), ("cpu", VOCAB + 4), ("torch", VOCAB + 4)]
)
def test_gemma_4_takes_an_adapter_on_both_of_its_embeddings(saved, tmp_path, backend, vocab):
    folder, _ = saved("gemma4")
    model, tables = load_family(folder, "gemma4"), ["embed_tokens", "embed_tokens_per_layer"]
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    whole = {"target_modules": ["o_proj"], "modules_to_save": [*tables, "lm_head"]}
    options = whole if vocab else {"target_modules": tables}
    save_adapter(tmp_path, model, exclude_modules=".*_tower.*", **options)
    adapted = adapted_reference(load_family(folder, "gemma4"), tmp_path, vocab)
    with open_engine(folder, backend=backend, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        reply = scored_reply(engine, [*PROMPT, (vocab or VOCAB) - 1, 5], 3, adapter="x")
    assert largest_error(adapted, reply) < 0.01


def test_gemma_4_as_released_has_global_fields_and_keys_that_no_layer_reads(saved, tmp_path):
    model = saved("gemma4")[1]
    config = config_of(save_family(tmp_path, "gemma4"), global_head_dim=24).fields
    del config["text_config"]["per_layer_config"]
    edit_json(tmp_path / "config.json", **config)
    tensors = load_file(file := tmp_path / "model.safetensors")
    unread = {
        name.replace("layers.1.", "layers.3."): tensor.clone()
        for name, tensor in tensors.items()
        if re.search(r"language_model.layers.1.self_attn.[kv]_", name)
    }
    assert len(unread.keys() - tensors.keys()) == 3
    save_file(tensors | unread, file)
    with open_engine(tmp_path, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, PROMPT, 3)) < 0.002
        # Two of its four layers have pages: two key heads of 12, and two of 24.
        assert engine.core.model.plan.layout.graph.cached_per_token == 2 * 2 * (12 + 24)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    "backend", ["cpu", "torch", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_glm_mtp_drafts_match_plain_pytorch_cold_and_cached(saved, tmp_path, monkeypatch, backend):
    always_draft(monkeypatch)
    model = saved("glm4_moe")[1]
    add_mtp(save_family(tmp_path, "glm4_moe"), model, mtp := randomise(Mtp(model), seed=1))
    prompt, count = (PROMPT[:17], 5) if backend == "triton" else (PROMPT, 6)
    settings = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
    with open_engine(tmp_path, backend=backend, **settings, **EXACT) as engine:
        assert_drafts_match(engine, model, mtp, prompt, count)


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("mixtral", "hidden_act", "gelu"),
        ("mixtral", "partial_rotary_factor", 0.5),
        ("mixtral", "num_experts_per_tok", 6),
        ("glm4_moe", "scoring_func", "softmax"),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "attn_type_list", [1, 0]),
        ("minimax_m2", "shared_intermediate_size", 8),
        ("minimax_m2", "sliding_window", 8),
        ("ministral3", "layer_types", ["full_attention", "sliding_attention"]),
        ("mistral3", "model_type", "mistral4"),
        ("lfm2", "conv_L_cache", 17),
        ("lfm2", "layer_types", ["conv", "sliding_attention", "conv"]),
        ("muse_glimmer", "hidden_activation", "gelu"),
        ("muse_glimmer", "layer_rope_theta", [77, 0]),
        ("muse_spark", "num_shared_experts", 1),
        ("muse_spark", "mlp_layer_types", ["sparse"]),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 300),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 8}}),
        ("gemma4 with experts", "top_k_experts", 6),
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused_by_name(saved, family, field, value):
    with pytest.raises(ModelError, match=field):
        build_model(config_of(saved(family)[0], **{field: value}))


def test_a_soft_cap_leaves_out_the_ids_that_an_adapters_head_lacks(saved, tmp_path):
    folder, _ = saved("muse_glimmer")
    model = load_family(folder, "muse_glimmer")
    width = model.get_input_embeddings().embedding_dim
    table = model.get_input_embeddings().weight
    table.data = torch.cat([table.data, torch.randn(4, width)])
    save_adapter(tmp_path, model, target_modules=TEXT_LINEARS, modules_to_save=["embed_tokens"])
    wanted = SamplingParams(max_tokens=4, temperature=0, logit_bias={VOCAB + 1: 100})
    with open_engine(folder, **EXACT) as engine:
        engine.load_adapter("x", tmp_path)
        reply = engine.generate([5, VOCAB + 1, 7], wanted, adapter="x").choices[0]
    assert max(token.id for token in reply.tokens) < VOCAB
