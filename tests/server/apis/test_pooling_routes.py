"""/v1/embeddings, /v1/rerank and /v1/score, on real servers."""

import json
import shutil

import numpy as np
import openai
import pytest

from playhead.cli.main import main
from tests.support.adapters import save_adapter
from tests.support.encoders import TEXTS, ids_of, load_encoder, save_encoder, save_modules
from tests.support.engines import open_engine
from tests.support.servers import launched, serving
from tests.support.tenants import series

LONG = "the quick brown fox " * 200


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    root = tmp_path_factory.mktemp("bert")
    folder = save_encoder(root / "model")
    save_adapter(root / "lora", load_encoder(folder), target_modules=["query", "value"])
    return folder


@pytest.fixture(scope="module")
def expected(bert):
    with open_engine(bert) as engine:
        engine.load_adapter("tuned", bert.parent / "lora")
        return {"tiny": engine.embed(TEXTS), "tuned": engine.embed(TEXTS, adapter="tuned")}


@pytest.fixture(scope="module")
def embedder(bert):
    with serving(bert, api_key="key", max_queued_requests=128) as server:
        lora = str(bert.parent / "lora")
        server.post("/load_lora_adapter", lora_name="tuned", lora_path=lora).raise_for_status()
        yield server


def vectors(server, model="tiny", **fields):
    reply = server.client.embeddings.create(model=model, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.mark.parametrize("model", ["tiny", "tuned"])
def test_every_form_of_input_and_output_has_the_engines_bits(embedder, bert, expected, model):
    ids, equal = [ids_of(bert, text) for text in TEXTS], np.testing.assert_array_equal
    equal(vectors(embedder, model, input=TEXTS), expected[model])  # The client asks for base64.
    equal(vectors(embedder, model, input=ids, encoding_format="float"), expected[model])
    equal(vectors(embedder, model, input=TEXTS[0]), expected[model][:1])
    equal(vectors(embedder, model, input=ids[1]), expected[model][1:2])
    short = expected[model][:, :8]
    found = vectors(embedder, model, input=TEXTS, dimensions=8)
    np.testing.assert_allclose(found, short / np.linalg.norm(short, axis=1)[:, None], atol=1e-6)


def test_a_request_may_have_as_many_texts_as_openai_allows(embedder, expected):
    assert (vectors(embedder, input=TEXTS[:1] * 2048) == expected["tiny"][0]).all()


def test_a_text_is_cut_only_when_asked_and_the_reply_says_by_how_much(embedder, bert):
    with pytest.raises(openai.BadRequestError, match=r"truncate_prompt_tokens.*row 1") as error:
        vectors(embedder, input=["a", LONG])
    assert error.value.code == "context_length_exceeded"
    ids = ids_of(bert, LONG)
    for fields, kept in [
        ({"truncate_prompt_tokens": -1}, ids[:299] + ids[-1:]),
        ({"truncate_prompt_tokens": 9, "truncation_side": "left"}, ids[:1] + ids[-8:]),
    ]:
        reply = embedder.post("/v1/embeddings", input=LONG, **fields).json()
        assert reply["data"] == embedder.post("/v1/embeddings", input=kept).json()["data"]
        assert reply["usage"]["prompt_tokens"] == reply["usage"]["total_tokens"] == len(kept)
        assert reply["usage"]["prompt_tokens_details"]["truncated_tokens"] == len(ids) - len(kept)


def test_documents_are_cut_to_their_own_limit(embedder, bert):
    lost = len(ids_of(bert, LONG)) - len(ids_of(bert, "the quick"))
    keep = len(ids_of(bert, "the quick")) - 2
    cut = embedder.post(
        "/v1/score", query="a", documents=[LONG, "b"], max_tokens_per_doc=keep
    ).json()
    assert (
        cut["data"]
        == embedder.post("/v1/score", query="a", documents=["the quick", "b"]).json()["data"]
    )
    assert cut["usage"]["prompt_tokens_details"]["truncated_tokens"] == lost


def test_an_embedding_model_ranks_by_cosine(embedder, expected):
    cosines = expected["tiny"][1:] @ expected["tiny"][0]
    for names in [("text_1", "text_2"), ("queries", "documents"), ("query", "items")]:
        reply = embedder.post("/v1/score", **dict(zip(names, (TEXTS[0], TEXTS[1:]), strict=True)))
        assert [each["score"] for each in reply.json()["data"]] == pytest.approx(cosines, abs=1e-6)
    documents = [TEXTS[1], {"text": TEXTS[2]}, TEXTS[3]]
    for path in ("/v1/rerank", "/rerank", "/v2/rerank"):
        results = embedder.post(path, query=TEXTS[0], documents=documents, top_n=2).json()[
            "results"
        ]
        assert results == [
            {
                "index": i,
                "relevance_score": pytest.approx(cosines[i], abs=1e-6),
                "document": {"text": TEXTS[1 + i]},
            }
            for i in (-cosines).argsort()[:2]
        ]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/embeddings", {"input": []}, "input"),
        ("/v1/embeddings", {"input": [[]]}, "input"),
        ("/v1/embeddings", {"input": ["a", 3]}, "input"),
        ("/v1/embeddings", {"input": [9999]}, "input"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input"),
        ("/v1/embeddings", {"input": "a" * 100_000}, "input"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name"),
        (
            "/v1/embeddings",
            {"input": "a b c", "truncate_prompt_tokens": 2},
            "truncate_prompt_tokens",
        ),
        ("/v1/embeddings", {"input": "a", "instruction": "a" * 20_000}, "instruction"),
        ("/v1/rerank", {"query": "a" * 9000, "documents": ["b"] * 2000}, "query"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents"),
        ("/v1/score", {"queries": ["a", "b"], "documents": ["a", "b", "c"]}, "queries"),
        ("/v1/completions", {"prompt": "a"}, "model"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
    ],
)
def test_a_bad_request_gets_400_with_its_field(embedder, path, body, param):
    response = embedder.post(path, **body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_half_of_a_surrogate_pair_gets_400(embedder):
    headers = {"content-type": "application/json"}
    response = embedder.http.post("/v1/embeddings", content='{"input": "\\ud83d"}', headers=headers)
    assert response.status_code == 400


def test_the_other_routes_know_what_it_is(embedder):
    assert embedder.http.get("/health_generate").status_code == 200
    info = embedder.http.get("/model_info").json()
    assert (info["is_generation"], info["pooling_task"]) == (False, "embed")
    assert embedder.post("/v1/embeddings", input="a", model="other").status_code == 404
    stranger = {"Authorization": "Bearer wrong"}
    assert (
        embedder.http.post("/v1/embeddings", json={"input": "a"}, headers=stranger).status_code
        == 401
    )


def test_a_generative_model_says_which_flag_would_make_it_pool(server):
    for path, body in [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}),
    ]:
        response = server.post(path, **body)
        assert response.status_code == 400
        assert "--runner pooling" in response.json()["error"]["message"]


def test_a_batch_file_embeds_and_reranks(bert, expected, tmp_path):
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"input": TEXTS}},
        TEXTS[0],
        {"url": "/v1/rerank", "body": {"query": TEXTS[0], "documents": TEXTS}},
    ]
    (given := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    files = ["--input", str(given), "--output", str(tmp_path / "out.jsonl")]
    assert main(["generate", str(bert), *files, "--dtype=float32"]) == 0
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    several, one, ranked = (record["response"]["body"] for record in records)
    assert [each["embedding"] for each in several["data"]] == expected["tiny"].tolist()
    assert (one["data"], ranked["results"][0]["index"]) == (several["data"][:1], 0)


@pytest.mark.slow
def test_front_ends_in_other_processes_give_the_same_bits(bert, expected):
    flags = "--api-server-count=1", "--dtype=float32", "--served-model-name=tiny"
    with launched(bert, *flags, f"--lora-paths=tuned={bert.parent / 'lora'}") as server:
        for model, wanted in expected.items():
            np.testing.assert_array_equal(vectors(server, model, input=TEXTS), wanted)


def test_embeddings_count_as_their_keys_usage(embedder):
    before = series(embedder, "key", "key_prompt_tokens_total").get(("tuned", "admin"), 0)
    used = embedder.client.embeddings.create(model="tuned", input=TEXTS).usage.prompt_tokens
    assert series(embedder, "key", "key_prompt_tokens_total")["tuned", "admin"] == before + used


@pytest.mark.slow
def test_an_adapters_own_files_reach_the_state_and_the_front_ends(bert, expected, tmp_path):
    lora = shutil.copytree(bert.parent / "lora", tmp_path / "lora")
    with launched(bert, "--api-server-count=2", f"--state-dir={tmp_path / 'state'}") as server:
        save_modules(lora, {"pooling_mode": "cls"})
        refused = server.post("/load_lora_adapter", lora_name="own", lora_path=str(lora))
        assert (refused.status_code, "Pooling(first)" in refused.text) == (400, True)
        save_modules(lora, {}, ("Normalize", None), prompts={"p": "the "}, default_prompt_name="p")
        server.post("/load_lora_adapter", lora_name="own", lora_path=str(lora)).raise_for_status()
        np.testing.assert_allclose(
            vectors(server, "own", input="fox")[0], expected["tuned"][0], atol=0.01
        )
