"""Models and adapters from the hub, against a stand-in that refuses, fails and falls silent."""

import json
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

from playhead import ModelError
from playhead.adapters.files import open_adapter
from playhead.checkpoint import downloads
from playhead.checkpoint.locate import open_folder
from playhead.checkpoint.shards import list_model_tensors
from playhead.cli.main import main
from tests.support.checkpoints import edit_json
from tests.support.hub import SILENCE, hub_serving, use_hub

NAME = "team/thing"
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`faults` maps a part of a request's method and path to its fault, or to a function."""
    hub = SimpleNamespace(folder=tmp_path / "repository", faults={}, requests=[])
    hub.folder.mkdir()

    def fault(method, path):
        hub.requests.append(request := f"{method} {path}")
        found = next((each for part, each in hub.faults.items() if part in request), None)
        return found() if callable(found) else found

    with hub_serving(hub.folder, fault) as url:
        use_hub(monkeypatch, url, tmp_path / "cache")
        yield hub


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_SECONDS", 1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)


def publish_model(hub, version):
    (hub.folder / "config.json").write_text(json.dumps({"version": version}))
    index = {"weight_map": {shard: shard for shard in SHARDS}}
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for shard in [*SHARDS, "consolidated.safetensors"]:
        save_file({shard: np.full(4, version, np.float32)}, hub.folder / shard)


def model_version(**options):
    folder = open_folder(NAME, **options)
    values = {tensor.read().raw[0] for tensor in list_model_tensors(folder).values()}
    assert values == {folder.read_json("config.json")["version"]}
    return values.pop()


def publish_adapter(hub, version):
    for file in ("adapter_config.json", WEIGHTS, "tokenizer.json", "optimizer.pt"):
        (hub.folder / file).write_text(f"{version} {file}")


def adapter_version(stale=False):
    folder = open_adapter(NAME)
    assert folder.may_be_stale == stale
    files = ("adapter_config.json", WEIGHTS, "tokenizer.json")
    [version] = {folder.read_text(file).split()[0] for file in files}
    return int(version)


def downloaded(hub):
    gets = [each for each in hub.requests if each.startswith("GET") and "/resolve/" in each]
    return sorted(request.rpartition("/")[2] for request in gets)


@pytest.mark.parametrize("shown", [True, False])
def test_shards_download_together_under_one_bar_and_nothing_else_does(hub, capfd, shown):
    publish_model(hub, 1)
    folder = open_folder(NAME)
    together = threading.Barrier(len(SHARDS), timeout=60)
    hub.faults[f"GET /{NAME}/resolve/{folder.commit}/model-"] = lambda: together.wait() * 0
    assert sorted(list_model_tensors(folder, shown)) == SHARDS
    assert downloaded(hub) == ["config.json", *SHARDS, "model.safetensors.index.json"]
    lines = capfd.readouterr().err.splitlines()
    assert [("Downloading" in line, "100%" in line) for line in lines] == [(True, True)] * shown


def test_a_cached_model_needs_no_request_and_follows_hf_download(hub):
    publish_model(hub, 1)
    assert model_version() == 1
    publish_model(hub, 2)
    hub.requests.clear()
    assert (model_version(), hub.requests) == (1, [])
    huggingface_hub.snapshot_download(NAME)
    assert model_version() == 2
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings


@pytest.mark.parametrize("fetched", [["config.json"], ["*.json", SHARDS[0]]])
def test_half_of_a_newer_model_does_not_hide_the_whole_one(hub, caplog, fetched):
    publish_model(hub, 1)
    assert model_version() == 1
    publish_model(hub, 2)
    huggingface_hub.snapshot_download(NAME, allow_patterns=fetched)
    hub.faults[""] = 503
    assert model_version() == 1
    assert "only partly downloaded" in caplog.text


def test_a_model_that_was_cached_with_no_listing_outlasts_a_failed_update(hub):
    publish_model(hub, 1)
    for path in hub.folder.iterdir():
        huggingface_hub.hf_hub_download(NAME, path.name)
    publish_model(hub, 2)
    hub.faults[SHARDS[1]] = 403
    with pytest.raises(ModelError, match="cannot download"):
        model_version()
    hub.faults[""] = 503
    assert model_version() == 1


def test_another_branch_never_stands_in(hub):
    publish_model(hub, 1)
    assert model_version(revision="experiment") == 1
    publish_model(hub, 2)
    hub.faults[SHARDS[1]] = 403
    for _ in range(2):
        with pytest.raises(ModelError, match=r"cannot download .* 403"):
            model_version()
    hub.faults.clear()
    assert model_version() == 2


@pytest.mark.parametrize("status", [401, 403, 404])
@pytest.mark.parametrize("call", ["", "/tree/", WEIGHTS])
def test_a_refusal_is_never_answered_from_the_cache(hub, call, status):
    publish_adapter(hub, 1)
    assert adapter_version() == 1
    assert "optimizer.pt" not in downloaded(hub)
    publish_adapter(hub, 2)
    hub.faults[call] = status
    with pytest.raises(ModelError, match=str(status)):
        adapter_version()


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        ("", 503),
        ("", 429),
        ("", SILENCE),
        ("/tree/", SILENCE),
        ("adapter_config.json", SILENCE),
        (WEIGHTS, SILENCE),
        ("tokenizer.json", SILENCE),
    ],
)
def test_a_hub_that_is_down_gives_the_last_whole_adapter_and_says_so(
    hub, request, caplog, call, fault
):
    publish_adapter(hub, 1)
    assert adapter_version() == 1
    publish_adapter(hub, 2)
    hub.faults[call] = fault
    request.getfixturevalue("impatient")
    assert adapter_version(stale=True) == 1
    assert "using the cached commit" in caplog.text
    hub.faults.clear()
    hub.faults[""] = 503
    assert adapter_version(stale=True) == 1


def test_an_adapter_that_was_cached_without_a_file_opens_offline_until_that_is_needed(
    hub, monkeypatch
):
    publish_adapter(hub, 1)
    (hub.folder / "added_tokens.json").write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="added_tokens.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert adapter_version() == 1
    with pytest.raises(ModelError, match=r"cannot download 'added_tokens\.json'"):
        open_adapter(NAME).find("added_tokens.json")


def test_a_cached_model_runs_without_the_tokenizer_files_that_go_unread(hub, tiny, tmp_path):
    shutil.copytree(tiny, hub.folder, dirs_exist_ok=True)
    edit_json(hub.folder / "tokenizer_config.json", added_tokens_decoder={})
    (hub.folder / "special_tokens_map.json").write_text("{}")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="special_tokens_map.json")
    hub.requests.clear()
    (source := tmp_path / "in.jsonl").write_text('"a"')
    files = [f"--input={source}", f"--output={tmp_path / 'out.jsonl'}"]
    assert (main(["generate", NAME, *files, "--max-tokens=1"]), hub.requests) == (0, [])


def test_a_silent_hub_ends_in_an_error_and_lets_the_process_exit(hub):
    publish_model(hub, 1)
    open_folder(NAME).find("model.safetensors.index.json")
    hub.faults[SHARDS[2]] = SILENCE
    program = (
        "from playhead.checkpoint import downloads, locate, shards; downloads.ANSWER_SECONDS = 1;"
        f"shards.list_model_tensors(locate.open_folder({NAME!r}))"
    )
    env = os.environ | {"HF_HUB_DOWNLOAD_TIMEOUT": "1", "HF_HUB_ETAG_TIMEOUT": "100000"}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert "the hub sent nothing for 1 s" in done.stderr


def test_a_folder_that_is_not_there_is_not_quietly_taken_from_the_hub(
    hub, tmp_path, monkeypatch, caplog
):
    publish_model(hub, 1)
    assert (model_version(), caplog.text) == (1, "")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "team").mkdir()
    assert model_version() == 1
    assert "there is no such folder in team/" in caplog.text
    (tmp_path / NAME).symlink_to(tmp_path / "unmounted")
    for name in (NAME, f"./{NAME}", f"{NAME}2/"):
        with pytest.raises(ModelError, match="no such folder"):
            open_folder(name)
