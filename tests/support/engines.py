"""Ways to look inside a running engine, and to hold it still."""

import queue
import threading
import time
from contextlib import contextmanager

from playhead import Engine, Settings
from tests.support.hardware import ENGINE_DEFAULTS


def open_engine(folder, kind=Engine, **settings):
    """It rounds no activation, unless a test gives a `dtype` or has it quantise the weights."""
    dtype = "auto" if settings.get("quantization") in ("int4", "int8") else "float32"
    defaults = {"max_total_tokens": 8192, "dtype": dtype, **ENGINE_DEFAULTS}
    return kind(folder, Settings(**defaults | settings))


def metric(engine, name, **labels):
    return engine.core.loop.metrics.registry.get_sample_value(f"playhead_{name}", labels) or 0


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def assert_nothing_held(engine):
    scheduler = engine.core.loop.scheduler
    wait_until(lambda: scheduler.idle and scheduler.cache.available == scheduler.cache.size)


def bits(completion):
    """All of a reply that must not depend on its company."""
    return [choice._replace(cached_tokens=0) for choice in completion.choices]


class Gate:
    """Lets the step loop run only as many steps as a test allows."""

    def __init__(self, run):
        self.steps = []
        self._run = run
        self._permits = queue.SimpleQueue()
        self._open = False
        self.waiting = threading.Event()

    def run(self, step, masking=None):
        if not self._open:
            self.waiting.set()
            self._permits.get()
        self.steps.append(step)
        return self._run(step, masking)

    def allow(self, steps):
        """Returns once they have run and the next one is waiting."""
        for _ in range(steps):
            assert self.waiting.wait(30)
            self.waiting.clear()
            self._permits.put(None)
        assert self.waiting.wait(30)

    def open(self):
        self._open = True
        self._permits.put(None)


@contextmanager
def gated(engine):
    runner = engine.core.model.runner
    run = runner.run
    gate = Gate(run)
    runner.run = gate.run
    try:
        yield gate
    finally:
        gate.open()
        runner.run = run


def assert_same_bits_crowded_and_cached(engine, jobs, alone):
    """Runs the jobs at once, and then the last one twice. Returns the crowd's steps."""
    with gated(engine) as gate:
        streams = [engine.stream(prompt, own, adapter=name) for prompt, own, name in jobs]
        gate.open()
        crowded = [[token for out in stream for token in out.tokens] for stream in streams]
    assert crowded == [list(choice.tokens) for [choice] in alone]
    prompt, own, name = jobs[-1]
    cold, cached = (engine.generate(prompt, own, adapter=name) for _ in range(2))
    assert (bits(cold), bits(cached), cached.cached_tokens) == (alone[-1], alone[-1], 16)
    assert_nothing_held(engine)
    return gate.steps
