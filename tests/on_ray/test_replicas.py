"""Two replicas on a real Ray. `make test-ray` runs these, where there is only loopback."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from playhead.cli.bench.client import Target
from playhead.cli.bench.measure import compare
from playhead.cli.bench.workloads import WORKLOADS
from tests.support.adapters import save_adapter
from tests.support.apis import named_events
from tests.support.checkpoints import random_ids
from tests.support.engines import wait_until
from tests.support.loopback import assert_isolated, attempts_to_leave
from tests.support.servers import launched
from tests.support.tenants import bearer, series, write_keys
from tests.support.updates import save_trained

COMPLETE, MARK = "/v1/completions", "PLAYHEAD_TEST_MARK"
LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "stream": True}
CLUSTER = """
import os, sys
from playhead.server.replicas.cluster import connect
with connect(None, 2):
    import ray
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.readline()
    print([job["Entrypoint"] for job in ray._private.state.jobs()], flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def isolated():
    assert_isolated()


@pytest.fixture(scope="module")
def flags(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    adapters = [f"t{i}={save_adapter(root / str(i), tiny, i)}" for i in range(8)]
    return [
        tiny,
        "--served-model-name",
        "tiny",
        "--max-total-tokens",
        32768,
        "--lora-paths",
        *adapters,
    ]


def marked_processes():
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            found += [path.parent.name] * (MARK.encode() in path.read_bytes())
    return found


@pytest.fixture(scope="module")
def replicas(flags, tmp_path_factory):
    before = attempts_to_leave()
    more = ["--dp-size", 2, "--api-key", "unused", "other-key", "--drain-timeout", 0]
    root = tmp_path_factory.getbasetemp()
    keys = write_keys(root / "keys", limited={"adapters": ["own/*"], "tokens_per_minute": 100})
    more += ["--api-key-file", keys, "--lora-autoload", "--lora-root", root]
    env = {MARK: "1", "PLAYHEAD_ADMIN_API_KEY": "unused"}
    with launched(*flags, *more, env=env, drained=True) as server:
        yield server
        assert marked_processes()
        with ThreadPoolExecutor() as pool:
            cut_off = pool.submit(
                server.post, COMPLETE, **LONG | {"n": 128, "prompt": ["a"] * 4, "stream": False}
            )
            wait_until(lambda: server.http.get("/load").json()["server_load"])
            server.process.terminate()
        assert cut_off.result().status_code == 503
        assert server.process.wait(60) == 0
    wait_until(lambda: not marked_processes())
    assert attempts_to_leave() == before


@pytest.fixture(scope="module")
def single(flags):
    with launched(*flags) as server:
        yield server


def by_replica(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {s.labels.get("replica"): s.value for s in samples if s.name == f"playhead_{name}"}


def hit_rate(server):
    def totals():
        return [
            sum(by_replica(server, f"{kind}_tokens_total").values())
            for kind in ("cached", "prompt")
        ]

    before = totals()
    compare(
        [Target("it", server.url, None, server.key)],
        [WORKLOADS["tenants"]],
        3,
        320,
        lambda done: None,
    )
    cached, prompt = (now - then for now, then in zip(totals(), before, strict=True))
    return cached / prompt


def loads(server):
    return server.http.get("/v1/loads").json()["loads"]


def test_ray_listens_only_on_loopback(replicas):
    rows = (
        row.split()
        for kind in ("tcp", "tcp6")
        for row in Path(f"/proc/net/{kind}").read_text().splitlines()[1:]
    )
    addresses = {row[1].partition(":")[0] for row in rows if row[3] == "0A"}
    assert {address[-8:] for address in addresses} == {"0100007F"}


def test_a_stored_response_is_found_from_every_replica_and_goes_on_in_its_own(replicas):
    responses, brief = replicas.client.responses, {"model": "tiny", "max_output_tokens": 2}
    for opening in "abc":
        first = responses.create(input=opening * 99, **brief)
        second = responses.create(input="more", previous_response_id=first.id, **brief)
        assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16
    assert [responses.retrieve(first.id) for _ in range(4)] == 4 * [first]
    assert len(responses.input_items.list(second.id, limit=2).data) == 2
    other = {"Authorization": "Bearer other-key"}
    assert replicas.http.get(f"/v1/responses/{first.id}", headers=other).status_code == 404
    responses.delete(first.id)
    assert {replicas.http.get(f"/v1/responses/{first.id}").status_code for _ in range(4)} == {404}
    hello = [{"role": "user", "content": "a"}]
    events = named_events(replicas, "/v1/messages", messages=hello, max_tokens=2)
    assert events[-1] == {"type": "message_stop"}
    assert replicas.post("/v1/messages?beta=true").json()["type"] == "error"


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def test_tenants_hit_the_cache_as_on_one_server_and_more_than_in_turn(replicas, single, flags):
    """The round-robin replicas are on a Ray that was started earlier, and end with the ingress."""
    rates = {"one": hit_rate(single), "routed": hit_rate(replicas)}
    assert min(by_replica(replicas, "generation_tokens_total").values()) > 0

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        address, token = cluster.stdout.readline().split()
        env = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        more = [
            "--dp",
            2,
            "--threads",
            1,
            "--ray-address",
            address,
            "--load-balance-method",
            "round_robin",
        ]
        with launched(*flags, *more, env=env, drained=True) as in_turn:
            rates["in turn"] = hit_rate(in_turn)
            print(file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == f"{['playhead serve'] * 2}\n"  # No flag, so no key.
            pids = [each["pid"] for each in loads(in_turn)]
            in_turn.process.kill()
            wait_until(lambda: not any(map(is_running, pids)), 60)
    print(rates)
    assert rates["routed"] > max(0.9 * rates["one"], rates["in turn"])


def test_replies_errors_and_hang_ups_pass_through(replicas, single):
    request = {
        "model": "t3",
        "prompt": random_ids(30),
        "seed": 1,
        "logprobs": 2,
        "regex": "[a-z]{9}",
    }
    assert (
        replicas.post(COMPLETE, **request).json()["choices"]
        == single.post(COMPLETE, **request).json()["choices"]
    )
    ours, theirs = (
        [e["choices"] for e in each.events(COMPLETE, **request)] for each in (replicas, single)
    )
    assert ours == theirs
    refused = replicas.post(COMPLETE, prompt="a", n=0, rid="mine")
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, "mine")
    for route in ("/flush_cache", "/flush_cache/", "/load_lora_adapter"):
        assert httpx.post(replicas.url + route, json={}, follow_redirects=True).status_code == 401
    assert replicas.post("/flush_cache").status_code == 200
    assert replicas.http.get("/server_info").json()["dp_size"] == 2

    with replicas.http.stream("POST", COMPLETE, json={**LONG, "n": 128, "rid": "long"}) as response:
        next(lines := response.iter_lines())
        assert replicas.post("/abort_request", rid="long").json() == {"aborted": 1}
        assert any('"abort"' in line for line in lines)
    with replicas.http.stream("POST", COMPLETE, json={**LONG, "n": 128}) as response:
        next(response.iter_lines())
    wait_until(lambda: replicas.http.get("/load").json() == {"server_load": 0})
    assert 'finish_reason="cancelled"' in replicas.http.get("/metrics").text


def test_keys_are_kept_apart_and_stay_in_the_ingress(replicas):
    def cached(key):
        body = {"prompt": random_ids(200, "keys"), "max_tokens": 1}
        reply = replicas.http.post(COMPLETE, json=body, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("unused", "other-key") * 2] == [0, 0, 192, 192]
    assert 'adapter="t3"' in replicas.http.get("/metrics").text
    public = httpx.get(f"{replicas.url}/metrics").text
    assert 'model_name="tiny"' in public
    assert "adapter=" not in public
    for each in loads(replicas):
        assert b"API_KEY" not in Path(f"/proc/{each['pid']}/environ").read_bytes()


def test_a_keys_adapters_rate_and_usage_are_those_of_the_whole_server(
    replicas, tiny, tmp_path_factory
):
    save_adapter(tmp_path_factory.getbasetemp() / "own/new", tiny, seed=99)

    def post(model, length, seed=0):
        body = {"model": model, "prompt": random_ids(length, seed), "max_tokens": 1}
        return replicas.http.post(COMPLETE, json=body, headers=bearer("limited"))

    assert post("t3", 1).status_code == 404
    assert post("own/new", 899).status_code == 200
    wait_until(lambda: series(replicas, "limited", "key_prompt_tokens_total"))
    assert series(replicas, "limited", "key_prompt_tokens_total") == {("own/new", "limited"): 899}
    refused = [post("own/new", 40, seed) for seed in range(8)]
    assert {reply.status_code for reply in refused} == {429}
    assert int(refused[0].headers["retry-after"]) > 60
    assert series(replicas, "unused", "adapter_autoloads_total") == {("loaded",): 1}
    wait_until(lambda: series(replicas, "unused", "http_replies_total")[COMPLETE, "429"] == 8)
    assert replicas.post("/unload_lora_adapter", lora_name="own/new").status_code == 200


def test_every_replica_takes_an_update_and_one_that_restarts_does_too(
    replicas, single, tiny, tmp_path
):
    def greedy(server=replicas):
        body = server.post(COMPLETE, prompt="a", temperature=0, max_tokens=40, logprobs=1).json()
        return body["choices"], body["metadata"]["weight_version"]

    def from_both():
        before = by_replica(replicas, "generation_tokens_total")
        while any(
            n == before[i] for i, n in by_replica(replicas, "generation_tokens_total").items()
        ):
            with ThreadPoolExecutor(8) as pool:
                yield from pool.map(greedy, [replicas] * 8)

    def update(folder, version):
        fields = {"model_path": str(folder), "weight_version": version}
        return [
            each.post("/update_weights_from_disk", **fields).status_code
            for each in (replicas, single)
        ]

    first = greedy()
    assert update(save_trained(tiny, tmp_path / "trained"), "2") == [200, 200]
    assert update(tmp_path, "3") == [400, 400]
    assert greedy(single)[0] != first[0]
    assert all(reply == greedy(single) for reply in from_both())

    assert replicas.post("/pause_generation", mode="in_place").is_success
    victim = loads(replicas)[0]["pid"]
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: len({each["pid"] for each in loads(replicas)} - {victim}) == 2, 120)
    assert all(replicas.http.get("/is_paused").json()["is_paused"] for _ in range(8))
    assert replicas.post("/continue_generation").is_success
    assert all(reply == greedy(single) for reply in from_both())
    assert update(tiny, "default") == [200, 200]
    assert greedy() == first


def test_a_killed_replica_loses_only_its_own_and_comes_back_with_its_adapters(
    replicas, tiny, tmp_path
):
    def load(folder):
        fields = {"lora_name": "late", "lora_path": str(folder), "load_inplace": True}
        return replicas.post("/load_lora_adapter", **fields)

    def greedy(_=None):
        return replicas.post(
            COMPLETE, model="late", prompt="a", temperature=0, ignore_eos=True, max_tokens=200
        ).json()["choices"]

    assert load(save_adapter(tmp_path / "late", tiny, 99)).json()["success"]
    expected = greedy()
    (tmp_path / "late/adapter_model.safetensors").write_bytes(b"cut")
    assert load(tmp_path / "late").status_code == 400
    shutil.rmtree(tmp_path / "late")
    assert replicas.post("/unload_lora_adapter", lora_name="t7").status_code == 200
    assert set(by_replica(replicas, "adapters_registered").values()) == {8}

    with ExitStack() as stack:
        streams = []
        for _ in range(2):
            response = stack.enter_context(
                replicas.http.stream("POST", COMPLETE, json={**LONG, "n": 24})
            )
            next(lines := filter(None, response.iter_lines()))
            streams.append(lines)
        victim, other = loads(replicas)
        assert victim["num_running_reqs"] > 0 < other["num_running_reqs"]
        os.kill(victim["pid"], signal.SIGKILL)
        assert [greedy() for _ in range(4)] == [expected] * 4
        assert replicas.http.get("/health").status_code == 200
        endings = [json.loads([*lines][-2].removeprefix("data: ")) for lines in streams]
    assert sorted("error" in ending for ending in endings) == [False, True]

    wait_until(lambda: len(loads(replicas)) == 2, 120)
    assert other["pid"] in {each["pid"] for each in loads(replicas)} - {victim["pid"]}
    assert [*by_replica(replicas, "adapters_registered").values()] == [8, 8]
    with ThreadPoolExecutor(40) as pool:
        assert [*pool.map(greedy, range(40))] == [expected] * 40
    assert min(by_replica(replicas, "generation_tokens_total").values()) > 0
    assert replicas.post(COMPLETE, model="t7", prompt="a").status_code == 404
