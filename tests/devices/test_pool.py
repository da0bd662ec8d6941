"""Adapters of any size share a device's planned pool."""

import numpy as np
import pytest

from playhead import ModelError, SamplingParams
from playhead.runtime.plan import plan
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.engines import gated, open_engine

RANKS = [4, 40, 8, 24, 48, 16]
# Room for ranks that add up to about 64.
SETTINGS = {"backend": "torch", "max_loras_per_batch": 4, "max_lora_rank": 16}


@pytest.fixture(autouse=True)
def no_spare_room(monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_POOL", 0)
    monkeypatch.setattr(plan, "MAX_RANK", 16)
    monkeypatch.setattr(plan.sizes, "own_tables_bytes", lambda graph, dtype: 0)


def test_adapters_that_do_not_fit_together_take_turns_and_match_solo(tiny, tmp_path):
    params, replies = SamplingParams(max_tokens=30, seed=1, ignore_eos=True), []
    folders = {str(r): save_adapter(tmp_path / str(r), tiny, seed=r, r=r) for r in RANKS}
    for settings in ({}, SETTINGS):
        with open_engine(tiny, kv_cache_dtype="float32", **settings) as engine:
            for name, folder in folders.items():
                engine.load_adapter(name, folder)
            with gated(engine) as gate:
                streams = [engine.stream(random_ids(5), params, adapter=name) for name in folders]
                gate.open()
                replies.append([t[:2] for stream in streams for out in stream for t in out.tokens])
            rank = {info.digest: int(name) for name, info in engine.adapters.items()}
    assert 48 < max(sum(rank[span.adapter] for span in step) for step in gate.steps) <= 64
    np.testing.assert_allclose(*replies, atol=1e-4, rtol=0)


def test_an_adapter_larger_than_the_pool_is_refused_with_the_way_out(tiny, tmp_path):
    folder = save_adapter(tmp_path, tiny, r=100)
    with (
        open_engine(tiny, **SETTINGS) as engine,
        pytest.raises(ModelError, match="--max-lora-rank"),
    ):
        engine.load_adapter("x", folder)
