"""One server for many customers: limited keys, rates, usage, autoload, and its log as JSON."""

import json
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import pytest

from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, random_ids
from tests.support.engines import wait_until
from tests.support.servers import Server, playhead
from tests.support.tenants import bearer, series, write_keys

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": [1, 2, 3], "max_tokens": 2, "ignore_eos": True, "temperature": 0, "logprobs": 0}
HELLO = [{"role": "user", "content": "Hello"}]
KEYS = {
    "ops": {"sees_all_usage": True},
    "acme": {"adapters": ["acme/*"]},
    "billed": {"adapters": ["given"], "base_model": True},
    "few": {"requests_per_minute": 3},
    "brief": {"tokens_per_minute": 100},
    "leaver": {},
    "sorter": {"tokens_per_minute": 100},
}
# The least that each route needs beside the adapter's name, which follows in each of these fields.
ROUTES = {
    COMPLETE: ({"prompt": "a", "max_tokens": 1}, "model", "lora_path"),
    CHAT: ({"messages": HELLO, "max_tokens": 1, "stream": True}, "model", "lora_path"),
    "/generate": ({"text": "a", "sampling_params": {"max_new_tokens": 1}}, "model", "lora_path"),
    "/v1/responses": ({"input": "a", "max_output_tokens": 1}, "model"),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 1}, "model"),
    "/v1/messages/count_tokens": ({"messages": HELLO}, "model"),
    "/v1/choose": ({"prompt": "a", "choices": ["b", "cd"]}, "model", "lora_path"),
    "/tokenize": ({"prompt": "a"}, "model"),
    "/detokenize": ({"tokens": [1]}, "model"),
    "/apply-template": ({"messages": HELLO}, "model"),
    "/completion": ({"prompt": "a", "n_predict": 1}, "model"),
}


@pytest.fixture(scope="module")
def original(tiny, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("original"), tiny)


@pytest.fixture(scope="module", params=[0, pytest.param(2, marks=pytest.mark.slow)])
def fleet(request, tiny, original, tmp_path_factory):
    """A server with this many front ends. `records` has its log, and `add` makes an adapter."""
    home, alphas = tmp_path_factory.mktemp("fleet"), count(1)
    root, keys = home / "root", write_keys(home / "keys.yaml", **KEYS)

    def add(name, **fields):
        folder = shutil.copytree(original, root / name)
        edit_json(folder / "adapter_config.json", lora_alpha=next(alphas), **fields)
        return folder

    add("globex"), add("broken")
    command = playhead(
        *("serve", tiny, "--port=0", "--served-model-name=tiny", "--max-total-tokens=4096"),
        *(f"--api-server-count={request.param}", "--log-format=json", "--enable-lora"),
        *(f"--api-key-file={keys}", "--admin-api-key=root", "--max-loaded-loras=2"),
        *(
            f"--lora-root={root}",
            "--lora-autoload",
            "--skip-bad-adapters",
            f"--state-dir={home}/state",
        ),
        *("--lora-paths", f"broken={home}", f"given={original}"),
    )
    lines = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        reader = threading.Thread(target=lambda: lines.extend(process.stderr))
        reader.start()

        def logged(text):
            wait_until(lambda: any(text in line for line in lines) or not reader.is_alive(), 120)
            assert any(text in line for line in lines), lines
            return [json.loads(line) for line in lines if text in line]

        try:
            server = Server(logged("Ready ")[0]["message"].split()[1][:-3], key="ops")
            # A connection for each request, so that they reach every front end.
            server.http.headers["Connection"] = "close"
            server.add, server.root, server.keys, server.logged = add, root, keys, logged
            yield server
        finally:
            process.terminate()
            reader.join()
    assert all(json.loads(line).keys() >= {"time", "level", "message"} for line in lines)


def post(server, key, path=COMPLETE, **body):
    body = SHORT | body if path == COMPLETE else body
    return server.http.post(path, json=body, headers=bearer(key))


def models(server, key):
    return {
        card["id"] for card in server.http.get("/v1/models", headers=bearer(key)).json()["data"]
    }


def autoloads(server, outcome="loaded"):
    return series(server, "ops", "adapter_autoloads_total").get((outcome,), 0)


def test_to_a_limited_key_no_other_adapter_exists_on_any_route(fleet):
    fleet.add("acme/own")
    for path, (body, *fields) in ROUTES.items():
        for field in fields:
            assert post(fleet, "acme", path, **body, **{field: "acme/own"}).status_code == 200, path
            absent = post(fleet, "acme", path, **body, **{field: "absent"})
            for name in ("given", "globex", "tiny:given", "acme/../globex"):
                refused = post(fleet, "acme", path, **body, **{field: name})
                assert refused.status_code == 404, (path, field, name)
                assert refused.text == absent.text.replace("absent", name)
    batch = post(fleet, "acme", "/generate", text=["a", "b"], lora_path=["acme/own", "given"])
    assert batch.status_code == 404
    assert fleet.http.get("/v1/models/given", headers=bearer("acme")).status_code == 404
    assert models(fleet, "acme") == {"acme/own"}
    assert "globex" not in models(fleet, "ops")
    assert post(fleet, "acme", model="tiny").status_code == 403
    assert post(fleet, "acme", "/unload_lora_adapter", lora_name="acme/own").status_code == 401

    paths = fleet.http.get("/openapi.json").json()["paths"]
    for path in (path for path, methods in paths.items() if "get" in methods):
        text = fleet.http.get(path, headers=bearer("acme")).text
        assert not any(name in text for name in ('"given"', "globex", "broken")), path


def test_usage_is_what_the_replies_say_and_is_shown_only_to_its_key(fleet):
    request = {"prompt": [random_ids(40), random_ids(20)], "n": 2, "model": "given"}
    usages = [post(fleet, "billed", **request).json()["usage"] for _ in range(2)]
    base = post(fleet, "billed", rid="on-the-base").json()["usage"]
    for usage in (*usages, base):
        usage |= {"requests": 1, "generation_tokens": usage["completion_tokens"]}
        usage |= usage["prompt_tokens_details"]
    assert usages[1]["cached_tokens"] == 48
    post(fleet, "ops")
    for name in ("requests", "prompt_tokens", "cached_tokens", "generation_tokens"):
        expected = {("given", "billed"): sum(u[name] for u in usages), ("", "billed"): base[name]}
        assert series(fleet, "billed", f"key_{name}_total") == expected
        assert series(fleet, "ops", f"key_{name}_total").items() > expected.items()
        assert not series(fleet, "nobody", f"key_{name}_total")
        assert not series(fleet, "billed", f"adapter_{name}_total")

    line = fleet.logged('"cached_tokens": 48')[0]
    assert (line["key"], line["adapter"], line["prompt_tokens"]) == ("billed", "given", 60)
    assert 0 < line["first_token_seconds"] <= line["seconds"]
    assert "60 tokens in, 8 out, 48 cached, first token in " in line["message"]
    assert fleet.logged("on-the-base")[0]["message"].endswith("model tiny, key billed")


def test_a_client_that_hangs_up_pays_for_what_it_got(fleet):
    body = SHORT | {"max_tokens": 1000, "n": 32, "stream": True}
    with fleet.http.stream("POST", COMPLETE, json=body, headers=bearer("leaver")) as response:
        next(response.iter_lines())
    wait_until(lambda: series(fleet, "leaver", "key_generation_tokens_total").get(("", "leaver")))


def test_rates_give_429_with_the_time_to_wait_and_replies_are_counted(fleet):
    before = series(fleet, "ops", "http_replies_total")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: post(fleet, "few"), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 5
    assert all(0 < int(r.headers["retry-after"]) <= 20 for r in replies if r.is_error)
    message = fleet.http.post(
        "/v1/messages", json={}, headers={"x-api-key": "few", "Authorization": ""}
    )
    assert message.json()["error"]["type"] == "rate_limit_error"

    # Over the whole allowance, so it passes only while nothing is spent.
    assert post(fleet, "brief", "/generate", input_ids=[random_ids(60)] * 3).status_code == 200
    refused = post(fleet, "brief")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert int(refused.headers["retry-after"]) > 20
    assert series(fleet, "ops", "key_rate_limited_total") == {
        ("brief", "tokens"): 1,
        ("few", "requests"): 6,
    }
    for path in ("/v1/models/a", "/v1/models/b", "/secret-text"):
        fleet.http.get(path)
    after = series(fleet, "ops", "http_replies_total")
    assert {labels: n for labels in after if (n := after[labels] - before.get(labels, 0))} == {
        (COMPLETE, "200"): 3,
        (COMPLETE, "429"): 6,
        ("/v1/messages", "429"): 1,
        ("/generate", "200"): 1,
        ("/metrics", "200"): 2,
        ("/v1/models/{name}", "404"): 2,
        ("other", "404"): 1,
    }


def test_a_key_pays_for_a_prompt_once_and_for_its_labels_and_has_a_cache_of_its_own(fleet):
    body = {"prompt": random_ids(70, 5), "choices": ["123", "124"]}
    assert post(fleet, "ops", "/v1/choose", **body).is_success
    usage = post(fleet, "sorter", "/v1/choose", **body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    for name, used in (("prompt", 70), ("generation", 4)):
        assert series(fleet, "sorter", f"key_{name}_tokens_total") == {("", "sorter"): used}
    assert post(fleet, "sorter", "/v1/choose", **body | {"prompt": [5] * 99}).status_code == 429


def test_keys_are_replaced_while_it_serves_and_a_bad_file_changes_nothing(fleet):
    def all_get(key, status):
        return all(post(fleet, key).status_code == status for _ in range(4))

    write_keys(fleet.keys, **KEYS | {"leaver": {"key": "rotated"}})
    wait_until(lambda: all_get("rotated", 200) and all_get("leaver", 401))
    fleet.keys.write_text("keys:\n  leaver: {key: hunter2, adapter: [given]}\n")
    [complaint] = fleet.logged("The keys are as they were")
    assert "line 2" in complaint["message"]
    assert "hunter2" not in complaint["message"]
    assert all_get("rotated", 200)
    assert all_get("hunter2", 401)
    assert series(fleet, "ops", "key_file_refused") == {(): 1}
    write_keys(fleet.keys, **KEYS)
    wait_until(lambda: all_get("leaver", 200))
    assert series(fleet, "ops", "key_file_refused") == {(): 0}


def test_first_uses_at_once_load_once_and_get_the_adapters_own_reply(fleet):
    names, before = [f"new-{i}" for i in range(4)], autoloads(fleet)
    for name in (*names, "row-0", "row-1"):
        fleet.add(name)
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda name: post(fleet, "ops", model=name).json(), names * 3))
    assert autoloads(fleet) == before + 4
    assert len({reply["system_fingerprint"] for reply in replies}) == 4
    post(fleet, "root", "/load_lora_adapter", lora_name="by-hand", lora_path="new-0")
    by_hand = post(fleet, "ops", model="by-hand").json()["choices"]
    assert [reply["choices"] for reply in replies[::4]] == [by_hand] * 3
    assert series(fleet, "ops", "adapters_resident")[()] <= 2

    rows = {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 1}}
    assert post(fleet, "ops", "/generate", **rows, lora_path=["row-0", "row-1"]).status_code == 200
    edit_json(fleet.root / "new-0/adapter_config.json", lora_alpha=99)
    assert post(fleet, "root", "/unload_lora_adapter", lora_name="new-0").status_code == 200
    assert post(fleet, "ops", model="tiny:new-0").json()["choices"] != by_hand


def test_autoload_stays_under_the_root_and_reads_a_bad_adapter_once(fleet, original):
    fleet.add("plain"), fleet.add(".hidden")
    (fleet.root / "link").symlink_to(original)
    weights = fleet.add("leaky") / "adapter_model.safetensors"
    weights.unlink()
    weights.symlink_to(original / weights.name)
    before = autoloads(fleet)
    spellings = ("./plain", "plain/", "../root/plain", str(fleet.root / "plain"), "plain\0")
    for name in (*spellings, str(original), "link", "leaky", ".hidden", ".", "x" * 5000):
        assert post(fleet, "ops", lora_path=name).status_code == 404, name
    assert autoloads(fleet) == before

    bad = fleet.add("bad", use_qalora=True)
    for _ in range(2):
        refused = post(fleet, "ops", model="bad")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "model")
        assert "use_qalora" in refused.text
        assert str(fleet.root) not in refused.text
    assert autoloads(fleet, "refused") == 1
    edit_json(bad / "adapter_config.json", use_qalora=False)
    assert post(fleet, "ops", model="bad").status_code == 200
    assert fleet.logged("adapter 'bad' is loaded")
    assert not [record for record in fleet.logged("level") if "traceback" in record]


def test_a_skipped_adapter_is_reported_and_no_other_weights_take_its_name(fleet):
    assert "adapter_config.json" in fleet.logged("adapter 'broken' is skipped")[0]["message"]
    assert post(fleet, "ops", model="broken").status_code == 404
    assert series(fleet, "ops", "adapter_skipped") == {("broken",): 1}
    public = httpx.get(f"{fleet.url}/metrics").text
    assert "playhead_adapters_skipped 1.0" in public
    assert "broken" not in public
    post(fleet, "root", "/load_lora_adapter", lora_name="broken", lora_path="broken")
    assert series(fleet, "ops", "adapters_skipped") == {(): 0}
