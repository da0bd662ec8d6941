"""SGLang's and vLLM's own routes, spellings and metrics."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from playhead import SamplingParams
from tests.support.checkpoints import byte_level_tokenizer, random_ids
from tests.support.engines import assert_nothing_held, gated, wait_until
from tests.support.servers import serving

ENDLESS = {"ignore_eos": True}
LETTER = {"enum": ["x"]}


def test_generate_gives_what_the_engine_does_with_all_the_text_in_each_chunk(server, engine):
    ids = random_ids(20, 41)
    request = {
        "input_ids": ids,
        "return_logprob": True,
        "logprob_start_len": 17,
        "top_logprobs_num": 2,
    }
    request |= {
        "sampling_params": {"max_new_tokens": 6, "sampling_seed": 5, "top_k": -1, **ENDLESS}
    }
    request |= {"lora_path": None, "return_routed_experts": False, "rid": "mine"}
    params = SamplingParams(max_tokens=6, seed=5, score_prompt=True, top_logprobs=2, **ENDLESS)
    [expected] = engine.generate(ids, params).choices

    whole, chunks = (
        server.post("/generate", **request).json(),
        server.events("/generate", **request),
    )
    meta = whole["meta_info"]
    assert (whole["text"], whole["output_ids"]) == (expected.text, expected.token_ids)
    assert (meta["id"], meta["prompt_tokens"]) == ("mine", 20)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    assert meta["output_token_logprobs"] == [[t.logprob, t.id, None] for t in expected.tokens]
    scored = [[t.logprob, t.id, None] for t in expected.prompt_scores[17:]]
    assert meta["input_token_logprobs"] == [[None, ids[17], None], *scored]
    assert meta["output_top_logprobs"][0] == [[p, id, None] for id, p in expected.tokens[0].top]
    assert [chunk["meta_info"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 5, 6]
    assert all(whole["text"].startswith(chunk["text"]) for chunk in chunks)
    assert chunks[-1]["text"] == whole["text"]
    assert chunks[0]["meta_info"]["finish_reason"] is None


def test_generate_takes_a_batch_with_settings_for_each_prompt(server):
    each = [{"regex": "ab c", "stop": " ", "n": 2}, {"ebnf": 'root ::= "d"'}, ENDLESS]
    request = {"text": ["a", "b", "c"], "sampling_params": each}
    replies = server.post("/generate", **request).json()
    assert [reply["text"] for reply in replies[:3]] == ["ab", "ab", "d"]
    assert [reply["meta_info"]["finish_reason"].get("matched") for reply in replies] == [
        " ",
        " ",
        1,
        None,
    ]
    assert replies[3]["meta_info"]["completion_tokens"] == 128
    last = {chunk["index"]: chunk["text"] for chunk in server.events("/generate", **request)}
    assert [last[i] for i in range(3)] == ["ab", "ab", "d"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"text": None}, "text"),
        ({"text": None, "input_ids": [[5], [999]]}, "input_ids"),
        (
            {"text": ["a", "b"], "sampling_params": [ENDLESS, {"max_new_tokens": 5000}]},
            "max_new_tokens",
        ),
        ({"sampling_params": [{}, {}]}, "sampling_params"),
        ({"sampling_params": {"top_p": "all"}}, "sampling_params.top_p"),
        ({"sampling_params": {"min_new_tokens": 500}}, "min_new_tokens"),
        ({"image_data": "x.png"}, "image_data"),
        ({"lora_path": "absent"}, "lora_path"),
    ],
)
def test_generate_names_the_field_at_fault(server, fields, param):
    response = server.post("/generate", **{"text": "a", **fields})
    assert (response.is_client_error, response.json()["error"]["param"]) == (True, param)
    assert_nothing_held(server.engine)


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": LETTER}}}, '"x"'),
        ({"response_format": {"type": "json_object"}, "guided_json": LETTER}, '"x"'),
        ({"json_schema": json.dumps(LETTER)}, '"x"'),
        ({"structured_outputs": {"json": LETTER, "disable_any_whitespace": False}}, '"x"'),
        ({"regex": "x"}, "x"),
        ({"guided_regex": "x"}, "x"),
        ({"structured_outputs": {"regex": "x"}}, "x"),
        ({"guided_choice": ["x"]}, "x"),
        ({"structured_outputs": {"choice": ["x"]}}, "x"),
        ({"ebnf": 'root ::= "x"'}, "x"),
        ({"guided_grammar": 'start: "x"'}, "x"),
        ({"structured_outputs": {"grammar": 'root ::= "x"'}}, "x"),
        ({"regex": "x y", "stop": " ", "include_stop_str_in_output": True}, "x "),
    ],
)
def test_each_spelling_of_a_constraint_binds(server, fields, text):
    assert server.post("/v1/completions", prompt="a", **fields).json()["choices"][0]["text"] == text


def test_the_clients_parse_helper_and_json_mode(server):
    class Verdict(pydantic.BaseModel):
        sure: bool
        other: "bool | None"

    request = {"model": "tiny", "messages": [{"role": "user", "content": "a"}], "seed": 1}
    reply = server.client.chat.completions.parse(response_format=Verdict, **request)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    closing = {byte_level_tokenizer().token_to_id(mark): 5 for mark in '}"'}
    reply = server.client.chat.completions.create(
        response_format={"type": "json_object"}, logit_bias=closing, **request
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_tokenize_and_detokenize_in_both_forms(server):
    ids = byte_level_tokenizer().encode("the naïve fox").ids
    found = server.post("/tokenize", prompt="the naïve fox", return_token_strs=True).json()
    assert (found["tokens"], found["count"], found["max_model_len"]) == (ids, len(ids), 1024)
    assert found["token_strs"] == byte_level_tokenizer().encode("the naïve fox").tokens
    found = server.post(
        "/v1/tokenize", prompt=["the naïve fox", ""], add_special_tokens=False
    ).json()
    assert found["tokens"] == [ids[1:], []]
    texts = server.post("/detokenize", tokens=ids).json()
    assert texts == {"text": "the naïve fox", "prompt": "<s>the naïve fox"}
    for skip, text in ((True, "the naïve fox"), (False, "<s>the naïve fox")):
        texts = server.post("/detokenize", tokens=ids, skip_special_tokens=skip).json()
        assert texts == {"text": text, "prompt": text}
    assert server.post("/detokenize", tokens=[ids, []]).json()["text"] == ["the naïve fox", ""]
    assert server.post("/detokenize", tokens=[999]).status_code == 400


@pytest.mark.parametrize("route", ["/flush_cache", "/reset_prefix_cache"])
def test_a_flush_forgets_every_prefix_and_leaves_running_requests_alone(server, route):
    def cached():
        reply = server.post("/v1/completions", **request).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

    request = {"prompt": random_ids(40, route), "seed": 1, "max_tokens": 30, **ENDLESS}
    _, expected = cached()
    with ThreadPoolExecutor() as pool, gated(server.engine) as gate:
        running = pool.submit(cached)
        gate.allow(2)
        assert server.post(route).status_code == 200
    assert [running.result(), cached(), cached()] == [(n, expected) for n in (32, 0, 32)]
    assert_nothing_held(server.engine)


@pytest.mark.parametrize(
    ("route", "body", "ended"),
    [
        ("/abort_request", {"rid": "one"}, ["abort", "length"]),
        ("/abort_requests", {"request_ids": ["cmpl-two"]}, ["length", "abort"]),
        ("/abort_request", {"abort_all": True}, ["abort", "abort"]),
    ],
)
def test_an_aborted_request_ends_with_what_it_has(server, route, body, ended):
    fields = {"prompt": "a", "max_tokens": 40, **ENDLESS}
    with ThreadPoolExecutor() as pool, gated(server.engine) as gate:
        ids = [{"rid": "one"}, {"request_id": "two"}]
        replies = [pool.submit(server.post, "/v1/completions", **fields, **id) for id in ids]
        wait_until(lambda: server.http.get("/load").json() == {"server_load": 2})
        gate.allow(4)
        [load] = server.http.get("/v1/loads").json()["loads"]
        assert (load["num_running_reqs"], load["num_used_tokens"]) == (2, 32)
        assert server.http.get("/get_load").json()[0]["num_tokens"] == 32
        assert server.post(route, **body).json()["aborted"] == ended.count("abort")
    for reply, reason, id in zip(replies, ended, ("one", "cmpl-two"), strict=True):
        body = reply.result().json()
        assert (body["id"], body["choices"][0]["finish_reason"]) == (id, reason)
        assert 2 < body["usage"]["completion_tokens"] < (7 if reason == "abort" else 41)
    assert_nothing_held(server.engine)


def test_state_routes(server, tiny):
    for route in ("/server_info", "/get_server_info", "/model_info", "/get_model_info"):
        info = server.http.get(route).json()
        assert (info["model_path"], info["served_model_name"]) == (str(tiny), "tiny")
    info = server.http.get("/server_info").json()
    assert (info["max_total_num_tokens"], info["context_length"]) == (8192, 1024)
    assert server.http.get("/version").json() == {"version": info["version"]}
    assert {
        server.http.get(route).status_code for route in ("/health_generate", "/ready", "/ping")
    } == {200}


def test_the_peers_metrics_repeat_ours_and_the_dashboard_reads_only_real_ones(server):
    server.post("/v1/completions", prompt="a", **ENDLESS)
    assert_nothing_held(server.engine)
    families = [*text_string_to_metric_families(server.http.get("/metrics").text)]
    samples = {sample.name: sample for family in families for sample in family.samples}
    for name in ("generation_tokens_total", "time_to_first_token_seconds_count"):
        assert (
            samples[f"vllm:{name}"].value
            == samples[f"sglang:{name}"].value
            == samples[f"playhead_{name}"].value
            > 0
        )
    assert samples["vllm:request_success_total"].labels.keys() == {
        "model_name",
        "engine",
        "finished_reason",
    }
    assert samples["sglang:gen_throughput"].labels == {"model_name": "tiny"}
    assert samples["sglang:gen_throughput"].value > 0 == samples["vllm:kv_cache_usage_perc"].value

    dashboard = json.loads((Path(__file__).parents[3] / "docs/grafana.json").read_text())
    queries = " ".join(
        target["expr"] for panel in dashboard["panels"] for target in panel["targets"]
    )
    known = {*samples, *(f"{family.name}_total" for family in families)}
    assert set() < set(re.findall(r"playhead_\w+", queries)) <= known


def test_state_routes_show_no_secret(tiny, monkeypatch):
    for name in ("PLAYHEAD_NODE_SECRET", "HF_TOKEN"):
        monkeypatch.setenv(name, "open-sesame-from-the-environment")
    with serving(tiny, api_key="open-sesame") as server:
        for route in ("/server_info", "/model_info", "/v1/models"):
            response = server.http.get(route)
            assert (response.status_code, "sesame" in response.text) == (200, False)
