"""Tokenizers made from a file's metadata, against the ids that llama.cpp gave."""

import json

import pytest

from playhead import ModelError, Settings
from playhead.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from playhead.engine.loading import describe_model
from playhead.frontend.text.template import Chat
from tests.support.checkpoints import byte_level_tokenizer
from tests.support.gguf import CONVERTED, edited, with_vocabulary

RECORDED = json.loads((CONVERTED / "vocabularies.json").read_text())
BPE = RECORDED["vocabularies"]["bpe"] | {"model": "gpt2", "pre": "qwen2"}


def served(tmp_path, vocabulary, keys=()):
    path = with_vocabulary(tmp_path / "model.gguf", vocabulary, keys)
    return describe_model(str(path), Settings()).served_model


def with_added(*texts):
    return BPE | {
        "tokens": [*BPE["tokens"], *texts],
        "token_type": BPE["token_type"] + [4] * len(texts),
    }


@pytest.mark.parametrize(
    ("vocabulary", "keys", "expected"),
    RECORDED["cases"],
    ids=["-".join(map(str, keys.values())) for _, keys, _ in RECORDED["cases"]],
)
def test_ids_are_llama_cpps_and_spell_the_text(tmp_path, vocabulary, keys, expected):
    tokenizer = served(tmp_path, RECORDED["vocabularies"][vocabulary] | keys).tokenizer
    assert [tokenizer.encode(text, True) for text in RECORDED["texts"]] == expected
    for text in (text.replace("<", "") for text in RECORDED["texts"]):
        first, *rest = tokenizer.encode(text, False)
        pieces = [tokenizer.first_token_bytes(first), *map(tokenizer.token_bytes, rest)]
        assert b"".join(pieces).decode() == text


def test_each_way_of_cutting_words_is_recorded():
    recorded = {PRE_TOKENIZERS.get(keys.get("pre")) for _, keys, _ in RECORDED["cases"]}
    assert recorded >= set(PRE_TOKENIZERS.values())


def test_the_originals_tokenizer_stands_in_for_one_that_is_refused(tmp_path, tiny):
    path = edited(tmp_path / "a.gguf", keys={"tokenizer.ggml.pre": "falcon"})
    model = describe_model(str(path), Settings(tokenizer_path=str(tiny))).served_model
    assert model.tokenizer.encode("the fox", True) == byte_level_tokenizer().encode("the fox").ids


def test_added_tokens_keep_their_ids_and_text_before_padding(tmp_path):
    vocabulary = with_added("café", "[PAD1]")
    vocabulary["token_type"][-1] = 5
    tokenizer, id = served(tmp_path, vocabulary).tokenizer, len(BPE["tokens"])
    assert tokenizer.encode("café", False) == [id]
    assert (tokenizer.token_bytes(id), tokenizer.token_bytes(id + 1)) == ("café".encode(), b"")


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        (["<|im_end|>", "<think>"], {"<|im_end|>"}),
        (["<|end|>"], {"<|end|>"}),
        (["<|end|>", "<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
    ],
)
def test_a_reply_ends_at_the_named_tokens_and_those_known_by_text(tmp_path, added, ends):
    model = served(tmp_path, with_added(*added) | {"eot_token_id": BPE["tokens"].index("<tool>")})
    names = set(map(model.tokenizer.token_name, model.generation.end_ids))
    assert names == {"</s>", "<tool>", *ends}


def test_templates_and_sampling_defaults_come_from_the_metadata(tmp_path):
    keys = {
        "tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}",
        "tokenizer.chat_template.tool_use": "{{ tools }}{{ messages }}",
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 20,
    }
    model = served(tmp_path, BPE | {"suppress_tokens": [7]}, keys)
    assert model.template.render(Chat([{"role": "user", "content": "a"}])) == "<s>a</s>"
    assert model.template.for_tools == "{{ tools }}{{ messages }}"
    assert (model.generation.defaults["temperature"], model.generation.defaults["top_k"]) == (
        0.6,
        20,
    )
    assert model.generation.suppressed == {7}


def test_deepseek_v32_gets_the_template_that_its_original_does(tmp_path):
    path = edited(tmp_path / "model.gguf", "deepseek-v32", {"tokenizer.chat_template": None})
    template = describe_model(str(path), Settings()).served_model.template
    assert "<\uff5cUser\uff5c>a" in template.render(Chat([{"role": "user", "content": "a"}]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "falcon"}, "tokenizer.ggml.pre = 'falcon' is not supported; the known ones are"),
        ({"pre": None}, "tokenizer.ggml.pre is missing"),
        ({"model": "t5"}, "tokenizer.ggml.model = 't5' is not supported"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase = True is not supported"),
        ({"token_type": [1]}, "token_type = .1. must have a number for each token"),
        ({"tokens": ["a"] * 30}, "must list each token once"),
        ({"merges": ["a zz"]}, "cannot load tokenizer.json: .*zz"),
    ],
)
def test_a_vocabulary_that_would_be_encoded_otherwise_is_refused(tmp_path, change, message):
    with pytest.raises(ModelError, match=message):
        served(tmp_path, BPE | change)
