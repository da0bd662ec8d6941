"""A model's own generation settings, against what Transformers' `generate` makes of them."""

import json
import random

import pytest
import torch
import transformers

from playhead import ModelError, SamplingParams, Settings
from playhead.checkpoint.locate import open_folder
from playhead.engine.loading import describe_model
from playhead.frontend.generation import adapter_generation
from tests.support.checkpoints import EOS, edit_json, random_ids
from tests.support.engines import open_engine
from tests.support.servers import serving

FILE = "generation_config.json"
PROMPT = random_ids(6, 3)
LONGEST = 12


def read(folder, **settings):
    return describe_model(str(folder), Settings(**settings)).served_model


def random_settings(rng, likely):
    """`likely` are the tokens that the model writes when left alone, so each setting bites."""
    options = {
        "eos_token_id": rng.choice([rng.choice(likely[1:]), rng.sample(likely, 2)]),
        "repetition_penalty": rng.choice([0.5, 1.7]),
        "min_new_tokens": rng.randrange(8),
        "min_length": len(PROMPT) + rng.randrange(8),
        "suppress_tokens": [rng.choice(likely), 5000],
        "begin_suppress_tokens": likely[:1],
        "bad_words_ids": [[rng.choice(likely)]],
    }
    chosen = {name: value for name, value in options.items() if rng.random() < 0.4}
    return chosen | {"do_sample": False, "max_new_tokens": rng.randrange(6, LONGEST)}


@pytest.mark.parametrize("seed", range(16))
def test_a_request_with_no_settings_gets_what_transformers_generates(engine, folder, seed):
    rng = random.Random(seed)
    plain = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    likely = engine.generate(PROMPT, plain).choices[0].token_ids
    edit_json(folder / "config.json", **random_settings(rng, likely))
    (folder / FILE).unlink()
    if seed % 3:
        (folder / FILE).write_text(json.dumps(random_settings(rng, likely)))

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
    assert EOS not in expected[:-1]  # The tokenizer's own, which ends a reply here too.
    with open_engine(folder, kv_cache_dtype="float32", max_total_tokens=64) as tuned:
        assert tuned.generate(PROMPT).choices[0].token_ids == expected


@pytest.mark.parametrize(
    ("config", "file", "ends"),
    [
        ({"eos_token_id": 77}, {"eos_token_id": [78, 79]}, {78, 79}),
        ({"eos_token_id": [0, 77]}, {}, {0}),
        ({"eos_token_id": 77, "text_config": {"eos_token_id": 78}}, None, {77}),
        ({"eos_token_id": None, "text_config": {"eos_token_id": 78}}, None, {78}),
    ],
)
def test_end_tokens_come_from_one_file_and_the_tokenizer(folder, config, file, ends):
    edit_json(folder / "config.json", **config)
    (folder / FILE).unlink()
    if file is not None:
        (folder / FILE).write_text(json.dumps(file))
    assert read(folder).end_ids == {EOS, *ends}


def test_an_adapters_file_overrides_the_models_field_by_field(folder, tmp_path):
    edit_json(folder / FILE, do_sample=False, temperature=0.6, top_k=5, max_new_tokens=9)
    own = {"do_sample": True, "top_k": 7, "max_new_tokens": None, "eos_token_id": 77}
    (tmp_path / FILE).write_text(json.dumps(own))
    base = read(folder)
    found = adapter_generation(
        base.generation, open_folder(str(tmp_path)), base.tokenizer, base.settings
    )
    assert base.generation.defaults["temperature"] == 0
    assert (found.defaults["temperature"], found.defaults["top_k"]) == (0.6, 7)
    assert (found.max_new_tokens, found.end_ids) == (9, {EOS, 77})


def test_settings_that_are_not_applied_are_named_at_start(folder, caplog):
    usual = transformers.GenerationConfig._get_default_generation_params()
    edit_json(folder / FILE, **usual)
    read(folder)
    assert not caplog.messages
    asked = {"num_beams": 4, "no_repeat_ngram_size": 3, "bad_words_ids": [[5, 6]], "max_length": 99}
    edit_json(folder / FILE, **asked)
    read(folder)
    assert caplog.messages[0].endswith(", ".join(asked))


def test_limits_that_bind_nothing_are_passed_over_in_silence(folder, caplog):
    edit_json(folder / FILE, min_length=-1, max_length=4096)
    assert (read(folder).generation.min_length, caplog.messages) == (0, [])
    read(folder, context_length=8192)
    assert caplog.messages[0].endswith("max_length")


@pytest.mark.parametrize(
    "fields", [{"bad_words_ids": 5}, {"stop_strings": [5]}, {"min_new_tokens": "many"}]
)
def test_a_setting_of_the_wrong_type_is_named(folder, fields):
    edit_json(folder / FILE, **fields)
    with pytest.raises(ModelError, match=f"{FILE}: {next(iter(fields))}"):
        read(folder)
    assert read(folder, sampling_defaults="openai").end_ids == {EOS}


def test_the_models_limits_are_defaults_and_do_not_reach_generate(folder):
    letter = read(folder).tokenizer.token_id("x")
    edit_json(folder / FILE, stop_strings="xxxxxx", max_new_tokens=3)
    bias = {"logit_bias": {letter: 100}}
    with serving(folder, context_length=32) as server:

        def chat(**fields):
            messages = [{"role": "user", "content": "a"}]
            reply = server.post("/v1/chat/completions", messages=messages, **bias, **fields)
            [choice] = reply.json()["choices"]
            return choice["message"]["content"], choice["finish_reason"]

        assert chat() == ("xxx", "length")
        assert chat(min_tokens=4) == ("xxxx", "length")
        assert chat(max_tokens=8) == ("", "stop")
        assert chat(max_tokens=8, regex="x{7}") == ("x" * 7, "stop")
        params = {"max_new_tokens": None, **bias}
        assert (
            server.post("/generate", input_ids=[5, 6], sampling_params=params).json()["text"]
            == "x" * 30
        )
