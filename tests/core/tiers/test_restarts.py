"""Engines and servers with tiers: what they find after an eviction or a restart, and what not."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from playhead import EngineError, SamplingParams, Settings, SettingsError
from playhead.core.tiers import loading
from playhead.core.tiers.disk import DiskTier
from playhead.runtime import identity
from playhead.server.http.access import Access
from tests.support.adapters import save_adapter
from tests.support.checkpoints import HYBRID, random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until
from tests.support.labels import LABELS
from tests.support.servers import launched, serving
from tests.support.vision import chat, picture, save_vision, tower_in_process

PROMPT = random_ids(105)
PARAMS = SamplingParams(max_tokens=30, seed=1, top_logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("tiers")
    window = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
    return {
        "dense": tiny,
        "window": save_checkpoint(root / "window", "Ministral", **window),
        "hybrid": save_checkpoint(root / "hybrid", "Qwen3_5", **HYBRID),
    }


every_model = pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])


def run(model, disk, prompt=PROMPT, params=PARAMS, **settings):
    with open_engine(model, hicache_dir=disk, **settings) as engine:
        reply = engine.generate(prompt, params)
        assert_nothing_held(engine)
    return reply


def entries(disk):
    return sorted(disk.glob("playhead-prefixes/*/*"), key=lambda path: -path.stat().st_mtime_ns)


@every_model
def test_a_restarted_engine_finds_a_prompt_and_its_reply(models, tmp_path, kind):
    cold = run(models[kind], tmp_path)
    turn = [*PROMPT, *cold.choices[0].token_ids, 5, 6, 7]
    with open_engine(models[kind], hicache_dir=tmp_path, threads=1, max_total_tokens=512) as engine:
        again, later = engine.generate(PROMPT, PARAMS), engine.generate(turn, PARAMS)
        assert (again.cached_tokens, metric(engine, "hicache_hit_tokens_total")) == (96, 96)
    assert bits(again) == bits(cold)
    from_disk = run(models[kind], tmp_path, turn)
    assert (from_disk.cached_tokens, bits(from_disk)) == (128, bits(later))


@every_model
def test_labels_and_a_scored_tail_take_their_prompt_from_disk(models, tmp_path, kind):
    tail = SamplingParams(max_tokens=0, score_prompt=True, logprob_start_len=100, cache_salt="tail")
    found = []
    for _ in range(2):
        with open_engine(models[kind], hicache_dir=tmp_path) as engine:
            decision, scored = engine.choose(PROMPT, LABELS), engine.generate(PROMPT, tail)
            assert_nothing_held(engine)
        found.append((decision.logprobs, bits(scored)))
    assert (decision.cached_tokens, scored.cached_tokens) == (96, 96)
    assert found[0] == found[1]


@every_model
@pytest.mark.parametrize("backend", ["cpu", pytest.param("torch", marks=pytest.mark.slow)])
def test_an_evicted_prefix_comes_back_from_host_memory(models, kind, backend):
    tier = {"hicache_size": 0.1} if backend == "cpu" else {"hicache_ratio": 8}
    limits = {"max_total_tokens": 160, "max_running_requests": 1, "backend": backend}
    with open_engine(models[kind], enable_hierarchical_cache=True, **tier, **limits) as engine:
        cold = engine.generate(PROMPT, PARAMS)
        for seed in (1, 2):
            engine.generate(random_ids(125, seed), PARAMS)
        again = engine.generate(PROMPT, PARAMS)
        assert again.cached_tokens == 96
        assert metric(engine, "hicache_hit_tokens_total") >= 64
    assert again.choices[0].token_ids == cold.choices[0].token_ids
    assert backend != "cpu" or bits(again) == bits(cold)


def test_only_the_same_weights_and_arithmetic_find_a_prefix(folder, tmp_path, monkeypatch):
    disk, copy = tmp_path / "disk", shutil.copytree(folder, tmp_path / "copy")
    run(folder, disk)
    file = copy / "model.safetensors"
    os.utime(file, ns=(1, 1))
    assert run(copy, disk).cached_tokens == 96
    weights = bytearray(file.read_bytes())
    weights[len(weights) // 4 * 2] ^= 1
    file.write_bytes(weights)
    os.utime(file, ns=(1, 1))
    assert run(copy, disk).cached_tokens == 0
    for other in (
        {"dtype": "auto"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "bfloat16"},
        {"hf_overrides": {"rms_norm_eps": 1e-3}},
    ):
        assert run(folder, disk, **other).cached_tokens == 0, other
    assert run(folder, disk, params=replace(PARAMS, cache_salt="x")).cached_tokens == 0
    assert run(folder, disk).cached_tokens == 96
    monkeypatch.setattr(identity, "source_digest", lambda: "another build")
    assert run(folder, disk).cached_tokens == 0


def test_an_adapter_is_known_by_its_weights_and_not_its_name(tiny, tmp_path):
    first, second = (save_adapter(tmp_path / str(seed), tiny, seed) for seed in (1, 2))
    found = []
    for name, adapter in (("x", first), ("x", second), ("y", first)):
        with open_engine(tiny, hicache_dir=tmp_path / "disk") as engine:
            engine.load_adapter(name, adapter)
            found.append(engine.generate(PROMPT, PARAMS, adapter=name).cached_tokens)
    assert [*found, run(tiny, tmp_path / "disk").cached_tokens] == [0, 0, 96, 0]


def cached_tokens(server, prompt=PROMPT):
    reply = server.post("/generate", input_ids=prompt, sampling_params={"max_new_tokens": 2})
    return reply.json()["meta_info"]["cached_tokens"]


@pytest.mark.parametrize("is_admin", [False, True])
def test_a_new_key_in_an_old_ones_place_finds_nothing_of_it(tiny, tmp_path, is_admin):
    found = []
    for key in ("first", "second", "first"):
        access = Access(admin_key=key) if is_admin else Access(api_keys=[key])
        with serving(tiny, key, access, hicache_dir=tmp_path) as server:
            found.append(cached_tokens(server))
    assert found == [0, 0, 96]


def test_a_flush_empties_the_disk_and_later_prefixes_outlast_a_restart(tiny, tmp_path):
    with serving(tiny, hicache_dir=tmp_path) as server:
        cached_tokens(server)
        assert server.post("/flush_cache").status_code == 200
        assert not entries(tmp_path)
        cached_tokens(server, random_ids(50, 1))
    with serving(tiny, hicache_dir=tmp_path) as server:
        assert (cached_tokens(server), cached_tokens(server, random_ids(50, 1))) == (0, 48)


def test_a_request_that_runs_through_a_flush_leaves_nothing(tiny, tmp_path):
    with open_engine(tiny, hicache_dir=tmp_path) as engine, gated(engine) as gate:
        stream = engine.stream(PROMPT, PARAMS)
        gate.allow(2)
        emptied = engine.core.loop.flush_cache()
        gate.open()
        list(stream)
        emptied.result()
    assert not entries(tmp_path)


def test_a_flush_that_cannot_delete_says_so_and_nothing_is_found(tiny, tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError("read-only")

    run(tiny, tmp_path)
    monkeypatch.setattr(shutil, "rmtree", refuse)
    with open_engine(tiny, hicache_dir=tmp_path) as engine:
        with pytest.raises(EngineError, match="could not be emptied"):
            asyncio.run(engine.core.flush_cache())
        assert engine.generate(PROMPT, PARAMS).cached_tokens == 0


@pytest.mark.parametrize(("kind", "found"), [("dense", 64), ("hybrid", 32)])
def test_damaged_pages_end_the_hit_and_are_all_written_again(models, tmp_path, kind, found):
    run(models[kind], tmp_path, PROMPT[:42], replace(PARAMS, max_tokens=1))
    cold = run(models[kind], tmp_path)
    for path in [path for path in entries(tmp_path) if path.suffix == ".0"][4:]:
        os.truncate(path, 500)
    for expected in (found, 96):
        again = run(models[kind], tmp_path)
        assert (again.cached_tokens, bits(again)) == (expected, bits(cold))


def test_a_cached_prefix_that_the_disk_has_lost_is_saved_when_it_is_next_used(tiny, tmp_path):
    with open_engine(tiny, hicache_dir=tmp_path) as engine:
        engine.generate(PROMPT, PARAMS)
        wait_until(lambda: len(entries(tmp_path)) == 8)
        for path in entries(tmp_path):
            path.unlink()
        engine.generate(PROMPT, PARAMS)
    assert run(tiny, tmp_path).cached_tokens == 96


def test_a_disk_that_is_too_small_keeps_the_start_of_a_prompt(tiny, tmp_path):
    run(tiny, tmp_path / "probe")
    size = 12 * (entries(tmp_path / "probe")[0].stat().st_size + 4095 & -4096)
    run(tiny, tmp_path, random_ids(240), hicache_disk_size=size)
    assert sum(path.stat().st_size for path in entries(tmp_path)) <= size
    assert run(tiny, tmp_path, random_ids(240), hicache_disk_size=size).cached_tokens >= 9 * 16


@pytest.mark.parametrize("call", ["get", "put"])
def test_a_disk_that_hangs_holds_up_no_step_and_no_request_for_long(
    tiny, tmp_path, monkeypatch, call
):
    cold, answers = run(tiny, tmp_path), threading.Event()
    monkeypatch.setattr(DiskTier, call, lambda *_: answers.wait() and None)
    monkeypatch.setattr(loading, "_PATIENCE", 0.1)
    with open_engine(tiny, hicache_dir=tmp_path) as engine:
        try:
            assert bits(engine.generate(PROMPT, PARAMS)) == bits(cold)
            assert engine.generate(random_ids(60, 1), PARAMS).choices[0].finish_reason == "length"
            assert_nothing_held(engine)
        finally:
            answers.set()


NEVER_CLOSED = """
import sys, threading
from playhead import Engine, SamplingParams, Settings
from playhead.core.tiers import disk, tiered

model, folder, hangs = sys.argv[1:]
if hangs:
    tiered._CLOSING_SECONDS = 0.1
put = disk.DiskTier.put
# The writes can start only once the program has ended, or never.
wait = threading.Event().wait if hangs else threading.main_thread().join
disk.DiskTier.put = lambda *args: (wait(), put(*args))
engine = Engine(model, Settings(hicache_dir=folder, max_total_tokens=512, threads=1))
engine.generate([*range(1, 106)], SamplingParams(max_tokens=1))
"""


@pytest.mark.parametrize("hangs", ["", "hangs"])
def test_a_program_that_never_closes_its_engine_saves_and_exits(tiny, tmp_path, hangs):
    command = [sys.executable, "-c", NEVER_CLOSED, tiny, tmp_path, hangs]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)
    assert ended.returncode == 0, ended.stderr
    assert "Traceback" not in ended.stderr
    assert len(entries(tmp_path)) == (0 if hangs else 6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hicache_disk_size": 1 << 30}, "needs --hicache-dir"),
        ({"hicache_dir": ""}, "must name a folder"),
        ({"hicache_dir": "x", "disable_radix_cache": True}, "leave one out"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(SettingsError, match=message):
        Settings(**settings)


@pytest.mark.slow
def test_images_are_found_by_their_pixels(tmp_path):
    model, found = save_vision(tmp_path / "model", "gemma3"), []
    with tower_in_process():
        for seed in (1, 2, 1):
            found.append(run(model, tmp_path, chat(picture(seed), "What is this? " * 12)))
    assert found[1].cached_tokens < found[2].cached_tokens
    assert bits(found[2]) == bits(found[0]) != bits(found[1])


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["tp_size", "pp_size"])
def test_ranks_find_their_own_blocks_and_no_other_layouts(models, tmp_path, flag):
    run(models["hybrid"], tmp_path)
    runs = []
    for _ in range(2):
        with open_engine(models["hybrid"], hicache_dir=tmp_path, **{flag: 2}) as engine:
            unfinished = engine.stream(random_ids(9), replace(PARAMS, max_tokens=400))
            runs.append(engine.generate(PROMPT, PARAMS))
            next(unfinished)
    assert ([each.cached_tokens for each in runs], bits(runs[1])) == ([0, 96], bits(runs[0]))


@pytest.mark.slow
def test_servers_share_a_folder_and_outlast_sigterm_and_sigkill(tiny, tmp_path):
    flags = tiny, "--hicache-dir", tmp_path, "--max-total-tokens=1024"
    with launched(*flags) as first, launched(*flags, "--api-server-count=1") as second:
        assert "Tiers" in first.log
        assert cached_tokens(first) == 0
        wait_until(lambda: len(entries(tmp_path)) == 6)
        assert cached_tokens(second) == 96
        cached_tokens(first, random_ids(200, 1))
        first.process.send_signal(signal.SIGKILL)
        cached_tokens(second, random_ids(200, 2))
    with launched(*flags) as restarted:
        assert cached_tokens(restarted, random_ids(200, 2)) == 192
        assert cached_tokens(restarted) == 96
