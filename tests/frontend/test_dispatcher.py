"""Replies and metrics do not depend on how far the text side is behind the step loop."""

import io
import pickle
import queue
from dataclasses import replace
from unittest.mock import Mock

import pytest

from playhead import EngineError, SamplingParams
from playhead.frontend.dispatcher import Dispatcher
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.messages import StopsChecked
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, metric, open_engine, wait_until

PROMPT = random_ids(9)
LETTERS = dict.fromkeys(range(70, 90), 50.0)
PARAMS = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, logit_bias=LETTERS, top_logprobs=2)
COUNTED = (
    "generation_tokens_total",
    "request_generation_tokens_sum",
    "inter_token_latency_seconds_count",
    "time_to_first_token_seconds_count",
)


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        plain = ("playhead.messages", "playhead.step", "playhead.errors", "builtins", "numpy")
        assert module.startswith(plain), f"a message holds {module}.{name}"
        return super().find_class(module, name)


def load_plain(data):
    return PlainUnpickler(io.BytesIO(data)).load()


class FarReader:
    """Gets pickled reports, and only when a test lets them through."""

    def __init__(self, engine):
        self._sent = queue.SimpleQueue()
        self.connection = engine.core.connect(lambda report: self._sent.put(pickle.dumps(report)))
        self.dispatcher = engine.dispatcher = Dispatcher(self)
        self.checks = 0

    def submit(self, submission):
        self.connection.submit(load_plain(pickle.dumps(submission)))

    def tell(self, control):
        self.checks += isinstance(control, StopsChecked)
        self.connection.tell(load_plain(pickle.dumps(control)))

    def receive_to_an_end(self):
        while True:
            report = load_plain(self._sent.get(timeout=30))
            self.dispatcher.receive(report)
            if report.ends:
                return


@pytest.fixture
def own(tiny):
    with open_engine(tiny) as engine:
        yield engine


def counts(engine):
    stopped = metric(engine, "requests_total", finish_reason="stop")
    return [stopped, *(metric(engine, name) for name in COUNTED)]


def with_stop(engine, **fields):
    """Parameters whose stop string ends with the reply's eighth token."""
    outputs = list(engine.stream(PROMPT, PARAMS))
    return replace(PARAMS, stop="".join(output.text for output in outputs[4:8]), **fields)


@pytest.mark.parametrize("meanwhile", ["length", "abort", "nothing"])
@pytest.mark.parametrize("max_tokens", [8, 9, 30])
def test_a_stop_that_is_found_late_gives_the_same_outputs_and_counts(
    engine, own, max_tokens, meanwhile
):
    params = with_stop(engine, max_tokens=max_tokens)
    expected = list(engine.stream(PROMPT, params))
    assert [output.finish_reason for output in expected] == [None] * 7 + ["stop"]

    reader = FarReader(own)
    with gated(own) as gate:
        stream = own.stream(PROMPT, params)
        gate.allow(min(12, max_tokens - 1))
        if meanwhile == "abort":
            reader.dispatcher.abort(stream.job)
    if meanwhile != "nothing":
        assert_nothing_held(own)
    reader.receive_to_an_end()
    assert list(stream) == expected
    assert counts(own) == [1, 8, 8, 7, 1]
    assert own.core.loop.admission.unfinished == 0


def test_a_stop_string_that_never_comes_changes_nothing(engine, own):
    reader = FarReader(own)
    for stop, checks in (((), 0), ("\0", 30)):
        stream = own.stream(PROMPT, replace(PARAMS, stop=stop))
        reader.receive_to_an_end()
        assert list(stream) == list(engine.stream(PROMPT, PARAMS))
        assert reader.checks == checks
    assert counts(own) == [0, 60, 60, 58, 2]


def test_logits_that_fail_after_a_stop_do_not_fail_the_request(engine, own):
    params, run, steps = with_stop(engine), own.core.model.runner.run, []

    def spoilt(step, masking):
        steps.append(result := run(step, masking)())
        if len(steps) == 10:
            result.logprobs[:] = float("nan")
        return lambda: result

    own.core.model.runner.run, reader = spoilt, FarReader(own)
    stream = own.stream(PROMPT, params)
    wait_until(lambda: len(steps) == 10 and own.core.loop.scheduler.idle)
    reader.receive_to_an_end()
    assert list(stream) == list(engine.stream(PROMPT, params))


def test_a_reader_that_goes_loses_only_its_own_requests(engine, own):
    with gated(own) as gate:
        stays = own.stream(PROMPT, PARAMS)
        reader = FarReader(own)
        left = own.stream(PROMPT, replace(PARAMS, stop="\0", n=2))
        gate.allow(5)
        reader.connection.close()
    assert list(stays) == list(engine.stream(PROMPT, PARAMS))
    assert metric(own, "requests_total", finish_reason="cancelled") == len(left.job.choices)
    assert own.core.loop.admission.unfinished == 0


@pytest.fixture
def threaded(tiny, monkeypatch):
    """An engine that makes its text on a thread, as those on devices do."""
    monkeypatch.setattr("playhead.backends.cpu.backend.CpuBackend.steps_in_flight", 2)
    with open_engine(tiny) as engine:
        yield engine


def test_a_stop_string_ends_a_request_that_nobody_is_reading(engine, threaded):
    params, told = with_stop(engine, max_tokens=None), []
    connection = threaded.dispatcher._connection
    tell = connection.tell
    connection.tell = lambda control: (tell(control), told.append(control))
    with gated(threaded) as gate:
        stream = threaded.stream(PROMPT, params)
        gate.allow(9)
        wait_until(lambda: any(checked.stops for checked in told))
    wait_until(lambda: not threaded.core.loop.admission.unfinished)
    assert len(gate.steps) == 10
    assert list(stream) == list(engine.stream(PROMPT, params))


def test_the_thread_that_makes_text_can_close_the_engine_as_a_collection_would(tiny, monkeypatch):
    with open_engine(tiny) as engine:
        add = Detokenizer.add
        monkeypatch.setattr(Detokenizer, "add", lambda *given: (engine.close(), add(*given))[1])
        with pytest.raises(EngineError, match="closed"):
            engine.generate("a", replace(PARAMS, stop=["never"]))


@pytest.mark.parametrize("kind", [ValueError, BaseException])
def test_a_fault_in_making_text_fails_requests_instead_of_hanging(threaded, monkeypatch, kind):
    monkeypatch.setattr(Detokenizer, "add", Mock(side_effect=kind))
    with pytest.raises(EngineError, match="making text has failed"):
        threaded.generate("a", PARAMS)
