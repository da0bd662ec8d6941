"""Prefill and decode servers, called as routers call them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from playhead import SamplingParams
from playhead.server.http.access import Access
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.disaggregation import (
    PREFILL,
    PROMPTS,
    SECRET,
    address_in,
    decoding_for,
    launched_pair,
    scraped,
)
from tests.support.engines import metric, open_engine
from tests.support.servers import serving
from tests.support.tenants import bearer

COMPLETE = "/v1/completions"
RECEIVED = "disaggregation_received_tokens_total"


@pytest.fixture(scope="module")
def split(tiny):
    with patch.dict(os.environ, SECRET), ExitStack() as stack:
        prefills = [stack.enter_context(serving(tiny, **PREFILL)) for _ in range(2)]
        peers = decoding_for(*(each.engine for each in prefills))
        access = Access(api_keys=["unused", "other"])
        decode = stack.enter_context(serving(tiny, access=access, **peers))
        yield SimpleNamespace(prefills=prefills, decode=decode)


def room(prefill, batch=0):
    host, port = address_in(prefill.engine.summary).split(":")
    fields = {"bootstrap_host": host, "bootstrap_port": int(port), "bootstrap_room": 2**63 - 1}
    return {name: [value] * batch for name, value in fields.items()} if batch else fields


def bodies(seed):
    """Yields a route, a request, the router's batch size, and the part of the reply to compare."""
    ids, text = [random_ids(70, seed + i) for i in range(3)], f"{seed} the quick fox " * 9
    params = {"sampling_seed": 1, "max_new_tokens": 5}
    native = {"input_ids": ids[:2], "sampling_params": params, "return_logprob": True}
    yield (
        "/generate",
        native,
        2,
        lambda reply: [r["meta_info"]["output_token_logprobs"] for r in reply],
    )
    fields = {"seed": 1, "max_tokens": 5}
    whole = lambda reply: (reply["choices"], reply["usage"])  # noqa: E731
    yield COMPLETE, {"prompt": ids[2], "logprobs": 2, **fields}, 0, whole
    messages = [{"role": "user", "content": text}]
    yield (
        "/v1/chat/completions",
        {"messages": messages, "n": 3, "logprobs": True, **fields},
        3,
        whole,
    )


@pytest.mark.parametrize("chosen", [0, 1])
def test_the_routers_choice_computes_the_prompt_and_the_reply_is_one_servers(split, server, chosen):
    prefill, other = split.prefills[chosen], split.prefills[1 - chosen]
    idle = metric(other.engine, "step_tokens_total")
    for path, body, batch, part in bodies(10 * chosen):
        routed = body | room(prefill, batch) | {"cache_salt": "routed"}
        before = metric(prefill.engine, "step_tokens_total")
        assert prefill.post(path, **routed).json()["meta_info"] == {"input_token_logprobs": []}
        assert metric(prefill.engine, "step_tokens_total") == before
        reply = split.decode.post(path, **routed).json()
        assert part(reply) == part(server.post(path, **body, cache_salt="routed").json())
        assert metric(prefill.engine, "step_tokens_total") > before
    assert metric(other.engine, "step_tokens_total") == idle


def test_a_host_that_only_a_request_names_is_never_called(split):
    with socket.create_server(("127.0.0.1", 0)) as named:
        named.setblocking(False)
        fields = room(split.prefills[0]) | {"bootstrap_port": named.getsockname()[1]}
        before = scraped(split.decode, RECEIVED)
        assert split.decode.post(COMPLETE, prompt=random_ids(40, 90), **fields).is_success
        assert scraped(split.decode, RECEIVED) == before + 32
        with pytest.raises(BlockingIOError):
            named.accept()


@pytest.mark.parametrize("value", [None, [], {}, 7, [[]], "x" * 100_000, True], ids=type)
def test_odd_fields_of_a_routers_cost_nothing(split, value):
    fields = {"bootstrap_host": value, "bootstrap_port": value, "bootstrap_room": 1}
    for each in (split.decode, split.prefills[0]):
        assert each.post(COMPLETE, prompt="a", max_tokens=1, **fields).status_code == 200


def test_keys_share_no_prefix_through_a_prefill_server(split):
    def cached(key):
        body = {"prompt": random_ids(40, 91), "max_tokens": 1, **room(split.prefills[0])}
        reply = split.decode.http.post(COMPLETE, json=body, headers=bearer(key))
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("unused"), cached("other"), cached("other")] == [0, 0, 32]


def test_a_prefill_server_answers_in_full_unless_a_router_has_sent_the_request(split, server):
    prefill, body = split.prefills[0], {"prompt": "a", "temperature": 0}
    assert (
        prefill.post(COMPLETE, **body).json()["choices"]
        == (server.post(COMPLETE, **body).json()["choices"])
    )
    assert prefill.http.get("/health_generate").is_success
    assert prefill.http.get("/get_server_info").json()["disaggregation_mode"] == "prefill"
    for_vllm = {"kv_transfer_params": {"do_remote_decode": True, "remote_host": None}}
    assert prefill.post(COMPLETE, **body, **for_vllm).json()["choices"] == []
    streamed = prefill.post("/generate", text="a", stream=True, **room(prefill)).text
    assert json.loads(streamed.removeprefix("data:"))["meta_info"]["input_token_logprobs"] == []


def test_server_info_says_why_a_server_does_not_split(split, tiny):
    def problems(server):
        return server.http.get("/server_info").json()["disaggregation_problems"]

    assert problems(split.decode) == problems(split.prefills[0]) == []
    with serving(tiny, disaggregation_mode="decode") as lonely:
        [problem] = problems(lonely)
        assert "--disaggregation-peers" in problem
        assert scraped(lonely, "disaggregation_problems") == 1


@pytest.mark.parametrize("body", [b"{", b"[1]", b"null", b"\xff", b""])
def test_a_body_that_is_no_request_gets_400_on_either_side(split, body):
    for each in (split.decode, split.prefills[0]):
        assert each.http.post(COMPLETE, content=body).status_code == 400


def test_a_server_without_a_role_refuses_a_routers_fields(split, server):
    reply = server.post(COMPLETE, prompt="a", **room(split.prefills[0]))
    assert reply.status_code == 400
    assert "--disaggregation-mode" in reply.json()["error"]["message"]


@pytest.mark.slow
def test_front_ends_and_autoloaded_adapters_and_then_a_killed_prefill_server(tiny, tmp_path):
    for seed, name in enumerate("xyz"):
        save_adapter(tmp_path / name, tiny, seed)
    flags = tiny, "--max-total-tokens=1024", "--lora-root", tmp_path, "--lora-autoload"
    body = {"model": "x", "prompt": random_ids(70), "seed": 1, "logprobs": 1}
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": None, "bootstrap_room": 1}
    with launched_pair(*flags, decode_flags=["--api-server-count=1"]) as (prefill, decode):
        assert prefill.post(COMPLETE, **body).is_success
        split = decode.post(COMPLETE, **body).json()
        assert scraped(decode, RECEIVED) == 64
        batch = {"text": ["a", "b"], "lora_path": ["y", "z"], "bootstrap_room": [1, 2]}
        assert prefill.post("/generate", **batch).is_success
        assert {"y", "z"} < {each["id"] for each in prefill.http.get("/v1/models").json()["data"]}
        prefill.process.kill()
        prefill.process.wait()
        here = decode.post(COMPLETE, **body, cache_salt="again").json()
        assert scraped(decode, "disaggregation_transfers_total", outcome="failed") == 1
        assert len(decode.http.get("/server_info").json()["disaggregation_problems"]) == 1
        assert scraped(decode, "cache_used_tokens") == 0
    assert split["choices"] == here["choices"]


@pytest.mark.slow
def test_two_hosts_and_a_cable_that_is_cut(tiny):
    isolate = ["unshare", "--map-root-user", "--net"]
    pair = ["ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    if subprocess.run([*isolate, *pair], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    command = [*isolate, sys.executable, "-m", "tests.support.disaggregation", tiny]
    seen = json.loads(subprocess.check_output(command, timeout=200))
    with open_engine(tiny) as engine:
        alone = engine.generate_many(PROMPTS, SamplingParams(max_tokens=16, temperature=0))
    assert seen == [[[token.logprob for token in each.choices[0].tokens], 64] for each in alone]
