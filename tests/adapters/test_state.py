"""Adapter changes outlast the server: `--state-dir`."""

import asyncio
import errno
import json
import os
import shutil
import stat
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from playhead import (
    AsyncEngine,
    EngineError,
    ModelError,
    RequestError,
    SettingsError,
    UnknownAdapterError,
)
from playhead.cli.adapter_state import launch_flags, open_state, restore_adapters
from playhead.cli.launch_adapters import AdapterLauncher, LaunchAdapter
from playhead.server.durable_adapters import DurableAdapters
from tests.support.checkpoints import edit_json, random_ids
from tests.support.engines import open_engine
from tests.support.hub import hub_serving, use_hub
from tests.support.servers import launched

GOLDEN = Path(__file__).parents[1] / "golden" / "state" / "1"
MODEL = "team/tiny"
WEIGHTS = "adapter_model.safetensors"


class Run:
    """One life of a server, as its adapter routes see it."""

    def __init__(self, engine, durable, summary):
        self.engine, self.durable, self.summary = engine, durable, summary

    def load(self, name, path, **options):
        return asyncio.run(self.durable.load_adapter(name, str(path), **options))

    def unload(self, name):
        asyncio.run(self.durable.unload_adapter(name))

    @property
    def served(self):
        return list(self.engine.adapters.values())

    @property
    def digests(self):
        return {info.name: info.digest for info in self.served}


@pytest.fixture(scope="module")
def shared_engine(tiny):
    with open_engine(tiny, AsyncEngine) as engine:
        yield engine


@pytest.fixture
def state_dir(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(shared_engine, state_dir):
    @contextmanager
    def start(*flags, folder=state_dir, root=None, engine=shared_engine, names=(MODEL,)):
        listed = [LaunchAdapter(name, str(path), *pinned) for name, path, *pinned in flags]
        try:
            with open_state(folder and str(folder), MODEL, "127.0.0.1", 8000) as state:
                durable = DurableAdapters(engine.core.registry, state, launch_flags(listed), root)
                yield Run(
                    engine,
                    durable,
                    restore_adapters(AdapterLauncher(engine), durable, listed, names),
                )
        finally:
            for name in engine.adapters:
                engine.core.registry.unload(name)

    return start


@pytest.fixture(scope="module")
def digest(engine, xyz):
    digests = {
        name: engine.load_adapter("any", xyz[name], load_inplace=True).digest for name in xyz
    }
    engine.unload_adapter("any")
    return digests


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("playhead.cli.adapter_state._PATIENCE_SECONDS", 0)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def copy_of(state_dir, file):
    (found,) = (p for p in state_dir.glob("adapter-files/*") if p.read_bytes() == file.read_bytes())
    return found


def record_of(state_dir, name):
    records = state_dir.glob("adapter-records/*")
    return next(path for path in records if json.loads(path.read_text())["name"] == name)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_same_command_serves_the_same_adapters_after_kill_9(tiny, xyz, tmp_path, ranks):
    def replies(server):
        cards = server.http.get("/v1/models").json()["data"]
        body = {"prompt": random_ids(20), "max_tokens": 4, "temperature": 0, "logprobs": 0}
        answers = (server.post("/v1/completions", model=c["id"], **body).json() for c in cards)
        return [
            (card["id"], card["root"], answer["system_fingerprint"], answer["choices"])
            for card, answer in zip(cards, answers, strict=True)
        ]

    def script(server):
        load = "/load_lora_adapter"
        yield server.post(load, lora_name="swapped", lora_path=str(nightly), load_inplace=True)
        yield server.post("/unload_lora_adapter", lora_name="withdrawn")
        yield server.post(load, lora_name="new", lora_path=str(xyz["z"]), pinned=True)

    nightly = shutil.copytree(xyz["y"], tmp_path / "nightly")
    flags = [f"{name}={xyz['x']}" for name in ("swapped", "withdrawn", "untouched")]
    command = [tiny, "--tp-size", ranks, "--served-model-name", "tiny", "--lora-paths", *flags]
    with launched(*command) as server:
        assert [response.status_code for response in script(server)] == [200] * 3
        before = replies(server)
        server.process.kill()
    assert [name for name, *_ in before] == ["tiny", "swapped", "untouched", "new"]

    shutil.copytree(xyz["x"], nightly, dirs_exist_ok=True)
    with launched(*command) as server:
        assert replies(server) == before
        assert "Restored loaded swapped, new; unloaded withdrawn\n" in server.log
        assert server.post("/v1/completions", model="withdrawn", prompt="a").status_code == 404
        assert [response.status_code for response in script(server)] == [200] * 3


def test_a_crash_at_any_moment_leaves_the_state_before_or_after(start, state_dir, xyz, monkeypatch):
    crashes, flags = {}, [("a", xyz["x"])]

    def crash_here(call):
        def calling(*arguments, **options):
            files = tuple(sorted(contents(state_dir).items()))
            crashes.setdefault(files, set()).add(len(states))
            return call(*arguments, **options)

        return calling

    with start(*flags) as run, monkeypatch.context() as patch:
        states = [run.served]
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, crash_here(getattr(os, name)))
        for change in (
            lambda: run.load("a", xyz["y"], load_inplace=True, pinned=True),
            lambda: run.load("a", xyz["z"], load_inplace=True),
            lambda: run.load("b", xyz["z"]),
            lambda: run.unload("a"),
            lambda: run.unload("b"),
        ):
            change()
            states.append(run.served)
    assert len(crashes) > 20
    for files, changes in crashes.items():
        for path in contents(state_dir):
            (state_dir / path).unlink()
        for path, content in files:
            (state_dir / path).write_bytes(content)
        with start(*flags) as run:
            assert all(run.served in states[change - 1 : change + 1] for change in changes)
            needed = {sha for record in run.durable.state.records.values() for sha in record.shas}
        assert {path.name for path in state_dir.glob("adapter-files/*")} == needed
        assert not list(state_dir.rglob("*.partial"))


def test_a_change_is_synced_in_order_before_it_takes_effect(start, xyz, monkeypatch):
    steps, fsync = [], os.fsync

    def syncing(descriptor):
        path = Path(f"/proc/self/fd/{descriptor}").readlink()
        steps.append((path.name if path.is_dir() else f"{path.parent.name}/*", len(run.served)))
        fsync(descriptor)

    with start() as run:
        monkeypatch.setattr(os, "fsync", syncing)
        run.load("a", xyz["x"])
        run.unload("a")
    load = [*["adapter-files/*"] * 2, "adapter-files", "adapter-records/*", "adapter-records"]
    assert steps == [*((step, 0) for step in load), ("adapter-records", 1)]


@pytest.mark.parametrize("change", ["load", "swap", "unload"])
def test_a_failing_disk_refuses_a_change_whole(start, state_dir, xyz, monkeypatch, change):
    def syncing(descriptor):
        if next(countdown) == 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    with start(("a", xyz["x"])) as run:
        run.load("a", xyz["y"], load_inplace=True)
        attempt, syncs = {
            "load": (lambda: run.load("b", xyz["z"]), 5),
            "swap": (lambda: run.load("a", xyz["z"], load_inplace=True), 5),
            "unload": (lambda: run.unload("a"), 2),
        }[change]
        before = run.served, contents(state_dir)
        monkeypatch.setattr(os, "fsync", syncing)
        for failing in range(syncs):
            countdown = iter(range(failing, -99, -1))
            with pytest.raises(EngineError, match=r"nothing was changed.*No space left"):
                attempt()
            assert (run.served, contents(state_dir)) == before
        attempt()
        assert run.served != before[0]


def test_a_refused_load_leaves_no_trace(start, state_dir, xyz, tmp_path):
    bad = shutil.copytree(xyz["y"], tmp_path / "bad")
    edit_json(bad / "adapter_config.json", r=3)
    with start() as run:
        run.load("a", xyz["x"])
        before = contents(state_dir)
        with pytest.raises(ModelError, match=f"^{bad}: tensor"):
            run.load("a", bad, load_inplace=True)
        with pytest.raises(RequestError, match="printable"):
            run.load("\ud800", xyz["y"])
        assert contents(state_dir) == before


def test_the_folder_is_not_needed_again_for_weights_or_text(
    start, state_dir, tiny, xyz, tmp_path, monkeypatch
):
    own = shutil.copytree(xyz["x"], tmp_path / "own")
    shutil.copy(tiny / "tokenizer_config.json", own)
    edit_json(own / "tokenizer_config.json", eos_token="a")
    (own / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (own / "generation_config.json").write_text('{"temperature": 0.25, "do_sample": true}')
    (own / "optimizer.pt").write_text("large")

    def text_side(run):
        served = run.engine.core.registry.find("a").served_model
        return served.template.source, served.tokenizer.end_id, served.generation

    monkeypatch.chdir(tmp_path)
    with start() as run:
        run.load("a", "./own")
        before = run.served, text_side(run)
    shutil.rmtree(own)
    monkeypatch.chdir(tiny)
    with start() as run:
        assert (run.served, text_side(run)) == before
        assert text_side(run)[1] != run.engine.core.served_model.tokenizer.end_id
    assert b"large" not in contents(state_dir).values()


def test_a_hub_adapter_stays_at_the_commit_that_was_loaded(
    start, xyz, digest, tmp_path, monkeypatch
):
    repository = shutil.copytree(xyz["x"], tmp_path / "repository")
    with hub_serving(repository) as url:
        use_hub(monkeypatch, url, tmp_path / "cache")
        with start() as run:
            run.load("a", "team/adapter")
        shutil.copytree(xyz["y"], repository, dirs_exist_ok=True)
        shutil.rmtree(tmp_path / "cache")
        with start() as run:
            assert run.digests == {"a": digest["x"]}


def test_a_script_that_runs_after_each_start_succeeds_each_time(start, xyz, digest):
    for _ in range(3):
        with start(("old", xyz["x"]), ("replaced", xyz["x"])) as run:
            run.unload("old")
            run.unload("replaced")
            run.load("replaced", xyz["y"])
            run.load("trial", xyz["y"])
            run.load("new", xyz["z"])
            run.unload("trial")
            assert run.digests == {"replaced": digest["y"], "new": digest["z"]}
            with pytest.raises(RequestError, match="loaded already"):
                run.load("new", xyz["z"])
            with pytest.raises(UnknownAdapterError):
                run.unload("old")


def test_changes_to_one_name_at_once_are_recorded_as_they_are_applied(start, xyz):
    async def race(durable):
        loads = [durable.load_adapter("a", str(xyz[name])) for name in "xyz"]
        swaps = [durable.load_adapter("b", str(xyz[name]), load_inplace=True) for name in "xyz"]
        return await asyncio.gather(*loads, *swaps, return_exceptions=True)

    with start() as run:
        outcomes = asyncio.run(race(run.durable))
        assert [isinstance(each, RequestError) for each in outcomes] == [0, 1, 1, 0, 0, 0]
        before = run.served
    with start() as run:
        assert run.served == before


def test_a_launch_flag_that_has_changed_since_wins(start, xyz, digest, monkeypatch):
    x, y, z = xyz.values()
    names = ("same", "respelled", "changed", "pinned", "removed")
    with start(*((name, x) for name in names), ("withdrawn", x)) as run:
        for name in (*names, "added"):
            run.load(name, y, load_inplace=True)
        run.unload("withdrawn")
    with pytest.raises(ModelError), start(("changed", x / "mistyped")):
        pass
    with start(*((name, x) for name in names), ("withdrawn", x)) as run:
        assert run.digests == dict.fromkeys((*names, "added"), digest["y"])

    monkeypatch.chdir(x.parent)
    flags = [("same", x), ("respelled", x.name), ("changed", z), ("pinned", x, True)]
    with start(*flags, ("withdrawn", z), ("added", z)) as run:
        assert list(run.digests) == [*names[:4], "withdrawn", "added"]
        assert list(run.digests.values()) == [digest[which] for which in "yyzxzz"]
        assert all(name in run.summary["Dropped"] for name in ("changed", "removed", "added"))
    with start(("changed", x)) as run:  # Going back to the old flag does not revive the swap.
        assert run.digests == {"changed": digest["x"]}


def test_settings_that_have_changed_since_win_and_lose_nothing(start, tiny, xyz, digest, tmp_path):
    inside = shutil.copytree(xyz["y"], tmp_path / "root" / "y")
    with start() as run:
        run.load("outside", xyz["x"])
        run.load("inside", inside, pinned=True)
        before = run.served
    with start(root=inside.parent) as run:
        assert run.digests == {"inside": digest["y"]}
        assert run.summary["Missing"].startswith("outside:")
    with start(names=["inside"]) as run:
        assert run.digests == {"outside": digest["x"]}
    no_pins = {"max_loaded_loras": 2, "max_loras_per_batch": 2}
    with open_engine(tiny, AsyncEngine, **no_pins) as engine, start(engine=engine) as run:
        assert [info.pinned for info in run.served] == [False, False]
    with start() as run:
        assert run.served == before


@pytest.mark.parametrize("damage", ["lost", "altered", "other digest", "record", "empty record"])
def test_what_cannot_be_found_again_is_not_served_as_another_version(
    start, state_dir, xyz, digest, damage
):
    flags = [("a", xyz["x"])]
    with start(*flags) as run:
        run.load("a", xyz["y"], load_inplace=True)
        run.load("b", xyz["z"])
    weights, record = copy_of(state_dir, xyz["y"] / WEIGHTS), record_of(state_dir, "a")
    {
        "lost": weights.unlink,
        "altered": lambda: weights.write_bytes(weights.read_bytes()[:-4] + bytes(4)),
        "other digest": lambda: record.write_text(record.read_text().replace(digest["y"], "0")),
        "record": lambda: record.write_text(record.read_text()[:50]),
        "empty record": lambda: record.write_text('{"name": "a", "order": 0}'),
    }[damage]()
    for _ in range(2):
        with start(*flags) as run:
            assert run.digests == {"b": digest["z"]}
            assert run.summary["Missing"].startswith("a:")
    with start(*flags) as run:
        run.load("a", xyz["y"])
    with start(*flags) as run:
        assert run.digests == {"a": digest["y"], "b": digest["z"]}


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        ({"version": 2, "model": MODEL}, "newer Playhead"),
        ({"version": 1, "model": "team/other"}, "is not 'team/tiny'"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_folder_that_is_not_understood_is_left_alone(start, state_dir, xyz, header, problem):
    with start() as run:
        run.load("a", xyz["x"])
    (state_dir / "adapter-state.json").write_text(json.dumps(header))
    before = contents(state_dir)
    with pytest.raises(SettingsError, match=problem), start():
        pass
    assert contents(state_dir) == before


def test_the_default_folder_is_private_and_follows_the_model_and_the_address(
    start, tiny, xyz, monkeypatch
):
    home = Path(os.environ["XDG_STATE_HOME"]) / "playhead"
    with start(folder=None) as run:
        run.load("a", xyz["x"])
        assert Path(run.summary["State"]).parent == home
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in (home, *home.rglob("*"))}
    assert modes == {(True, 0o700), (False, 0o600)}

    def path(model, host="127.0.0.1", port=8000):
        with open_state(None, str(model), host, port) as state:
            return state.path

    monkeypatch.chdir(tiny.parent)
    assert path(tiny) == path(f"./{tiny.name}/")
    assert len({path(tiny), path(MODEL), path(tiny, port=8001), path(tiny, "0.0.0.0")}) == 4
    with open_state("none", MODEL, "127.0.0.1", 8000) as state:
        assert state is None


def test_two_servers_never_write_to_one_folder(start, xyz):
    with start(), pytest.raises(SettingsError, match="another server is using it"), start():
        pass
    with ExitStack() as stack:
        states = [stack.enter_context(open_state(None, MODEL, "::1", 0)) for _ in range(3)]
        assert len({state.path for state in states if not state.problem}) == 3
    with open_state(None, MODEL, "::1", 0) as again:
        assert again.path == states[0].path

    with start(folder=None) as run:
        loaded = run.load("a", xyz["x"])
    with open_state(None, MODEL, "127.0.0.1", 8000), start(folder=None) as run:
        with pytest.raises(EngineError, match="another server"):
            run.unload("a")
        assert run.served == [loaded]


def test_a_default_folder_that_cannot_be_made_stops_only_changes(start, xyz, tmp_path, monkeypatch):
    (file := tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(file))
    with start(("a", xyz["x"]), folder=None) as run:
        assert "loads and unloads are refused" in run.summary["State"]
        for change in (lambda: run.load("b", xyz["y"]), lambda: run.unload("a")):
            with pytest.raises(EngineError, match="--state-dir none"):
                change()
        assert list(run.digests) == ["a"]
    with pytest.raises(SettingsError, match="cannot be used"), start(folder=file / "state"):
        pass


def test_a_change_touches_only_its_own_record_and_equal_files_are_kept_once(start, state_dir, xyz):
    with start() as run:
        for i in range(20):
            run.load(f"n{i}", xyz["x"])
        stamps = {path: path.stat().st_ino for path in state_dir.glob("adapter-*/*")}
        assert len(stamps) == 20 + 2
        run.load("n7", xyz["x"], load_inplace=True, pinned=True)
        rewritten = [path for path, inode in stamps.items() if path.stat().st_ino != inode]
        assert rewritten == [record_of(state_dir, "n7")]
        for i in range(20):
            run.unload(f"n{i}")
    assert not list(state_dir.glob("adapter-*/*"))


def test_version_1_of_the_format_is_read_and_written(start, state_dir, tmp_path):
    digest = "3c0007eeda7c42bc703e8b7a8b5555204a8ba4b51077cfeadd40776ff13f958f"
    flags = [("swapped", "team/first"), ("withdrawn", "team/second", True)]
    shutil.copytree(GOLDEN, state_dir)
    with start(*flags) as run:
        served = [(info.name, info.path, info.digest, info.pinned) for info in run.served]
        assert served == [("swapped", "./v2", digest, False), ("né/w", "team/new", digest, True)]
        assert run.summary["Restored"] == "loaded swapped, né/w; unloaded withdrawn"
        records = run.durable.state.records.values()
    with start(folder=tmp_path / "written") as run:
        for record in records:
            run.durable.state.record(record.name, record.flag, record.load)
        for file in GOLDEN.glob("adapter-files/*"):
            run.durable.state.files.add(file)
    assert contents(tmp_path / "written") == contents(GOLDEN) | {"adapter-state.lock": b""}
