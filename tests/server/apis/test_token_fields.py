"""vLLM's and SGLang's fields for token ids and logprobs, in their shapes."""

import pytest

from playhead import SamplingParams
from tests.support.checkpoints import random_ids
from tests.support.reference import load_reference, reference_logprobs
from tests.support.servers import serving

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PROMPT = random_ids(40, 11)
ASKED = {COMPLETIONS: {"prompt": PROMPT}, CHAT: {"messages": [{"role": "user", "content": "Hi"}]}}
DRAWN = {"max_tokens": 5, "seed": 3, "ignore_eos": True}


@pytest.mark.parametrize("route", ASKED)
def test_ids_and_prompt_logprobs_come_whole_and_streamed(server, tiny, route):
    body = {**ASKED[route], **DRAWN, "n": 2, "return_token_ids": True, "prompt_logprobs": 2}
    whole, chunks = server.post(route, **body).json(), server.events(route, **body)
    # A chat has one prompt, so its fields are beside the choices.
    holders = [whole, *chunks] if route == CHAT else [c["choices"][0] for c in [whole, *chunks]]
    first, *streamed = (each for each in holders if "prompt_token_ids" in each)
    assert len(streamed) == (1 if route == CHAT else 2)
    assert streamed[0] is holders[1]
    for name in ("prompt_token_ids", "prompt_logprobs"):
        assert all(each[name] == first[name] for each in streamed)
    ids = first["prompt_token_ids"]
    assert ids == server.post("/tokenize", **ASKED[CHAT]).json()["tokens"] or ids == PROMPT

    for index, choice in enumerate(whole["choices"]):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert [id for part in parts for id in part.get("token_ids", ())] == choice["token_ids"]
        text = choice["message"]["content"] if route == CHAT else choice["text"]
        assert server.post("/detokenize", tokens=choice["token_ids"]).json()["text"] == text
        assert (len(choice["token_ids"]), choice["logprobs"]) == (5, None)

    unscored, *positions = first["prompt_logprobs"]
    assert unscored is None
    rows = reference_logprobs(load_reference(tiny), ids)[:-1]
    for own, entries, row in zip(ids[1:], positions, rows, strict=True):
        assert next(iter(entries)) == str(own)
        assert {1, 2} <= {entry["rank"] for entry in entries.values()}
        assert len(entries) == 2 + (entries[str(own)]["rank"] > 2)
        for id, entry in entries.items():
            value = row[int(id)].item()
            assert entry["logprob"] == pytest.approx(value, abs=0.01)
            assert (row > value + 0.01).sum() < entry["rank"] <= (row > value - 0.01).sum()
            assert isinstance(entry["decoded_token"], str)


def test_listed_ids_take_the_place_of_the_likeliest(server, engine):
    fields = {**DRAWN, "logprob_token_ids": [9, 7], "allowed_token_ids": [7, 8]}
    [expected] = engine.generate(PROMPT, SamplingParams(**fields)).choices
    body = {**fields, "return_tokens_as_token_ids": True}
    [choice] = server.post(COMPLETIONS, prompt=PROMPT, logprobs=5, **body).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{id}" for id in expected.token_ids]
    assert choice["logprobs"]["top_logprobs"] == [
        {f"token_id:{each.id}": each.logprob}
        | {"token_id:9": each.listed[0], "token_id:7": each.listed[1]}
        for each in expected.tokens
    ]
    chunks = server.events(CHAT, **ASKED[CHAT], logprobs=True, top_logprobs=5, **body)
    entries = [each for chunk in chunks[1:] for each in chunk["choices"][0]["logprobs"]["content"]]
    assert len(entries) == 5
    for entry in entries:
        names = [each["token"] for each in entry["top_logprobs"]]
        assert names == [*dict.fromkeys([entry["token"], "token_id:9", "token_id:7"])]


def test_an_echo_and_prompt_logprobs_each_have_their_own_count(server):
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 1}
    [echoed] = server.post(COMPLETIONS, **body).json()["choices"]
    for count in (0, 3):
        [both] = server.post(COMPLETIONS, **body, prompt_logprobs=count).json()["choices"]
        assert both["logprobs"] == echoed["logprobs"]
        assert max(map(len, both["prompt_logprobs"][1:])) == count + 1


def test_generate_lists_ids_and_scores_a_tail_from_the_cache(server, engine):
    params = SamplingParams(
        max_tokens=2, temperature=0, score_prompt=True, logprob_token_ids=[9, 7]
    )
    [expected] = engine.generate(PROMPT, params).choices
    body = {"sampling_params": {"max_new_tokens": 2, "temperature": 0}, "return_logprob": True}
    body |= {"logprob_start_len": 35, "cache_salt": "tail"}
    first, second = (
        each["meta_info"]
        for each in server.post(
            "/generate", input_ids=[PROMPT] * 2, token_ids_logprob=[[9, 7], None], **body
        ).json()
    )

    def listed(tokens):
        return [[[token.listed[0], 9, None], [token.listed[1], 7, None]] for token in tokens]

    assert first["input_token_ids_logprobs"] == [None, *listed(expected.prompt_scores[35:])]
    assert first["output_token_ids_logprobs"] == listed(expected.tokens)
    assert "output_token_ids_logprobs" not in second
    assert second["input_token_logprobs"] == first["input_token_logprobs"]
    assert second["cached_tokens"] == 32
    last = server.events("/generate", input_ids=PROMPT, token_ids_logprob=[9, 7], **body)[-1]
    assert last["meta_info"]["output_token_ids_logprobs"] == listed(expected.tokens)


def test_a_token_that_cannot_be_drawn_has_a_number_in_json(tiny):
    with serving(tiny, logprobs_mode="processed_logprobs", return_tokens_as_token_ids=True) as own:
        fields = {"top_k": 1, "allowed_token_ids": [7]}
        text = own.post(COMPLETIONS, prompt=PROMPT, logprobs=2, **fields).json()["choices"][0]
        chat = own.post(CHAT, **ASKED[CHAT], **DRAWN, logprobs=True, top_logprobs=2, **fields)
        native = own.post(
            "/generate", text="a", sampling_params=fields, return_logprob=True, top_logprobs_num=2
        )
    assert text["logprobs"]["top_logprobs"][0] == {"token_id:7": 0, "token_id:0": -9999}
    tops = chat.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [each["logprob"] for each in tops] == [0, -9999]
    assert native.json()["meta_info"]["output_top_logprobs"][0] == [[0, 7, None], [-9999, 0, None]]


@pytest.mark.parametrize("route", ASKED)
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("logprob_token_ids", [1]),  # Without logprobs.
        ("logprob_token_ids", ["a"]),
        ("allowed_token_ids", []),
        ("allowed_token_ids", [1 << 40]),
        ("prompt_logprobs", 21),
        ("prompt_logprobs", -1),
    ],
)
def test_a_bad_value_gets_400_with_its_name(server, route, field, value):
    response = server.post(route, **ASKED[route], **{field: value})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith(field)
