"""A scored prompt uses the prefix cache, and gets the bits that it would without."""

import random
from dataclasses import replace

import pytest

from playhead import SamplingParams
from playhead.core.cache.scores import ScoreCache
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.updates import save_trained

WHOLE = SamplingParams(max_tokens=1, temperature=0, score_prompt=True, top_logprobs=1)
CONTEXT = random_ids(70, 8)
MODELS = {
    "dense": ("Llama", {}),
    "hybrid": ("Qwen3_5", HYBRID),
    "window": (
        "Ministral",
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def engines(request, tmp_path_factory):
    """An engine, and one with no prefix cache."""
    family, sizes = MODELS[request.param]
    folder = save_checkpoint(tmp_path_factory.mktemp("scored"), family, **sizes)
    with (
        open_engine(folder, chunked_prefill_size=128) as warm,
        open_engine(folder, disable_radix_cache=True) as cold,
    ):
        yield warm, cold


def cached_tokens(engines, prompt, params):
    warm, cold = (engine.generate(prompt, params) for engine in engines)
    assert bits(warm) == bits(cold)
    assert cold.cached_tokens == 0
    return warm.cached_tokens


def test_a_tail_takes_the_rest_from_the_cache(engines):
    tail = replace(WHOLE, logprob_start_len=len(CONTEXT) - 1, cache_salt="tail")
    prompts = [CONTEXT + random_ids(40, seed) for seed in range(2)]
    assert [cached_tokens(engines, prompt, tail) for prompt in prompts] == [0, 64]
    own, whole = (engines[0].generate(prompts[1], each).choices[0] for each in (tail, WHOLE))
    assert own.prompt_scores == whole.prompt_scores[-40:]


def test_whole_prompts_share_their_scores_until_a_flush(engines):
    params = replace(WHOLE, cache_salt="whole")
    assert [cached_tokens(engines, [*CONTEXT, id], params) for id in (5, 6)] == [0, 64]
    assert cached_tokens(engines, [*CONTEXT, 6], replace(params, top_logprobs=2)) == 0
    assert cached_tokens(engines, [*CONTEXT, 6], replace(params, cache_salt="other")) == 0
    # The last row of the fourth page scores another token.
    assert cached_tokens(engines, [*CONTEXT[:64], CONTEXT[64] ^ 1, 7], params) <= 48
    engines[0].core.loop.flush_cache()
    assert cached_tokens(engines, [*CONTEXT, 6], params) == 0


@pytest.mark.parametrize(("shared", "cached"), [(70, 64), (64, 48)])
def test_choices_that_come_together_compute_their_question_once(engines, shared, cached):
    (warm, cold), params = engines, replace(WHOLE, cache_salt=f"together {shared}")
    prompts = [[*CONTEXT[:shared], 5 + i, *random_ids(30, i)] for i in range(4)]
    replies = warm.generate_many(prompts, params)
    assert [reply.cached_tokens for reply in replies] == [0, cached, cached, cached]
    assert [*map(bits, replies)] == [*map(bits, cold.generate_many(prompts, params))]


def test_a_crowd_of_forking_prompts_gets_the_bits_of_each_alone(tiny, engine):
    draw, prompts, jobs = random.Random(0), [CONTEXT], []
    for seed in range(60):
        kept = draw.choice([15, 16, 17, 32, 33, 48, 49, 70])
        prompts.append(
            draw.choice([CONTEXT, prompts[-1]])[:kept]
            + random_ids(draw.choice([0, 1, 2, 20]), seed)
        )
        fields = draw.choice([{}, {}, {"prompt_logprobs": 2}, {"logprob_token_ids": [7]}])
        start, longest = draw.choice([0, 0, 0, 16, 21, 99]), draw.choice([0, 1, 30])
        params = replace(WHOLE, logprob_start_len=start, max_tokens=longest, **fields)
        jobs.append((prompts[-1], params))
    with open_engine(tiny, max_total_tokens=256, chunked_prefill_size=24) as small:
        small.core.loop.tracker._scores = scores = ScoreCache(20_000)
        with gated(small) as gate:
            streams = [small.stream(*job) for job in jobs]
            gate.open()
            replies = [list(stream) for stream in streams]
        assert_nothing_held(small)
    assert 18_000 < scores.nbytes <= 20_000
    assert metric(small, "preemptions_total")
    starts = [params.logprob_start_len for _, params in jobs]
    assert sum(out[0].cached_tokens > at for out, at in zip(replies, starts, strict=True)) > 5
    for i, ((prompt, params), outputs) in enumerate(zip(jobs, replies, strict=True)):
        [alone] = engine.generate(prompt, replace(params, cache_salt=f"alone {i}")).choices
        assert outputs[0].prompt_scores == alone.prompt_scores
        assert tuple(token for output in outputs for token in output.tokens) == alone.tokens


def test_scores_found_before_a_weight_update_are_not_given_after_it(tiny, tmp_path, monkeypatch):
    trained = save_trained(tiny, tmp_path / "trained")
    with open_engine(tiny) as engine:
        old = engine.generate(CONTEXT, WHOLE).choices[0].prompt_scores
        loop = engine.core.loop
        running = loop.scheduler.running
        with monkeypatch.context() as patch:  # It gets a seat and the old scores, but no step.
            patch.setattr(loop._masker, "prepare", lambda: {*loop.scheduler.waiting, *running})
            stream = engine.stream(CONTEXT, WHOLE)
            wait_until(lambda: running)
            engine.pause_generation("retract")
        engine.update_weights_from_disk(trained)
        engine.continue_generation()
        [output] = stream
    with open_engine(trained) as engine:
        assert (
            old != output.prompt_scores == engine.generate(CONTEXT, WHOLE).choices[0].prompt_scores
        )
