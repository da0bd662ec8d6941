"""Generated tokenizers encode and decode as `AutoTokenizer` does."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from playhead.checkpoint.locate import open_folder
from playhead.frontend.served_model import AdapterTexts
from playhead.frontend.text.detokenizer import Detokenizer, detokenize
from playhead.frontend.text.tokenizer_files import build_pipeline, read_tokenizer_files
from tests.support.checkpoints import SMOLLM2
from tests.support.vocabularies import (
    BYTE_LEVEL,
    LAYOUTS,
    SENTENCEPIECE,
    SPECIAL,
    pipeline,
    save_files,
    served,
)

ADDED = ["▁▁▁▁", "  ", "\n\n", "<think>", "<|end|>", "Ġtag", "▁<PRE>", "<a b>"]
WORDS = [
    *SPECIAL,
    *ADDED,
    "<new>",
    "a",
    "ab",
    " a",
    " ",
    "\n",
    "1",
    "12",
    "'s",
    "é",
    "e\u0301",
    "世🙂",
]
FLAGS = ("lstrip", "rstrip", "normalized", "single_word", "special")
# The model types and tokenizer classes of published checkpoints, with the layouts that they have.
FAMILIES = [
    *((kind, "PreTrainedTokenizerFast", LAYOUTS) for kind in ("llama", "smollm3", "qwen3", None)),
    *((kind, "LlamaTokenizer", SENTENCEPIECE) for kind in ("llama", "mistral", "phi3", None)),
    *((kind, "LlamaTokenizerFast", BYTE_LEVEL) for kind in ("llama", "deepseek_v3", "qwen3")),
    *((kind, "Qwen2Tokenizer", BYTE_LEVEL) for kind in ("qwen2", "qwen3", "qwen3_moe", "llama")),
    *((kind, "Qwen2Tokenizer", BYTE_LEVEL) for kind in ("qwen3_5", "qwen3_5_moe", "qwen3_next")),
    ("qwen3_5_text", "Qwen3_5Tokenizer", BYTE_LEVEL),
    *((kind, "GPT2Tokenizer", BYTE_LEVEL) for kind in ("granite", "phi3")),
    *((kind, "GemmaTokenizer", SENTENCEPIECE) for kind in ("gemma3_text", "gemma3")),
    *((kind, "LlamaTokenizerFast", SENTENCEPIECE) for kind in ("llama", "ministral")),
    ("mixtral", "LlamaTokenizer", SENTENCEPIECE),
    *((kind, "GemmaTokenizer", SENTENCEPIECE) for kind in ("gemma4", "gemma4_unified")),
    *((kind, "LlamaTokenizerFast", BYTE_LEVEL) for kind in ("mistral3", "ministral3")),
    ("minimax_m2", "GPT2Tokenizer", BYTE_LEVEL),
    ("glm4_moe", "PreTrainedTokenizer", BYTE_LEVEL),
    *((kind, "TokenizersBackend", BYTE_LEVEL) for kind in ("lfm2", "muse_glimmer", "muse_spark")),
    ("llama", "GPT2Tokenizer", ["byte-level"]),
    ("qwen2", "LlamaTokenizerFast", ["byte-level"]),
    ("qwen3", None, ["byte-level"]),
    ("gemma3_text", None, SENTENCEPIECE),
    ("llama", None, LAYOUTS),
]


def generate_tokenizer(folder, chance, model_type, name, layout):
    def flags():
        return {flag: chance.random() < 0.25 for flag in FLAGS}

    tokenizer = pipeline(layout)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, **flags()) for text in chance.sample(ADDED, 4)])
    if chance.random() < 0.5:
        bos = [("<s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    config = {"pad_token": "<unk>", "mask_token": "<unk>"}
    config |= {"tokenizer_class": name} if name else {}
    for field in ("legacy", "add_prefix_space", "add_bos_token", "clean_up_tokenization_spaces"):
        if chance.random() < 0.5:
            config[field] = chance.random() < 0.5
    if layout == "unigram":
        config.pop("clean_up_tokenization_spaces", None)
    if chance.random() < 0.5:
        declared = {
            id: {"content": token.content, **{flag: getattr(token, flag) for flag in FLAGS}}
            for id, token in tokenizer.get_added_tokens_decoder().items()
        }
        last = max(declared)
        declared[last] |= {"rstrip": chance.random() < 0.5}
        declared[last + 1] = {"content": "<new>", **flags()}
        config["added_tokens_decoder"] = declared
    elif chance.random() < 0.5:
        config["additional_special_tokens"] = ["<new>", "<a b>"]
    if chance.random() < 0.3:  # It may be an added token that is not marked special.
        config["sep_token"] = "<|end|>"
    return save_files(folder, tokenizer, model_type, **config)


@pytest.mark.parametrize(("model_type", "name", "layouts"), FAMILIES, ids=lambda v: str(v)[:24])
def test_text_is_encoded_and_decoded_as_auto_tokenizer_does(tmp_path, model_type, name, layouts):
    chance = random.Random(f"{model_type} {name}")
    for number in range(6):
        layout = layouts[number % len(layouts)]
        folder = generate_tokenizer(tmp_path / str(number), chance, model_type, name, layout)
        ours, theirs = served(folder).tokenizer, AutoTokenizer.from_pretrained(folder)
        # The library fails to skip a special token that its normalizer changes.
        skips = all(theirs.decode([id], skip_special_tokens=True) == "" for id in ours.skipped_ids)
        for _ in range(30):
            text = "".join(chance.choices(WORDS, k=chance.randint(1, 7)))
            ids = theirs.encode(text)
            assert ours.encode(text, True) == ids, (folder, text)
            for skip in {False, skips}:
                expected = theirs.decode(ids, skip_special_tokens=skip)
                assert detokenize(ours, ids, skip) == expected, (folder, text)
                # A reply that goes on from a text adds just what the whole has more.
                start = theirs.encode("a", add_special_tokens=False)
                stream = Detokenizer(ours, starts_text=False, skip_special=skip)
                streamed = theirs.decode(start) + "".join(map(stream.add, ids)) + stream.flush()
                assert streamed == theirs.decode(start + ids, skip_special_tokens=skip)


def test_a_run_of_spaces_that_is_an_added_token_decodes_as_spaces(tmp_path):
    tokenizer = pipeline("gemma")
    tokenizer.add_tokens([AddedToken("▁▁▁▁", normalized=False)])
    ours = served(save_files(tmp_path, tokenizer)).tokenizer
    assert ours.token_bytes(tokenizer.token_to_id("▁▁▁▁")) == b"    "


@pytest.mark.parametrize(
    ("name", "legacy", "word"),
    [("Llama", False, "a"), ("Llama", True, "▁a"), ("CodeLlama", True, "a")],
)
def test_only_a_legacy_tokenizer_puts_a_space_after_a_special_token(tmp_path, name, legacy, word):
    save_files(tmp_path, pipeline("prepend"), tokenizer_class=f"{name}Tokenizer", legacy=legacy)
    ids = served(tmp_path).tokenizer.encode("a</s>a", False)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.convert_ids_to_tokens(ids) == theirs.tokenize("a</s>a") == ["▁a", "</s>", word]


def test_a_character_that_is_cut_short_decodes_as_auto_tokenizer_has_it(tmp_path):
    save_files(tmp_path, pipeline("gemma"), tokenizer_class="GemmaTokenizer")
    ours, theirs = served(tmp_path).tokenizer, AutoTokenizer.from_pretrained(tmp_path)
    ids = theirs.encode("a🙂")
    for end in range(len(ids)):
        assert detokenize(ours, ids[:end], True) == theirs.decode(ids[:end])


def test_an_added_word_keeps_its_accents_under_a_byte_level_decoder(tmp_path):
    tokenizer = pipeline("byte-level")
    tokenizer.add_tokens(["café"])
    ours = served(save_files(tmp_path, tokenizer)).tokenizer
    assert detokenize(ours, ours.encode("a café", False), True) == "a café"


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_text"])
def test_qwen3_5_keeps_marks_in_words_although_its_config_names_qwen2(tmp_path, model_type):
    name = {"tokenizer_class": "Qwen2Tokenizer"}
    save_files(tmp_path, pipeline("byte-level"), model_type, **name)
    ours, _ = build_pipeline(read_tokenizer_files(open_folder(str(tmp_path))))
    assert len(ours.pre_tokenizer.pre_tokenize_str("नमस्ते")) == 1


def test_splits_that_auto_tokenizer_would_discard_are_kept():
    """SmolLM2 names GPT-2's class, and its tokenizer.json splits digits off first."""
    text = "a  1 and   23"
    expected = PreTrainedTokenizerFast.from_pretrained(SMOLLM2).encode(text)
    assert served(SMOLLM2).tokenizer.encode(text, True) == expected


@pytest.mark.parametrize("brings", ["tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_an_adapter_is_held_to_the_tokenizer_that_was_read_at_start(tmp_path, brings):
    old, new = pipeline("prepend"), pipeline("prepend")
    new.add_tokens(["ab ab"])
    model = save_files(tmp_path / "model", old, "llama", tokenizer_class="LlamaTokenizer")
    base, before = served(model), AutoTokenizer.from_pretrained(model)
    (adapter := tmp_path / "adapter").mkdir()
    (model / "added_tokens.json").write_text(json.dumps({}))
    save_files(model, new, "llama", tokenizer_class="LlamaTokenizer")
    after = AutoTokenizer.from_pretrained(model)
    shutil.copy(model / brings, adapter)
    shutil.rmtree(model)

    text = "ab ab</s>a"
    spec = SimpleNamespace(adapter_pooling=lambda folder, settings: None)
    found = AdapterTexts(base, spec).read(open_folder(str(adapter)), 10**6).tokenizer
    assert before.encode(text) != after.encode(text)
    assert found.encode(text, True) == (after if brings == "tokenizer.json" else before).encode(
        text
    )
    assert (found is base.tokenizer) == (brings != "tokenizer.json")
