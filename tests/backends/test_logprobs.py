"""Listed ids, ranks, allowed ids and processed logprobs, against Transformers' processors."""

import re
from dataclasses import replace

import pytest
import torch
import transformers

from playhead import SamplingParams
from playhead.errors import GrammarError, RequestError
from tests.support.checkpoints import VOCAB, random_ids
from tests.support.engines import open_engine
from tests.support.reference import load_reference, reference_logprobs
from tests.support.speculation import always_draft, speculating

PROMPT = random_ids(6)
LISTED = [VOCAB - 1, 40, 3, 40]
G, H, ZERO = 40, 41, 17
CASES = [
    ({}, []),
    (
        {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {3: 2.0}, "top_k": 2},
        [
            transformers.SequenceBiasLogitsProcessor([[[3], 2.0]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
        ],
    ),
    (
        {"temperature": 0.5, "top_k": 30, "top_p": 0.7, "min_p": 0.2},
        [
            transformers.TemperatureLogitsWarper(0.5),
            transformers.TopKLogitsWarper(30),
            transformers.TopPLogitsWarper(0.7),
            transformers.MinPLogitsWarper(0.2),
        ],
    ),
    (
        {
            "allowed_token_ids": [3, 40, 41],
            "temperature": 2,
            "min_tokens": 2,
            "stop_token_ids": [3],
        },
        [
            transformers.PrefixConstrainedLogitsProcessor(lambda *_: [3, 40, 41], 1),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), 2, 3),
            transformers.TemperatureLogitsWarper(2.0),
        ],
    ),
    # Most odds are too small for a float, but their logarithms are not.
    ({"temperature": 0.02}, [transformers.TemperatureLogitsWarper(0.02)]),
]


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny)


def assert_scores(token, expected, tops):
    """Holds a token to the logprobs of its position. Ties go to the lower id."""
    top = expected.argsort(descending=True, stable=True)[:tops].tolist()
    assert [id for id, _ in token.top] == top
    found = [token.logprob, *(logprob for _, logprob in token.top), *token.listed]
    wanted = expected[[token.id, *top, *LISTED]].tolist()
    assert found == pytest.approx(wanted, abs=2e-3, rel=1e-4)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_processed_logprobs_are_of_the_distribution_drawn_from(tiny, reference, backend):
    common = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "logprob_token_ids": LISTED}
    common |= {"top_logprobs": 4, "prompt_logprobs": 2}
    settings = {"kv_cache_dtype": "float32", "logprobs_mode": "processed_logprobs"}
    with open_engine(tiny, backend=backend, **settings) as engine:
        streams = [engine.stream(PROMPT, SamplingParams(**common, **each)) for each, _ in CASES]
        replies = [list(stream) for stream in streams]
    for outputs, (_, processors) in zip(replies, CASES, strict=True):
        tokens = [token for output in outputs for token in output.tokens]
        ids = torch.tensor([PROMPT + [token.id for token in tokens]])
        logits = reference(ids).logits[0].detach()
        for token, row in zip(outputs[0].prompt_scores, logits[: len(PROMPT) - 1], strict=True):
            assert_scores(token, row.log_softmax(-1), 2)
            assert token.rank == (row >= row[token.id]).sum()
        for length, token in enumerate(tokens, len(PROMPT)):
            scores = logits[None, length - 1].clone()
            scores = transformers.LogitsProcessorList(processors)(ids[:, :length], scores)
            assert_scores(token, scores[0].log_softmax(-1), 4)
            assert token.logprob > -torch.inf


def test_the_mode_changes_no_token_and_no_logprob_that_nothing_has_processed(tiny, engine):
    all_params = [
        SamplingParams(max_tokens=20, seed=4, top_logprobs=2, **each) for each, _ in CASES
    ]
    with open_engine(tiny, logprobs_mode="processed_logprobs") as other:
        processed = [other.generate(PROMPT, params).choices[0] for params in all_params]
    raw = [engine.generate(PROMPT, params).choices[0] for params in all_params]
    assert [each.token_ids for each in processed] == [each.token_ids for each in raw]
    assert processed[0].tokens == raw[0].tokens
    assert processed[2].tokens != raw[2].tokens


def test_raw_logprobs_of_listed_ids_ignore_the_sampler(engine, reference):
    params = SamplingParams(max_tokens=2, seed=1, logprob_token_ids=LISTED, top_logprobs=3)
    [choice] = engine.generate(PROMPT, replace(params, allowed_token_ids=[H], top_k=1)).choices
    assert choice.token_ids == [H, H]
    rows = reference_logprobs(reference, [*PROMPT, H])[-2:]
    for token, row in zip(choice.tokens, rows, strict=True):
        assert token.listed == pytest.approx(row[LISTED].tolist(), abs=0.01)
    scored = engine.generate([*PROMPT, 3], SamplingParams(max_tokens=0, score_prompt=True))
    assert scored.choices[0].prompt_scores[-1].logprob == choice.tokens[0].listed[2]


def test_allowed_ids_narrow_a_grammar_with_and_without_drafts(tiny, engine, monkeypatch):
    always_draft(monkeypatch)
    params = SamplingParams(regex="([A-Z]{3}[0-9]){8}", allowed_token_ids=[G, H, ZERO], seed=1)
    prompt = [G, H, G, H, G, H, ZERO] * 3
    [alone] = engine.generate(prompt, params).choices
    assert re.fullmatch("([GH]{3}0){8}", alone.text)
    assert alone.finish_reason == "stop"  # By an end token, which was not among them.
    with open_engine(tiny, **speculating("NGRAM", None)) as drafting:
        assert drafting.generate(prompt, params).choices[0].tokens == alone.tokens
    with pytest.raises(GrammarError, match="allowed_token_ids"):
        engine.generate(prompt, replace(params, allowed_token_ids=[G, H]))


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("allowed_token_ids", {"allowed_token_ids": []}),
        ("allowed_token_ids", {"allowed_token_ids": [VOCAB]}),
        ("allowed_token_ids", {"allowed_token_ids": "12"}),
        ("allowed_token_ids", {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}),
        ("logprob_token_ids", {"logprob_token_ids": [-1]}),
        ("logprob_token_ids", {"logprob_token_ids": [1.5]}),
        ("logprob_token_ids", {"logprob_token_ids": [1] * 257}),
        ("prompt_logprobs", {"prompt_logprobs": -1}),
        ("logprob_start_len", {"logprob_start_len": 2}),
    ],
)
def test_bad_values_are_refused_by_name(engine, field, fields):
    with pytest.raises(RequestError) as raised:
        engine.generate(PROMPT, SamplingParams(max_tokens=2, **fields))
    assert raised.value.field == field
