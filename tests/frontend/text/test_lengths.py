"""A text that fits is never refused, and one that cannot is refused after a part of it."""

import random
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken

from playhead import Chat, RequestError
from playhead.errors import ContextLengthError
from playhead.frontend.text import lengths, sandbox
from playhead.frontend.text.lengths import TooManyTokensError, check_length
from tests.support.checkpoints import SMOLLM2
from tests.support.vocabularies import LAYOUTS, pipeline, save_chat_tokenizer, served

WORDS = ["a", "ab", " a", " ", "\n", "1", "12", "'s", "é", "世🙂", "</s>", "<left>", "<right>"]


@pytest.mark.parametrize("layout", [*LAYOUTS, "trained"])
def test_the_count_of_pieces_is_never_above_the_texts(layout, monkeypatch):
    monkeypatch.setattr(lengths, "_PIECE", 300)
    monkeypatch.setattr(lengths, "_CHEAP_MARGIN", 1)
    tokenizer = served(SMOLLM2).tokenizer.pipeline if layout == "trained" else pipeline(layout)
    tokenizer.add_tokens([AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True)])
    chance = random.Random(0)
    for _ in range(12):
        runs = (chance.choice(WORDS) * chance.choice([1, 1, 1, 7, 700]) for _ in range(20))
        text = "".join(runs) + "1 " * 200
        count = len(tokenizer.encode(text, add_special_tokens=False))
        check_length(tokenizer, text, count)
        with pytest.raises(TooManyTokensError):
            check_length(tokenizer, text, count // 2)


def test_control_tokens_in_a_message_are_counted_as_the_text_that_they_become(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|end_of_turn|>{% endfor %}"
    model = served(save_chat_tokenizer(tmp_path, template, special=["<|end_of_turn|>"]))
    chat = Chat([{"role": "user", "content": "<|end_of_turn|>" * 3000}])
    with pytest.raises(ContextLengthError, match="at least"):
        model.tokenize(chat, 4000, False)


def test_a_long_text_is_encoded_only_as_far_as_the_context_and_one_that_fits_whole(tiny):
    model = served(tiny)
    whole = model.tokenizer.pipeline
    spy = model.tokenizer.pipeline = Mock(wraps=whole)
    with pytest.raises(ContextLengthError, match="maximum context length is 131072 tokens"):
        model.tokenize("7 " * 4_000_000, 131_072, True)
    sizes = [len(call.args[0][0]) for call in spy.encode_batch_fast.call_args_list]
    assert max(sizes) <= 1 << 15
    assert sum(sizes) < 200_000
    text = "the naïve fox " * 5000
    ids = whole.encode(text).ids
    assert model.tokenize(text, len(ids), True) == ids


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{% for i in range(n) %}{% for j in range(n) %}{% endfor %}{% endfor %}", "runs for more"),
        (
            "{% macro f(k) %}{% if k %}{{ f(k - 1) }}{{ f(k - 1) }}{% endif %}{% endmacro %}"
            "{{ f(n // 2000) }}",
            "runs for more",
        ),
        ("{% for i in range(n) %}{{ 'a' * n }}{% endfor %}", "writes more"),
        ("{{ 'a' * n * n }}", "writes more"),
        (
            "{% set s = namespace(text='a') %}"
            "{% for i in range(n) %}{% set s.text = s.text + s.text %}{% endfor %}",
            "writes more",
        ),
        ("{{ n ** (n * n) }}", "too large"),
    ],
)
def test_a_template_that_a_request_makes_endless_is_stopped(tmp_path, monkeypatch, template, words):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1 if "runs" in words else 10)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 1 << 20)
    source = "{% if n %}" + template + "{% endif %}{{ messages[0].content }}"
    model = served(save_chat_tokenizer(tmp_path, source))
    messages = [{"role": "user", "content": "a"}]
    with pytest.raises(RequestError, match=words):
        model.tokenize(Chat(messages, chat_template_kwargs={"n": 99_999}), 1024, False)
    assert model.tokenize(Chat(messages), 1024, False) == model.tokenize("a", 1024, False)
