"""Fair shares and priorities, through a real server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead import SamplingParams
from tests.support.checkpoints import random_ids, save_checkpoint
from tests.support.engines import bits, gated, metric, open_engine, wait_until
from tests.support.servers import serving

SGLANG = {"enable_priority_scheduling": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"))


def order_of_starts(server, calls):
    """Sends calls while a step is held, and returns the length of each prompt as it started."""
    admission = server.engine.core.loop.admission
    with ThreadPoolExecutor(len(calls)) as pool, gated(server.engine) as gate:
        replies = []
        for path, body in calls:
            before = admission.unfinished
            replies.append(pool.submit(server.post, path, **body))
            wait_until(lambda before=before: admission.unfinished > before)
            assert gate.waiting.wait(30)
        gate.open()
        assert [reply.result().status_code for reply in replies] == [200] * len(calls)
    spans = [span for step in gate.steps for span in step]
    return [span.admission.prompt_length for span in spans if span.admission]


def completion(length, **fields):
    return "/v1/completions", {"prompt": random_ids(length), "max_tokens": 2, **fields}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 2, 3, 4]),
        (SGLANG, [1, 3, 2, 4]),
        (SGLANG | {"default_priority_value": 5}, [1, 2, 3, 4]),
        (SGLANG | {"schedule_low_priority_values_first": True}, [1, 4, 2, 3]),
        ({"scheduling_policy": "priority"}, [1, 4, 2, 3]),
    ],
)
def test_each_engines_flag_gives_its_own_order(folder, settings, expected):
    native = {"input_ids": random_ids(4), "sampling_params": {"max_new_tokens": 2}, "priority": -1}
    calls = [completion(1), completion(2), completion(3, priority=1), ("/generate", native)]
    with serving(folder, max_running_requests=1, **settings) as server:
        assert order_of_starts(server, calls) == expected


def test_all_prompts_of_one_call_count_as_one(folder):
    prompts = [random_ids(2, seed) for seed in range(4)]
    native = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 2}}
    with serving(folder, max_running_requests=1) as server:
        for many in (completion(2, n=4), completion(2, prompt=prompts), ("/generate", native)):
            assert order_of_starts(server, [completion(1), many, completion(3)])[:3] == [1, 2, 3]


def test_choices_that_give_their_seats_to_a_newcomer_keep_their_bits(folder):
    heavy = SamplingParams(n=12, max_tokens=24, seed=1, ignore_eos=True)
    short = SamplingParams(max_tokens=3, seed=2, ignore_eos=True)
    with open_engine(folder, max_running_requests=4) as engine:
        alone = bits(engine.generate(random_ids(20), heavy))
        with gated(engine) as gate:
            first = engine.stream(random_ids(20), heavy)
            gate.allow(6)
            second = engine.stream(random_ids(5, 1), short)
            gate.allow(5)
            assert metric(engine, "requests_total", finish_reason="length") == 12 + 1
        outputs = list(first)
        assert [output.finish_reason for output in second][-1] == "length"
        assert metric(engine, "preemptions_total") == 1
    for choice in alone:
        own = [output for output in outputs if output.choice == choice.choice]
        assert [token for output in own for token in output.tokens] == list(choice.tokens)
