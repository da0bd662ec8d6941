"""What Transformers makes of some labels, one whole sequence at a time."""

import math

import pytest
import torch

from playhead import SamplingParams
from tests.support.reference import reference_logprobs

LABELS = ["the fox", "the dog", "the", "the other dog", "nothing", "café", "x"]


def reference_shares(model, sequences):
    """Each label's sequence has its likelihood, normalised. What they start with cancels out."""
    sums = [
        reference_logprobs(model, ids).double()[range(len(ids) - 1), ids[1:]].sum()
        for ids in sequences.values()
    ]
    return dict(zip(sequences, torch.stack(sums).log_softmax(0).tolist(), strict=True))


def assert_shares(decision, model, sequences, tolerance=0.002):
    """Compares logarithms, so that an unlikely label counts as much as a likely one."""
    expected = reference_shares(model, sequences)
    found = torch.tensor([*decision.probabilities.values()], dtype=torch.float64).log().tolist()
    assert list(decision.probabilities) == list(expected)
    assert found == pytest.approx([*expected.values()], abs=tolerance)
    assert decision.choice == max(expected, key=expected.get)


def assert_same_bits_as_alone(engine, decision, ids, labels, adapter=None, tolerance=0):
    """Scores each label after the `ids`, in a request that knows nothing of labels."""
    encode = engine.core.served_model.tokenizer.encode
    params = SamplingParams(max_tokens=0, score_prompt=True, cache_salt="alone")
    prompts = [ids + encode(label, False) for label in labels]
    replies = engine.generate_many(prompts, params, adapter=adapter)
    for label, reply in zip(labels, replies, strict=True):
        alone = math.fsum(each.logprob for each in reply.choices[0].prompt_scores[len(ids) - 1 :])
        assert abs(decision.logprobs[label] - alone) <= tolerance, label
