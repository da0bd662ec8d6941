"""Requests that decode after one prefix read its pages together, and get the bits they do alone."""

import pytest

from playhead import SamplingParams
from tests.support.checkpoints import MLA, random_ids, save_checkpoint
from tests.support.engines import bits, gated, open_engine
from tests.support.families import save_family
from tests.support.speculation import always_draft, speculating

ROOT, LEFT, RIGHT = (random_ids(256, seed) for seed in (1, 2, 3))
# A tree of prefixes, in no order. Some share part of a block, and one crosses into a new block.
STEMS = [ROOT + LEFT, ROOT, ROOT + RIGHT, ROOT + LEFT[:100], RIGHT, ROOT + LEFT[:249], []]
PROMPTS = [stem + random_ids(3 + i % 4, 10 + i) for i, stem in enumerate(STEMS * 3)]
PARAMS = SamplingParams(max_tokens=7, seed=1, logit_bias={40: 9, 41: 9}, top_logprobs=2)
MODELS = {
    "plain": save_checkpoint,
    "latent": lambda folder: save_checkpoint(folder, "DeepseekV3", **MLA),
    "sinks and a window": lambda folder: save_family(folder, "gpt_oss"),
}


@pytest.mark.parametrize(
    ("model", "dtype", "cache"),
    [
        ("plain", "float32", "float32"),
        ("plain", "auto", "bfloat16"),
        ("plain", "auto", "fp8_e4m3"),
        ("latent", "auto", "auto"),
        ("sinks and a window", "auto", "auto"),
    ],
)
def test_a_tree_of_prefixes_gives_the_bits_of_each_request_alone(
    tmp_path, monkeypatch, model, dtype, cache
):
    always_draft(monkeypatch)
    folder = MODELS[model](tmp_path)
    types = {"backend": "cpu", "dtype": dtype, "kv_cache_dtype": cache, "max_total_tokens": 32768}
    with open_engine(folder, threads=1, disable_radix_cache=True, **types) as engine:
        alone = [bits(engine.generate(prompt, PARAMS)) for prompt in PROMPTS]

    # With more threads, the same step is cut by block.
    for settings in ({"threads": 1}, {"threads": 3}, speculating("NGRAM", threads=2)):
        with open_engine(folder, **types, **settings) as engine:
            engine.generate_many(PROMPTS[: len(STEMS)], PARAMS)
            with gated(engine) as gate:
                streams = [engine.stream(prompt, PARAMS) for prompt in PROMPTS]
                gate.open()
                replies = [list(stream) for stream in streams]
        assert max(map(len, gate.steps)) == len(PROMPTS)
        assert replies[0][-1].cached_tokens == 512
        found = [[token for output in reply for token in output.tokens] for reply in replies]
        assert found == [list(choice.tokens) for [choice] in alone]
