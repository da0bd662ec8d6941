"""Scenarios T1, G2 and G3: a reply does not depend on its company, the cache or the threads."""

import numpy as np
import pytest

from playhead import SamplingParams
from tests.support.checkpoints import SMOLLM2, random_ids
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine

PROMPT = random_ids(270)
COMMON = {"max_tokens": 40, "ignore_eos": True, "top_logprobs": 3}
PARAMS = {
    "greedy": SamplingParams(temperature=0, **COMMON),
    "seeded": SamplingParams(seed=7, top_p=0.9, frequency_penalty=0.5, n=2, **COMMON),
}


def solo(folder, prompt, params, **settings):
    with open_engine(folder, **settings) as engine:
        return engine.generate(prompt, params)


def others(count):
    return [random_ids(3 + 37 * i % 90, seed=i + 1) for i in range(count)]


@pytest.fixture(scope="module", params=PARAMS)
def case(request, tiny):
    params = PARAMS[request.param]
    return params, bits(solo(tiny, PROMPT, params, threads=1))


@pytest.mark.parametrize("crowd", [2, 46])
def test_in_a_crowd_cold_and_cached(tiny, case, crowd):
    params, expected = case
    with open_engine(tiny, threads=2) as engine:
        for cached in (0, 256):
            replies = engine.generate_many([*others(crowd), PROMPT], params)
            assert (bits(replies[-1]), replies[-1].cached_tokens) == (expected, cached)


@pytest.mark.parametrize("radix", [True, False])
def test_preempted(tiny, case, radix):
    params, expected = case
    with open_engine(tiny, max_total_tokens=368, disable_radix_cache=not radix) as engine:
        with gated(engine) as gate:
            older = engine.stream(random_ids(30, 1), seeded(100))
            gate.allow(1)
            younger = engine.stream(PROMPT, params)
        outputs = list(younger)
        assert metric(engine, "preemptions_total") > 0
        for choice in expected:
            mine = [output for output in outputs if output.choice == choice.choice]
            assert tuple(token for output in mine for token in output.tokens) == choice.tokens
        older.close()
        assert_nothing_held(engine)


@pytest.mark.slow
def test_on_the_real_model():
    params = SamplingParams(seed=5, temperature=0.8, max_tokens=48, ignore_eos=True)
    prompt = "The history of the printing press begins, as everyone knows, with " * 3
    expected = bits(solo(SMOLLM2, prompt, params, threads=1))
    with open_engine(SMOLLM2, threads=2, chunked_prefill_size=19, max_total_tokens=160) as engine:
        replies = engine.generate_many(["One", "Two and", "Three or so", prompt, prompt], params)
        assert metric(engine, "preemptions_total") > 0
    assert replies[-1].cached_tokens > 0
    assert bits(replies[-1]) == bits(replies[-2]) == expected


def test_choices_and_unseeded_requests_differ(engine):
    first, second = engine.generate(PROMPT, PARAMS["seeded"]).choices
    assert first.token_ids != second.token_ids
    unseeded = SamplingParams(**COMMON)
    assert bits(engine.generate(PROMPT, unseeded)) != bits(engine.generate(PROMPT, unseeded))


def assert_matches(backend, outputs, completion):
    """Bit for bit on the cpu backend; PyTorch's own sums depend on the batch."""
    tokens = [token for output in outputs for token in output.tokens]
    expected = list(completion.choices[0].tokens)
    if backend == "cpu":
        assert tokens == expected
    assert [token.id for token in tokens] == [token.id for token in expected]
    np.testing.assert_allclose(
        [t.logprob for t in tokens], [t.logprob for t in expected], atol=1e-4
    )


def seeded(max_tokens):
    return SamplingParams(seed=1, max_tokens=max_tokens, ignore_eos=True)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_with_odd_limits_and_a_ramp_of_clients_every_step_is_a_replay(tiny, backend):
    limits = {"max_running_requests": 13, "chunked_prefill_size": 203, "kv_cache_dtype": "float32"}
    prompts = [random_ids(700 if i % 7 == 3 else 5 + i, seed=i) for i in range(30)]
    with open_engine(tiny, backend=backend, **limits) as engine:
        with gated(engine) as gate:
            streams = []
            for prompt in prompts:
                streams.append(engine.stream(prompt, seeded(35)))
                gate.allow(1)
            gate.open()
            outputs = [list(stream) for stream in streams]
        assert max(len(step) for step in gate.steps) == 13
        assert max(sum(span.end - span.start for span in step) for step in gate.steps) == 203
        assert metric(engine, "graph_replays_total") == len(gate.steps)
        assert metric(engine, "eager_steps_total") == 0
    with open_engine(tiny, kv_cache_dtype="float32", disable_radix_cache=True) as alone:
        for prompt, streamed in zip(prompts, outputs, strict=True):
            assert_matches(backend, streamed, alone.generate(prompt, seeded(35)))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_nan_in_the_arena_and_in_free_pages_reaches_no_reply(tiny, backend):
    settings = {"kv_cache_dtype": "float32", "disable_radix_cache": True}
    with (
        open_engine(tiny, backend=backend, max_total_tokens=432, **settings) as engine,
        open_engine(tiny, **settings) as alone,
    ):
        runner, batches = engine.core.model.runner, set()

        def poisoned(step, masking, run=runner.run):
            runner.program.arena[:] = np.nan
            batches.add(len(step))
            return run(step)

        runner.run = poisoned
        for size in (8, 3, 5, 7):
            assert_nothing_held(engine)
            runner.program.cache[:] = np.nan
            jobs = [(random_ids(17 + i, seed=size + i), seeded(22 + 2 * i)) for i in range(size)]
            with gated(engine):
                streams = [engine.stream(*job) for job in jobs]
            for job, stream in zip(jobs, streams, strict=True):
                assert_matches(backend, list(stream), alone.generate(*job))
        assert batches == set(range(1, 9))
        assert metric(engine, "cache_touched_tokens") >= 0.85 * 432
