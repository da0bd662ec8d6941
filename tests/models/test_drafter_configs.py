"""Published drafters' configs are planned for, and what does not fit is refused by name."""

import json
from math import prod

import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, Settings, SettingsError
from playhead.backends.contract import DeviceMemory
from playhead.runtime.plan.host import Host
from playhead.runtime.plan.machine import choose_backend
from playhead.runtime.plan.model import configure_model
from playhead.runtime.plan.plan import make_plan
from tests.support.checkpoints import VOCAB
from tests.support.drafters import DRAFT_VOCAB, specforge_eagle3, zlab_dflash2
from tests.support.engines import open_engine
from tests.support.releases import GLM_5_3_FLASH
from tests.support.speculation import speculating

_QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "sliding_window": None,
    "use_sliding_window": False,
    "torch_dtype": "bfloat16",
}
QWEN3_8B = _QWEN3_8B | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36}
# As SpecForge's repository has them, less the fields that are only for training.
EAGLE3 = _QWEN3_8B | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
    "attention_config": {"type": "gqa", "is_causal": True},
    "residual_config": {"type": "standard"},
    "ffn_config": {"type": "dense"},
    "spec_config": {"algorithm": "eagle3", "target_hidden_size": 4096, "fc_norm": False},
}
DFLASH = _QWEN3_8B | {
    "architectures": ["DFlashDraftModel"],
    "num_hidden_layers": 5,
    "layer_types": ["full_attention"] * 5,
    "num_target_layers": 36,
    "block_size": 16,
    "dflash_config": {"mask_token_id": 151669},
}
GLM_DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    "use_sliding_window": True,
    "sliding_window": 2048,
    "layer_types": ["sliding_attention"] * 5,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "vocab_size": 154880,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_hidden_layers": 5,
    "num_target_layers": 45,
    "rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"},
    "dflash_config": {"block_size": 8, "conv_group_size": 16, "conv_kernel_size": 2}
    | {"mask_token_id": 154856, "selector_rank": 256, "selector_top_k": 16}
    | {"target_layer_ids": [5, 14, 24, 33, 42]},
}
_MLP, _KEYS, _SQUARE = 3 * 4096 * 12288, 2 * 4096 * 1024, 4096 * 4096


def write_config(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def plan_of(folder, memory=80 << 30, **settings):
    chosen = Settings(device="cuda", **settings)
    backend = choose_backend(chosen, Host(1, 1 << 30))
    model = configure_model(folder, chosen).bind(None)
    return make_plan(model, chosen, backend, DeviceMemory(memory, memory))


@pytest.mark.parametrize(
    ("method", "config", "matrices", "layers"),
    [
        ("EAGLE3", EAGLE3, (3 + 2 + 1) * _SQUARE + 2 * _KEYS + _MLP + 32000 * 4096, 1),
        ("DFLASH", DFLASH, 5 * (3 * _SQUARE + _KEYS + _MLP), 5),
    ],
)
def test_a_plan_adds_the_drafters_weights_and_its_layers_of_each_page(
    tmp_path, method, config, matrices, layers
):
    target = write_config(tmp_path / "target", QWEN3_8B)
    alone = plan_of(target)
    plan = plan_of(target, **speculating(method, write_config(tmp_path / "drafter", config)))
    assert plan.memory.weights - alone.memory.weights == pytest.approx(2 * matrices, rel=0.002)
    assert plan.layout.blocks.groups[0].used_bytes == alone.layout.blocks.size // 36 * (36 + layers)


@pytest.mark.slow
def test_glm_flash_with_dflash2_is_planned_for_four_ranks_with_every_step_recorded(tmp_path):
    target = write_config(tmp_path / "target", GLM_5_3_FLASH)
    settings = speculating("DFLASH", write_config(tmp_path / "drafter", GLM_DFLASH2), tp_size=4)
    plan = plan_of(target, 140 << 30, chunked_prefill_size=16384, **settings)
    own = [weight for weight in plan.layout.weights() if weight.name.startswith("drafter.")]
    stored = sum(2 * prod(weight.shard.whole if weight.shard else weight.shape) for weight in own)
    assert stored == pytest.approx(2.3e9, rel=0.03)  # Its published size.
    assert (plan.layout.block.size, plan.layout.capacity.buckets[-1]) == (8, 16384)
    assert 2048 in plan.layout.capacity.windows


def test_a_quantised_targets_plan_does_not_take_its_drafter_for_quantised(tmp_path):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    target = write_config(tmp_path / "target", QWEN3_8B | fp8)
    plan = plan_of(target, **speculating("DFLASH", write_config(tmp_path / "drafter", DFLASH)))
    ups = {w.name.split(".")[0]: w.dtype for w in plan.layout.weights() if "up_proj" in w.name}
    assert ups == {"model": "fp8", "drafter": "bfloat16"}


@pytest.mark.parametrize(
    ("method", "changes", "said"),
    [
        ("EAGLE3", {"vocab_size": 500}, "vocab_size = 500 .* trained for another model"),
        ("EAGLE3", {"target_hidden_size": 64}, "target_hidden_size = 64 .* another model"),
        ("EAGLE3", {"eagle_config": {}}, "eagle_aux_hidden_state_layer_ids is needed for 2"),
        ("EAGLE3", {"eagle_aux_hidden_state_layer_ids": [1, 3]}, "does not fit the model's 2"),
        ("EAGLE3", {"eagle_aux_hidden_state_layer_ids": [1]}, r"drafter\.fc\.weight' is \(72, 144"),
        ("EAGLE3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("EAGLE3", {"num_hidden_layers": 2}, "num_hidden_layers = 2 is not supported"),
        ("EAGLE3", {"kv_lora_rank": 512}, "kv_lora_rank"),
        ("EAGLE3", {"ffn_config": {"type": "moe"}}, "ffn_config.type = 'moe'"),
        ("EAGLE3", {"fc_norm": True}, r"drafter\.fc_norm\.0\.weight' is missing"),
        ("EAGLE3", {"architectures": ["EagleLlamaForCausalLM"]}, "not supported by EAGLE3"),
        ("DFLASH", {"hidden_size": 64}, "hidden_size = 64 .* another model"),
        ("DFLASH", {"num_target_layers": 36}, "num_target_layers = 36 .* another model"),
        ("DFLASH", {"dflash_config": {"block_size": 4}}, "mask_token_id is required"),
        ("DFLASH", {"dflash_config": {"block_size": 4, "mask_token_id": VOCAB}}, "not among"),
        ("DFLASH", {"sliding_window": 3}, "sliding_window = 3 must be at least the block's 5"),
        ("DFLASH", {"sample_from_anchor": True}, "sample_from_anchor = True is not supported"),
        ("DFLASH", {"use_gemma_norm": True}, "use_gemma_norm = True is not supported"),
        ("DFLASH", {"rope_is_neox_style": False}, "rope_is_neox_style = False is not supported"),
        ("DFLASH", {"architectures": ["DFlashDraftModel"]}, "candidate_selector.* would go unused"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(tiny, tmp_path, method, changes, said):
    drafter = specforge_eagle3() if method == "EAGLE3" else zlab_dflash2()
    with pytest.raises(ModelError, match=said):
        open_engine(tiny, **speculating(method, drafter.save(tmp_path, **changes)))


@pytest.mark.parametrize(
    ("offsets", "said"),
    [
        (torch.full((DRAFT_VOCAB,), VOCAB - 9), "'d2t' names ids outside the model's 331"),
        (torch.zeros(DRAFT_VOCAB), "'d2t' must have an integer for each logit"),
        (torch.zeros(9, dtype=torch.int64), "'d2t' must have an integer for each logit"),
    ],
)
def test_a_bad_table_of_ids_is_refused(tiny, tmp_path, offsets, said):
    file = specforge_eagle3().save(tmp_path) / "model.safetensors"
    save_file(load_file(file) | {"d2t": offsets}, file)
    with pytest.raises(ModelError, match=said):
        open_engine(tiny, **speculating("EAGLE3", tmp_path))


@pytest.mark.parametrize("method", ["STANDALONE", "EAGLE3"])
def test_the_wrong_algorithm_is_told_the_right_one(tiny, tmp_path, method):
    with pytest.raises(SettingsError, match="DFLASH"):
        open_engine(tiny, **speculating(method, zlab_dflash2().save(tmp_path)))


def test_ranks_must_divide_the_drafters_heads_too(tiny, tmp_path):
    zlab_dflash2().save(tmp_path)
    with pytest.raises(SettingsError, match=r"--tp-size 6 does not divide .* 4 heads"):
        configure_model(str(tiny), Settings(tp_size=6, **speculating("DFLASH", tmp_path)))


def test_a_copy_of_the_targets_embedding_is_not_held_twice(tiny, tmp_path):
    file, name = specforge_eagle3().save(tmp_path) / "model.safetensors", "embed_tokens.weight"
    table, held = load_file(tiny / "model.safetensors")[f"model.{name}"], []
    for stored in (table, table + 1):
        save_file(load_file(file) | {name: stored}, file)
        spec = configure_model(str(tiny), Settings(**speculating("EAGLE3", tmp_path)))
        weights = spec.bind(spec.open_weights()).drafting.weights()
        held += [weight.name for weight in weights if weight.name.endswith(name)]
    assert held == [f"model.{name}", f"drafter.{name}"]
