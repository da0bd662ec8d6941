"""What clients make of replies: their text, the codes of errors, and the limits on their size."""

import json
import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import requests

from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, gated, metric, wait_until
from tests.support.servers import serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "a"}]


def test_requests_reads_a_stream_line_by_line_in_any_script(server):
    text = "入é\u2028\x85\u2029😀"
    body = {"prompt": text, "echo": True, "max_tokens": 0, "stream": True}
    with requests.Session() as session:
        session.trust_env = False
        response = session.post(server.url + COMPLETE, json=body, stream=True)
        event, done = filter(None, response.iter_lines(decode_unicode=True))
    assert json.loads(event.removeprefix("data: "))["choices"][0]["text"] == text
    assert done == "data: [DONE]"


@pytest.mark.parametrize(
    ("prompt", "reply", "param"), [(1030, 16, "prompt"), (1000, 100, "max_tokens")]
)
def test_a_request_past_the_context_has_openais_code_and_words(server, prompt, reply, param):
    with pytest.raises(openai.BadRequestError) as raised:
        server.client.completions.create(model="tiny", prompt=random_ids(prompt), max_tokens=reply)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", param)
    assert "This model's maximum context length is 1024 tokens" in raised.value.message
    assert re.search(
        rf"requested {prompt + reply} tokens \({prompt} in .*, {reply} in", raised.value.message
    )


@pytest.mark.parametrize("text", ["7 " * 2000, "7" * 100_000], ids=["tokens", "characters"])
def test_every_route_has_the_code_for_a_long_text(server, text):
    for response in (
        server.post(CHAT, messages=[{"role": "user", "content": text}], stream=True),
        server.post(COMPLETE, prompt=["a", text]),
        server.post("/generate", text=text),
    ):
        assert response.json()["error"]["code"] == "context_length_exceeded"


def test_a_request_that_the_engines_closing_cuts_off_gets_503(tiny):
    body = {"prompt": "a", "max_tokens": 500, "ignore_eos": True}
    with serving(tiny) as server, ThreadPoolExecutor() as pool:
        admission = server.engine.core.loop.admission
        with gated(server.engine):
            whole = pool.submit(server.post, COMPLETE, **body)
            streamed = pool.submit(server.events, COMPLETE, **body)
            wait_until(lambda: admission.unfinished == 2)
            pool.submit(server.engine.close)
            wait_until(lambda: admission.closed)
        for response in (whole.result(), server.post(COMPLETE, **body)):
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        assert streamed.result()[-1]["error"] == whole.result().json()["error"] | {"status": 503}


def test_a_reply_with_too_many_logprobs_is_refused_before_any_work(server):
    steps, ids = metric(server.engine, "step_tokens_total"), random_ids(1000)
    scored = {"prompt": [ids, ids], "echo": True, "logprobs": 20, "n": 128}
    native = {"input_ids": [ids] * 2, "return_logprob": True, "logprob_start_len": 0}
    native |= {"top_logprobs_num": 20, "sampling_params": {"n": 128, "max_new_tokens": 1}}
    for path, body, param in [
        (COMPLETE, scored, "logprobs"),
        (COMPLETE, scored | {"stream": True}, "logprobs"),
        (COMPLETE, {"prompt": ["a"] * 2, "max_tokens": 1000, "logprobs": 20, "n": 128}, "logprobs"),
        (COMPLETE, {"prompt": ["a" * 60_000] * 5, "echo": True, "n": 128}, "echo"),
        ("/generate", native, "top_logprobs_num"),
    ]:
        response = server.post(path, **body)
        assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert_nothing_held(server.engine)
    assert metric(server.engine, "step_tokens_total") == steps


def test_a_whole_reply_with_no_max_tokens_ends_at_the_limit(server, monkeypatch):
    monkeypatch.setattr("playhead.frontend.limits.MAX_LOGPROBS", 60)
    body = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 5, "n": 2, "ignore_eos": True}
    for choice in server.post(CHAT, **body).json()["choices"]:
        assert (len(choice["logprobs"]["content"]), choice["finish_reason"]) == (6, "length")
    assert server.post(CHAT, **body, max_tokens=7).status_code == 400
    assert "error" not in server.events(CHAT, **body, max_tokens=7)[-1]


def test_scoring_a_prompt_for_many_choices_takes_memory_in_proportion_to_the_reply(server):
    body = {"prompt": random_ids(100), "echo": True, "logprobs": 20, "n": 32, "max_tokens": 1}
    tracemalloc.start()
    try:
        size = len(server.post(COMPLETE, **body).content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * size  # The client's own copies included.
