"""Prompts with a gap are laid out as each family was trained, and their text stays text."""

import pytest
from transformers import AutoTokenizer

from playhead import Infill, RequestError
from playhead.frontend.prompts import check_prompts
from tests.support.gguf import with_vocabulary
from tests.support.vocabularies import LAYOUTS, save_chat_tokenizer, served

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
DEEPSEEK = [f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")]
GAP = Infill("def a(", "):\n  ab")


def spelt(model, ids):
    return b"".join(map(model.tokenizer.token_bytes, ids)).decode()


@pytest.mark.parametrize(
    ("layout", "tokens", "card"),
    [
        ("split", QWEN, "{0}{prefix}{1}{suffix}{2}"),
        ("gemma", [*QWEN[:3], "<|file_separator|>"], "{0}{prefix}{1}{suffix}{2}"),
        (
            "byte-level",
            ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
            "{0}{prefix}{1}{suffix}{2}",
        ),
        ("split", DEEPSEEK, "{0}{prefix}{1}{suffix}{2}"),
        ("split", ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "{1}{suffix}{0}{prefix}"),
        # SentencePiece starts the prefix with a space, as it does any text, and not the suffix.
        ("metaspace", ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "{1}{suffix}{0} {prefix}"),
    ],
)
def test_the_ids_are_those_of_the_model_card_s_text(tmp_path, layout, tokens, card):
    folder = save_chat_tokenizer(tmp_path / "model", "", layout, plain=tokens)
    text = card.format(*tokens, prefix=GAP.prefix, suffix=GAP.suffix)
    assert served(folder).encode(GAP, 99) == AutoTokenizer.from_pretrained(folder).encode(text)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_markers_in_a_file_stay_text(tmp_path, layout):
    model = served(save_chat_tokenizer(tmp_path / "model", "", layout, plain=QWEN))
    text = "a</s>" + "".join(QWEN)
    ids = model.encode(Infill(text, text, [(text, text)], text), 999)
    added = [model.tokenizer.token_name(id) for id in ids if id in model.tokenizer.added_tokens]
    assert added == ["<s>", QWEN[3], QWEN[4], QWEN[4], *QWEN[:3]]
    assert spelt(model, ids).count(text) == 5


def test_files_that_each_fit_are_bounded_together(tmp_path):
    model = served(save_chat_tokenizer(tmp_path / "model", "", plain=QWEN))
    with pytest.raises(RequestError, match=r"at least 1\d\d tokens"):
        model.encode(Infill("a", "b", [("x", "y" * 60)] * 1000), 99)


def test_files_go_first_and_then_the_text_furthest_from_the_gap(tmp_path):
    model = served(save_chat_tokenizer(tmp_path / "model", "", plain=QWEN))
    prompt = Infill("0123456789", "ABCDEFGHIJ", [("x", "old"), ("y", "new")], "z")
    whole = model.encode(prompt, 99)
    gap = "<|fim_prefix|>{}<|fim_suffix|>{}<|fim_middle|>"
    files = "<|repo_name|>project\n<|file_sep|>y\nnew<|file_sep|>z\n"
    for keep, text in (
        (len(whole) - 1, files + gap.format(prompt.prefix, prompt.suffix)),
        (12, gap.format("456789", "AB")),
    ):
        assert spelt(model, model.encode_infill(prompt, 99, keep)) == "<s>" + text
    for keep in range(4, len(whole) + 1):
        assert len(model.encode_infill(prompt, 99, keep)) <= keep


@pytest.mark.parametrize(
    "keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")]
)
def test_a_gguf_file_may_name_any_tokens(tmp_path, keys):
    tokens = ["<unk>", "<s>", "</s>", "<P>", "<S>", "<M>", "▁", "a", "b"]
    vocabulary = {"model": "llama", "tokens": tokens, "scores": [0.0] * 9}
    vocabulary |= {"token_type": [2, *[3] * 5, 1, 1, 1], "add_space_prefix": False}
    vocabulary |= {f"{key}_token_id": id for id, key in enumerate(keys, 3)}
    model = served(with_vocabulary(tmp_path / "model.gguf", vocabulary))
    assert model.encode(Infill("a", "b"), 99) == [1, 3, 7, 4, 8, 5]


@pytest.mark.parametrize(
    ("prompt", "field"), [(Infill("a", None), "suffix"), (Infill("a", "b", ["ab"]), "files")]
)
def test_a_wrong_type_is_named(prompt, field):
    with pytest.raises(RequestError, match=f"^{field}: "):
        check_prompts([prompt])
