"""Every kernel table that this CPU can run, against the torch backend."""

import numpy as np
import pytest
import torch

from playhead import SamplingParams
from playhead.backends.cpu import _native
from tests.support.checkpoints import random_ids, save_checkpoint
from tests.support.engines import bits, open_engine
from tests.support.reference import scored_reply

TABLES = _native.runnable_kernels()
PROMPT = random_ids(600)

SHAPES = {
    "odd": ("Qwen3", torch.bfloat16, {"attention_bias": True}),
    "windowed": ("Mistral", torch.float16, {"sliding_window": 270, "head_dim": 128}),
    "deep": ("Qwen2", torch.float32, {"intermediate_size": 2201, "num_key_value_heads": 1}),
    "narrow": ("Llama", torch.bfloat16, {"head_dim": 2, "num_key_value_heads": 6}),
}


@pytest.fixture(scope="module", params=SHAPES)
def shaped(request, tmp_path_factory):
    architecture, dtype, fields = SHAPES[request.param]
    return save_checkpoint(tmp_path_factory.mktemp("shaped"), architecture, dtype, **fields)


def logprobs(completion):
    choice = completion.choices[0]
    return np.array([token.logprob for token in choice.prompt_scores + choice.tokens])


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(("cache", "tolerance"), [("float32", 1e-4), ("float16", 2e-3)])
def test_each_table_matches_the_reference(shaped, table, cache, tolerance):
    with open_engine(shaped, cpu_kernels=table, kv_cache_dtype=cache) as native:
        assert table in native.summary["Backend"]
        reply = scored_reply(native, PROMPT)
    with open_engine(shaped, backend="torch", kv_cache_dtype=cache) as reference:
        expected = scored_reply(reference, PROMPT + reply.choices[0].token_ids, max_tokens=0)
    np.testing.assert_allclose(logprobs(reply), logprobs(expected), atol=tolerance)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("dtype", ["auto", pytest.param("float32", marks=pytest.mark.slow)])
def test_no_tile_shape_or_thread_count_changes_a_bit(shaped, table, dtype):
    replies = []
    for chunk, threads in [(512, 1), (1, 2), (2, 1), (3, 2), (4, 1), (5, 7), (13, 2), (100, 64)]:
        with open_engine(
            shaped, cpu_kernels=table, dtype=dtype, chunked_prefill_size=chunk, threads=threads
        ) as e:
            replies.append(bits(scored_reply(e, PROMPT)))
    assert all(reply == replies[0] for reply in replies)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.7},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.05, "logit_bias": {9: 4}},
        {"temperature": 0, "presence_penalty": -0.5, "frequency_penalty": 0.3},
        {"temperature": 0.2, "repetition_penalty": 1.4},
    ],
    ids=str,
)
def test_each_table_draws_the_references_tokens(tiny, table, fields):
    params = SamplingParams(max_tokens=60, seed=11, ignore_eos=True, top_logprobs=20, **fields)
    drawn = []
    for settings in ({"cpu_kernels": table}, {"backend": "torch"}):
        with open_engine(tiny, kv_cache_dtype="float32", **settings) as engine:
            tokens = engine.generate(PROMPT[:20], params).choices[0].tokens
            drawn.append([(token.id, [id for id, _ in token.top[:3]]) for token in tokens])
    assert drawn[0] == drawn[1]
