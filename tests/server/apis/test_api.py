"""The OpenAI routes, through the official client."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from playhead import Chat, SamplingParams
from tests.support.checkpoints import byte_level_tokenizer, random_ids
from tests.support.reference import load_reference, reference_logprobs

MESSAGES = [{"role": "user", "content": "the quick brown fox"}]
ENDLESS = {"ignore_eos": True}
WORDS = {str(id): 12 for id in range(258, 290)}  # Tokens of several letters each.


def test_every_sampling_field_reaches_the_engine(server, engine):
    standard = {
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": -0.4,
    }
    extra = {"top_k": 40, "min_p": 0.2, "repetition_penalty": 1.2, "ignore_eos": True}
    reply = server.client.chat.completions.create(
        model="tiny",
        messages=MESSAGES,
        max_completion_tokens=30,
        n=3,
        seed=4,
        logit_bias={"50": 2},
        logprobs=True,
        top_logprobs=2,
        extra_body=extra,
        **standard,
    )
    params = SamplingParams(
        max_tokens=30, n=3, seed=4, logit_bias={50: 2}, top_logprobs=2, **standard, **extra
    )
    expected = engine.generate(Chat(MESSAGES), params)
    assert (reply.object, reply.model) == ("chat.completion", "tiny")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(expected.prompt_ids),
        90,
    )
    for i, (choice, output) in enumerate(zip(reply.choices, expected.choices, strict=True)):
        assert (choice.index, choice.finish_reason) == (i, "length")
        assert (choice.message.role, choice.message.content) == ("assistant", output.text)
        for entry, token in zip(choice.logprobs.content, output.tokens, strict=True):
            assert entry.logprob == token.logprob
            assert [top.logprob for top in entry.top_logprobs] == [lp for _, lp in token.top]
            assert bytes(entry.bytes) == engine.core.served_model.tokenizer.token_bytes(token.id)


def test_the_clients_stream_helper_rebuilds_the_whole_reply(server):
    request = {"model": "tiny", "messages": MESSAGES, "n": 2, "seed": 2, "logprobs": True}
    request |= {"max_tokens": 200, "stop": "t"}
    whole = server.client.chat.completions.create(**request)
    with server.client.chat.completions.stream(**request) as stream:
        joined = stream.get_final_completion()
    for a, b in zip(whole.choices, joined.choices, strict=True):
        assert (a.message.content, a.finish_reason) == (b.message.content, b.finish_reason)
        assert a.logprobs.content == b.logprobs.content


@pytest.mark.parametrize("prompts", [["the fox", "a dog"], [[5, 6, 7], [8, 9]]])
def test_many_prompts_are_answered_in_order(server, prompts):
    def create(prompt, **fields):
        return server.client.completions.create(
            model="tiny", prompt=prompt, n=2, seed=1, extra_body=ENDLESS, **fields
        )

    together, alone = create(prompts), [create(prompt) for prompt in prompts]
    texts = [choice.text for reply in alone for choice in reply.choices]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(texts))
    assert together.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)
    assert together.usage.completion_tokens == 4 * 16
    streamed = [""] * 4
    for chunk in create(prompts, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


@pytest.mark.parametrize("max_tokens", [0, 4])
@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_scores_the_prompt(server, tiny, max_tokens, as_ids):
    text = "the lazy dog jumps over the fox" if as_ids else "the lazy</s> dog jumps"
    ids = byte_level_tokenizer().encode(text).ids
    request = {"prompt": ids if as_ids else text, "max_tokens": max_tokens, "logit_bias": WORDS}
    request |= {"echo": True, "logprobs": 1, "seed": 1}
    choice = server.client.completions.create(model="tiny", **request).choices[0]
    logprobs = choice.logprobs

    expected = reference_logprobs(load_reference(tiny), ids)[range(len(ids) - 1), ids[1:]]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected.tolist(), abs=0.03)
    assert len(logprobs.tokens) == len(ids) + max_tokens
    assert choice.text.startswith(text)
    for token, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[1:]:
        assert choice.text[offset:].startswith(token)

    chunks = [event["choices"][0] for event in server.events("/v1/completions", **request)]
    assert "".join(chunk["text"] for chunk in chunks) == choice.text
    for name, whole in logprobs.model_dump().items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == whole


def test_stop_strings_across_tokens_and_nearly_at_the_end(server):
    """Scenario T2."""
    request = {"prompt": "the", "max_tokens": 12, "seed": 3, "logit_bias": WORDS, "logprobs": 0}
    plain = server.post("/v1/completions", **request).json()["choices"][0]
    text, tokens = plain["text"], plain["logprobs"]["tokens"]
    spanning = tokens[5][1:] + tokens[6] + tokens[7][:1]
    assert text.index(spanning) == len("".join(tokens[:5])) + 1

    for stop, expected, reason, count in [
        (spanning, text[: text.index(spanning)], "stop", 8),
        (text[-4:] + "never", text, "length", 12),
    ]:
        whole = server.post("/v1/completions", stop=[stop], **request).json()
        chunks = [e["choices"][0] for e in server.events("/v1/completions", stop=stop, **request)]
        assert "".join(chunk["text"] for chunk in chunks) == whole["choices"][0]["text"] == expected
        assert chunks[-1]["finish_reason"] == whole["choices"][0]["finish_reason"] == reason
        assert whole["usage"]["completion_tokens"] == count


@pytest.mark.parametrize(
    ("fields", "reason", "count"),
    [
        ({"logit_bias": {"1": 100}}, "stop", 1),
        ({"logit_bias": {"1": 100}, "ignore_eos": True}, "length", 16),
        ({"logit_bias": {"70": 100}, "ignore_eos": True, "stop_token_ids": [70]}, "stop", 1),
    ],
)
def test_end_tokens(server, fields, reason, count):
    reply = server.post("/v1/completions", prompt="a", **fields).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("", reason)
    assert reply["usage"]["completion_tokens"] == count


def test_a_long_prompt_gets_400_before_any_event_and_usage_comes_last(server):
    """Scenario T4."""
    refused = server.post("/v1/completions", prompt=random_ids(1025), stream=True)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "prompt")

    request = {"prompt": random_ids(40, 99), "stream_options": {"include_usage": True}, **ENDLESS}
    for cached in (0, 32):
        *chunks, last = server.events("/v1/completions", **request)
        assert all(chunk["usage"] is None and chunk["choices"] for chunk in chunks)
        assert last["choices"] == []
        assert last["usage"] == {
            "prompt_tokens": 40,
            "completion_tokens": 16,
            "total_tokens": 56,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def test_nulls_and_fields_that_ask_for_nothing_are_accepted(server):
    fields = {"best_of": 1, "stop": None, "lora_path": None, "user": "me", "tools": [], "n": None}
    assert server.post("/v1/completions", prompt="a", **fields).status_code == 200


def test_models_and_health(server):
    [model] = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", 1024)
    assert server.client.models.retrieve("tiny") == model
    assert server.http.get("/health").status_code == 200


def test_metrics_follow_the_work(server):
    def read():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {s.name: s.value for family in families for s in family.samples if not s.labels}

    before = read()
    for _ in range(2):
        server.post("/v1/completions", prompt=random_ids(20, 98), max_tokens=5, **ENDLESS)
    grown = {name.removeprefix("playhead_"): value - before[name] for name, value in read().items()}
    expected = {
        "graph_replays_total": 10,
        "eager_steps_total": 0,
        "prompt_tokens_total": 40,
        "cached_tokens_total": 16,
        "generation_tokens_total": 10,
        "step_tokens_total": 24 + 8,
        "queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "cache_idle_tokens": 16,
        "requests_running": 0,
    }
    assert {name: grown[name] for name in expected} == expected
