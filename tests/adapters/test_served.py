"""Adapters through the HTTP API and the command line."""

import argparse
import json
import shutil
import subprocess
import threading

import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file, save_file

from playhead.cli.launch_adapters import read_adapters
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import SMOLLM2, VOCAB, edit_json, random_ids, save_checkpoint
from tests.support.engines import gated, open_engine
from tests.support.hub import hub_serving, use_hub
from tests.support.quantised import AWQ, dequantised_reference, pack_with_auto_round, save_packable
from tests.support.reference import errors, reference_logprobs, scored_reply
from tests.support.servers import launched, playhead, serving

PROMPT = random_ids(40)
GREEDY = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "ignore_eos": True, "logprobs": 0}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def server(folder):
    (folder / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    with serving(folder) as server:
        yield server


def load(server, name, path, route="/load_lora_adapter", **fields):
    return server.post(route, lora_name=name, lora_path=str(path), **fields)


def logprobs(server, **fields):
    response = server.post("/v1/completions", **GREEDY | fields)
    return response.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("prefix", ["", "/v1"])
def test_both_engines_routes_load_swap_and_unload(server, xyz, prefix):
    route, unload = f"{prefix}/load_lora_adapter", f"{prefix}/unload_lora_adapter"
    loaded = {"success": True, "error_message": "", "loaded_adapters": {"a": str(xyz["x"])}}
    assert load(server, "a", xyz["x"], route, pinned=True).json() == loaded
    first = server.client.completions.create(model="a", prompt="hi")

    for name, problem in [("a", "loaded already"), ("tiny", "base model"), ("a\nb", "printable")]:
        refused = load(server, name, xyz["y"], route)
        assert (refused.status_code, refused.json()["success"]) == (400, False)
        assert problem in refused.json()["error_message"]
        assert refused.json()["error"]["param"] == "lora_name"
    assert load(server, "a", xyz["y"], route, load_inplace=True).status_code == 200
    assert server.engine.adapters["a"].pinned
    chunks = server.events(
        "/v1/chat/completions",
        model="a",
        messages=[{"role": "user", "content": "hi"}],
        max_tokens=3,
    )
    assert {chunk["system_fingerprint"] for chunk in chunks} == {server.engine.adapters["a"].digest}
    assert first.system_fingerprint not in (None, chunks[0]["system_fingerprint"])

    assert server.post(unload, lora_name="a").json() == loaded | {"loaded_adapters": {}}
    assert server.post(unload, lora_name="a").status_code == 404
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="a", prompt="hi")


def test_a10_every_listed_name_works_and_no_other_does(server, xyz):
    names = {"team/x:v2": "x", "y": "y", "tiny:y": "z", 'say "é\\"{}': "z"}
    for name, adapter in names.items():
        load(server, name, xyz[adapter]).raise_for_status()
    cards = {card.id: card for card in server.client.models.list()}
    assert list(cards) == ["tiny", *names]
    assert (cards["y"].parent, cards["y"].root) == ("tiny", str(xyz["y"]))

    replies = {name: logprobs(server, model=name) for name in cards}
    assert len({tuple(reply) for reply in replies.values()}) == 4
    for name in cards:
        assert server.client.models.retrieve(name) == cards[name]
    assert logprobs(server, model="tiny:team/x:v2") == replies["team/x:v2"]
    assert logprobs(server, model="tiny", lora_path="y") == replies["y"]
    for fields in [{"model": "yy"}, {"model": "tiny:"}, {"model": "other:y"}, {"lora_path": "yy"}]:
        response = server.post("/v1/completions", **GREEDY, **fields)
        assert (response.status_code, response.json()["error"]["param"]) == (404, *fields)
    assert (
        server.post("/v1/completions", **GREEDY, model="y", lora_path="tiny:y").status_code == 400
    )

    def counted(metric):
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {s.labels["adapter"]: s.value for s in samples if s.name == f"playhead_{metric}"}

    server.post("/unload_lora_adapter", lora_name="tiny:y")
    assert counted("adapter_generation_tokens_total") == {
        "team/x:v2": 40,
        "y": 40,
        'say "é\\"{}': 20,
    }
    assert counted("adapter_cached_tokens_total")["y"] == 32


def test_a9_a_broken_folder_gets_its_own_400_and_a_stream_goes_on(server, xyz, tmp_path):
    folders = {name: shutil.copytree(xyz["x"], tmp_path / name) for name in "abcde"}
    (folders["a"] / "adapter_config.json").unlink()
    (folders["b"] / WEIGHTS).write_bytes((xyz["x"] / WEIGHTS).read_bytes()[:9000])
    save_adapter(folders["c"], save_checkpoint(tmp_path / "wider", hidden_size=96))
    tensors = load_file(xyz["x"] / WEIGHTS)
    save_file({key: t.bfloat16() * torch.nan for key, t in tensors.items()}, folders["d"] / WEIGHTS)
    (folders["e"] / WEIGHTS).unlink()
    torch.save(tensors, folders["e"] / "adapter_model.bin")
    problems = {
        "a": "adapter_config.json is missing",
        "b": "damaged or incomplete",
        "c": "but the model and adapter_config.json imply",
        "d": "holds NaN",
        "nowhere": "no such folder",
        "x" * 5000: "cannot be opened",
        "nul\0": "no such folder",
        "e": "Convert it",
    }

    load(server, "x", xyz["x"])
    expected = logprobs(server, model="x")
    body = GREEDY | {"model": "x", "stream": True}
    with (
        gated(server.engine) as gate,
        server.http.stream("POST", "/v1/completions", json=body) as s,
    ):
        for name, problem in problems.items():
            gate.allow(1)
            response = load(server, "x", tmp_path / name, load_inplace=True)
            assert response.status_code == 400
            assert problem in response.json()["error_message"]
        gate.open()
        chunks = [json.loads(line[5:]) for line in s.iter_lines() if "{" in line]
    assert [c["choices"][0]["logprobs"]["token_logprobs"][0] for c in chunks] == expected

    advice = response.json()["error_message"].split('python -c "')[1].removesuffix('"')
    subprocess.run([playhead()[0], "-c", advice], cwd=folders["e"], check=True)
    load(server, "converted", folders["e"]).raise_for_status()
    assert logprobs(server, model="converted") == expected


def save_with_tokens(folder, tiny):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny)
    tokenizer.add_tokens([f"<pad{i}>" for i in range(VOCAB - len(tokenizer))] + ["<who>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = (
        "{% for m in messages %}<who>{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    save_adapter(folder, tiny, vocab=len(tokenizer), modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("layout", ["current", "older"])
def test_an_adapter_brings_its_own_tokens_template_and_end(server, tiny, tmp_path, layout):
    tokenizer = save_with_tokens(tmp_path, tiny)
    if layout == "older":
        for file in ("tokenizer.json", "chat_template.jinja"):
            (tmp_path / file).unlink()
        (tmp_path / "added_tokens.json").write_text(json.dumps(tokenizer.get_added_vocab()))
        edit_json(tmp_path / "tokenizer_config.json", chat_template=tokenizer.chat_template)
    load(server, "own", tmp_path).raise_for_status()
    messages = [{"role": "user", "content": "the fox"}]

    def ask(model, **fields):
        return server.client.chat.completions.create(
            model=model, messages=messages, max_tokens=2, temperature=0, logprobs=True, **fields
        )

    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    expected = reference_logprobs(adapted_reference(tiny, tmp_path, len(tokenizer)), ids)[-1]
    reply = ask("own")
    assert reply.usage.prompt_tokens == len(ids) != ask("tiny").usage.prompt_tokens
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(
        expected.max().item(), abs=0.03
    )
    assert ask("own", logit_bias={VOCAB: 100}).choices[0].message.content == "<who><who>"
    assert ask("own", logit_bias={VOCAB + 1: 100}).choices[0].finish_reason == "stop"


def test_a8_a11_a_trainers_checkpoint_on_an_awq_base_with_the_graph_and_the_cache(
    tmp_path, monkeypatch
):
    source, base = save_packable(tmp_path / "source"), tmp_path / "Qwen2_5-14B-Instruct-AWQ"
    pack_with_auto_round([(source, base, AWQ)])
    folder = save_adapter(tmp_path / "checkpoint-1550", dequantised_reference(source, base))
    transformers.PreTrainedTokenizerFast.from_pretrained(source).save_pretrained(folder)
    for file in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        torch.save({"step": 1550}, folder / file)
    (folder / "trainer_state.json").write_text('{"global_step": 1550}')
    reference = adapted_reference(dequantised_reference(source, base), folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="/mnt/elsewhere/Qwen2.5")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    line = f"--model-path ./{base.name} --quantization awq --lora-paths role=./checkpoint-1550"
    with launched(*line.split()) as server:
        long = GREEDY | {"max_tokens": 300}
        with server.http.stream("POST", "/v1/completions", json=long | {"n": 3, "stream": True}):
            reply = server.post("/v1/completions", model="role", **long).json()
        again = server.post("/v1/completions", model="role", **long).json()
        assert "playhead_eager_steps_total 0.0" in server.http.get("/metrics").text
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == 32
    assert again["choices"] == reply["choices"]

    with open_engine(base, dtype="auto") as engine:
        engine.load_adapter("role", folder)
        alone = scored_reply(engine, PROMPT, 300, adapter="role", temperature=0)
    served = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert served == [token.logprob for token in alone.choices[0].tokens]
    assert errors(reference, alone).mean() < 0.02
    assert errors(reference, alone)[-300:].mean() < 0.02
    assert errors(dequantised_reference(source, base), alone).mean() > 0.2


@pytest.mark.slow
def test_smollm2_in_awq_form_with_an_adapter_matches_peft(tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    base = tmp_path / "awq"
    pack_with_auto_round([(source, base, AWQ | {"group_size": 64})])
    folder = save_adapter(tmp_path / "a", dequantised_reference(source, base), strength=0.2, r=16)
    question = "The history of the printing press begins in the fifteenth century, when"
    reference = adapted_reference(dequantised_reference(source, base), folder)
    for dtype, limit in (("auto", 0.08), ("float32", 0.005)):
        with open_engine(base, dtype=dtype) as engine:
            engine.load_adapter("a", folder)
            reply = scored_reply(engine, question, 200, adapter="a", temperature=0.8)
        error = errors(reference, reply).mean()
        print(f"mean logprob error with --dtype {dtype}: {error:.4f}")
        assert error < limit
    assert errors(dequantised_reference(source, base), reply).mean() > 0.2


def test_both_engines_launch_flags_are_understood(tiny, xyz):
    as_json = json.dumps({"name": "z", "path": str(xyz["z"]), "base_model_name": "tiny"})
    flags = ["--enable-lora", "--max-lora-rank", 8, "--max-loras", 2, "--lora-paths", xyz["x"]]
    with launched(tiny, *flags, "--lora-modules", f"y={xyz['y']}", as_json) as server:
        names = [card.id for card in server.client.models.list()]
        assert names == [str(tiny), str(xyz["x"]), "y", "z"]
        assert len({tuple(logprobs(server, model=name)) for name in names}) == 4


def test_adapter_check_describes_an_adapter_or_says_why_not(engine, folder, tmp_path):
    options = {
        "use_dora": True,
        "rank_pattern": {"1.mlp.up_proj": 4},
        "modules_to_save": ["lm_head"],
    }
    adapter = save_adapter(tmp_path / "adapter", folder, **options)
    (folder / "model.safetensors").unlink()

    def check():
        return subprocess.run(
            playhead("adapter", "check", folder, adapter), capture_output=True, text=True
        )

    good = check()
    lines = [" ".join(line.split()) for line in good.stdout.splitlines()]
    assert good.returncode == 0
    assert "model.layers.[0-1].self_attn.q_proj 8 2 DoRA" in lines
    assert "model.layers.1.mlp.up_proj 4 4 DoRA" in lines
    assert "lm_head - - saved weight" in lines
    assert f"Digest {engine.load_adapter('checked', adapter).digest}" in lines
    engine.unload_adapter("checked")

    edit_json(adapter / "adapter_config.json", use_qalora=True)
    bad = check()
    assert (bad.returncode, bad.stdout) == (1, "")
    assert "use_qalora = True is not supported" in bad.stderr


def test_copies_of_a_tokenizer_are_parsed_once(engine, tiny, xyz, tmp_path):
    tokenizers = set()
    for length in (512, 1024):
        folder = shutil.copytree(xyz["x"], tmp_path / str(length))
        own = transformers.PreTrainedTokenizerFast.from_pretrained(tiny, model_max_length=length)
        own.save_pretrained(folder)
        engine.load_adapter("copy", folder, load_inplace=True)
        tokenizers.add(engine.core.registry.find("copy").served_model.tokenizer)
    engine.unload_adapter("copy")
    assert len(tokenizers) == 1


def test_a_hub_name_means_its_latest_commit(tiny, xyz, tmp_path, monkeypatch):
    repository = shutil.copytree(xyz["x"], tmp_path / "repository")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    with hub_serving(repository) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        with launched(
            tiny, "--lora-paths", "a=team/adapter", f"x={xyz['x']}", f"y={xyz['y']}"
        ) as server:
            assert logprobs(server, model="a") == logprobs(server, model="x")
            shutil.copytree(xyz["y"], repository, dirs_exist_ok=True)
            load(server, "a", "team/adapter", load_inplace=True).raise_for_status()
            assert logprobs(server, model="a") == logprobs(server, model="y")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    subprocess.run(playhead("adapter", "check", tiny, "team/adapter"), check=True)


@pytest.mark.parametrize("status", [401, 404, 503])
def test_an_update_that_the_hub_does_not_give_is_an_error(
    server, xyz, tmp_path, monkeypatch, status
):
    repository, answer = shutil.copytree(xyz["x"], tmp_path / "repository"), None
    with hub_serving(repository, lambda method, path: answer) as url:
        use_hub(monkeypatch, url, tmp_path / "cache")
        load(server, "a", "team/adapter").raise_for_status()
        before = server.engine.adapters
        shutil.copytree(xyz["y"], repository, dirs_exist_ok=True)
        answer = status
        refused = load(server, "a", "team/adapter", load_inplace=True)
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "lora_path")
        assert server.engine.adapters == before
        # Only while the hub is down may a first load make do with the cache.
        assert load(server, "b", "team/adapter").status_code == (200 if status == 503 else 400)


def test_a_field_of_the_routes_is_applied_or_refused(server, xyz):
    redundant = {"lora_id": "7f", "lora_int_id": 3, "is_3d_lora_weight": True}
    assert load(server, "a", xyz["x"], base_model_name="tiny", **redundant).status_code == 200
    for field, value in [("base_model_name", "other"), ("persist", False), ("revision", "v2")]:
        refused = load(server, "b", xyz["x"], **{field: value})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, field)
    refused = server.post("/unload_lora_adapter", lora_name="a", abort_requests=True)
    assert (refused.status_code, list(refused.json()["loaded_adapters"])) == (400, ["a"])
    assert server.post("/unload_lora_adapter", lora_name="a", **redundant).status_code == 200


def test_both_engines_json_for_a_launch_adapter_is_read():
    entries = [
        '{"name": "v", "path": "p", "base_model_name": null, "is_3d_lora_weight": true}',
        '{"lora_name": "s", "lora_path": "q", "pinned": true}',
        '{"lora_name": "n", "lora_path": "r", "pinned": null}',
        "",
    ]
    listed = read_adapters(argparse.Namespace(lora_paths=entries), ["tiny"])
    assert listed == [("v", "p", False), ("s", "q", True), ("n", "r", False)]


@pytest.mark.parametrize("where", ["field", "pattern", "tensor"])
def test_adapter_check_writes_no_control_character_from_a_file(tiny, xyz, tmp_path, where):
    folder, text = shutil.copytree(xyz["x"], tmp_path / "x"), "a\x1b[2J\x9b\nb"
    if where == "tensor":
        save_file({f"{text}.weight": torch.ones(1)}, folder / WEIGHTS)
    else:
        fields = {text: 1} if where == "field" else {"rank_pattern": {text: "high"}}
        edit_json(folder / "adapter_config.json", **fields)
    check = subprocess.run(
        playhead("adapter", "check", tiny, folder), capture_output=True, text=True
    )
    assert check.returncode == 1
    assert r"a\x1b[2J\x9b\nb" in check.stderr
    assert check.stderr.removesuffix("\n").isprintable()


@pytest.mark.parametrize("state", ["none", "kept"])
def test_a_file_that_is_overwritten_while_it_loads_costs_only_that_load(tiny, xyz, tmp_path, state):
    folder = shutil.copytree(xyz["z"], tmp_path / "busy")
    content, stop = (folder / WEIGHTS).read_bytes(), threading.Event()

    def overwrite():
        while not stop.is_set():
            (folder / WEIGHTS).write_bytes(content)

    flags = ["--state-dir", "none" if state == "none" else tmp_path / state]
    with launched(tiny, *flags, "--lora-paths", f"x={xyz['x']}", f"z={xyz['z']}") as server:
        versions = {400: logprobs(server, model="x"), 200: logprobs(server, model="z")}
        (writer := threading.Thread(target=overwrite)).start()
        try:
            statuses = {
                load(server, "x", folder, load_inplace=True).status_code for _ in range(200)
            }
        finally:
            stop.set()
            writer.join()
        assert {400} <= statuses <= {200, 400}
        assert logprobs(server, model="x") == versions[min(statuses)]
