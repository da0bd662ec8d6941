"""Two ranks through the branches for CUDA, with stand-ins for the GPUs and for NCCL."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from playhead import EngineError, SamplingParams, Settings, SettingsError
from playhead.backends.device.runtime import Runtime
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton import recording
from playhead.runtime.parallel import nccl
from playhead.runtime.parallel.nccl import NcclGroup
from playhead.runtime.parallel.processes import FollowerProcesses
from tests.support.checkpoints import save_checkpoint, save_tokenizer
from tests.support.devices import StandIn
from tests.support.engines import wait_until
from tests.support.families import random_family
from tests.support.nccl import Nccl, use_nccl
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
    """Its vocabulary is large enough to be divided between the ranks."""
    return save_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, vocab_size=1100)


@pytest.fixture
def gpu(monkeypatch, small_device):
    gpu = StandIn(monkeypatch, "cuda")
    use_nccl(monkeypatch, gpu)
    return gpu


def test_two_ranks_that_share_a_compile_cache_start_answer_and_shut_nccl_down(gpu, model, caplog):
    gpu.module.set_device(1)
    with gpu.open_engine(model, **SETTINGS) as engine:
        leader = engine.core.model.leader
        reply = scored_reply(engine, [4, 5, 6], max_tokens=2)
        environment = Path(f"/proc/{leader.processes._children[1].pid}/environ").read_bytes()
    assert largest_error(load_reference(model), reply) < 1e-4
    assert leader._group._group.aborted.is_set()
    assert not caplog.text  # The abort has not had to wait for its deadline.
    assert gpu.used == {1}
    assert b"CUDA_VISIBLE_DEVICES=0,1" in environment.split(b"\0")


@pytest.mark.slow
def test_a_sharded_cache_passes_the_self_check_and_is_replayed_from_graphs(gpu, tmp_path):
    model = random_family(
        "deepseek_v32",
        num_hidden_layers=1,
        index_topk=2,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    sharded = {"decode_context_parallel_size": 2, "context_length": 300}
    with gpu.open_engine(tmp_path, **SETTINGS, **sharded) as engine:
        assert largest_error(model, scored_reply(engine, [4, 5, 6, 7], max_tokens=2)) < 1e-4


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("gathers", [True, False])
def test_an_all_to_all_stays_within_its_group(monkeypatch, gathers):
    """Rank 3 of four. Here it is sent twice what it has sent."""

    def doubling(_, out, x, output_sizes, input_sizes, options):
        assert output_sizes == input_sizes == [0, 0, 1, 1]
        assert len(out) == len(x) == 2
        out.copy_(2 * x)

    monkeypatch.setattr(nccl, "_GATHERED_BYTES", 2 * 3 * 12 * 4)  # Three rows at a time.
    monkeypatch.setattr(Nccl, "allreduce", Mock())
    monkeypatch.setattr(Nccl, "alltoall_base", doubling)
    settings = Settings(tp_size=4, decode_context_parallel_size=2)
    group = NcclGroup(Runtime(PLATFORMS["cuda"]), 3, settings, [])
    x, out = torch.randn(8, 6 if gathers else 12), torch.empty(8, 12)
    group.exchange(gathers, x, out, among=2)
    assert torch.equal(out, 2 * x.repeat(1, 1 + gathers))


def test_a_rank_lost_during_a_step_gives_an_error_and_no_token_and_the_engine_closes(gpu, model):
    with gpu.open_engine(model, **SETTINGS) as engine, ThreadPoolExecutor(1) as pool:
        leader = engine.core.model.leader
        [child] = leader.processes._children.values()
        child.send_signal(signal.SIGSTOP)
        reply = pool.submit(engine.generate, [4], SamplingParams(max_tokens=1))
        wait_until(lambda: gpu.is_waited_for)
        child.kill()
        with pytest.raises(EngineError, match="rank 1 has gone"):
            reply.result(60)
    assert leader._group._group.aborted.is_set()


@pytest.mark.slow
def test_a_rank_lost_while_kernels_compile_ends_the_start(gpu, model, monkeypatch):
    children, start = [], FollowerProcesses.start

    def start_and_note(processes, orders):
        start(processes, orders)
        children.append(processes._children[orders.rank])

    monkeypatch.setattr(FollowerProcesses, "start", start_and_note)
    monkeypatch.setattr(recording, "_compile", lambda *given: children[0].kill())
    with pytest.raises(SettingsError, match="rank 1 has gone while it started"):
        gpu.open_engine(model, **SETTINGS)


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(("nodes", "interface"), [(1, "lo"), (2, None)])
def test_nccl_is_kept_to_loopback_only_if_every_rank_is_on_one_node(monkeypatch, nodes, interface):
    """A rank on node 0 may reach rank 0 by loopback, and must still reach the other nodes."""
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(Nccl, "allreduce", Mock())
    settings = Settings(tp_size=4, nnodes=nodes, dist_init_addr="0.0.0.0:5000")
    NcclGroup(Runtime(PLATFORMS["cuda"]), 1, settings, [])
    assert os.environ.get("NCCL_SOCKET_IFNAME") == interface


def parts_of(x):
    """Four ranks' parts, of sizes so far apart that the order of their sum shows."""
    return [x, 300 * x.roll(1, 1), -300 * x.roll(2, 1), x.roll(3, 1) / 7]


def ring_sum(group, tensors, options):
    """As in NCCL's ring, where a row's place decides which rank its sum starts from."""
    [x] = tensors
    if x.ndim == 2:
        parts = parts_of(x)
        for row in range(len(x)):
            x[row] = sum(parts[(row + rank) % 4][row] for rank in range(4))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("deterministic", [True, False])
def test_deterministic_inference_adds_four_ranks_in_their_order(monkeypatch, deterministic):
    monkeypatch.setattr(nccl, "_GATHERED_BYTES", 3 * 4 * 64 * 2)  # Three rows at a time.
    monkeypatch.setattr(Nccl, "allreduce", ring_sum)
    monkeypatch.setattr(
        Nccl, "_allgather_base", lambda _, out, x, options: out.copy_(torch.cat(parts_of(x)))
    )
    settings = Settings(tp_size=4, enable_deterministic_inference=deterministic)
    group = NcclGroup(Runtime(PLATFORMS["cuda"]), 0, settings, [])
    x = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    total, joined = torch.empty_like(x), x.new_empty(8, 4 * 64)
    group.exchange(False, x, total)
    group.exchange(True, x, joined)
    a, b, c, d = parts_of(x)
    assert torch.equal(total, a + b + c + d) == deterministic
    assert torch.equal(joined, torch.cat([a, b, c, d], 1))


def test_pytorchs_backends_have_the_methods_that_the_stand_in_has():
    """NCCL's class inherits them from this one, which a build with no CUDA has too."""
    backend = torch._C._distributed_c10d.Backend
    wanted = {
        "allreduce": r"tensors: \S*Tensor\], opts: \S*AllreduceOptions",
        "_allgather_base": r"output: \S*Tensor, input: \S*Tensor, opts: \S*AllgatherOptions",
        "alltoall_base": r"output_split_sizes: .*input_split_sizes: .*opts: \S*AllToAllOptions",
        "abort": r"abort\(self: [\w.]+\) -> None",
    }
    for name, signature in wanted.items():
        assert hasattr(Nccl, name)
        assert re.search(signature, getattr(backend, name).__doc__), name
