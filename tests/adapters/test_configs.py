"""An adapter is what its config says, in PEFT's spelling or another tool's."""

import dataclasses
import json
import shutil
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from playhead import ModelError, Settings
from playhead.adapters import config as known
from playhead.adapters.files import open_adapter
from playhead.adapters.peft import read_peft
from playhead.engine.loading import describe_model
from tests.support.adapters import LINEARS, adapted_reference, save_adapter
from tests.support.checkpoints import MLA, edit_json, random_ids, save_checkpoint
from tests.support.engines import open_engine
from tests.support.mtp import save_with_mtp
from tests.support.reference import largest_error, scored_reply

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
TABLES = ["embed_tokens", "lm_head"]
TIED = {"ensure_weight_tying": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    fields = {"attention_bias": True, "tie_word_embeddings": True}
    return save_checkpoint(tmp_path_factory.mktemp("base"), **fields)


@pytest.fixture(scope="module")
def tied_engine(base):
    with open_engine(base) as engine:
        yield engine


def edit(folder, fields=None, rename=lambda key: key):
    """A tensor whose key is renamed to None is dropped."""
    edit_json(folder / CONFIG, **fields or {})
    tensors = {rename(key): tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file({key: tensor for key, tensor in tensors.items() if key}, folder / WEIGHTS)
    return folder


def without(part):
    return lambda key: None if part in key else key


def digest(model, folder):
    return read_peft(
        open_adapter(str(folder)), describe_model(str(model), Settings()).model.graph
    ).digest


# What PEFT saved, the fields that were then changed, what was taken out, and the field to blame.
MISMATCHES = [
    ({}, {"target_modules": ["q_proj", "v_proj"]}, None, "target_modules"),
    ({}, {"target_modules": ["proj"]}, None, "target_modules"),
    ({}, {"target_modules": r".*self_attn\..*_proj"}, None, "target_modules"),
    ({}, {"target_modules": r"(?!.*\.1\.).*_proj"}, None, "target_modules"),
    ({}, {"target_modules": None}, None, "target_modules"),
    ({}, {"target_modules": [], "target_parameters": ["v_proj.weight"]}, None, "target_modules"),
    ({"target_modules": TABLES}, {"target_modules": "all-linear"}, None, "target_modules"),
    ({"target_modules": TABLES}, {"target_modules": TABLES[:1]}, "head.lora", "target_modules"),
    ({}, {"exclude_modules": ["1.mlp.up_proj"]}, None, "exclude_modules"),
    ({}, {"exclude_modules": r".*\.k_proj"}, None, "exclude_modules"),
    ({}, {"layers_to_transform": 0}, None, "layers_to_transform"),
    ({}, {"layers_to_transform": [0, 1], "layers_pattern": "h"}, None, "layers_to_transform"),
    ({}, {"init_lora_weights": False}, "k_proj", "init_lora_weights"),
    ({}, {"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
    ({}, {"modules_to_save": ["mlp"]}, None, "modules_to_save"),
    ({"modules_to_save": ["input_layernorm"]}, {}, "1.input_layernorm", "modules_to_save"),
    ({"modules_to_save": ["self_attn"]}, {}, "v_proj.bias", "modules_to_save"),
    ({"modules_to_save": TABLES[:1]}, TIED, None, "modules_to_save"),
    ({"modules_to_save": TABLES}, TIED, None, "ensure_weight_tying"),
    ({"target_modules": TABLES[:1]}, TIED, None, "ensure_weight_tying"),
    ({"trainable_token_indices": [4, 9]}, {}, "tokens_delta", "trainable_token_indices"),
    ({}, {"trainable_token_indices": {"lm_head": [4]}}, None, "trainable_token_indices"),
]


@pytest.mark.parametrize(("options", "fields", "dropped", "field"), MISMATCHES, ids=str)
def test_a_file_that_disagrees_with_its_config_is_refused(
    base, tied_engine, tmp_path, options, fields, dropped, field
):
    tied_engine.load_adapter("x", save_adapter(tmp_path, base, **options), load_inplace=True)
    edit(tmp_path, fields, without(dropped or "nothing"))
    with pytest.raises(ModelError, match=f"{CONFIG}: {field} "):
        tied_engine.load_adapter("x", tmp_path, load_inplace=True)


@pytest.mark.parametrize(
    ("options", "fields", "dropped"),
    [
        ({}, {}, "1.mlp"),
        ({"use_dora": True}, {"init_lora_weights": "gaussian"}, "o_proj"),
        ({"target_modules": ["q_proj", "v_proj"]}, {"target_modules": None}, None),
        ({}, {"target_modules": "all-linear"}, None),
        ({}, {"target_modules": [*LINEARS, "fc1"], "modules_to_save": ["score"]}, None),
        ({"bias": "all"}, {"bias": "none"}, None),
        ({}, {"bias": "all"}, None),
        ({"modules_to_save": ["lm_head", "norm"]}, {"modules_to_save": None}, None),
        ({}, {"fan_in_fan_out": True, "lora_dropout": 0.5}, None),
    ],
    ids=str,
)
def test_a_harmless_disagreement_gives_pefts_result(
    base, tied_engine, tmp_path, options, fields, dropped
):
    edit(save_adapter(tmp_path, base, **options), fields, without(dropped or "nothing"))
    tied_engine.load_adapter("x", tmp_path, load_inplace=True)
    reply = scored_reply(tied_engine, random_ids(20), 2, "x")
    assert largest_error(adapted_reference(base, tmp_path), reply) < 0.03


def test_an_mtp_layer_needs_no_tensors_since_peft_never_sees_it(tmp_path):
    model, _ = save_with_mtp(tmp_path / "base")
    options = {"target_modules": ["o_proj"], "modules_to_save": ["input_layernorm"]}
    folder = save_adapter(tmp_path / "x", model, init_lora_weights=False, **options)
    with open_engine(tmp_path / "base", speculative_algorithm="NEXTN") as engine:
        assert engine.load_adapter("x", folder).digest == digest(tmp_path / "base", folder)


def test_a_saved_projection_needs_no_tensors_for_experts_that_peft_sees_stacked(tmp_path):
    model = save_checkpoint(tmp_path / "base", "DeepseekV3", **MLA)
    options = {"target_modules": ["o_proj"], "modules_to_save": ["down_proj"]}
    folder = save_adapter(tmp_path / "x", model, **options)
    with open_engine(model) as engine:
        engine.load_adapter("x", folder)
        reply = scored_reply(engine, random_ids(20), 2, "x")
    assert largest_error(adapted_reference(model, folder), reply) < 0.03
    with pytest.raises(ModelError, match=r"needs .*experts\.0"):
        digest(model, edit(folder, {"modules_to_save": ["down_proj", "experts"]}))


def test_two_copies_of_a_tensor_in_a_type_that_is_not_read_are_refused(tiny, xyz, tmp_path):
    folder = shutil.copytree(xyz["x"], tmp_path / "x")
    keys = (f"base_model.model.lm_head.lora_A{name}.weight" for name in ("", ".default"))
    save_file({key: torch.ones(2, dtype=torch.bool) for key in keys}, folder / WEIGHTS)
    with pytest.raises(ModelError, match="lm_head"):
        digest(tiny, folder)


def test_every_field_of_pefts_config_has_been_judged():
    judged = known._APPLIED | known._INERT | known._OTHER_COMPUTATIONS.keys()
    others = {field.name for field in dataclasses.fields(peft.LoraConfig)} - judged
    assert others == {"base_model_name_or_path", "lora_dropout", "peft_version"}


def test_trainers_notes_change_nothing(tiny, xyz, tmp_path):
    notes = {
        "auto_mapping": {"base_model_class": "LlamaForCausalLM", "unsloth_fixed": True},
        "unsloth_fixed": True,
        "unsloth_version": "2025.8.6",
        "unsloth_training_method": "qlora",
        "lora_dtype": "bfloat16",
        "lorap_lr_ratio": 16,
        "lorap_emb_lr": 1e-6,
        "transformers_version": "4.55.0",
        "_from_model_config": True,
    }
    noted = edit(shutil.copytree(xyz["x"], tmp_path / "x"), notes)
    assert digest(tiny, noted) == digest(tiny, xyz["x"])


def replacing(*pairs):
    def rename(key):
        for old, new in pairs:
            key = key.replace(old, new)
        return key

    return rename


@pytest.mark.parametrize(
    ("fields", "rename"),
    [
        ({}, replacing(("lm_head", "model.unembed_tokens"))),
        ({"target_modules": [*LINEARS, "embed_tokens", "unembed_tokens"]}, replacing()),
        ({}, replacing(*((f"lora_embedding_{m}", f"lora_{m}.weight") for m in "AB"))),
        ({}, replacing(("model.layers", "model.language_model.layers"))),
        ({}, replacing(("base_model.model.", "base_model.model.base_model.model."))),
        ({}, replacing(("base_model", "_orig_mod.base_model"))),
        ({}, replacing((".mlp", "._checkpoint_wrapped_module.mlp"))),
    ],
)
def test_other_tools_spellings_give_the_same_adapter(tiny, tmp_path, fields, rename):
    unsaved = {"save_embedding_layers": False}
    save_adapter(tmp_path, tiny, target_modules=[*LINEARS, *TABLES], save=unsaved)
    expected = digest(tiny, tmp_path)
    assert digest(tiny, edit(tmp_path, fields, rename)) == expected


def test_tinkers_head_and_experts_are_those_of_peft_one_by_one(tmp_path):
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = save_checkpoint(tmp_path / "base", "DeepseekV3", **MLA | sizes)
    config = json.loads((model / "config.json").read_text())
    count, hidden = config["n_routed_experts"], config["hidden_size"]
    inner, experts = config["moe_intermediate_size"], "base_model.model.model.layers.0.mlp.experts"
    torch.manual_seed(0)
    tinker, plain = {}, {}
    for part, shape in (("A", (2, hidden)), ("B", (config["vocab_size"], 2))):
        tensor = plain[f"base_model.model.lm_head.lora_{part}.weight"] = torch.randn(shape)
        tinker[f"base_model.model.model.unembed_tokens.lora_{part}.weight"] = tensor
    for short, name, shapes in [
        ("w1", "gate_proj", [(1, 2, hidden), (count, inner, 2)]),
        ("w3", "up_proj", [(count, 2, hidden), (count, inner, 2)]),
        ("w2", "down_proj", [(count, 2, inner), (1, hidden, 2)]),
    ]:
        for part, shape in zip("AB", shapes, strict=True):
            tensor = tinker[f"{experts}.{short}.lora_{part}.weight"] = torch.randn(shape)
            for i, own in enumerate(tensor.expand(count, -1, -1)):
                plain[f"{experts}.{i}.{name}.lora_{part}.weight"] = own.clone()

    def saved(tensors, targets):
        save_file(tensors, tmp_path / WEIGHTS)
        (tmp_path / CONFIG).write_text(json.dumps({"r": 2, "target_modules": targets}))
        return digest(model, tmp_path)

    expected = saved(plain, [*LINEARS, "lm_head"])
    assert saved(tinker, "all-linear") == saved(plain, ["experts", "lm_head"]) == expected


def test_patterns_need_none_of_the_servers_packages(tiny, tmp_path, monkeypatch):
    options = {"target_modules": r".*\.[qv]_proj", "rank_pattern": {r"1\..*v_proj": 3}}
    expected = digest(tiny, save_adapter(tmp_path, tiny, **options))
    monkeypatch.setitem(sys.modules, "pydantic_core", None)
    assert digest(tiny, tmp_path) == expected
