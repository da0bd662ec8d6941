"""With speculation on and off, a reply on the cpu backend is the same in every bit."""

import pytest

from playhead import SamplingParams, Settings, SettingsError
from playhead.cli.speculation import read_speculative_config
from playhead.core.speculation.policy import Policy
from tests.support.adapters import save_adapter
from tests.support.checkpoints import MLA, SMOLLM2, VOCAB, random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.mtp import save_with_mtp
from tests.support.servers import launched
from tests.support.speculation import always_draft, speculating

PROMPTS = [random_ids(9, seed) * 3 for seed in range(5)]
FEW = dict.fromkeys(range(40, 44), 8.0)  # A reply of few kinds of token repeats itself.
COMMON = {"max_tokens": 45, "logit_bias": FEW, "top_logprobs": 3, "seed": 3}
PARAMS = [
    {"temperature": 0},
    {"temperature": 0.9, "top_p": 0.95, "n": 2},
    {
        "temperature": 0,
        "frequency_penalty": 0.05,
        "presence_penalty": 0.3,
        "repetition_penalty": 1.1,
    },
    {"stop": ["HHI", "JGH"]},
    {"stop_token_ids": [42], "score_prompt": True},
    *({"max_tokens": count, "temperature": 0} for count in range(1, 8)),
    {"max_tokens": None},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_with_mtp(root / "target")
    save_checkpoint(root / "draft", vocab_size=VOCAB - 5, max_position_embeddings=70)
    return root


@pytest.mark.parametrize("method", ["NGRAM", "STANDALONE", "NEXTN"])
def test_tokens_logprobs_finish_reasons_and_usage(models, monkeypatch, method):
    always_draft(monkeypatch)
    limits, replies = {"context_length": 90, "chunked_prefill_size": 33}, []
    for settings in ({}, speculating(method, models / "draft")):
        with open_engine(models / "target", **limits, **settings) as engine:
            batches = [engine.generate_many(PROMPTS, SamplingParams(**COMMON | p)) for p in PARAMS]
            replies.append(
                [(reply.cached_tokens, bits(reply)) for batch in batches for reply in batch]
            )
            assert_nothing_held(engine)
    assert replies[0] == replies[1]
    assert (
        50
        < metric(engine, "spec_accepted_tokens_total")
        < metric(engine, "spec_draft_tokens_total")
    )
    assert {choice.finish_reason for reply in batches[3] for choice in reply.choices} >= {"stop"}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, monkeypatch, backend):
    """So the draft model follows the request's tokens, settings and noise."""
    always_draft(monkeypatch)
    folder = save_checkpoint(tmp_path, "DeepseekV3", **MLA)
    params = SamplingParams(max_tokens=50, seed=1, top_k=9, frequency_penalty=1, ignore_eos=True)
    settings = speculating("STANDALONE", folder, backend=backend, chunked_prefill_size=24)
    with open_engine(folder, kv_cache_dtype="float32", **settings) as engine:
        for _ in ("cold", "cached"):
            engine.generate_many([random_ids(70), random_ids(5)], params)
    assert (
        metric(engine, "spec_accepted_tokens_total")
        == metric(engine, "spec_draft_tokens_total")
        > 120
    )


@pytest.mark.slow
def test_a_real_server_speculates_on_a_text_that_it_copies():
    text = (
        "The quick brown fox jumps over the lazy dog, and then it runs into the dark forest. " * 4
    )
    body = {
        "model": SMOLLM2,
        "prompt": text.strip(),
        "max_tokens": 48,
        "temperature": 0,
        "logprobs": 1,
    }
    replies = []
    for flags in ([], ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 4}']):
        with launched(SMOLLM2, *flags) as server:
            reply = server.client.completions.create(**body)
            replies.append((reply.choices, reply.usage))
            assert ("NGRAM, up to 4" in server.log) == bool(flags)
            assert "playhead_spec_accepted_tokens_total" in server.http.get("/metrics").text
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            '{"model": "[ngram]", "prompt_lookup_max": 4, "prompt_lookup_min": 2}',
            ("NGRAM", 16, (2, 4)),
        ),
        ('{"model": "small", "num_speculative_tokens": 5}', ("STANDALONE", 5, (1, 16))),
        ('{"method": "deepseek_mtp", "num_speculative_tokens": 1}', ("NEXTN", 1, (1, 16))),
        ('{"method": "glm5_next_mtp"}', ("NEXTN", 3, (1, 16))),
        ('{"method": "eagle3", "model": "d", "num_speculative_tokens": 2}', ("EAGLE3", 2, (1, 16))),
        ('{"model": "z-lab/Qwen3-8B-DFlash", "num_speculative_tokens": 7}', ("DFLASH", 7, (1, 16))),
    ],
)
def test_vllms_json_means_the_same_as_the_flags(config, expected):
    assert Settings(**read_speculative_config(config)).speculation == expected


def test_eagle_with_a_top_k_of_one_is_the_mtp_layer():
    flags = {
        "speculative_eagle_topk": 1,
        "speculative_num_steps": 3,
        "speculative_num_draft_tokens": 3,
    }
    assert Settings(speculative_algorithm="EAGLE", **flags).speculation[:2] == ("NEXTN", 2)


@pytest.mark.parametrize(
    ("method", "flags", "drafts"),
    [
        ("EAGLE3", {"num_steps": 5, "eagle_topk": 8, "num_draft_tokens": 128}, 5),
        ("EAGLE3", {"eagle_topk": 8, "num_draft_tokens": 32}, 3),
        ("DFLASH", {"num_steps": 1, "num_draft_tokens": 8}, 7),
        ("DFLASH", {"dflash_block_size": 16}, 15),
    ],
)
def test_sglangs_trees_and_blocks_give_a_number_of_drafts(method, flags, drafts):
    named = {f"speculative_{name}": value for name, value in flags.items()}
    assert Settings(**speculating(method, "drafter", **named)).speculation.drafts == drafts


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"speculative_algorithm": "NEXTN"}, "has no MTP layer"),
        ({"speculative_algorithm": "MEDUSA"}, "must be one of NGRAM"),
        ({"speculative_algorithm": "STANDALONE"}, "needs --speculative-draft-model-path"),
        ({"speculative_algorithm": "DFLASH"}, "needs --speculative-draft-model-path"),
        ({"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "x"}, "use EAGLE3"),
        ({"speculative_draft_model_path": SMOLLM2}, "its tokenizer is not"),
    ],
)
def test_what_cannot_draft_is_refused(tiny, settings, said):
    with pytest.raises(SettingsError, match=said):
        open_engine(tiny, **settings)


@pytest.mark.parametrize(
    "config", ["{", "[]", '{"method": "medusa"}', '{"method": "ngram", "k": 1}']
)
def test_bad_json_is_refused(config):
    with pytest.raises(SettingsError, match="--speculative-config"):
        read_speculative_config(config)


def test_adapters_that_take_turns_still_get_drafts(tiny, tmp_path, monkeypatch):
    timed = Policy.note_step
    monkeypatch.setattr(Policy, "note_step", lambda self, tokens, _: timed(self, tokens, 1))
    params = SamplingParams(max_tokens=60, logit_bias={40: 20})
    with open_engine(tiny, max_loras_per_batch=1, **speculating("NGRAM")) as engine:
        for seed, name in enumerate("xy"):
            engine.load_adapter(name, save_adapter(tmp_path / name, tiny, seed))
        with gated(engine) as gate:
            streams = [engine.stream([4, 5], params, adapter=name) for name in "xy"]
            gate.open()
            assert all([*stream] for stream in streams)
    assert any(span.drafts for step in gate.steps[:8] for span in step)
