"""The Python API."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import playhead
from playhead import AsyncEngine, Chat, EngineError, RequestError, SamplingParams
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine

PARAMS = SamplingParams(max_tokens=20, seed=1, ignore_eos=True)
ENDLESS = SamplingParams(ignore_eos=True)
MESSAGES = [{"role": "user", "content": "hello"}]


def test_a_stream_joins_up_to_the_whole_reply(engine):
    whole = engine.chat(MESSAGES, PARAMS).choices[0]
    outputs = list(engine.stream(Chat(MESSAGES), PARAMS))
    assert "".join(output.text for output in outputs) == whole.text
    assert tuple(token for output in outputs for token in output.tokens) == whole.tokens
    assert [output.finish_reason for output in outputs] == [None] * 19 + ["length"]


def test_threads_and_tasks_get_what_they_would_get_alone(tiny, engine):
    prompts = [random_ids(10 + i, seed=i) for i in range(12)]
    expected = [bits(engine.generate(prompt, PARAMS)) for prompt in prompts]
    with ThreadPoolExecutor(12) as pool:
        assert [*pool.map(lambda p: bits(engine.generate(p, PARAMS)), prompts)] == expected

    async def main():
        async with open_engine(tiny, AsyncEngine) as other:
            replies = await asyncio.gather(*(other.generate(p, PARAMS) for p in prompts))
            pieces = [output.text async for output in other.stream(Chat(MESSAGES), PARAMS)]
            assert "".join(pieces) == (await other.chat(MESSAGES, PARAMS)).text
            return [*map(bits, replies)]

    assert asyncio.run(main()) == expected


def test_dropping_a_stream_or_cancelling_a_task_stops_the_work(tiny):
    with open_engine(tiny) as engine:
        with gated(engine) as gate:
            engine.stream(random_ids(5), ENDLESS)
        assert_nothing_held(engine)
        assert len(gate.steps) <= 1

    async def main():
        async with open_engine(tiny, AsyncEngine) as engine:
            with gated(engine) as gate:
                task = asyncio.create_task(engine.generate(random_ids(5), ENDLESS))
                await asyncio.to_thread(gate.allow, 3)
                task.cancel()
                await asyncio.wait([task])
            assert_nothing_held(engine)
            assert len(gate.steps) == 4

    asyncio.run(main())


def test_closing_a_stream_wakes_its_reader(engine):
    with ThreadPoolExecutor() as pool, gated(engine) as gate:
        stream = engine.stream(random_ids(900, 5), ENDLESS)
        reading = pool.submit(list, stream)
        assert gate.waiting.wait(30)
        stream.close()
    assert reading.result() == []


def test_a_stream_keeps_its_engine_open(tiny):
    assert len(list(open_engine(tiny).stream("hi", PARAMS))) == 20


@pytest.mark.parametrize("prompt", [b"hello", ["a", "b"], MESSAGES])
def test_a_prompt_of_the_wrong_kind_is_told_where_to_go(engine, prompt):
    with pytest.raises(RequestError, match="generate_many"):
        engine.generate(prompt)


def test_a_salt_keeps_a_prefix_to_itself(tiny):
    with open_engine(tiny) as engine:
        hits = [
            engine.generate(
                random_ids(40), SamplingParams(max_tokens=1, cache_salt=salt)
            ).cached_tokens
            for salt in ("a", "b", None, "a", None)
        ]
    assert hits == [0, 0, 0, 32, 32]


def test_without_max_tokens_a_reply_fills_the_context(tiny):
    with open_engine(tiny, context_length=50) as engine:
        choice = engine.generate(np.array(random_ids(20)), ENDLESS).choices[0]
        assert (len(choice.tokens), choice.finish_reason) == (30, "length")
        scoring = SamplingParams(max_tokens=0, score_prompt=True)
        assert len(engine.generate(random_ids(50), scoring).choices[0].prompt_scores) == 49
        assert engine.generate([5], scoring).choices[0].finish_reason == "length"


def test_a_request_larger_than_the_pool_is_refused_at_once(tiny):
    with (
        open_engine(tiny, max_total_tokens=64) as engine,
        pytest.raises(RequestError, match="--max-total-tokens"),
    ):
        engine.generate(random_ids(60), PARAMS)


def test_a_request_that_yields_nan_fails_alone(folder, engine):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][330] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    params = SamplingParams(max_tokens=20, seed=1, ignore_eos=True, logit_bias={330: -100})
    with open_engine(folder) as broken:
        with gated(broken):
            bad, good = (broken.stream(p, params) for p in ([5, 330, 6], random_ids(9)))
        with pytest.raises(EngineError, match="not finite"):
            list(bad)
        tokens = tuple(token for output in good for token in output.tokens)
        assert tokens == engine.generate(random_ids(9), params).choices[0].tokens
        assert metric(broken, "requests_total", finish_reason="error") == 1


def test_when_the_loop_dies_or_closes_requests_fail_instead_of_hanging(tiny):
    with open_engine(tiny) as engine:
        engine.core.model.runner.run = lambda *step: 1 / 0
        for _ in range(2):
            with pytest.raises(EngineError, match="failed"):
                engine.generate("hello")
        assert engine.core.loop.admission.fault
    with open_engine(tiny) as engine:
        stream = engine.stream("hello", SamplingParams(ignore_eos=True, n=128))
    with pytest.raises(EngineError, match="closed"):
        list(stream)


def test_a_program_needs_no_torch_and_may_exit_with_work_running(tiny):
    program = (
        "import sys, playhead\n"
        f"engine = playhead.Engine({str(tiny)!r})\n"
        "stream = engine.stream('hi', playhead.SamplingParams(ignore_eos=True, n=100))\n"
        "next(stream)\n"
        "assert not {'torch', 'transformers', 'fastapi'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_every_public_name_is_documented(request):
    manual = (request.config.rootpath / "docs/python.md").read_text()
    assert [name for name in playhead.__all__ if f"`{name}" not in manual] == []
