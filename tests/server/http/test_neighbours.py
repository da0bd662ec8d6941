"""One client's slow or large request holds up no other, and its work ends when it hangs up."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPConnection

import httpx
import pytest
from fastapi.routing import APIRoute

from playhead import OverloadedError
from playhead.engine import grammars
from playhead.frontend.text import grammar_sandbox
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.frontend.workers import Lane
from playhead.server import app
from playhead.server.apis.responses import routes as response_routes
from playhead.server.apis.translation import TranslatedRequest
from playhead.server.http import limits
from playhead.server.http.client_routes import ClientRoute
from playhead.server.http.limits import MAX_ARRIVING_BYTES, ArrivingBodies
from playhead.server.service import Service
from tests.support.checkpoints import TEMPLATE, random_ids
from tests.support.engines import wait_until
from tests.support.servers import serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "a"}]
LOOPS = "{% for i in range(n | default(0)) %}{% for j in range(n) %}{% endfor %}{% endfor %}"
SLOW_REGEX = "a?" * 100_000


@pytest.fixture(scope="module")
def shared(tiny):
    with serving(tiny, chat_template=LOOPS + TEMPLATE) as server:
        yield server


def start(server, path, **body):
    content = json.dumps(body)
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    connection.sendall(f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def tasks(server, *lanes):
    queues = [server.engine._workers._queues[lane] for lane in lanes or Lane]
    return sum(len(each._inside) + sum(map(len, [*each._waiting.values()])) for each in queues)


def test_every_route_that_takes_a_clients_body_stops_when_it_hangs_up(shared):
    routers = [routes(Service(shared.engine, ["tiny"])) for routes in app._FOR_CLIENTS]
    routes = [route for router in routers for route in router.routes]
    with_body = [route for route in routes if isinstance(route, APIRoute) and route.body_field]
    assert len(with_body) > 10
    assert [route.path for route in with_body if not isinstance(route, ClientRoute)] == []


def test_looping_templates_hold_up_nobody_and_stop_when_their_clients_go(shared, monkeypatch):
    monkeypatch.setattr("playhead.frontend.text.sandbox.MAX_SECONDS", 600)
    looping = {"messages": MESSAGES, "chat_template_kwargs": {"n": 99_999}}
    with ExitStack() as clients:
        for path in (CHAT, "/tokenize", "/apply-template") * 2:
            clients.enter_context(start(shared, path, **looping))
        wait_until(lambda: tasks(shared, Lane.LONG) >= 6)
        assert shared.post(CHAT, messages=MESSAGES, max_tokens=1).status_code == 200
        assert shared.http.get("/health").status_code == 200
    wait_until(lambda: not tasks(shared))


def test_slow_grammars_let_a_new_one_by_and_their_processes_end_with_them(shared, monkeypatch):
    monkeypatch.setattr(grammars, "QUICK_SECONDS", 0.1)
    monkeypatch.setattr(grammar_sandbox, "MAX_SECONDS", 600)
    before = set(grammar_sandbox._children)
    with ExitStack() as clients:
        for i in range(3):
            clients.enter_context(start(shared, COMPLETE, prompt="a", regex=f"{i}{SLOW_REGEX}"))
        wait_until(lambda: tasks(shared, Lane.SLOW_GRAMMARS) >= 3)
        [choice] = shared.post(COMPLETE, prompt="a", regex="new").json()["choices"]
        assert choice["text"] == "new"
    wait_until(lambda: not tasks(shared))
    alive = [child for child in set(grammar_sandbox._children) - before if child.is_usable()]
    assert set(alive) <= set(shared.engine.core.compiler._shared.sandbox._idle)


def test_health_fails_while_no_text_can_be_made(shared, monkeypatch):
    release, add = threading.Event(), Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda *given: (release.wait(60), add(*given))[1])
    monkeypatch.setitem(vars(shared.engine.settings), "watchdog_timeout", 0.05)
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(shared.post, COMPLETE, prompt="a", max_tokens=1, ignore_eos=True)
        wait_until(lambda: "into text is stuck" in shared.http.get("/health").text)
        assert shared.http.get("/health").status_code == 503
        release.set()
    assert (reply.result().status_code, shared.http.get("/health").status_code) == (200, 200)


def test_bodies_that_have_come_in_part_have_a_total_limit(shared, monkeypatch):
    monkeypatch.setattr("playhead.server.http.limits.MAX_ARRIVING_BYTES", 300_000)
    body = json.dumps({"prompt": "a", "max_tokens": 1}).ljust(200_000).encode()
    connections = [HTTPConnection(shared.url.removeprefix("http://"), timeout=60) for _ in "ab"]
    headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    for _ in range(2):  # Each gives its bytes back, whether it was refused or not.
        for each in connections:
            each.request(
                "POST", COMPLETE, body[:-1], headers | {"Authorization": f"Bearer {shared.key}"}
            )
        [answered], _, _ = select.select([each.sock for each in connections], [], [], 60)
        refused, waiting = sorted(connections, key=lambda each: each.sock is not answered)
        reply = refused.getresponse()
        assert (reply.status, reply.headers["Retry-After"]) == (429, "1")
        assert shared.post(COMPLETE, prompt="a", max_tokens=1).status_code == 200
        waiting.send(body[-1:])
        assert waiting.getresponse().status == 200
        for each in connections:
            each.close()


def test_a_key_that_holds_all_the_bodies_it_may_leaves_room_for_another():
    arriving = ArrivingBodies()
    arriving.hold("greedy", MAX_ARRIVING_BYTES)
    with pytest.raises(OverloadedError):
        arriving.hold("greedy", 1)
    arriving.hold("other", MAX_ARRIVING_BYTES // 2)


def test_health_fails_while_no_prompt_can_be_encoded(shared, monkeypatch):
    release, encode = threading.Event(), Tokenizer.encode

    def stuck(*given, **named):
        release.wait(60)
        return encode(*given, **named)

    monkeypatch.setattr(Tokenizer, "encode", stuck)
    monkeypatch.setitem(vars(shared.engine.settings), "watchdog_timeout", 0.05)
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(shared.post, COMPLETE, prompt="a", max_tokens=1) for _ in range(6)]
        wait_until(lambda: shared.http.get("/health").status_code == 503)
        assert "quick work" in shared.http.get("/health").text
        release.set()
    assert {reply.result().status_code for reply in replies} == {200}
    assert shared.http.get("/health").status_code == 200


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": "hot"}, {"prompt": [5, None]}, {"max_tokens": 3.0}, {"unknown": 1}],
)
def test_a_large_body_gets_the_answer_of_a_small_one(shared, fields):
    body = json.dumps({"prompt": [5, 6], "seed": 1, "top_p": 0.5, "rid": "a"} | fields)
    for content in (body, body[:-1], f"[{body}]"):
        small, large = (
            shared.http.post(COMPLETE, content=text, headers={"content-type": "application/json"})
            for text in (content, " " * limits.SMALL_BODY_BYTES + content)
        )
        assert large.status_code == small.status_code
        assert large.json() | {"created": 0} == small.json() | {"created": 0}


def test_too_many_keys_or_values_are_refused_unparsed_but_not_in_a_string(shared):
    for value, words in (
        ([0] * (limits.MAX_VALUES + 2), "values"),
        (dict.fromkeys(range(limits.MAX_KEYS), 0), "300,000 keys"),
        (dict.fromkeys(range(limits.MAX_KEYS_OF_OBJECT + 1), 0), "an object of over"),
    ):
        assert words in shared.post(COMPLETE, prompt="a", metadata=value).json()["error"]["message"]
    assert shared.post(COMPLETE, prompt="a", user=":," * limits.MAX_VALUES).status_code == 200


LONG = {"max_tokens": 40, "ignore_eos": True}
GENERATE = {
    "input_ids": random_ids(40),
    "sampling_params": {"max_new_tokens": 40, "ignore_eos": True, "sampling_seed": 1},
    "return_logprob": True,
    "top_logprobs_num": 2,
    "logprob_start_len": 3,
    "return_text_in_logprobs": True,
}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": MESSAGES, "logprobs": True, "top_logprobs": 2, **LONG}),
        (COMPLETE, {"prompt": "a", "logprobs": 2, **LONG}),
        (COMPLETE, {"prompt": random_ids(40), "logprobs": 2, "echo": True, "max_tokens": 1}),
        (
            COMPLETE,
            {
                "prompt": random_ids(40),
                "logprobs": 2,
                "echo": True,
                "stream": True,
                "max_tokens": 1,
            },
        ),
        ("/completion", {"prompt": "a", "n_probs": 2, "n_predict": 40, "ignore_eos": True}),
        (
            "/v1/responses",
            {"input": "a", "top_logprobs": 2, "max_output_tokens": 40, "ignore_eos": True},
        ),
        ("/generate", GENERATE | {"logprob_start_len": -1}),
    ],
)
def test_long_lists_of_logprobs_are_written_off_the_event_loop(shared, monkeypatch, path, fields):
    threads, token_text = set(), Tokenizer.token_text

    def noting(self, id):
        threads.add(threading.current_thread().name.partition("_")[0])
        return token_text(self, id)

    monkeypatch.setattr(Tokenizer, "token_text", noting)
    response = shared.post(path, **fields)
    assert response.status_code == 200, response.text
    assert threads == {"playhead-work"}


def test_long_conversations_are_counted_recalled_and_listed_off_the_event_loop(shared, monkeypatch):
    threads = []

    def noting(call):
        def noted(*given):
            threads.append(threading.current_thread().name.partition("_")[0])
            return call(*given)

        return noted

    monkeypatch.setattr(TranslatedRequest, "prompts", noting(TranslatedRequest.prompts))
    monkeypatch.setattr(response_routes, "as_listed", noting(response_routes.as_listed))
    large = {"input": [{**MESSAGES[0], "id": "m" * limits.SMALL_BODY_BYTES}]}
    short = {"input": "a", "max_output_tokens": 1}
    id = shared.post("/v1/responses", **short | large).json()["id"]
    for reply in (
        shared.post("/v1/responses", previous_response_id=id, **short),
        shared.post("/v1/responses/input_tokens", **large),
        shared.http.get(f"/v1/responses/{id}/input_items"),
    ):
        assert reply.status_code == 200, reply.text
    assert threads == ["playhead-work"] * 4


def test_a_stream_of_generate_writes_each_token_once_and_ends_as_the_whole(shared, monkeypatch):
    whole = shared.post("/generate", rid="a", **GENERATE).json()
    named, token_text = [], Tokenizer.token_text
    monkeypatch.setattr(Tokenizer, "token_text", lambda *a: named.append(1) or token_text(*a))
    chunks = shared.events("/generate", rid="a", **GENERATE)
    assert [chunk["output_ids"] for chunk in chunks] == [
        whole["output_ids"][:end] for end in range(1, 41)
    ]
    assert len(named) == 1 + 3 * (36 + 40)
    for reply in (whole, chunks[-1]):
        del reply["meta_info"]["e2e_latency"], reply["meta_info"]["cached_tokens"]
    assert chunks[-1] == whole
