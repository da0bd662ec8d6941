"""Blocks are copied, read out and written in whole, on every backend and on every rank."""

import ctypes
import mmap
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from playhead import SamplingParams
from playhead.backends.cpu import blocks as host_blocks
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.engines import bits, open_engine

PARAMS = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, top_logprobs=2)
SETTINGS = {
    "cpu": {},
    "torch": {"backend": "torch"},
    "triton": {"backend": "triton"},
    "ranks": {"tp_size": 2},
}


@pytest.fixture(scope="module", params=["dense", "hybrid"])
def folder(request, tiny, tmp_path_factory):
    if request.param == "dense":
        return tiny
    return save_checkpoint(tmp_path_factory.mktemp("hybrid"), "Qwen3_5", **HYBRID)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "ranks")) for name in SETTINGS]
)
def test_a_cached_prefix_that_is_moved_out_and_back_gives_the_same_reply(folder, name):
    limits = {"max_total_tokens": 128, "max_running_requests": 1}
    with open_engine(folder, **limits, **SETTINGS[name]) as engine:
        prompt, blocks = random_ids(17), engine.core.model.runner.program.blocks
        expected = bits([engine.generate(prompt, PARAMS) for _ in range(2)][1])
        used = [*range(1, engine.core.loop.scheduler.cache.pool.touched + 1)]
        spare = [block + len(used) for block in used]

        contents = blocks.read(used)().copy()
        blocks.copy(used, spare)
        blocks.write(used, np.zeros_like(contents))
        assert bits(engine.generate(prompt, PARAMS)) != expected
        assert (blocks.read(spare)() == contents).all()
        blocks.write(used[::-1], contents[::-1])
        reply = engine.generate(prompt, PARAMS)
        assert (bits(reply), reply.cached_tokens) == (expected, 16)


def resident_megabytes(memory):
    pages = (ctypes.c_ubyte * (memory.size // mmap.PAGESIZE))()
    start, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.size)
    assert ctypes.CDLL(None).mincore(start, size, pages) == 0
    return sum(page & 1 for page in pages) * mmap.PAGESIZE >> 20


@pytest.mark.parametrize(("used", "resident"), [(0, 0), (4, 8), (8, 14), (18, 20)])
def test_warming_doubles_the_memory_in_use_within_its_bounds(used, resident, monkeypatch):
    monkeypatch.setattr(host_blocks, "MOST_HEADROOM", 6 << 20)
    sizes = SimpleNamespace(blocks=20, size=1 << 20)
    blocks = host_blocks.HostBlocks(SimpleNamespace(capacity=sizes, blocks=sizes), sizes.size)
    blocks.bytes[:used] = 7
    while blocks.warm(used):
        pass
    assert resident_megabytes(blocks.bytes) == resident
    assert (blocks.bytes[:used] == 7).all()


def test_an_idle_engine_warms_blocks_and_stops_for_a_request(tiny, monkeypatch):
    warming = threading.Event()

    def endless(self, used):
        if used:
            warming.set()
        return True

    monkeypatch.setattr(host_blocks.HostBlocks, "warm", endless)
    with open_engine(tiny) as engine:
        first = engine.generate(random_ids(17), PARAMS)
        assert warming.wait(30)
        assert bits(engine.generate(random_ids(17), PARAMS)) == bits(first)
