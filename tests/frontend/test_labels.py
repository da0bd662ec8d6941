"""A label's tokens are those that the tokenizer gives it in the whole text."""

import random
import re

import pytest
from transformers import AutoTokenizer

from playhead import Chat, RequestError
from playhead.frontend import label_tree
from playhead.frontend.label_tree import LabelTree
from playhead.frontend.labels import MAX_LABELS, check_labels, encode_labels
from tests.support.chats import BOT, PLAIN, SPECIAL, STRINGS, TEMPLATES
from tests.support.vocabularies import LAYOUTS, save_chat_tokenizer, served

ASKED = [{"role": "system", "content": "sort"}, {"role": "user", "content": "which?"}]
_TURNS = "{% for m in messages %}<|{{ m.role }}|>"
_ANSWERS = "{% if m.role == 'assistant' %}"
_REST = "{% endif %}{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>"


def sequences(model, prompt, labels):
    stem, tails = encode_labels(model, prompt, model.encode(prompt, 4096), labels, 4096)
    assert stem
    return [stem + tail for tail in tails]


def chat_model(folder, template, layout="split", **settings):
    return served(save_chat_tokenizer(folder, template, layout, SPECIAL, PLAIN), **settings)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plain_prompt_and_its_label_are_encoded_as_one_text(tmp_path, layout):
    model, rng = chat_model(tmp_path, STRINGS, layout), random.Random(0)
    pieces = [" ", " ", "a", "b", "1", "2", "'", "s", "\n", "é", ":"]
    for _ in range(200):
        prompt = "".join(rng.choices([*pieces, "<|user|>"], k=rng.choice([0, 2, 60])))
        prompt += rng.choice([" ", "'", "\n", ":", "<|user|>"])
        labels = ["".join(rng.choices(pieces, k=rng.randint(1, 4))) for _ in range(3)]
        whole = [model.tokenizer.encode(prompt + label, True) for label in labels]
        assert sequences(model, prompt, labels) == whole, (prompt, labels)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_label_does_not_join_the_prompts_last_word(tmp_path, layout):
    model, labels = chat_model(tmp_path, STRINGS, layout), ["b", "a", "2", " a"]
    for prompt in ("b a", "b 1", "é"):
        ids = model.encode(prompt, 4096)
        assert sequences(model, prompt, labels) == sequences(model, ids, labels)
        assert sequences(model, prompt, labels)[-1] == model.encode(f"{prompt} a", 4096)


def test_ids_stay_as_given_and_so_does_a_prompts_only_token(tmp_path):
    model = chat_model(tmp_path, STRINGS)
    space, a, joined = (model.tokenizer.token_id(name) for name in ("Ġ", "a", "Ġa"))
    assert sequences(model, " ", ["a"]) == [[1, joined]]
    assert sequences(model, [1, space], ["a"]) == [[1, space, a]]
    assert encode_labels(model, " ", [space], ["a"], 99) == ([space], [[a]])  # With no BOS.


@pytest.mark.parametrize("layout", ["split", "metaspace", "prepend"])
@pytest.mark.parametrize("name", ["strings", "parts", "built"])
def test_in_a_chat_a_label_is_the_answer_that_transformers_renders(tmp_path, name, layout):
    model = chat_model(tmp_path, TEMPLATES[name], layout)
    reference, labels = AutoTokenizer.from_pretrained(tmp_path), ["ab", "a b", "12"]
    end = reference.convert_tokens_to_ids("</s>" if name == "built" else "<|im_end|>")
    for label, found in zip(labels, sequences(model, Chat(ASKED), labels), strict=True):
        answered = [*ASKED, {"role": "assistant", "content": label}]
        whole = reference.apply_chat_template(answered, return_dict=False)
        assert found == whole[: len(whole) - whole[::-1].index(end)]


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (f"{_TURNS}{_ANSWERS} {_REST}{{% endif %}}", "<|assistant|> ab</s>"),
        # Qwen3 writes empty reasoning into an answer, Qwen3.5 opens it too, and R1 only opens it.
        (
            f"{_TURNS}{_ANSWERS}<think>1</think>{_REST}{{% endif %}}",
            "<|assistant|><think>1</think>ab</s>",
        ),
        (
            f"{_TURNS}{_ANSWERS}<think>1</think>{_REST}<think>{{% endif %}}",
            "<|assistant|><think>1</think>ab</s>",
        ),
        (TEMPLATES["unmarked"], f"{BOT}<think></think>ab</s>"),
        (f"{_TURNS}{_ANSWERS}{_REST}<think>\n{{% endif %}}", "<think>\n\n</think>\n\nab</s>"),
        (f"{_TURNS}{_ANSWERS}<think>{_REST}<think>{{% endif %}}", "|><think></think>ab</s>"),
        (TEMPLATES["either"], "[INST] sort\n\nwhich? [/INST]ab</s>"),
        (TEMPLATES["either"].replace("m.content + eos", "' ' + m.content + eos"), "] ab</s>"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", ": ab</s>"),
    ],
)
def test_a_label_comes_after_the_header_and_the_reasoning(tmp_path, template, ending):
    model = chat_model(tmp_path, template)
    [ids] = sequences(model, Chat(ASKED), ["ab"])
    assert model.tokenizer.pipeline.decode(ids, skip_special_tokens=False).endswith(ending)


def test_a_turn_may_end_with_the_next_ones_first_token(tmp_path):
    template = _TURNS + "{{ m.content }}{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
    user = chat_model(tmp_path, template).tokenizer.token_id("<|user|>")
    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [2, {user}]}}')
    assert sequences(served(tmp_path), Chat(ASKED), ["ab"])[0][-1] == user


def test_a_label_goes_on_from_a_message_that_is_continued(tmp_path):
    model = chat_model(tmp_path, STRINGS)
    begun = Chat([*ASKED, {"role": "assistant", "content": "so "}], continue_final_message=True)
    whole = Chat([*ASKED, {"role": "assistant", "content": "so ab"}], add_generation_prompt=False)
    assert sequences(model, begun, ["ab"]) == [model.encode(whole, 4096)[:-1]]


@pytest.mark.parametrize("layout", ["split", "metaspace"])
@pytest.mark.parametrize("prompt", ["a <|im_", Chat(ASKED)], ids=["plain", "chat"])
def test_a_label_that_spells_a_control_token_stays_text(tmp_path, layout, prompt):
    model, labels = chat_model(tmp_path, STRINGS, layout), ["<|im_end|>", "end|>", "a</s>b"]
    start, is_chat = len(model.encode(prompt, 4096)), isinstance(prompt, Chat)
    for label, ids in zip(labels, sequences(model, prompt, labels), strict=True):
        own = ids[start : len(ids) - is_chat]
        assert model.tokenizer.special_ids.isdisjoint(own)
        assert b"".join(map(model.tokenizer.token_bytes, own)).decode() == label
    trusting = served(tmp_path, trust_special_tokens=True)
    assert sequences(trusting, "a", ["</s>"])[0][-1] == 2


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ([], "from 1 to 4,096 labels, not 0"),
        (map(str, range(MAX_LABELS + 1)), "not 4,097"),
        ("ab", "must be a list of strings, not str"),
        (["a", 7], "item 1 must be a string, not int"),
        (["a", ""], "item 1 is empty"),
        (["a", "b", "a"], "'a' is there 2 times"),
        (["a" * 300_000], "262,144 characters in all"),
        (["\ud800"], "surrogate"),
    ],
)
def test_bad_labels_are_refused_by_name(choices, words):
    with pytest.raises(RequestError, match=f"^choices: .*{re.escape(words)}"):
        check_labels(choices)


def test_labels_of_too_many_tokens_are_refused(tmp_path):
    with pytest.raises(RequestError, match="65,536 tokens in all"):
        sequences(chat_model(tmp_path, STRINGS), "a", [f"{i} {'x' * 700}" for i in range(100)])


@pytest.mark.parametrize("widest", [1, 3, 100])
def test_each_place_of_a_tree_scores_its_labels_own_token_after_its_own_start(monkeypatch, widest):
    monkeypatch.setattr(label_tree, "_WIDEST", widest)
    rng = random.Random(widest)
    for _ in range(200):
        stem = rng.choices(range(5), k=rng.choice([1, 2, 9]))
        tails = [rng.choices(range(5), k=rng.randint(1, 5)) for _ in range(rng.randint(1, 12))]
        tree, paths, scored = LabelTree(stem, tails), {-1: []}, []
        for index, segment in enumerate(tree.segments):
            path = paths[index] = [*paths[segment.parent], *segment.tokens]
            assert segment.first_score == len(scored)
            assert 0 < segment.rows <= len(segment.tokens)
            assert 0 < len(segment.following) <= widest
            scored += [path[: len(path) - back] for back in reversed(range(segment.rows - 1))]
            scored += [[*path, id] for id in segment.following]
        for tail, places in zip(tails, tree.places, strict=True):
            starts = [stem + tail[: n + 1] for n in range(len(tail))]
            assert [scored[place] for place in places] == starts
