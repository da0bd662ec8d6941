"""Scenarios L4 and L5: one model in the many ways that it gets saved."""

import json
import os
import random
import subprocess
import sys

import pytest
import torch
from safetensors import SafetensorError, deserialize
from safetensors.torch import load_file, save_file

from playhead import Chat, ModelError, SamplingParams, Settings
from playhead.checkpoint.tensors import list_tensors
from playhead.checkpoint.weights import StoredRows
from playhead.runtime.plan.model import configure_model
from tests.support.checkpoints import SMOLLM2, TEMPLATE, edit_json, random_ids, save_checkpoint
from tests.support.engines import bits, open_engine
from tests.support.reference import largest_error, load_reference, scored_reply

CHAT = Chat([{"role": "user", "content": "the quick brown fox " * 20}])
YARN = {"factor": 16.0, "original_max_position_embeddings": 64}


def answer(folder):
    with open_engine(folder) as engine:
        return bits(scored_reply(engine, CHAT))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_transformers_4_and_5_layouts_whole_and_sharded_give_the_same_logprobs(tmp_path):
    fields = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **YARN}}
    new = save_checkpoint(tmp_path / "new", **fields)
    old = save_checkpoint(tmp_path / "old", shard="50KB", **fields)
    assert len(list(old.glob("*.safetensors"))) > 2
    edit_json(
        old / "config.json",
        remove=["rope_parameters", "dtype"],
        rope_theta=500.0,
        rope_scaling={"type": "yarn", **YARN},
        torch_dtype="bfloat16",
    )
    (old / "chat_template.jinja").unlink()
    edit_json(old / "tokenizer_config.json", chat_template=TEMPLATE)
    assert answer(old) == answer(new)


def test_byte_order_marks_and_crlf_change_nothing(tiny, folder):
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert answer(folder) == answer(tiny)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be"])
def test_json_in_utf_16_changes_nothing(tiny, folder, encoding):
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text(), encoding)
    assert answer(folder) == answer(tiny)


def test_a_tied_head_loads_stored_or_not_and_is_kept_once(tmp_path):
    folder = save_checkpoint(tmp_path, tie_word_embeddings=True)
    with open_engine(folder) as engine:
        expected, size = bits(scored_reply(engine, CHAT)), engine.core.model.plan.memory.weights

    embedding = "model.embed_tokens.weight"
    for change in (
        lambda tensors: tensors.update({"lm_head.weight": tensors[embedding].clone()}),
        lambda tensors: tensors.pop(embedding),
    ):
        edit_tensors(folder, change)
        with open_engine(folder) as engine:
            assert bits(scored_reply(engine, CHAT)) == expected
            assert engine.core.model.plan.memory.weights == size


def test_a_stored_head_that_differs_is_used_whatever_the_config_says(tiny, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with open_engine(folder) as engine:
        assert largest_error(load_reference(tiny), scored_reply(engine, CHAT)) < 0.03


NORM = "model.layers.1.post_attention_layernorm.weight"
BIAS = "model.layers.0.self_attn.q_proj.bias"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NORM), f"{NORM}' is missing"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lm_head.weight' is missing"),
        (lambda tensors: tensors.update({BIAS: torch.ones(120)}), f"{BIAS}' would go unused"),
        (lambda tensors: tensors.update({NORM: torch.ones(71)}), rf"{NORM}' is \(71,\)"),
        (lambda tensors: tensors.update({NORM: torch.ones(72).int()}), f"{NORM}' is int32"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, change, message):
    edit_tensors(folder, change)
    with pytest.raises(ModelError, match=message):
        open_engine(folder)


def test_stored_rotary_frequencies_are_ignored(tiny, folder):
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(10)}))
    assert answer(folder) == answer(tiny)


def test_either_end_id_ends_the_reply(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[77])
    with open_engine(folder) as engine:
        for end in (1, 77):
            params = SamplingParams(max_tokens=5, logit_bias={end: 100})
            choice = engine.generate(random_ids(5), params).choices[0]
            assert (choice.token_ids, choice.text, choice.finish_reason) == ([end], "", "stop")


def test_the_models_sampling_defaults_apply_unless_the_request_has_its_own(engine, folder):
    def tokens(engine, **fields):
        params = SamplingParams(max_tokens=30, seed=3, ignore_eos=True, **fields)
        return engine.generate(random_ids(5), params).choices[0].token_ids

    edit_json(folder / "generation_config.json", temperature=0.3, top_k=4)
    with open_engine(folder) as tuned:
        assert tokens(tuned) == tokens(engine, temperature=0.3, top_k=4) != tokens(engine)
        assert tokens(tuned, temperature=1, top_k=0) == tokens(engine)
    edit_json(folder / "generation_config.json", do_sample=False)
    with open_engine(folder) as greedy:
        assert tokens(greedy) == tokens(engine, temperature=0)


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("damage", [cut_in_half, os.remove])
def test_a_damaged_or_missing_file_is_named(folder, file, damage):
    damage(folder / file)
    with pytest.raises(ModelError, match=file):
        open_engine(folder)


def test_a_broken_link_is_not_taken_for_an_optional_files_absence(folder):
    (folder / "generation_config.json").unlink()
    (folder / "generation_config.json").symlink_to("../../blobs/absent")
    with pytest.raises(ModelError, match=r"cannot read 'generation_config\.json'"):
        open_engine(folder)


def test_an_adapter_given_as_the_model_is_told_apart(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ModelError, match="serve its base model, with --lora-paths"):
        open_engine(tmp_path)


def test_a_header_is_accepted_just_when_the_safetensors_library_accepts_it(tmp_path):
    chance, path, verdicts = random.Random(0), tmp_path / "x.safetensors", set()
    for _ in range(400):
        header = {
            name: {
                "dtype": chance.choice(["F16", "F16", "F16", "F32"]),
                "shape": chance.choice([[2], [2], [1, 2], [3], [-1, -2], [2.0]]),
                "data_offsets": chance.choice([[at, at + 4]] * 4 + [[0, 4], [at + 4, at], [at]]),
            }
            for name, at in (("a", 0), ("b", 4))
        }
        text = json.dumps(header).encode()
        data = bytes(chance.choice([8, 8, 8, 7, 9]))
        path.write_bytes(content := len(text).to_bytes(8, "little") + text + data)
        try:
            expected = {name: tuple(entry["shape"]) for name, entry in deserialize(content)}
        except SafetensorError:
            with pytest.raises(ModelError, match="damaged or incomplete"):
                list_tensors(path)
            verdicts.add("refused")
        else:
            assert {name: t.shape for name, t in list_tensors(path).items()} == expected
            verdicts.add("read")
    assert verdicts == {"read", "refused"}


def test_rows_that_ranks_read_while_serving_survive_an_overwritten_checkpoint(folder):
    configured = configure_model(str(folder), Settings())
    weights = configured.open_weights()
    table = configured.bind(weights).graph.body[0].modules[0].weight
    rows, stored = StoredRows(weights), load_file(folder / "model.safetensors")[table.name]
    assert (rows(table, 3, 9) == stored[3:9].float().numpy()).all()
    del stored
    (folder / "model.safetensors").write_bytes(b"")
    with pytest.raises(ModelError, match="ends early"):
        rows(table, 300, 309)


def test_an_index_cannot_lead_out_of_the_folder(tiny, folder):
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"x": str(tiny / "model.safetensors")}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ModelError, match="leads out of the folder"):
        open_engine(folder)


def test_a_mistyped_path_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(ModelError, match="no such folder"):
        open_engine(tmp_path / "absent")


def test_a_downloaded_model_opens_offline_without_a_warning():
    open_engine(SMOLLM2).close()
    program = f"import playhead; playhead.Engine({SMOLLM2!r})"
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=offline, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
