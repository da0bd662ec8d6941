"""Device graphs, on a stand-in that freezes each launch's arguments and runs steps late."""

from functools import cache

import numpy as np
import pytest
import torch

from playhead import EngineError, SamplingParams, SettingsError
from playhead.backends.device.runtime import Runtime
from playhead.backends.triton import rowwise
from tests.support.adapters import save_adapter
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.devices import CaptureError, HostSyncError, Peak, StagingError, StandIn
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.mtp import save_with_mtp
from tests.support.speculation import always_draft, speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
SMALL = {"cuda_graph_bs": (1, 2, 4), "cuda_graph_bs_prefill": (8, 20), **EXACT}
PARAMS = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, repetition_penalty=1.5)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("model"), "Qwen3", num_hidden_layers=1)


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), model)


@pytest.fixture(scope="module")
def solo(model, adapter):
    with open_engine(model, kv_cache_dtype="float32") as engine:
        engine.load_adapter("x", adapter)
        yield engine


def assert_as_solo(solo, stream):
    job = stream.job
    found = [token[:2] for output in stream for token in output.tokens]
    reply = solo.generate(job.prompts[0], job.params, adapter=job.digest() and "x")
    np.testing.assert_allclose(found, [t[:2] for t in reply.choices[0].tokens], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_replays_at_each_buckets_edges_give_the_eager_bits(gpu, model, adapter):
    params = SamplingParams(max_tokens=1, seed=1, score_prompt=True)
    cases = [(1, "x"), (2, None), (3, "x"), (4, None), (5, None), (8, "x"), (9, "x"), (21, None)]
    replies = []
    for eager in (False, True):
        with gpu.open_engine(model, disable_cuda_graph=eager, **SMALL) as engine:
            engine.load_adapter("x", adapter)
            replies.append(
                [bits(engine.generate(random_ids(n, n), params, adapter=a)) for n, a in cases]
            )
            assert len(gpu.graphs) == 2 * 2 * 5  # Body and head, with and without adapters.
            by_bucket = [
                metric(engine, "bucket_replays_total", bucket=b) for b in ["1", "2", "4", "8", "20"]
            ]
            assert by_bucket == [0] * 5 if eager else by_bucket == [2, 1, 2, 2, 2]
            assert metric(engine, "padded_tokens_total") == 1 + 3 + 11
    assert replies[0] == replies[1]


def test_a_step_is_one_copy_and_starts_before_the_last_has_ended(gpu, model, solo):
    with gpu.open_engine(model, **SMALL) as engine:
        runner, waiting = engine.core.model.runner, []
        run = runner.run
        runner.run = lambda *step: (waiting.append(bool(gpu.queue)), run(*step))[1]
        assert_as_solo(solo, engine.stream(random_ids(3), PARAMS))
        assert waiting == [False, True, True]
        assert gpu.copies_to_device == 3


HAZARDS = {
    "item": (HostSyncError, lambda x, cuda: x.sum().item()),
    "nonzero": (HostSyncError, lambda x, cuda: x.nonzero()),
    "a mask": (HostSyncError, lambda x, cuda: x[x > 0]),
    "tolist": (HostSyncError, lambda x, cuda: x.tolist()),
    "synchronize": (HostSyncError, lambda x, cuda: cuda.synchronize()),
    "an event": (HostSyncError, lambda x, cuda: cuda.Event().synchronize()),
    "empty": (CaptureError, lambda x, cuda: torch.empty(4)),
    "new_empty": (CaptureError, lambda x, cuda: x.new_empty(4)),
    "a hidden copy": (CaptureError, lambda x, cuda: x.T.contiguous()),
    "mm without out": (CaptureError, lambda x, cuda: torch.mm(x, x.T)),
    "empty_cache": (CaptureError, lambda x, cuda: cuda.empty_cache()),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_the_stand_in_fails_a_capture_that_waits_or_allocates(gpu, model, monkeypatch, name):
    error, hazard = HAZARDS[name]

    def unsafe(op, frame):
        view = frame.memory.view(op.inputs[0])
        yield lambda: hazard(view, gpu.module)

    monkeypatch.setattr(rowwise, "gated_launches", unsafe)
    with pytest.raises(error):
        gpu.open_engine(model, **SMALL)


def test_the_stand_in_fails_a_staging_buffer_that_is_used_again_too_soon(
    gpu, model, monkeypatch, caplog
):
    """One buffer for each size is enough only if a step ends before the next one starts."""
    monkeypatch.setattr(Runtime, "staging", cache(Runtime.staging))
    with gpu.open_engine(model, **SMALL) as engine, pytest.raises(EngineError):
        engine.generate(random_ids(3), PARAMS)
    assert StagingError in [record.exc_info[0] for record in caplog.records if record.exc_info]


@pytest.mark.slow
def test_g3_nan_in_the_arena_and_in_free_pages_reaches_no_reply(gpu, model, adapter, solo):
    limits = {"max_total_tokens": 240, "disable_radix_cache": True, "cuda_graph_bs": (2, 4, 8)}
    with gpu.open_engine(model, cuda_graph_bs_prefill=(32,), **limits, **EXACT) as engine:
        engine.load_adapter("x", adapter)
        runner, batches = engine.core.model.runner, set()
        program, run = runner.program, runner.run

        def poisoned(step, masking):
            for memory in (program.arena, program.body._frame.floats):
                gpu.queue.append(lambda memory=memory: memory.fill_(np.nan))
            batches.add(len(step))
            return run(step)

        runner.run = poisoned
        for lengths in ([2, 3, 4, 5, 6, 7, 8, 9], [2, 2, 2], [2] * 5, [2] * 7):
            assert_nothing_held(engine)
            program.cache[:] = np.nan
            with gated(engine):
                streams = [
                    engine.stream(
                        random_ids(1 + i % 2, i),
                        SamplingParams(max_tokens=count, seed=1, ignore_eos=True),
                        adapter="x" if i == 1 else None,
                    )
                    for i, count in enumerate(lengths)
                ]
            for stream in streams:
                assert_as_solo(solo, stream)
        assert batches == set(range(1, 9))


def test_snapshots_are_copied_in_order_with_the_steps_in_flight(gpu, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": HYBRID["layer_types"][:2]}
    folder = save_checkpoint(tmp_path, "Qwen3_5", **HYBRID | layers)
    with gpu.open_engine(folder, **SMALL) as engine, open_engine(folder, **EXACT) as solo:
        # The reply passes a page boundary, and its next token is in flight when that is copied.
        params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)
        first = engine.generate(random_ids(14), params)
        prompt = [*first.prompt_ids, *first.choices[0].token_ids]
        assert_as_solo(solo, engine.stream(prompt, SamplingParams(max_tokens=1, seed=1)))
        assert metric(engine, "cached_tokens_total") == 16
        assert_nothing_held(engine)


def test_a_cached_prefix_a_long_prompt_and_a_stream_share_steps(gpu, model, solo):
    with gpu.open_engine(model, disable_cuda_graph_padding=True, **SMALL) as engine:
        assert_as_solo(solo, engine.stream(random_ids(18), PARAMS))
        with gated(engine):
            streams = [engine.stream(prompt, PARAMS) for prompt in ([4, 5], random_ids(50))]
        for stream in streams:
            assert_as_solo(solo, stream)
        assert metric(engine, "cached_tokens_total") == 16
        assert metric(engine, "padded_tokens_total") == metric(engine, "eager_steps_total") == 0


def test_routing_and_drafting_are_replayed_from_graphs_too(gpu, tmp_path, monkeypatch):
    always_draft(monkeypatch)
    save_with_mtp(tmp_path, num_hidden_layers=1, first_k_dense_replace=0)
    params = SamplingParams(max_tokens=5, seed=1, logit_bias={40: 14, 41: 12})
    with (
        gpu.open_engine(
            tmp_path, **speculating("NEXTN", speculative_num_steps=2), **SMALL
        ) as engine,
        open_engine(tmp_path, kv_cache_dtype="float32") as solo,
    ):
        assert_as_solo(solo, engine.stream(random_ids(3), params))
        assert metric(engine, "spec_accepted_tokens_total") > 0
    assert len(gpu.graphs) == 2 * 2 * (5 + 3)


def test_recurrent_layers_are_replayed_from_graphs_and_their_padding_holds_nan(gpu, tmp_path):
    fields = {"num_hidden_layers": 1, "layer_types": ["linear_attention"]}
    fields |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    folder = save_checkpoint(tmp_path, "Qwen3_5", **HYBRID | fields)
    with gpu.open_engine(folder, **SMALL) as engine, open_engine(folder) as solo:
        program = engine.core.model.runner.program
        program.arena.fill_(torch.nan)
        program.cache.fill_(torch.nan)
        with gated(engine):
            streams = [engine.stream(random_ids(n, n), PARAMS) for n in (35, 2, 3)]
        for stream in streams:
            assert_as_solo(solo, stream)
        assert metric(engine, "padded_tokens_total") > 0
    assert gpu.graphs


@pytest.mark.parametrize("graphs", [True, False])
def test_xpu_never_touches_a_cuda_class(monkeypatch, model, solo, graphs):
    def forbidden(*args, **kwargs):
        raise AssertionError("CUDA was used")

    for name in ("CUDAGraph", "graph", "graph_pool_handle", "Stream", "Event", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, forbidden)
    xpu = StandIn(monkeypatch, "xpu", graphs)
    with xpu.open_engine(model, **SMALL) as engine:
        assert_as_solo(solo, engine.stream(random_ids(3), PARAMS))
        said = "from 20 device graphs" if graphs else "has no device graphs for xpu"
        assert engine.summary["Graph"].endswith(said)
        assert metric(engine, "eager_steps_total") == 0


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.slow
def test_g6_full_of_the_longest_requests_it_stays_within_the_plan(model, backend):
    longest = 24 if backend == "triton" else 1024
    limits = {
        "max_running_requests": 3,
        "context_length": longest,
        "max_total_tokens": 3 * longest + 48,
    }
    with Peak() as counted:
        engine = open_engine(model, backend=backend, quantization="int8", **limits)
    with engine:
        runner, memory, seats = engine.core.model.runner, engine.core.model.plan.memory, set()
        run = runner.run

        def watched(step, masking):
            seats.update(span.seat for span in step)
            with counted:
                return run(step)

        runner.run = watched
        params = SamplingParams(max_tokens=2, top_p=0.5, frequency_penalty=1, ignore_eos=True)
        engine.generate_many([random_ids(longest - 2, seed) for seed in range(3)], params)
    planned = memory.total - memory.reserve
    assert len(seats) > 1
    assert (
        planned - memory.step - memory.graphs < counted.peak <= planned + (256 << 10)
    )  # A packet and its staging.


def test_g6_a_small_budget_is_refused_before_anything_is_recorded(gpu, model):
    itemised = r"weights \+ .* cache \+ .* adapters \+ .* arena \+ .* step \+ .* reserve = "
    with pytest.raises(SettingsError, match=itemised + ".* only 512 MiB is free"):
        gpu.open_engine(model, device_memory=512 << 20)
    assert not gpu.graphs
