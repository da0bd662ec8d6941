"""PyTorch keeps its mode and its current device for each thread, and an engine has several."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from playhead import SamplingParams
from tests.support.adapters import save_adapter
from tests.support.devices import StandIn
from tests.support.engines import open_engine

PARAMS = SamplingParams(max_tokens=2, seed=1, ignore_eos=True)
SMALL = {"cuda_graph_bs": (1, 2), "cuda_graph_bs_prefill": (4,), "dtype": "float32"}


@pytest.fixture(scope="module")
def dora(tiny, tmp_path_factory):
    """Loading it reads the base's weights from the device."""
    folder = tmp_path_factory.mktemp("dora")
    return save_adapter(folder, tiny, use_dora=True, target_modules=["v_proj"])


@pytest.fixture(scope="module")
def expected(tiny, dora):
    with open_engine(tiny) as engine:
        engine.load_adapter("x", dora)
        return engine.generate([4, 5, 6], PARAMS, adapter="x").choices[0].token_ids


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_an_engine_made_in_inference_mode_runs(tiny, dora, expected, backend):
    with torch.inference_mode(), open_engine(tiny, backend=backend, **SMALL) as engine:
        engine.load_adapter("x", dora)
        assert engine.generate([4, 5, 6], PARAMS, adapter="x").choices[0].token_ids == expected


@pytest.mark.parametrize(
    "settings", [{}, {"disable_cuda_graph": True}, {"backend": "torch"}], ids=str
)
def test_every_thread_uses_the_gpu_that_was_current_at_start(gpu, tiny, dora, expected, settings):
    gpu.module.set_device(1)
    engine = open_engine(tiny, device="cuda", **SMALL, **settings)
    gpu.module.set_device(0)
    with engine, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(engine.load_adapter, "x", dora).result()
        assert engine.generate([4, 5, 6], PARAMS, adapter="x").choices[0].token_ids == expected
    assert gpu.used == {1}
    assert gpu.module.current_device() == 0


def test_graphs_are_captured_largest_first_with_the_collector_paused(monkeypatch, tiny):
    gpu, collecting = StandIn(monkeypatch, "cuda"), []
    capture = gpu.module.graph
    gpu.module.graph = lambda *a, **k: collecting.append(gc.isenabled()) or capture(*a, **k)
    with gpu.open_engine(tiny, **SMALL) as engine:
        graphs = engine.core.model.runner.program.body.graphs
        bucket_of = {replay: bucket for (bucket, _), replay in graphs.items()}
        order = [bucket_of[graph.replay] for graph in gpu.graphs if graph.replay in bucket_of]
        assert order == [4, 4, 2, 2, 1, 1]
        assert collecting == [False] * len(gpu.graphs)
        assert gc.isenabled()
    assert not gpu.live_graphs()
