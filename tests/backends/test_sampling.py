"""The head's draws against Transformers' own logits processors."""

from collections import Counter

import pytest
import torch
import transformers

from playhead import SamplingParams
from tests.support.checkpoints import random_ids
from tests.support.engines import open_engine
from tests.support.reference import load_reference, reference_logprobs

PROMPT = random_ids(12)


@pytest.fixture(scope="module")
def reference(tiny):
    return load_reference(tiny)


@pytest.mark.parametrize(
    ("fields", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.4}, [transformers.TemperatureLogitsWarper(0.4)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.3}, [transformers.TopPLogitsWarper(0.3)]),
        ({"min_p": 0.4}, [transformers.MinPLogitsWarper(0.4)]),
        (
            {"temperature": 0.5, "top_k": 30, "top_p": 0.7},
            [
                transformers.TemperatureLogitsWarper(0.5),
                transformers.TopKLogitsWarper(30),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_draws_follow_the_distribution(engine, reference, fields, warpers):
    scores = reference_logprobs(reference, PROMPT)[-1:]
    expected = transformers.LogitsProcessorList(warpers)(None, scores)[0].softmax(-1)
    counts = Counter(
        choice.token_ids[0]
        for seed in range(40)
        for choice in engine.generate(
            PROMPT, SamplingParams(max_tokens=1, n=128, seed=seed, **fields)
        ).choices
    )
    assert all(expected[id] > 0 for id in counts)
    wanted = {id: p * counts.total() for id, p in enumerate(expected.tolist())}
    cells = [(counts[id] - mean) ** 2 / mean for id, mean in wanted.items() if mean > 5]
    assert sum(cells) < len(cells) + 4 * (2 * len(cells)) ** 0.5  # Chi-squared, four deviations.


def test_repetition_penalty_matches_transformers(tiny, reference):
    expected = reference.generate(
        torch.tensor([PROMPT]), max_new_tokens=40, repetition_penalty=1.3, eos_token_id=None
    )
    with open_engine(tiny, kv_cache_dtype="float32") as engine:
        penalised, plain = (
            engine.generate(
                PROMPT,
                SamplingParams(max_tokens=40, temperature=0, repetition_penalty=p, ignore_eos=True),
            )
            .choices[0]
            .token_ids
            for p in (1.3, 1)
        )
    assert plain != penalised == expected[0, len(PROMPT) :].tolist()


def test_presence_frequency_and_bias_follow_openais_formula(tiny, reference):
    params = SamplingParams(
        max_tokens=40,
        temperature=0,
        presence_penalty=-1.5,
        frequency_penalty=0.4,
        logit_bias={5: 3.0, 6: 2.5},
        ignore_eos=True,
    )
    with open_engine(tiny, kv_cache_dtype="float32") as engine:
        tokens = engine.generate(PROMPT, params).choices[0].token_ids
    rows = reference_logprobs(reference, PROMPT + tokens)[len(PROMPT) - 1 :]
    assert max(Counter(tokens).values()) > 2
    for i, token in enumerate(tokens):
        scores = rows[i].clone()
        for id, bias in params.logit_bias.items():
            scores[id] += bias
        for id, count in Counter(tokens[:i]).items():
            scores[id] -= count * params.frequency_penalty + params.presence_penalty
        assert token == scores.argmax()
