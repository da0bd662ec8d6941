"""Every request field that is accepted has its effect, on each route that takes it."""

import asyncio
import json
from unittest.mock import Mock

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase

from playhead.server.apis.chat import ChatRequest
from playhead.server.apis.completions import CompletionRequest
from playhead.server.apis.openai_base import start_reply
from playhead.server.apis.sampling import for_tenant
from playhead.server.http.guard import Call
from playhead.server.service import Service
from tests.support.adapters import save_adapter
from tests.support.checkpoints import byte_level_tokenizer, random_ids
from tests.support.servers import serving

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "the quick brown fox"}]


def complete(server, call=None, default_seed=None, **fields):
    async def run():
        request = CompletionRequest.model_validate(fields)
        service = Service(server.engine, ["tiny"])
        reply = await start_reply(service, request, call or Call(), default_seed=default_seed)
        return await reply.whole()

    return asyncio.run(run())


def test_no_salt_reaches_another_tenants_cache(server):
    def cached(tenant, **fields):
        reply = complete(server, Call(tenant=tenant), prompt=random_ids(40, 71), **fields)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached("a"), cached("a")) == (0, 32)
    theirs = for_tenant(CompletionRequest(prompt="x").params(), "a").cache_salt
    for tenant in ("", "b"):
        for fields in ({}, {"cache_salt": "a"}, {"cache_salt": theirs}, {"extra_key": theirs}):
            assert cached(tenant, **fields) == 0


def test_a_tenant_does_not_find_anothers_grammar_compiled(server, monkeypatch):
    compiler = server.engine.core.compiler
    monkeypatch.setattr(compiler, "_compile", compile := Mock(wraps=compiler._compile))
    for tenant, compiled in (("a", 1), ("a", 1), ("b", 2)):
        complete(server, Call(tenant=tenant), prompt="a", regex="tenant")
        assert compile.call_count == compiled


def test_a_default_seed_gives_way_to_the_requests_own(server):
    def text(**fields):
        return complete(server, prompt="a", ignore_eos=True, **fields)["choices"][0]["text"]

    assert text(default_seed=1) == text(default_seed=2, seed=1) != text(default_seed=2)


def test_max_logprobs_binds_every_route(tiny):
    with serving(tiny, max_logprobs=2) as server:
        for path, field, body in [
            ("/v1/completions", "logprobs", {"prompt": "a"}),
            ("/v1/chat/completions", "top_logprobs", {"messages": MESSAGES, "logprobs": True}),
            ("/generate", "top_logprobs_num", {"text": "a", "return_logprob": True}),
        ]:
            assert server.post(path, **body, **{field: 2}).status_code == 200
            error = server.post(path, **body, **{field: 3}).json()["error"]
            assert error["param"] == field
            assert "--max-logprobs" in error["message"]


def test_whole_floats_are_whole_numbers_on_every_route(server):
    def floats(value):
        return json.loads(json.dumps(value), parse_int=float)

    sampling = {"n": 2, "top_k": 9, "seed": 3, "min_tokens": 2, "stop_token_ids": [70]}
    openai = {"max_tokens": 4, **sampling}
    native = {"sampling_params": [{"max_new_tokens": 4, **sampling}], "return_logprob": True}
    for path, body, part in [
        (COMPLETE, {"prompt": [[5, 6]], "logprobs": 1, **openai}, "choices"),
        (CHAT, {"messages": MESSAGES, "logprobs": True, "top_logprobs": 1, **openai}, "choices"),
        ("/detokenize", {"tokens": [70, 71]}, "text"),
    ]:
        assert (
            server.post(path, **floats(body)).json()[part] == server.post(path, **body).json()[part]
        )
    body = {"input_ids": [5, 6], "top_logprobs_num": [1], "logprob_start_len": 0, **native}
    plain, floating = (server.post("/generate", **each).json() for each in (body, floats(body)))
    assert [each["output_ids"] for each in plain] == [each["output_ids"] for each in floating]


def test_both_spellings_of_the_least_length_and_of_the_seed(server):
    eager = {"logit_bias": {"1": 100}}
    texts = set()
    for fields in ({"min_tokens": 5, "seed": 1}, {"min_new_tokens": 5, "sampling_seed": 1}):
        reply = server.post(COMPLETE, prompt="a", **eager, **fields).json()
        native = server.post("/generate", text="a", sampling_params=eager | fields).json()
        assert reply["usage"]["completion_tokens"] == len(native["output_ids"]) == 6
        texts |= {reply["choices"][0]["text"], native["text"]}
    assert len(texts) == 1


def test_every_field_of_the_official_client_is_taken_or_refused_by_name(server):
    hints = {
        "metadata": {"a": "b"},
        "modalities": ["text"],
        "prediction": {"type": "content", "content": "a"},
        "prompt_cache_key": "a",
        "prompt_cache_options": {"mode": "explicit", "ttl": "30m"},
        "prompt_cache_retention": "24h",
        "safety_identifier": "a",
        "service_tier": "auto",
        "store": True,
        "user": "a",
    }
    options = {"stream_options": {"include_obfuscation": False}}
    assert server.post(CHAT, messages=MESSAGES, max_tokens=1, **hints, **options).is_success
    for name in (
        CompletionCreateParamsBase.__annotations__.keys() - ChatRequest.model_fields - {*hints}
    ):
        error = server.post(CHAT, messages=MESSAGES, **{name: {"a": "b"}}).json()["error"]
        assert (error["param"], error["code"]) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETE, {"prompt": "a", "max_tokens": 4.5}, "max_tokens"),
        (COMPLETE, {"prompt": "a", "min_new_tokens": 17}, "min_new_tokens"),
        (COMPLETE, {"prompt": "a", "seed": 1, "sampling_seed": 2}, "sampling_seed"),
        (COMPLETE, {"prompt": "a", "stream_options": {"usage": True}}, "stream_options.usage"),
        ("/generate", {"text": "a", "top_logprobs_num": 2}, "top_logprobs_num"),
        ("/generate", {"text": "a", "logprob_start_len": 1}, "logprob_start_len"),
        ("/generate", {"text": "a", "log_metrics": False}, "log_metrics"),
        ("/tokenize", {"prompt": "a", "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        ("/abort_request", {"rid": "a", "abort_al": True}, "abort_al"),
    ],
)
def test_a_field_that_would_have_no_effect_is_refused(server, path, body, param):
    response = server.post(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("name", "neutral", "asking"),
    [("repeat_penalty", 1.0, 1.1), ("num_beams", 1, 4), ("extra_body", {}, {"top_k": 1})],
)
def test_another_servers_field_is_taken_if_it_asks_for_nothing(server, name, neutral, asking):
    body = {"prompt": "a", "max_tokens": 1, "data_parallel_rank": 0}
    assert server.post(COMPLETE, **body, **{name: neutral}).is_success
    assert server.post(COMPLETE, **body, **{name: asking}).json()["error"]["param"] == name


def test_continuous_usage_needs_no_other_option(server):
    fields = {"prompt": "a", "max_tokens": 3, "ignore_eos": True, "best_of": 1}
    events = server.events(COMPLETE, stream_options={"continuous_usage_stats": True}, **fields)
    assert [event["usage"]["completion_tokens"] for event in events] == [1, 2, 3]


def test_no_stop_trim_keeps_a_stop_tokens_text(server):
    letter = byte_level_tokenizer().token_to_id("x")
    fields = {"logit_bias": {letter: 100}, "stop_token_ids": [letter], "no_stop_trim": True}
    reply = server.post("/generate", text="a", sampling_params=fields).json()
    assert (reply["text"], reply["meta_info"]["finish_reason"]["matched"]) == ("x", letter)


def test_generate_picks_adapters_as_the_other_routes_do(tiny, tmp_path):
    def tokens(**fields):
        params = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        response = server.post("/generate", text="a", sampling_params=params, **fields)
        return response.json().get("output_ids") or response.status_code

    with serving(tiny) as server:
        asyncio.run(server.engine.load_adapter("acme", save_adapter(tmp_path / "acme", tiny)))
        base, adapted = tokens(), tokens(lora_path="acme")
        assert tokens(model="acme") == tokens(model="tiny:acme") == adapted != base
        assert tokens(model="tiny") == tokens(model="unknown") == base
        assert tokens(model="unknown", lora_path="acme") == adapted
        assert tokens(model="acme", lora_path="other") == 400
        asyncio.run(server.engine.unload_adapter("acme"))
        for model in ("acme", "tiny:acme", "other"):
            assert tokens(model=model) == 404
            assert server.post("/tokenize", prompt="a", model=model).status_code == 404
            assert server.post("/detokenize", tokens=[5], model=model).status_code == 404
