"""The ways to name a GGUF model, on disk and on the hub, and the commands that take one."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from playhead import ModelError, SamplingParams
from playhead.checkpoint.gguf import header
from playhead.checkpoint.gguf.families import FAMILIES
from playhead.checkpoint.gguf.files import choose_file
from playhead.checkpoint.locate import open_folder
from playhead.cli.main import main
from tests.support.engines import open_engine
from tests.support.gguf import (
    CONVERTED,
    PROMPT,
    Type,
    edited,
    prompt_logprobs,
    read_gguf,
    write_gguf,
)
from tests.support.hub import hub_serving, use_hub
from tests.support.servers import launched

WHOLE = CONVERTED / "llama.gguf"
LISTED = [
    *("m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m.f16.gguf"),
    *("BF16/m-BF16-00001-of-00002.gguf", "BF16/m-BF16-00002-of-00002.gguf", "m-IQ4_NL.gguf"),
    *("mmproj-F16.gguf", "mtp-m-Q4_K_M.gguf", "a-Q8_0.gguf", "b-Q8_0.gguf", "config.json"),
]


def logprobs(name, **settings):
    with open_engine(name, **settings) as engine:
        return prompt_logprobs(engine).tolist()


def split(folder, stem="m-F16"):
    folder.mkdir(exist_ok=True)
    write_gguf(
        folder / f"{stem}.gguf", *read_gguf(WHOLE), split_max_tensors=12, small_first_shard=True
    )
    return sorted(folder.glob(f"{stem}-*"))


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("", "m-Q4_K_M.gguf"),
        ("q4_k", "m-Q4_K.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m.f16.gguf"),
        ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ("b-Q8_0.gguf", "b-Q8_0.gguf"),
    ],
)
def test_a_tag_names_one_model(tag, file):
    assert choose_file("repo", LISTED, tag) == file


def test_a_tag_that_names_none_or_several_lists_the_choices():
    with pytest.raises(ModelError, match=r"several files are Q8_0.*: a-Q8_0.gguf, b-Q8_0.gguf$"):
        choose_file("repo", LISTED, "Q8_0")
    with pytest.raises(ModelError, match=r"no file is Q4_NL.*m-IQ4_NL\.gguf"):
        choose_file("repo", LISTED, "Q4_NL")


def test_each_way_to_name_a_local_model_gives_the_same_one(tmp_path):
    parts, blob = split(tmp_path / "F16"), shutil.copy(WHOLE, tmp_path / "sha256-0a")
    assert len(parts) == 3
    expected = logprobs(WHOLE)
    for name in (parts[0], parts[2], parts[0].parent, f"{tmp_path}:F16", blob):
        assert logprobs(name) == expected
    with pytest.raises(ModelError, match=r"other\.gguf: no such file"):
        open_folder(str(tmp_path / "other.gguf"))


def test_a_part_that_is_missing_cut_or_renamed_is_named(tmp_path):
    first, second, third = split(tmp_path)
    third.write_bytes(third.read_bytes()[:-100])
    with pytest.raises(ModelError, match=rf"{third.name} is damaged or incomplete .tensor '"):
        open_folder(str(first))
    alone = second.rename(tmp_path / "alone.gguf")
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        open_folder(str(first))
    with pytest.raises(ModelError, match=r"part 2 of 3, so its name must end in -00002-of-00003"):
        open_folder(str(alone))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The requests to a stand-in that has a split model, and one of an unknown architecture."""
    split(tmp_path / "repository")
    edited(tmp_path / "repository" / "m-Q8_0.gguf", keys={"general.architecture": "rwkv7"})
    monkeypatch.setattr(header, "_FIRST_READ", 4096)
    requests = []
    with hub_serving(tmp_path / "repository", lambda *request: requests.append(request)) as url:
        use_hub(monkeypatch, url, tmp_path / "cache")
        yield requests


def downloaded(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*"))


def test_the_hub_is_asked_for_one_model_once(hub, tmp_path, monkeypatch):
    expected = logprobs(WHOLE)
    assert logprobs("team/m-GGUF:f16") == expected
    assert downloaded(tmp_path) == [f"m-F16-0000{i}-of-00003.gguf" for i in (1, 2, 3)]
    hub.clear()
    assert logprobs("team/m-GGUF/m-F16-00001-of-00003.gguf") == expected
    assert not hub
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert logprobs("team/m-GGUF:F16") == expected


def test_a_model_on_the_hub_is_planned_and_refused_before_any_download(hub, tmp_path, capsys):
    plans = []
    for name in ("team/m-GGUF:F16", str(WHOLE)):
        assert main(["plan", name, "--json", "--device-memory", "1GiB"]) == 0
        plans.append(json.loads(capsys.readouterr().out) | {"model": ""})
    assert plans[0] == plans[1]
    with pytest.raises(ModelError, match="'rwkv7' is not supported"):
        open_engine("team/m-GGUF:Q8_0")
    with pytest.raises(ModelError, match=r"no file is Q4_K_M; .* m-Q8_0\.gguf"):
        open_engine("team/m-GGUF")
    assert not downloaded(tmp_path)


def test_a_header_that_the_hub_withholds_is_a_clear_error(tmp_path, monkeypatch):
    split(tmp_path / "repository")
    with hub_serving(tmp_path / "repository", lambda _, path: ".gguf" in path and 403) as url:
        use_hub(monkeypatch, url, tmp_path / "cache")
        with pytest.raises(ModelError, match=r"cannot download 'm-F16-00001-of-00003.gguf': .*403"):
            open_folder("team/m-GGUF")


def test_an_adapter_comes_from_the_hub(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    adapter = shutil.copy(CONVERTED / "llama-adapter.gguf", tmp_path / "repository" / "a-f32.gguf")
    with hub_serving(adapter.parent) as url, open_engine(WHOLE) as engine:
        use_hub(monkeypatch, url, tmp_path / "cache")
        digests = {
            engine.load_adapter("a", str(adapter)).digest,
            engine.load_adapter("b", "team/a").digest,
        }
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert digests == {engine.load_adapter("c", "team/a:F32").digest}


def test_a_draft_model_may_be_gguf():
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    draft = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(WHOLE)}
    with open_engine(WHOLE) as plain, open_engine(WHOLE, **draft) as drafting:
        replies = [each.generate(PROMPT, params).choices[0] for each in (plain, drafting)]
    assert replies[0].tokens == replies[1].tokens


def test_generate_resumes_only_with_the_same_file(tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text('{"prompt": "the fox", "max_tokens": 3}\n')
    model = edited(tmp_path / "model.gguf")
    files = ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(model), *files, "--load-format", "gguf"]) == 0
    written = (tmp_path / "out.jsonl").read_text()
    assert json.loads(written)["response"]["body"]["usage"]["prompt_tokens"] == 3
    # As a later release might, this writes the same config in other words.
    llama = FAMILIES["llama"]
    later = replace(llama, config=lambda keys: llama.config(keys) | {"hidden_act": "silu"})
    monkeypatch.setitem(FAMILIES, "llama", later)
    assert main(["generate", str(model), *files]) == 0
    edited(model, keys={"llama.rope.freq_base": 123.0})
    assert main(["generate", str(model), *files]) == 1
    edited(model, tensors={"output_norm.weight": (np.ones(16, np.float32), Type.F32)})
    assert main(["generate", str(model), *files]) == 1
    assert (tmp_path / "out.jsonl").read_text() == written


@pytest.mark.slow
def test_a_server_chats_and_keeps_a_gguf_adapter_over_a_restart(tmp_path):
    split(tmp_path / "model")
    name, adapter = f"{tmp_path}/model:F16", shutil.copy(CONVERTED / "llama-adapter.gguf", tmp_path)
    flags = ("--lora-root", tmp_path, "--api-server-count", 2, "--max-total-tokens", 1024)
    chat = {"messages": [{"role": "user", "content": "the fox"}], "max_tokens": 6, "temperature": 0}

    def reply(server, model):
        answer = server.post("/v1/chat/completions", model=model, logprobs=True, **chat)
        return answer.json()["choices"][0]

    with launched(name, *flags) as server:
        assert server.post(
            "/load_lora_adapter", lora_name="a", lora_path="llama-adapter.gguf"
        ).is_success
        adapted = reply(server, f"{name}:a")
        assert adapted != reply(server, name)
    Path(adapter).unlink()
    with launched(name, *flags) as server:
        assert reply(server, "a") == adapted
