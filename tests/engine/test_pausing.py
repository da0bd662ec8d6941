"""What a pause or an update does to the requests that are running, and to those that come."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest

from playhead import EngineError, ModelError, RequestError, SamplingParams
from playhead.frontend.weight_commands import Pause, UpdateWeights, pause_for
from playhead.runtime import reloading
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, open_engine, wait_until
from tests.support.updates import save_trained

PROMPT = random_ids(40)
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return save_trained(tiny, tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def fresh(trained):
    with open_engine(trained) as engine:
        yield engine


@pytest.fixture
def own(tiny):
    with open_engine(tiny) as engine:
        yield engine


def tokens(outputs):
    return tuple(token for output in outputs for token in output.tokens)


def reply(engine, prompt=PROMPT, length=12):
    return engine.generate(prompt, replace(GREEDY, max_tokens=length)).choices[0].tokens


@contextmanager
def interrupted(engine, command):
    """Yields a stream that has had four steps when a command comes, its future and the gate."""
    loop = engine.core.loop
    with gated(engine) as gate:
        stream = engine.stream(PROMPT, GREEDY)
        gate.allow(3)
        wait_until(loop._commands.empty)
        done = engine.core.updater.submit(command)
        wait_until(lambda: not loop._commands.empty())
        yield stream, done, gate


def test_an_update_waits_for_running_replies_and_holds_new_ones(engine, own, fresh, trained):
    with interrupted(own, UpdateWeights(str(trained), "v2")) as (early, done, gate):
        late = own.stream(PROMPT, GREEDY)
        gate.allow(2)
        assert not done.done()
    assert (tokens(early), early.job.weight_version()) == (reply(engine), "default")
    assert (tokens(late), late.job.weight_version()) == (reply(fresh), "v2")
    assert done.result().paused_requests == 0


def test_updates_take_turns_and_outlast_their_callers(engine, own, tiny, trained, tmp_path):
    async def leave_early():
        call = asyncio.ensure_future(own.core.run_command(UpdateWeights(str(tiny), "v3")))
        await asyncio.sleep(0)
        call.cancel()

    with interrupted(own, UpdateWeights(str(trained), "v2")) as (early, first, _):
        asyncio.run(leave_early())
        refused = own.core.updater.submit(UpdateWeights(str(tmp_path), "v4"))
    assert isinstance(refused.exception(), ModelError)
    assert (first.result().weight_version, own.weight_version) == ("v2", "v3")
    assert tokens(early) == reply(own) == reply(engine)


def test_closing_ends_an_update_that_is_reading(own, trained, monkeypatch):
    def close_and_check(*arguments):
        own.close()
        return check(*arguments)

    check = reloading.check_finite
    monkeypatch.setattr(reloading, "check_finite", close_and_check)
    with pytest.raises(EngineError, match="closed"):
        own.update_weights_from_disk(trained)


@pytest.mark.parametrize("by_update", [False, True])
def test_an_aborted_reply_keeps_its_tokens(engine, own, trained, by_update):
    command = UpdateWeights(str(trained), abort_all_requests=True) if by_update else Pause("abort")
    with interrupted(own, command) as (stream, done, _):
        pass
    done.result()
    outputs = list(stream)
    assert (tokens(outputs), outputs[-1].finish_reason) == (reply(engine)[:4], "abort")
    assert stream.job.weight_version() == "default"
    assert_nothing_held(own)


@pytest.mark.parametrize("mode", ["wait", "retract", "in_place", "keep"])
def test_a_pause_alone_changes_no_reply(engine, own, mode):
    with interrupted(own, pause_for(mode)) as (stream, done, _):
        pass
    assert done.result().paused_requests == (mode != "wait")
    held, dropped = own.stream(PROMPT, GREEDY), own.stream(PROMPT, GREEDY)
    dropped.close()
    own.pause_generation(mode)  # It comes after those.
    status = own.core.loop.status()
    assert (status.is_paused, status.running) == (True, mode == "in_place")
    assert status.unfinished == status.running + status.waiting == 1 + (mode != "wait")
    assert held.job.generated == 0
    own.resume_generation()
    assert tokens(stream) == tokens(held) == reply(engine)
    assert not own.is_paused
    assert_nothing_held(own)


@pytest.mark.parametrize(
    ("mode", "flush_cache"), [("retract", False), ("in_place", True), ("in_place", False)]
)
def test_a_frozen_reply_goes_on_with_the_new_weights(
    engine, own, fresh, trained, mode, flush_cache
):
    with interrupted(own, Pause(mode)) as (stream, done, _):
        pass
    done.result()
    own.update_weights_from_disk(trained, weight_version="v2", flush_cache=flush_cache)
    assert own.is_paused
    own.continue_generation()
    found, start = tokens(stream), reply(engine)[:4]
    assert found[:4] == start
    recomputed = reply(fresh, PROMPT + [token.id for token in start], 8)
    assert (found[4:] == recomputed) == (mode == "retract" or flush_cache)
    assert stream.job.choices[0].weight_versions == [("default", 0, 4), ("v2", 4, 12)]
    assert reply(own) == reply(fresh), "it has left no page for others"
    assert_nothing_held(own)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompt_that_was_half_scored_is_scored_again(tiny, fresh, trained, max_tokens):
    params = replace(GREEDY, max_tokens=max_tokens, score_prompt=True, n=2)
    with open_engine(tiny, chunked_prefill_size=16) as own:
        loop = own.core.loop
        with gated(own) as gate:
            stream = own.stream(PROMPT, params)
            gate.allow(1)
            wait_until(loop._commands.empty)
            done = own.core.updater.submit(Pause("in_place"))
        assert done.result().paused_requests == 2
        assert 0 < max(each.next_row for each in loop.scheduler.running) < len(PROMPT) - 1
        own.update_weights_from_disk(trained)
        own.continue_generation()
        found = [output.prompt_scores for output in stream if output.prompt_scores]
        assert found == [each.prompt_scores for each in fresh.generate(PROMPT, params).choices]
        assert_nothing_held(own)


def test_a_pause_is_no_fault_and_ends_with_the_engine(tiny):
    with open_engine(tiny, watchdog_timeout=1e-6) as engine, ThreadPoolExecutor() as threads:
        with pytest.raises(RequestError, match="mode: must be one of"):
            engine.pause_generation("later")
        engine.pause_generation()
        waiting = threads.submit(engine.generate, PROMPT, GREEDY)
        wait_until(lambda: engine.core.loop.status().waiting)
        assert engine.core.loop.status().fault is None
        engine.close()
        with pytest.raises(EngineError):
            waiting.result()
        with pytest.raises(EngineError):
            engine.continue_generation()


OUTLIVING = """
import sys, threading
from playhead import Engine, Settings

def train():
    threading.main_thread().join()
    print(engine.update_weights_from_disk(sys.argv[2], weight_version="v2"))

engine = Engine(sys.argv[1], Settings(threads=1))
threading.Thread(target=train).start()
"""


def test_a_trainers_thread_can_update_after_the_main_one_has_ended(tiny, trained):
    command = [sys.executable, "-c", OUTLIVING, tiny, trained]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("v2\n", "")
