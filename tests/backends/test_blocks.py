"""Blocks are copied, read out and written in whole, on every backend and on every rank."""

import numpy as np
import pytest

from playhead import SamplingParams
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
