"""Loading, swapping, evicting and unloading adapters while requests run."""

import gc
import random
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from playhead import EngineError, RequestError, SamplingParams, UnknownAdapterError
from playhead.adapters.spool import Spooled
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import edit_json, random_ids
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.reference import largest_error, scored_reply

PROMPT = random_ids(100)
PARAMS = SamplingParams(max_tokens=40, seed=3, ignore_eos=True)


def tokens(outputs):
    return [token for output in outputs for token in output.tokens]


@pytest.fixture(scope="module")
def solo(tiny, xyz):
    replies = {}
    for name in (None, *xyz):
        with open_engine(tiny) as engine:
            if name:
                engine.load_adapter(name, xyz[name])
            replies[name] = tokens(engine.stream(PROMPT, PARAMS, adapter=name))
    assert len({tuple(reply) for reply in replies.values()}) == 4
    return replies


def load_all(engine, xyz):
    for name, folder in xyz.items():
        engine.load_adapter(name, folder)


def test_g4_new_ranks_need_no_flag_and_no_new_recording(tiny, xyz):
    references = {name: adapted_reference(tiny, folder) for name, folder in xyz.items()}
    with open_engine(tiny) as engine, ThreadPoolExecutor(6) as pool:
        program = engine.core.model.runner.program
        launches = len(program.body), len(program.head)
        load_all(engine, xyz)
        names = random.Random(0).choices("xyz", k=18)
        replies = pool.map(lambda name: scored_reply(engine, PROMPT, adapter=name), names)
        for name, reply in zip(names, replies, strict=True):
            assert largest_error(references[name], reply) < 0.03
            assert reply.system_fingerprint == engine.adapters[name].digest
        assert engine.core.model.runner.program is program
        assert (len(program.body), len(program.head)) == launches
        assert metric(engine, "eager_steps_total") == 0


def test_a1_a_prefix_is_shared_only_by_the_same_weights(tiny, xyz, solo):
    with open_engine(tiny) as engine:
        load_all(engine, xyz)
        for name, cached in [("x", 0), ("y", 0), (None, 0), ("x", 96)]:
            reply = engine.generate(PROMPT, PARAMS, adapter=name)
            assert (tokens(reply.choices), reply.cached_tokens) == (solo[name], cached)

        engine.unload_adapter("x")
        engine.load_adapter("again", xyz["x"])
        reply = engine.generate(PROMPT, PARAMS, adapter="again")
        assert (tokens(reply.choices), reply.cached_tokens) == (solo["x"], 96)


def test_a2_a_swap_leaves_a_running_stream_on_the_old_weights(tiny, xyz, solo, tmp_path):
    folder = shutil.copytree(xyz["x"], tmp_path / "nightly")
    with open_engine(tiny, max_loaded_loras=1) as engine:
        before = engine.load_adapter("nightly", folder)
        with gated(engine) as gate:
            old = engine.stream(PROMPT, PARAMS, adapter="nightly")
            gate.allow(5)
            shutil.copytree(xyz["y"], folder, dirs_exist_ok=True)
            with pytest.raises(RequestError, match="load_inplace"):
                engine.load_adapter("nightly", folder)
            after = engine.load_adapter("nightly", folder, load_inplace=True)
            shutil.rmtree(folder)
            new = engine.stream(PROMPT, PARAMS, adapter="nightly")
        outputs = list(new)
        assert (tokens(outputs), outputs[-1].cached_tokens) == (solo["y"], 0)
        assert tokens(old) == solo["x"]
        assert before.digest != after.digest
        assert metric(engine, "adapter_reloads_total") > 1


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a3_streams_keep_their_slots_while_another_adapter_comes_and_goes(tiny, xyz, solo, backend):
    with open_engine(tiny, max_loras_per_batch=2, max_loaded_loras=2, backend=backend) as engine:
        load_all(engine, {"x": xyz["x"], "y": xyz["y"]})
        with gated(engine) as gate:
            streams = {name: engine.stream(PROMPT, PARAMS, adapter=name) for name in "xy"}
            for _ in range(10):
                engine.load_adapter("z", xyz["z"])
                streams.setdefault("z", engine.stream(PROMPT, PARAMS, adapter="z"))
                gate.allow(2)
                engine.unload_adapter("z")
                gate.allow(1)
        for name, stream in streams.items():
            reply = tokens(stream)
            assert [token.id for token in reply] == [token.id for token in solo[name]]
            assert reply == solo[name] or backend == "torch"


def test_a4_every_way_of_ending_lets_go_of_the_adapter(tiny, xyz):
    with open_engine(tiny, max_running_requests=5) as engine:
        registry = engine.core.registry
        gc.disable()
        try:
            for _ in range(30):
                engine.load_adapter("x", xyz["x"])
                version = weakref.ref(registry.version(registry.find("x").weights))
                end_requests_in_every_way(engine)
                engine.unload_adapter("x")
                with pytest.raises(UnknownAdapterError):
                    engine.generate(PROMPT, adapter="x")
                assert_nothing_held(engine)
                wait_until(lambda: metric(engine, "adapters_resident") == 0)
                wait_until(lambda version=version: version() is None)
        finally:
            gc.enable()
        assert (
            registry.store.spool.size < 2 * (xyz["x"] / "adapter_model.safetensors").stat().st_size
        )


def end_requests_in_every_way(engine):
    with gated(engine) as gate:
        running = engine.stream(PROMPT, PARAMS, adapter="x")
        several = engine.stream(
            PROMPT, SamplingParams(n=4, max_tokens=9, ignore_eos=True), adapter="x"
        )
        queued = engine.stream(PROMPT, PARAMS, adapter="x")
        gate.allow(3)
        running.close()
        queued.close()
    with pytest.raises(RequestError):
        engine.generate([-1], adapter="x")
    assert len(tokens(several)) == 36


def test_a5_a_third_adapter_and_the_base_start_while_two_keep_the_slots_busy(tiny, xyz, solo):
    with open_engine(tiny, max_loras_per_batch=2) as engine:
        load_all(engine, xyz)
        with gated(engine) as gate:
            streams = [(name, engine.stream(PROMPT, PARAMS, adapter=name)) for name in "xyxy"]
            gate.allow(2)
            streams += [(name, engine.stream(PROMPT, PARAMS, adapter=name)) for name in ("z", None)]
            gate.allow(10)
        steps = [{span.adapter for span in step} for step in gate.steps]
        assert None in steps[3]
        assert any(engine.adapters["z"].digest in step for step in steps[: 3 + 8])
        assert max(len(step - {None}) for step in steps) == 2
        assert all(tokens(stream) == solo[name] for name, stream in streams)


def test_steps_go_on_while_an_adapter_is_read(tiny, xyz, solo, monkeypatch):
    with open_engine(tiny) as engine, ThreadPoolExecutor(1) as pool:
        engine.load_adapter("x", xyz["x"])
        backend, reading, resume = (
            engine.core.model.runner.slots.backend,
            *[threading.Event() for _ in "ab"],
        )
        prepare = backend.prepare
        monkeypatch.setattr(
            backend, "prepare", lambda a: (reading.set(), resume.wait(), prepare(a))[2]
        )
        loading = pool.submit(engine.load_adapter, "x", xyz["y"], load_inplace=True)
        assert reading.wait(30)
        assert tokens(engine.stream(PROMPT, PARAMS, adapter="x")) == solo["x"]
        resume.set()
        loading.result()
        assert tokens(engine.stream(PROMPT, PARAMS, adapter="x")) == solo["y"]


@pytest.mark.slow
def test_a_thousand_adapters_share_a_few_places_in_memory(tiny, xyz, solo, tmp_path):
    folder = save_adapter(tmp_path, tiny, r=1, target_modules=["v_proj"])
    short = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
    with open_engine(tiny, max_loras_per_batch=3, max_loaded_loras=4) as engine:
        engine.load_adapter("x", xyz["x"], pinned=True)
        with pytest.raises(RequestError, match="at most 1 adapters can be pinned"):
            engine.load_adapter("y", xyz["y"], pinned=True)
        fresh = {}
        for i in range(1000):
            edit_json(folder / "adapter_config.json", lora_alpha=1 + i / 100)
            engine.load_adapter(f"n{i}", folder)
            if i % 20 == 0:
                fresh[f"n{i}"] = bits(engine.generate(PROMPT[:9], short, adapter=f"n{i}"))
        assert len({info.digest for info in engine.adapters.values()}) == 1001

        with ThreadPoolExecutor(16) as pool:
            again = pool.map(lambda n: bits(engine.generate(PROMPT[:9], short, adapter=n)), fresh)
            assert list(again) == list(fresh.values())
        reloads = metric(engine, "adapter_reloads_total")
        assert tokens(engine.stream(PROMPT, PARAMS, adapter="x")) == solo["x"]
        assert metric(engine, "adapter_reloads_total") == reloads >= 50
        assert (metric(engine, "adapters_resident"), metric(engine, "adapters_registered")) == (
            4,
            1001,
        )


def test_the_adapter_used_longest_ago_is_evicted(tiny, xyz):
    with open_engine(tiny, max_loaded_loras=2) as engine:
        load_all(engine, {"x": xyz["x"], "y": xyz["y"]})
        engine.generate(PROMPT, PARAMS, adapter="x")
        engine.load_adapter("z", xyz["z"])
        for name, reloads in [("x", 0), ("z", 0), ("y", 1), ("z", 1), ("x", 2)]:
            engine.generate(PROMPT, PARAMS, adapter=name)
            assert metric(engine, "adapter_reloads_total") == reloads


def test_a_failing_disk_costs_only_that_adapters_requests(tiny, xyz, solo, monkeypatch):
    def fail(self):
        raise OSError("input/output error")

    with open_engine(tiny, max_loaded_loras=1) as engine:
        load_all(engine, xyz)
        monkeypatch.setattr(Spooled, "read", fail)
        assert tokens(engine.stream(PROMPT, PARAMS, adapter="z")) == solo["z"]
        with pytest.raises(EngineError, match="read back"):
            engine.generate(PROMPT, PARAMS, adapter="x")
        monkeypatch.undo()
        assert tokens(engine.stream(PROMPT, PARAMS, adapter="x")) == solo["x"]
        assert_nothing_held(engine)
