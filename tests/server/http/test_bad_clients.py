"""Scenarios T5 and L1: bad input and hanging up cost other requests nothing."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from playhead.server.http.limits import MAX_BODY_BYTES, SMALL_BODY_BYTES
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, metric, wait_until
from tests.support.servers import serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {COMPLETE: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/x.png"}}

BAD = [
    (CHAT, {"logprobs": True, "top_logprobs": 10**9}, "top_logprobs"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"content": "a"}]}, "messages[0].role"),
    (CHAT, {"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format"),
    (CHAT, {"messages": [{"role": "User", "content": "a"}]}, "messages"),
    (CHAT, {"messages": [{"role": "user", "contents": "a"}]}, "messages"),
    (CHAT, {"max_completion_tokens": 5000}, "max_completion_tokens"),
    (CHAT, {"temprature": 0}, "temprature"),
    (COMPLETE, {"logprobs": 21}, "logprobs"),
    (COMPLETE, {"prompt": [5, 331]}, "prompt"),
    (COMPLETE, {"prompt": [[5], [-1]]}, "prompt"),
    (COMPLETE, {"prompt": [2**70]}, "prompt"),
    (COMPLETE, {"prompt": []}, "prompt"),
    (COMPLETE, {"prompt": [[]]}, "prompt"),
    (COMPLETE, {"prompt": ["a", 5]}, "prompt"),
    (COMPLETE, {"prompt": None}, "prompt"),
    (COMPLETE, {"prompt": "\ud800"}, "prompt"),
    (COMPLETE, {"prompt": "a" * 10**6}, "prompt"),
    (COMPLETE, {"logit_bias": {"331": 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": {"five": 1}}, "logit_bias"),
    (COMPLETE, {"logit_bias": {"5": 1e9}}, "logit_bias"),
    (COMPLETE, {"stop_token_ids": [10**6]}, "stop_token_ids"),
    (COMPLETE, {"stop": ["a"] * 33}, "stop"),
    (COMPLETE, {"max_tokens": 1024}, "max_tokens"),
    (COMPLETE, {"max_tokens": -1}, "max_tokens"),
    (COMPLETE, {"n": 0}, "n"),
    (COMPLETE, {"n": 10**6}, "n"),
    (COMPLETE, {"seed": 2**64}, "seed"),
    (COMPLETE, {"temperature": float("nan")}, "temperature"),
    (COMPLETE, {"temperature": "hot"}, "temperature"),
    (COMPLETE, {"top_p": 1.5}, "top_p"),
    (COMPLETE, {"repetition_penalty": 0}, "repetition_penalty"),
    (COMPLETE, {"best_of": 3}, "best_of"),
]


def send(server, path, content, kind="application/json"):
    return server.http.post(path, content=content, headers={"content-type": kind})


def test_bad_requests_get_400_naming_the_field_while_a_stream_runs_untouched(server):
    request = {"prompt": "the", "max_tokens": 50, "seed": 1, "logprobs": 2, "ignore_eos": True}
    expected = [event["choices"] for event in server.events(COMPLETE, **request)]
    with ThreadPoolExecutor() as pool, gated(server.engine) as gate:
        stream = pool.submit(server.events, COMPLETE, **request)
        for path, fields, param in BAD:
            gate.allow(1)
            response = send(server, path, json.dumps(VALID[path] | fields))
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (400, param), fields
            assert error["type"] == "invalid_request_error"
            assert error["message"].startswith(param)
    assert [event["choices"] for event in stream.result()] == expected


@pytest.mark.parametrize(
    ("content", "kind", "status"),
    [
        ("{", "application/json", 400),
        ("[]", "application/json", 400),
        (b"\xff\xfe\xfd", "application/json", 400),
        ("[" * 10**5, "application/json", 400),
        ('{"prompt": "a"}', "text/plain", 400),
        (" " * (MAX_BODY_BYTES + 1), "application/json", 413),
        ([b" " * (1 << 20)] * 17, "application/json", 413),
    ],
    ids=["cut", "list", "bytes", "deep", "plain", "large", "large-chunked"],
)
def test_a_bad_body_gets_an_error_in_openais_shape(server, content, kind, status):
    response = send(server, COMPLETE, content, kind)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_an_unknown_model_or_route_is_404(server):
    with pytest.raises(openai.NotFoundError) as raised:
        server.client.completions.create(model="other", prompt="a")
    assert (raised.value.param, raised.value.code) == ("model", "model_not_found")
    assert server.http.get("/v1/nothing").json()["error"]["type"] == "not_found_error"


@pytest.fixture(scope="module")
def guarded(tiny):
    limits = {"max_running_requests": 1, "max_queued_requests": 2, "chunked_prefill_size": 16}
    with serving(tiny, api_key="secret", **limits) as server:
        yield server


def test_the_key_guards_all_but_health_and_metrics(guarded):
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
        with httpx.Client(base_url=guarded.url, headers=headers) as http:
            assert http.post(COMPLETE, json=VALID[COMPLETE]).status_code == 401
            assert http.get("/v1/models").status_code == 401
            assert http.get("/health").status_code == http.get("/metrics").status_code == 200
    assert guarded.post(COMPLETE, prompt="a").status_code == 200


def test_a_caller_without_the_key_cannot_send_a_large_body_to_an_open_route(guarded):
    body = b" " * (SMALL_BODY_BYTES + 1)
    with httpx.Client(base_url=guarded.url) as http:
        assert http.post("/ping", content=body[1:]).status_code == 200
        for content in (body, [body]):
            assert http.post("/ping", content=content).status_code == 413
    assert guarded.http.post("/ping", content=body).status_code == 200


def connect(server, **body):
    content = json.dumps({"max_tokens": 500, "ignore_eos": True, **body})
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    request = (
        f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}"
    )
    connection.sendall(request.encode())
    return connection


def until_the_engine_is_told(engine, action):
    commands = engine.core.loop._commands
    before = commands.qsize()
    result = action()
    wait_until(lambda: commands.qsize() > before)
    return result


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("phase", "steps"), [("prefill", 2), ("decode", 12)])
def test_hanging_up_stops_the_work_within_two_steps(guarded, stream, phase, steps):
    engine = guarded.engine
    cancelled = metric(engine, "requests_total", finish_reason="cancelled")
    with gated(engine) as gate:
        running = connect(guarded, prompt=random_ids(100, f"{phase}{stream}"), stream=stream)
        assert gate.waiting.wait(30)
        queued = until_the_engine_is_told(
            engine, lambda: connect(guarded, prompt="a", stream=stream)
        )
        gate.allow(steps)
        assert metric(engine, "requests_waiting") == 1
        assert (gate.steps[-1][0].rows > 0) == (phase == "decode")
        until_the_engine_is_told(engine, queued.close)
        until_the_engine_is_told(engine, running.close)
        gate.open()
        assert_nothing_held(engine)
    assert len(gate.steps) <= steps + 2
    wait_until(lambda: metric(engine, "requests_total", finish_reason="cancelled") == cancelled + 2)


def test_a_full_queue_answers_429(guarded):
    with gated(guarded.engine) as gate, connect(guarded, prompt="a", n=3):
        assert gate.waiting.wait(30)
        response = guarded.post(COMPLETE, prompt="a")
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert_nothing_held(guarded.engine)
    assert guarded.post(COMPLETE, prompt="a", n=4).status_code == 400
