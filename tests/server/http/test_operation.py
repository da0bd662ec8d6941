"""Scenarios L2 and L3, the limits, the log, and stopping."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.frontend.text.tokenizer import Tokenizer
from playhead.server.http import delivery, limits
from playhead.server.http.errors import ApiError
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, metric, wait_until
from tests.support.servers import launched, serving

COMPLETE = "/v1/completions"


def test_too_large_for_the_pool_and_ten_times_the_queue(tiny, server):
    """Scenario L2."""
    requests = [{"prompt": random_ids(30, i), "seed": i, "logprobs": 1} for i in range(60)]
    with serving(tiny, max_total_tokens=96, max_running_requests=2, max_queued_requests=4) as small:
        error = small.post(COMPLETE, prompt=random_ids(200)).json()["error"]
        assert (error["param"], "--max-total-tokens" in error["message"]) == ("prompt", True)
        assert "more than the queue holds" in small.post("/generate", text=["a"] * 7).text
        with ThreadPoolExecutor(60) as pool, gated(small.engine):
            replies = [pool.submit(small.post, COMPLETE, **request) for request in requests]
            wait_until(lambda: sum(reply.done() for reply in replies) == 54)
        assert_nothing_held(small.engine)
    for request, reply in zip(requests, (reply.result() for reply in replies), strict=True):
        if reply.status_code == 200:
            assert reply.json()["choices"] == server.post(COMPLETE, **request).json()["choices"]
        else:
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
    assert sum(reply.result().status_code == 200 for reply in replies) == 6


def test_health_follows_progress(tiny, monkeypatch):
    """Scenario L3, on a clock that the test moves."""

    def health():
        [code] = {server.http.get(route).status_code for route in ("/health", "/health_generate")}
        return code

    now = [0.0]
    monkeypatch.setattr("playhead.core.admission.time", type("", (), {"monotonic": lambda: now[0]}))
    with serving(tiny, watchdog_timeout=30) as server, ThreadPoolExecutor() as pool:
        now[0] += 1000
        assert health() == 200
        with gated(server.engine) as gate:
            reply = pool.submit(server.post, COMPLETE, prompt="a", ignore_eos=True)
            for _ in range(3):
                gate.allow(1)
                now[0] += 29
                assert health() == 200
            now[0] += 2
            assert health() == 503
        assert reply.result().status_code == health() == 200
        server.engine.core.model.runner.run = lambda *step: 1 / 0
        assert server.post(COMPLETE, prompt="a").status_code == 500
        assert health() == 503


@pytest.mark.parametrize(("limit", "value"), [("MAX_UNREAD", 2000), ("MAX_BLOCKED_SECONDS", 0)])
def test_a_reader_that_stops_is_dropped(server, monkeypatch, limit, value):
    monkeypatch.setattr(delivery, "MAX_UNREAD", 10**9)
    monkeypatch.setattr(delivery, limit, value)
    cancelled = metric(server.engine, "requests_total", finish_reason="cancelled")
    body = {"prompt": "a", "n": 128, "max_tokens": 1000, "logprobs": 20, "ignore_eos": True}
    with server.http.stream("POST", COMPLETE, json={**body, "stream": True}) as response:
        wait_until(
            lambda: metric(server.engine, "requests_total", finish_reason="cancelled") > cancelled
        )
        assert_nothing_held(server.engine)
        *_, error, done = filter(None, response.iter_lines())
    assert ("read too slowly" in error, done) == (True, "data: [DONE]")


def test_a_long_prompt_is_encoded_while_the_server_answers_others(server, monkeypatch):
    def encode(self, text, special, most=None, encode=Tokenizer.encode):
        if text == "long":
            statuses.append(httpx.post(server.url + COMPLETE, json={"prompt": "a"}).status_code)
        return encode(self, text, special, most)

    statuses = []
    monkeypatch.setattr(Tokenizer, "encode", encode)
    for route in (COMPLETE, "/tokenize"):
        assert server.post(route, prompt="long").status_code == 200
    assert statuses == [200, 200]


TEXT = st.text('[]{}"\\a', max_size=6)
VALUES = st.recursive(
    TEXT, lambda v: st.lists(v, max_size=3) | st.dictionaries(TEXT, v, max_size=3)
)


@given(VALUES, st.integers(58, 65))
def test_nesting_is_counted_outside_strings(value, layers):
    def depth(value):
        items = value.values() if isinstance(value, dict) else value
        return 0 if isinstance(value, str) else 1 + max(map(depth, items), default=0)

    for _ in range(layers):
        value = ["[", value]
    try:
        limits.check_structure(json.dumps(value).encode())
    except ApiError:
        assert depth(value) > limits.MAX_NESTING
    else:
        assert depth(value) <= limits.MAX_NESTING


def test_too_many_lists_and_an_endless_header_are_refused(server):
    response = server.post(COMPLETE, prompt=[[]] * (limits.MAX_CONTAINERS + 1))
    assert "objects and lists" in response.json()["error"]["message"]
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * (64 << 20))


@pytest.mark.parametrize("front_ends", [0, 2])
def test_sigterm_fails_readiness_drains_and_logs_ids_without_prompts(tiny, front_ends):
    long = {"prompt": "a secret", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    flags = ["--drain-timeout", 3, "--max-running-requests", 2, "--api-server-count", front_ends]
    with launched(tiny, *flags, level="info") as server:
        given = server.http.post(
            COMPLETE, json={"prompt": "a secret"}, headers={"X-Request-Id": "trace-7"}
        )
        assert (given.headers["x-request-id"], given.json()["id"]) == ("trace-7", "cmpl-trace-7")
        refused = server.http.post("/a%0Aforged", json={}, headers={"X-Request-Id": "a b"})

        short = json.dumps({"prompt": "a", "max_tokens": 0})
        slow = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
        head = f"POST {COMPLETE} HTTP/1.1\r\nContent-Type: application/json\r\n"
        slow.sendall(f"{head}Content-Length: {len(short)}\r\n\r\n".encode())
        with slow, server.http.stream("POST", COMPLETE, json=long) as response:
            server.process.send_signal(signal.SIGTERM)
            started = time.monotonic()
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert server.post(COMPLETE, prompt="a").status_code == 503
            slow.sendall(short.encode())
            assert slow.recv(99).startswith(b"HTTP/1.1 200")
            *_, error, _ = filter(None, response.iter_lines())
        assert ("the engine is closed" in error, time.monotonic() - started >= 3) == (True, True)
        assert server.process.wait(30) == 0
        log = server.process.stderr.read()
    assert "trace-7 POST /v1/completions 200" in log
    assert f"{refused.headers['x-request-id']} POST /a\\nforged 404" in log
    assert "secret" not in log
