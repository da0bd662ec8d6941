"""Ctrl-C at any point leaves nothing behind, and neither does `close`."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from playhead import AsyncEngine, EngineError, SamplingParams
from tests.support.checkpoints import save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until

PARAMS = SamplingParams(max_tokens=2, seed=1, ignore_eos=True)
LONG = replace(PARAMS, max_tokens=900)
CALLS = {
    "generate": lambda engine, params: engine.generate("a", params),
    "many": lambda engine, params: engine.generate_many(["a"] * 5, params),
    "stream": lambda engine, params: list(engine.stream("a", params)),
}


@pytest.fixture(scope="module")
def small(tiny):
    with open_engine(tiny, max_running_requests=2, max_queued_requests=2) as engine:
        yield engine


def assert_as_new(engine, expected):
    assert_nothing_held(engine)
    admission = engine.core.loop.admission
    wait_until(lambda: not (admission.unfinished or admission._places or engine.dispatcher._routes))
    assert bits(engine.generate("a", replace(PARAMS, n=4)))[:1] == expected


def interrupted_at(line, call):
    """Returns the interrupt that was raised at the call's so-manieth line, if it has that many."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if frame.f_code.co_name == "__del__":  # Python would only print the interrupt.
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", CALLS)
def test_an_interrupt_at_any_line_leaves_the_engine_as_it_was(small, monkeypatch, name):
    monkeypatch.setattr("playhead.engine.shield._PATIENCE_SECONDS", 0.01)
    expected, kept = bits(small.generate("a", PARAMS)), []
    while interrupt := interrupted_at(len(kept), lambda: CALLS[name](small, PARAMS)):
        kept.append(interrupt)
        assert_as_new(small, expected)
    assert len(kept) > 20


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_the_work_though_its_traceback_is_kept(small, monkeypatch, name):
    expected, before = bits(small.generate("a", PARAMS)), metric(small, "generation_tokens_total")
    cancel, noticed = small.dispatcher._connection.tell, threading.Event()
    # A server or a library of an earlier test may have taken the signal over.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def tell(told):
        noticed.set()
        cancel(told)
        gate.open()

    def press_until_noticed():
        """Python drops an interrupt that lands in a finaliser."""
        gate.allow(3)
        for _ in range(3):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            if noticed.wait(10):
                return
        gate.open()

    with gated(small) as gate:
        monkeypatch.setattr(small.dispatcher._connection, "tell", tell)
        threading.Thread(target=press_until_noticed).start()
        with pytest.raises(KeyboardInterrupt) as kept:
            CALLS[name](small, LONG)
        assert_nothing_held(small)
    assert metric(small, "generation_tokens_total") - before < 900
    assert_as_new(small, expected)
    assert kept.tb


def test_cancelling_a_task_stops_all_its_rows(tiny):
    async def main():
        async with open_engine(tiny, AsyncEngine, max_running_requests=2) as engine:
            with gated(engine) as gate:
                task = asyncio.create_task(engine.generate_many(["a"] * 50, LONG))
                await asyncio.to_thread(gate.allow, 3)
                task.cancel()
                await asyncio.wait([task])
            assert_nothing_held(engine)
            wait_until(lambda: not engine.core.loop.admission.unfinished)
            return metric(engine, "requests_total", finish_reason="cancelled")

    assert asyncio.run(main()) == 4


MEASURE = """
import gc, json, os, pathlib, signal, sys, threading
import llguidance
from playhead import Engine, EngineError, SamplingParams, Settings

def resident():
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

def children():
    return "".join(p.read_text() for p in pathlib.Path("/proc/self/task").glob("*/children"))

gc.disable()
before = resident()
engine = Engine(sys.argv[1], Settings(threads=1))
kept = engine.generate_many(["a b"] * 3, SamplingParams(max_tokens=2, regex="[ab]+"))
kept += [engine.stream("a", SamplingParams(ignore_eos=True, max_tokens=n)) for n in (1, 900)]
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    engine.generate_many(["a"] * 1000, SamplingParams(ignore_eos=True))
except KeyboardInterrupt as interrupt:
    kept.append(interrupt)
used = resident()
engine.close()
print(json.dumps([used - before, resident() - before, children()]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_closing_gives_memory_back_whatever_is_still_referenced(tmp_path):
    words = 100_000
    save_checkpoint(tmp_path, vocab_size=words + 320, hidden_size=96)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {f"word{i}": 320 + i for i in range(words)}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    done = subprocess.run([sys.executable, "-c", MEASURE, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    used, left, children = json.loads(done.stdout)
    assert used > 80 << 20
    assert (left < 25 << 20, children) == (True, "")


def test_a_closed_engine_keeps_no_prefix_and_says_that_it_is_closed(tiny):
    with open_engine(tiny) as engine:
        engine.generate([5] * 40, PARAMS)
        assert_nothing_held(engine)
        tree = engine.core.loop.scheduler.cache.tree
        assert tree.idle
        engine.close()
    assert not tree.idle
    for call in (engine.get_tokenizer, lambda: engine.render("a"), lambda: engine.stream("a")):
        with pytest.raises(EngineError, match="closed"):
            call()
