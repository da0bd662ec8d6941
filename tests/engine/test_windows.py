"""Sliding windows give their pages back, and prefixes are still found."""

import pytest

from playhead import SamplingParams
from playhead.errors import ContextLengthError
from tests.support.checkpoints import random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, metric, open_engine
from tests.support.reference import largest_error, load_reference, reference_logprobs, scored_reply
from tests.support.speculation import always_draft, speculating

LAYERS = ["sliding_attention", "sliding_attention", "full_attention"]
MODELS = {
    "Mistral": {"sliding_window": 64},
    "Gemma3": {"sliding_window": 20, "num_hidden_layers": 3, "layer_types": LAYERS},
}
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, top_logprobs=2)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        name: save_checkpoint(
            tmp_path_factory.mktemp(name), name, max_position_embeddings=4096, **f
        )
        for name, f in MODELS.items()
    }


def test_4000_tokens_under_a_window_of_64_run_in_the_memory_of_300(folders):
    with open_engine(folders["Mistral"], max_total_tokens=300, **EXACT) as engine:
        reply = scored_reply(engine, random_ids(3980), max_tokens=20)
        assert metric(engine, "cache_touched_tokens") <= 304
        assert engine.generate(reply.prompt_ids, GREEDY).cached_tokens == 3968
    assert largest_error(load_reference(folders["Mistral"]), reply) < 5e-3


def test_full_layers_bound_a_request_and_window_layers_lend_them_their_room(folders):
    with open_engine(folders["Gemma3"], max_total_tokens=400) as engine:
        # Of 3 * 25 blocks, each window layer needs 2 pages behind a step and 10 for it.
        assert engine.core.model.plan.longest_request == 16 * (75 - 2 * 12)
        assert engine.generate(random_ids(796), GREEDY).choices[0].finish_reason == "length"
        with pytest.raises(ContextLengthError, match="816 tokens"):
            engine.generate(random_ids(797), GREEDY)


@pytest.mark.parametrize("name", MODELS)
def test_a_hit_a_crowd_and_drafts_change_no_bit(folders, name, monkeypatch):
    always_draft(monkeypatch)
    prompts = [random_ids(200) + random_ids(30 + i, seed=i + 1) for i in range(4)]
    with open_engine(folders[name], disable_radix_cache=True) as engine:
        expected = [bits(engine.generate(prompt, GREEDY)) for prompt in prompts]
    for settings in ({}, {"max_total_tokens": 256}, speculating("STANDALONE", folders["Gemma3"])):
        with open_engine(folders[name], **settings) as engine:
            replies = engine.generate_many(prompts, GREEDY)
            assert [*map(bits, replies)] == expected
            assert [reply.cached_tokens for reply in replies] == [0, 192, 192, 192]
            turn = [*prompts[-1], *replies[-1].choices[0].token_ids, 5, 6]
            assert engine.generate(turn, GREEDY).cached_tokens == 240
            assert_nothing_held(engine)


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "torch"},
        {"backend": "triton"},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
    ],
    ids=["torch", "triton", "ranks"],
)
def test_reused_pages_and_hits_match_transformers_on_every_backend(folders, settings):
    prompt, params = random_ids(70), SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    limits = {"max_total_tokens": 80, "chunked_prefill_size": 16, "max_running_requests": 2}
    with open_engine(folders["Gemma3"], **limits, **EXACT, **settings) as engine:
        replies = [engine.generate(prompt, params) for _ in range(2)]
    assert [reply.cached_tokens for reply in replies] == [0, 64]
    for reply in replies:
        tokens = reply.choices[0].tokens
        logprobs = reference_logprobs(load_reference(folders["Gemma3"]), [*prompt, tokens[0].id])
        for token, expected in zip(tokens, logprobs[-2:], strict=True):
            assert token.logprob == pytest.approx(expected[token.id].item(), abs=1e-4)
