"""Two ranks through the branches for CUDA, with stand-ins for the GPUs and for NCCL."""

import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from playhead import EngineError, SamplingParams
from tests.support.checkpoints import save_checkpoint
from tests.support.devices import StandIn
from tests.support.engines import wait_until
from tests.support.nccl import use_nccl
from tests.support.reference import largest_error, load_reference, scored_reply

SETTINGS = {
    "tp_size": 2,
    "cuda_graph_bs": (1,),
    "cuda_graph_bs_prefill": (4,),
    "dtype": "float32",
    "kv_cache_dtype": "float32",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def gpu(monkeypatch, small_device):
    gpu = StandIn(monkeypatch, "cuda")
    use_nccl(monkeypatch, gpu)
    return gpu


def test_two_ranks_that_share_a_compile_cache_start_answer_and_shut_nccl_down(gpu, model, caplog):
    gpu.module.set_device(1)
    with gpu.open_engine(model, **SETTINGS) as engine:
        leader = engine.loaded.leader
        reply = scored_reply(engine, [4, 5, 6], max_tokens=2)
        environment = Path(f"/proc/{leader.processes._children[1].pid}/environ").read_bytes()
    assert largest_error(load_reference(model), reply) < 1e-4
    assert leader._group._group.aborted.is_set()
    assert not caplog.text  # The abort has not had to wait for its deadline.
    assert gpu.used == {1}
    assert b"CUDA_VISIBLE_DEVICES=0,1" in environment.split(b"\0")


def test_a_rank_lost_during_a_step_gives_an_error_and_no_token_and_the_engine_closes(gpu, model):
    with gpu.open_engine(model, **SETTINGS) as engine, ThreadPoolExecutor(1) as pool:
        leader = engine.loaded.leader
        [child] = leader.processes._children.values()
        child.send_signal(signal.SIGSTOP)
        reply = pool.submit(engine.generate, [4], SamplingParams(max_tokens=1))
        wait_until(lambda: gpu.is_waited_for)
        child.kill()
        with pytest.raises(EngineError, match="rank 1 has gone"):
            reply.result(60)
    assert leader._group._group.aborted.is_set()
