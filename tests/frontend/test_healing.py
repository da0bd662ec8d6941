"""A prompt that ends inside a token goes on as the whole text would."""

import re
from dataclasses import replace
from itertools import accumulate

import pytest

from playhead import Chat, SamplingParams
from playhead.frontend.healing import heal
from tests.support.checkpoints import SMOLLM2
from tests.support.engines import bits, open_engine
from tests.support.speculation import always_draft, speculating
from tests.support.vocabularies import LAYOUTS, save_chat_tokenizer, served

HEALED = SamplingParams(token_healing=True, temperature=0, max_tokens=12)
CUT = "the quick brown fox jum"
CODE = (
    "The capital of France is Paris; see https://example.org/naïve.\n\n"
    "def fibonacci(number):\n    if number <= 1:\n        return 世界 + 12\n"
)


def assert_allows_the_whole_text(model, text):
    """At every cut, the text's own tokens are one of the ways to go on."""
    whole = model.tokenizer.encode(text, True)
    healed = 0
    for cut in range(text.index(" ") + 1, len(text) - 4):
        ids = model.tokenizer.encode(text[:cut], True)
        healing = heal(text[:cut], ids, HEALED, model)
        kept = len(healing.ids)
        assert healing.ids == whole[:kept], text[:cut]
        for place in range(kept, len(whole)):
            allowed = (healing.spellings or {}).get(tuple(whole[kept:place]))
            if allowed is None:
                break
            assert whole[place] in allowed, text[:cut]
        spelt = b"".join(map(model.tokenizer.token_bytes, whole[kept:place]))
        assert spelt.startswith(healing.taken.encode())
        healed += bool(healing.taken)
    return healed


def test_a_trained_tokenizer_s_own_spelling_is_always_allowed():
    model = served(SMOLLM2)
    assert assert_allows_the_whole_text(model, CODE) > len(CODE) // 2
    healing = heal("", model.tokenizer.encode("The capital of Fran", False), HEALED, model)
    first = {model.tokenizer.token_text(id) for id in healing.spellings[()].tolist()}
    assert healing.taken == " Fran"
    assert " France" in first
    assert not {" ", " Fred", "Fran"} & first


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_tokenizer_heals(tmp_path, layout):
    model = served(save_chat_tokenizer(tmp_path / "model", "", layout))
    assert assert_allows_the_whole_text(model, "x ab a 12  ab's é a b c d")


def test_the_reply_repeats_the_taken_text_and_does_not_show_it(engine):
    tokenizer = engine.core.served_model.tokenizer
    reply = engine.generate(CUT, replace(HEALED, n=8, temperature=1, seed=1, ignore_eos=True))
    assert reply.prompt_ids == tokenizer.encode("the quick brown fox", True)
    for choice in reply.choices:
        whole = tokenizer.pipeline.decode([*reply.prompt_ids, *choice.token_ids])
        assert whole == CUT + choice.text
    [jumps] = tokenizer.encode(" jumps", False)
    biased = replace(HEALED, logit_bias={jumps: 30}, max_tokens=2)
    assert engine.generate(CUT, biased).text == "ps jumps"
    # The logprobs are those of the whole text.
    scored = engine.generate(f"{CUT}ps jumps", SamplingParams(max_tokens=0, score_prompt=True))
    assert engine.generate(CUT, biased).choices[0].tokens == scored.choices[0].prompt_scores[-2:]


def test_stops_grammars_and_streams_see_only_the_new_text(engine):
    [jumps] = engine.core.served_model.tokenizer.encode(" jumps", False)
    biased = replace(HEALED, logit_bias={jumps: 30})
    assert [output.text for output in engine.stream(CUT, replace(biased, stop="um"))] == [
        "ps",
        " j",
    ]
    bound = engine.generate(CUT, replace(biased, regex="ps?[0-9]{2}")).choices[0]
    assert re.fullmatch("ps[0-9]{2}", bound.text)
    assert bound.token_ids[0] == jumps
    assert engine.generate(CUT, replace(biased, choice=["bo"], min_tokens=1)).text == "bo"
    begun = [{"role": "user", "content": "a"}, {"role": "assistant", "content": CUT}]
    assert engine.generate(Chat(begun, continue_final_message=True), biased).text[:8] == "ps jumps"


def test_a_token_that_is_still_on_a_device_counts(tiny, engine):
    """There, the next step is scheduled before this one's token has reached the host."""
    params = replace(HEALED, temperature=1, seed=1, n=8, max_tokens=5)
    with open_engine(tiny, backend="torch") as overlapping:
        for own in (params, replace(params, regex="[a-z ]+")):
            expected = [choice.token_ids for choice in engine.generate(CUT, own).choices]
            assert [each.token_ids for each in overlapping.generate(CUT, own).choices] == expected


def test_drafts_change_nothing(tiny, engine, monkeypatch):
    always_draft(monkeypatch)
    prompts = [f"{CUT}x {CUT}x {CUT}", "the do", f"{CUT}ps {CUT}"]
    asked = [
        replace(HEALED, temperature=1, seed=3, n=4, regex=regex) for regex in (None, "[a-z ]+")
    ]
    with open_engine(tiny, **speculating("NGRAM")) as drafting:
        for params in asked:
            replies = [each.generate_many(prompts, params) for each in (engine, drafting)]
            assert [*map(bits, replies[0])] == [*map(bits, replies[1])]


def test_an_echo_and_its_offsets_line_up(server):
    [jumps] = server.post("/tokenize", content=" jumps").json()["tokens"]
    asked = {"prompt": CUT, "token_healing": True, "logit_bias": {jumps: 30}, "logprobs": 0}
    for echo, text, offsets in ((True, f"{CUT}ps jumps", [19, 25]), (False, "ps jumps", [0, 2])):
        [choice] = server.post("/v1/completions", echo=echo, max_tokens=2, **asked).json()[
            "choices"
        ]
        assert (choice["text"], choice["logprobs"]["text_offset"][-2:]) == (text, offsets)


@pytest.mark.parametrize("longest", [1, 3])
def test_max_tokens_counts_only_the_tokens_that_go_beyond_the_prompt(engine, longest):
    token_bytes = engine.core.served_model.tokenizer.token_bytes
    params = replace(HEALED, n=16, temperature=1, seed=2, ignore_eos=True, max_tokens=longest)
    for prompt in (CUT, "the quick brown fox", "the do"):
        reply = engine.generate(prompt, params)
        for choice in reply.choices:
            ends = accumulate(
                len(token_bytes(id)) for id in [*reply.prompt_ids[1:], *choice.token_ids]
            )
            assert sum(end > len(prompt) for end in ends) == longest
            assert choice.finish_reason == "length"
