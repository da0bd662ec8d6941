"""Each family in each layout that Transformers saves, against Transformers."""

import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from playhead import Audio, Chat, ModelError
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import (
    HYBRIDS,
    MLA,
    SIZES,
    edit_json,
    random_ids,
    random_model,
    randomise,
)
from tests.support.engines import bits, open_engine
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.speech import MARK_ID, load_plain, save_speech, tone

PROMPT = random_ids(20)
SMALL = {"kv_cache_dtype": "float32", "max_total_tokens": 256, "max_running_requests": 2}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    **{name: {} for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "Gemma3")},
    "Ministral": {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    "Phi3": {"pad_token_id": None},
    "SmolLM3": {"pad_token_id": None},
    "Qwen3Moe": MOE,
    "DeepseekV2": MLA,
    "DeepseekV3": MLA,
    "Glm4MoeLite": MLA,
    **HYBRIDS,
}
LAYOUTS = {
    "as published": {},
    "as in memory": {"save_original_format": False},
    "in shards": {"save_original_format": False, "max_shard_size": "60KB"},
    "a variant": {"variant": "fp32"},
    "a variant in shards": {"variant": "fp32", "max_shard_size": "60KB"},
}


def saved(model, folder, tokenizer, **options):
    model.save_pretrained(folder, **options)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tokenizer / file, folder)
    return folder


def reply(folder, prompt=PROMPT, **settings):
    with open_engine(folder, **SMALL | settings) as engine:
        return scored_reply(engine, prompt, max_tokens=2, logit_bias={MARK_ID: -100})


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    save_file(tensors, path, {"format": "pt"})


def with_text_under(prefix, head):
    def rename(name):
        name = re.sub(r"^(model\.)*language_model\.(model\.)*(?!lm_head)", prefix, name)
        return re.sub(r"^(language_model\.)?lm_head", head, name)

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layout_of_a_family_matches_transformers(tiny, tmp_path, family):
    model = random_model(family, **FAMILIES[family], tie_word_embeddings=True)
    folders = [saved(model, tmp_path / name, tiny, **options) for name, options in LAYOUTS.items()]
    folders.append(saved(model.model, tmp_path / "without its head", tiny))
    first, *others = map(reply, folders)
    assert largest_error(model, first) < 0.002
    assert all(bits(other) == bits(first) for other in others)


@pytest.mark.parametrize("tied", [True, False])
def test_gemma_3_with_vision_loads_under_each_of_its_prefixes(tiny, tmp_path, tied):
    vision = {"hidden_size": 8, "intermediate_size": 8}
    vision |= {"num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 64}
    config = transformers.Gemma3Config(
        text_config=SIZES, vision_config=vision, tie_word_embeddings=tied
    )
    model = randomise(transformers.Gemma3ForConditionalGeneration(config))
    folders = [saved(model, tmp_path / name, tiny, **options) for name, options in LAYOUTS.items()]
    if tied:
        folders.append(saved(model.model, tmp_path / "without its head", tiny))
    for prefix in ("model.language_model.model.", "language_model.model.model."):
        folders.append(saved(model, tmp_path / prefix, tiny))
        rewrite(folders[-1], with_text_under(prefix, "language_model.lm_head"))
    for folder in folders:
        assert largest_error(model, reply(folder)) < 0.002, folder.name


def test_granite_speech_hears_the_same_under_each_of_its_prefixes(tmp_path):
    published = save_speech(tmp_path) / "model"
    chat = Chat([{"role": "user", "content": [{"type": "audio", "audio": Audio(tone(0), 16000)}]}])
    expected = bits(reply(published, chat))
    folder = shutil.copytree(published, tmp_path / "resaved")
    load_plain(tmp_path).bfloat16().save_pretrained(folder, save_original_format=False)
    assert "model.encoder.input_linear.weight" in load_file(folder / "model.safetensors")
    assert bits(reply(folder, chat)) == expected
    for prefix in ("model.language_model.model.", "language_model.model.model."):
        rewrite(folder, with_text_under(prefix, "lm_head"))
        assert bits(reply(folder, chat)) == expected


@pytest.fixture(scope="module")
def experts(tiny, tmp_path_factory):
    """One model, with its experts one by one and stacked."""
    root, model = tmp_path_factory.mktemp("experts"), random_model("Qwen3Moe", **MOE)
    stacked = saved(model, root / "stacked", tiny, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")
    return saved(model, root / "apart", tiny), stacked


@pytest.mark.parametrize("settings", [{"quantization": "int4"}, {"tp_size": 2}], ids=str)
def test_stacked_experts_are_quantised_and_sharded_as_the_others_are(experts, settings):
    apart, stacked = experts
    assert bits(reply(stacked, **settings)) == bits(reply(apart, **settings))


def test_stacked_experts_take_an_adapter(experts, tmp_path):
    stacked = experts[1]
    parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    save_adapter(tmp_path, stacked, target_modules=["q_proj"], target_parameters=parameters)
    with open_engine(stacked, **SMALL) as engine:
        engine.load_adapter("x", tmp_path)
        found = scored_reply(engine, PROMPT, adapter="x")
    assert largest_error(adapted_reference(stacked, tmp_path), found) < 0.01


@pytest.mark.parametrize("block", [(16, 24), (64, 72)], ids=str)
def test_stacked_experts_in_fp8_match_their_unpacked_values(experts, tmp_path, block):
    folder, unpacked = shutil.copytree(experts[1], tmp_path / "fp8"), {}
    generator = torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            count, rows, columns = tensors[name].shape
            shape = count, rows // block[0], columns // block[1]
            scales = (torch.rand(shape, generator=generator) + 1) / 100
            spread = scales.repeat_interleave(block[0], 1).repeat_interleave(block[1], 2)
            tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales
            tensors[f"{name}_activation_scale"] = torch.ones(count)
            unpacked[name] = tensors[name].float() * spread
        return tensors

    rewrite(folder, pack)
    config = {"quant_method": "fp8", "weight_block_size": list(block)}
    edit_json(folder / "config.json", quantization_config=config)
    reference = load_reference(experts[1])
    reference.load_state_dict(unpacked, strict=False)
    assert largest_error(reference, reply(folder)) < 0.002


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_no_file_stays_mapped_for_an_overwrite_to_crash_on(tiny, tmp_path, backend):
    folder = saved(random_model("DeepseekV3", **MLA), tmp_path, tiny)
    with open_engine(folder, backend=backend, **SMALL):
        assert str(folder) not in Path("/proc/self/maps").read_text()


def test_the_file_that_the_config_names_is_the_one_that_is_read(tiny, folder, tmp_path):
    other = randomise(random_model(), seed=1)
    other.save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other/model.safetensors", folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    found = reply(folder)
    assert largest_error(other, found) < 0.002
    assert largest_error(load_reference(folder), found) < 0.002


def test_what_leaves_the_weights_in_doubt_is_refused(folder):
    rewrite(folder, lambda tensors: tensors | {"norm.weight": tensors["model.norm.weight"] * 2})
    with pytest.raises(ModelError, match=r"'model.norm.weight' is stored twice"):
        open_engine(folder)
    shutil.copy(folder / "model.safetensors", folder / "model.fp16.safetensors")
    (folder / "model.safetensors").rename(folder / "model.ema.safetensors")
    with pytest.raises(ModelError, match=r"several variants.*model.ema.*model.fp16"):
        open_engine(folder)
