"""LongRoPE: short frequencies for a sequence within the original length, and long ones beyond."""

import json

import pytest
import torch

from playhead import SamplingParams, SettingsError
from tests.support.checkpoints import random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, gated, metric, open_engine
from tests.support.mtp import save_with_mtp
from tests.support.reference import load_reference, reference_logprobs, scored_reply
from tests.support.speculation import always_draft, speculating

LIMIT = 40
TOLERANCE = 0.002
EXACT = {"kv_cache_dtype": "float32"}
PROMPT = random_ids(100)
FEW = dict.fromkeys(range(40, 43), 8.0)  # So that some drafts are right.


def save_phi(folder, limit=LIMIT, pairs=3, **fields):
    """A head has six pairs of numbers, of which RoPE turns the first `pairs`."""
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "partial_rotary_factor": pairs / 6,
        "short_factor": [1.5, 2, 3, 3, 4, 4][:pairs],
        "long_factor": [4, 9, 20, 25, 30, 35][:pairs],
    }
    fields |= {"original_max_position_embeddings": limit, "rope_parameters": rope}
    return save_checkpoint(folder, "Phi3", torch.float32, pad_token_id=None, head_dim=12, **fields)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return save_phi(tmp_path_factory.mktemp("phi"))


def largest_error(model, reply):
    """Transformers reads the prompt in one pass, and then the whole sequence for each token."""
    choice, ids = reply.choices[0], reply.prompt_ids + reply.choices[0].token_ids
    expected = [*reference_logprobs(model, reply.prompt_ids)[:-1]]
    for length in range(len(reply.prompt_ids), len(ids)):
        expected.append(reference_logprobs(model, ids[:length])[-1])
    return max(
        abs(logprob - row[id].item())
        for token, row in zip(choice.prompt_scores + choice.tokens, expected, strict=True)
        for id, logprob in (token[:2], *token.top)
    )


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_logprobs_match_transformers_below_at_and_across_the_limit(phi, backend):
    reference = load_reference(phi)
    short, long = (reference_logprobs(reference, PROMPT[:n])[:LIMIT] for n in (LIMIT, LIMIT + 1))
    assert (short - long).abs().max() > 100 * TOLERANCE
    cases = [(9, 3), (LIMIT - 3, 8), (LIMIT, 0), (LIMIT, 1), (LIMIT, 2), (LIMIT + 1, 0), (90, 3)]
    with open_engine(phi, backend=backend, chunked_prefill_size=16, **EXACT) as engine:
        for length, new in cases:
            reply = scored_reply(engine, PROMPT[:length], new)
            assert largest_error(reference, reply) < TOLERANCE, (length, new)
        assert metric(engine, "eager_steps_total") == metric(engine, "preemptions_total") == 0
        assert_nothing_held(engine)


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("pairs", [6, 3], ids=["in attention", "apart"])
def test_triton_serves_both_kinds_in_one_step(tmp_path, pairs):
    folder = save_phi(tmp_path, 8, pairs, num_hidden_layers=1)
    params = SamplingParams(max_tokens=3, seed=1, ignore_eos=True, score_prompt=True)
    with open_engine(folder, backend="triton", **EXACT) as engine:
        replies = engine.generate_many([PROMPT[:3], PROMPT[:7], PROMPT[:10]], params)
    reference = load_reference(folder)
    assert max(largest_error(reference, reply) for reply in replies) < TOLERANCE


@pytest.mark.slow
def test_compiled_pieces_serve_both_kinds(phi):
    with open_engine(phi, backend="torch", enable_torch_compile=True, **EXACT) as engine:
        reply = scored_reply(engine, PROMPT[: LIMIT - 3], 8)
    assert largest_error(load_reference(phi), reply) < TOLERANCE


def test_mla_with_mtp_drafts_crosses_the_limit(tmp_path, monkeypatch):
    always_draft(monkeypatch)
    rope = {"rope_type": "longrope", "short_factor": [1.5, 2, 3], "long_factor": [4, 9, 20]}
    rope |= {"original_max_position_embeddings": LIMIT, "factor": 8.0, "mscale_all_dim": 0.7}
    reference, _ = save_with_mtp(tmp_path, rope_parameters=rope | {"rope_theta": 100.0})
    with open_engine(tmp_path, **speculating("NEXTN", **EXACT)) as engine:
        reply = scored_reply(engine, PROMPT[: LIMIT - 9], 18, logit_bias=FEW)
    assert metric(engine, "spec_accepted_tokens_total") > 0
    assert largest_error(reference, reply) < TOLERANCE


def test_the_default_context_is_the_whole_of_the_models(phi):
    with open_engine(phi) as engine:
        assert engine.core.model.plan.layout.capacity.context == 1024
    with pytest.raises(SettingsError, match="at most 1024"):
        open_engine(phi, context_length=1025)


def test_a_context_that_cannot_fit_takes_no_scratch_from_the_cache(tmp_path, capsys):
    """At Phi-3.5-mini's size, the torch backend would need 6 GiB to attend over all of it."""
    from playhead.cli.main import main  # Which a bare GPU image cannot import.

    factors = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    config = {
        "architectures": ["Phi3ForCausalLM"],
        "torch_dtype": "bfloat16",
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 131072,
        "rope_scaling": {"type": "longrope", **factors},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--device", "cuda", "--backend", "torch", "--device-memory", "13GiB", "--json"]
    main(["plan", str(tmp_path), *flags])
    assert json.loads(capsys.readouterr().out)["cache_tokens"] > 4096


def test_a_prefix_is_shared_only_among_sequences_of_one_kind(phi):
    params = SamplingParams(max_tokens=1)
    with open_engine(phi) as engine:
        hits = [engine.generate(PROMPT[:n], params).cached_tokens for n in (35, 70, 36, 50)]
    assert hits == [0, 0, 32, 48]


SHAPES = [
    {"temperature": 0},
    {"n": 2, "frequency_penalty": 0.1},
    {"score_prompt": True},
    {"regex": "[a-z]{500}"},
]
COMMON = {"max_tokens": 50, "ignore_eos": True, "logit_bias": FEW, "top_logprobs": 2}
JOBS = [
    (PROMPT[:length], SamplingParams(seed=seed, **COMMON, **shape))
    for length in (10, 33, LIMIT, LIMIT + 1)
    for seed, shape in enumerate(SHAPES)
]


def scores(stream):
    """Every token and logprob of a stream, choice after choice."""
    outputs = sorted(stream, key=lambda output: output.choice)
    return [token for output in outputs for token in (*output.prompt_scores, *output.tokens)]


@pytest.fixture(scope="module")
def alone(phi):
    with open_engine(phi, disable_radix_cache=True) as engine:
        return [scores(engine.stream(*job)) for job in JOBS]


@pytest.mark.parametrize("method", [None, "NGRAM", "STANDALONE"])
@pytest.mark.parametrize("in_flight", [1, 2])
def test_no_crowd_hit_chunk_preemption_or_draft_changes_a_bit(
    phi, alone, tmp_path, monkeypatch, method, in_flight
):
    always_draft(monkeypatch)
    monkeypatch.setattr("playhead.backends.cpu.backend.CpuBackend.steps_in_flight", in_flight)
    drafting = speculating(method, save_phi(tmp_path, LIMIT - 4)) if method else {}
    with open_engine(phi, chunked_prefill_size=19, max_total_tokens=176, **drafting) as engine:
        with gated(engine):
            streams = [engine.stream(*job) for job in JOBS]
        assert [scores(stream) for stream in streams] == alone
        assert metric(engine, "preemptions_total") > 0
        assert bool(metric(engine, "spec_accepted_tokens_total")) == bool(method)
        assert_nothing_held(engine)


def test_a_model_that_drafts_for_itself_is_right_on_both_sides_of_the_limit(phi, monkeypatch):
    always_draft(monkeypatch)
    params = SamplingParams(max_tokens=30, seed=1, ignore_eos=True)
    with open_engine(phi, **speculating("STANDALONE", phi)) as engine:
        for length in (34, 70, 25):
            engine.generate(PROMPT[:length], params)
    assert metric(engine, "spec_accepted_tokens_total") == metric(engine, "spec_draft_tokens_total")
    assert metric(engine, "spec_draft_tokens_total") > 60


def test_two_ranks_cross_the_limit_together(phi):
    with open_engine(phi, tp_size=2, **EXACT) as engine:
        reply = scored_reply(engine, PROMPT[: LIMIT - 3], 8)
    assert largest_error(load_reference(phi), reply) < TOLERANCE
