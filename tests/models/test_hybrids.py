"""The three promises, for models whose layers keep a recurrent state."""

from dataclasses import replace

import pytest

from playhead import SamplingParams
from tests.core.speculation.test_mtp import PROMPT, assert_drafts_match, params
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import HYBRIDS, random_ids, save_checkpoint
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine
from tests.support.mtp import save_with_mtp
from tests.support.reference import largest_error, load_reference, scored_reply
from tests.support.speculation import always_draft, speculating

EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
ONLY_RECURRENT = {"layer_types": ["linear_attention"] * 3, "use_cache": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's folder, its model in Transformers, and its MTP layer."""
    root = tmp_path_factory.mktemp("hybrids")
    return {name: (root / name, *save_with_mtp(root / name, name)) for name in HYBRIDS}


@pytest.fixture
def dense(saved):
    return saved["Qwen3_5"][0]


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("backend", "chunk"),
    [("cpu", 1), ("cpu", 3), ("cpu", 512), ("torch", 3), ("torch", 70), ("triton", 5)],
)
def test_logprobs_match_transformers_however_the_prompt_is_chunked(saved, backend, chunk):
    folder, model, _ = saved["Qwen3_5"]
    prompt, new = (random_ids(12), 2) if backend == "triton" else (random_ids(150), 20)
    with open_engine(folder, backend=backend, chunked_prefill_size=chunk, **EXACT) as engine:
        assert largest_error(model, scored_reply(engine, prompt, new)) < 0.002


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_model_with_no_attention_at_all_matches_transformers(tmp_path, backend):
    folder = save_checkpoint(tmp_path, "Qwen3_5", **HYBRIDS["Qwen3_5"] | ONLY_RECURRENT)
    with open_engine(folder, backend=backend, chunked_prefill_size=30, **EXACT) as engine:
        found = scored_reply(engine, random_ids(70))
    assert largest_error(load_reference(folder), found) < 0.002


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize(
    ("family", "backend"),
    [("Qwen3_5", "cpu"), ("Qwen3Next", "cpu"), ("Qwen3_5Moe", "torch"), ("Qwen3_5", "triton")],
)
def test_mtp_drafts_match_plain_pytorch_cold_and_cached(saved, monkeypatch, family, backend):
    always_draft(monkeypatch)
    folder, model, mtp = saved[family]
    prompt, count = (PROMPT[:17], 5) if backend == "triton" else (PROMPT, 14)
    settings = speculating("NEXTN", speculative_num_steps=2, chunked_prefill_size=12)
    with open_engine(folder, backend=backend, **settings, **EXACT) as engine:
        assert_drafts_match(engine, model, mtp, prompt, count)


@pytest.mark.parametrize("method", [None, "NGRAM", "NEXTN", "STANDALONE"])
def test_the_bits_are_the_same_in_a_crowd_and_from_the_cache(saved, dense, monkeypatch, method):
    always_draft(monkeypatch)
    folder, shared = saved["Qwen3Next"][0], random_ids(50)
    prompts = [shared + random_ids(length, length) for length in (1, 14, 15, 30, 77)]
    with open_engine(folder, disable_radix_cache=True) as engine:
        alone = [bits(engine.generate(prompt, params(40))) for prompt in prompts]
    settings = speculating(method, dense, speculative_num_steps=3) if method else {}
    with open_engine(folder, chunked_prefill_size=23, threads=3, **settings) as engine:
        for is_cached in (False, True):
            replies = engine.generate_many(prompts, params(40))
            assert [*map(bits, replies)] == alone
            assert not is_cached or all(reply.cached_tokens >= 48 for reply in replies)
        assert_nothing_held(engine)
    accepted, drafted = (metric(engine, f"spec_{k}_tokens_total") for k in ("accepted", "draft"))
    assert not method or 0 < accepted < drafted


def test_a_hybrid_that_drafts_for_itself_has_every_draft_accepted(dense, monkeypatch):
    """A draft model whose state went wrong would change no reply, and only slow it."""
    always_draft(monkeypatch)
    greedy = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True)
    with open_engine(dense, **speculating("STANDALONE", dense, speculative_num_steps=3)) as engine:
        for _ in ("cold", "cached"):
            engine.generate_many([random_ids(length, length) for length in (5, 40)], greedy)
    drafted = metric(engine, "spec_draft_tokens_total")
    assert metric(engine, "spec_accepted_tokens_total") == drafted > 150


@pytest.mark.parametrize("method", [None, "NEXTN"])
def test_each_turn_of_a_chat_finds_all_but_32_tokens_of_the_last(dense, monkeypatch, method):
    always_draft(monkeypatch)
    history, turns = [], []
    with open_engine(dense, **speculating(method) if method else {}) as engine:
        for asked, answered in [(70, 45), (3, 1), (21, 90), (16, 16), (9, 5)]:
            prompt = history + random_ids(asked, asked)
            reply = engine.generate(prompt, params(answered))
            assert reply.cached_tokens >= len(history) - 32
            history = prompt + reply.choices[0].token_ids
            turns.append((prompt, params(answered), bits(reply)))
    with open_engine(dense, disable_radix_cache=True) as engine:
        assert all(bits(engine.generate(prompt, own)) == found for prompt, own, found in turns)


def test_a_turn_whose_reasoning_is_dropped_still_finds_its_prompt(dense):
    """Qwen's templates write an earlier reply without the thought that the prompt opened."""
    prompt = random_ids(100)
    with open_engine(dense) as engine:
        engine.generate([*prompt, 7, 8], params(40))
        assert engine.generate(prompt + random_ids(30, 1), params(1)).cached_tokens >= 100 - 32


@pytest.mark.parametrize("together", [False, True])
def test_requests_that_share_a_system_prompt_compute_it_at_most_twice(dense, together):
    system, few = random_ids(200), replace(params(3), top_logprobs=0)
    prompts = [system + random_ids(40 + i, i + 1) for i in range(8)]
    with open_engine(dense) as engine, gated(engine) as gate:
        if not together:
            gate.open()
        for group in [prompts] if together else [[prompt] for prompt in prompts]:
            streams = [engine.stream(prompt, few) for prompt in group]
            gate.open()
            for stream in streams:
                list(stream)
    spans = [span for step in gate.steps for span in step]
    assert sum(span.start <= 100 < span.end for span in spans) <= 2
    assert sum(span.start <= 190 < span.end for span in spans) <= 2


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3Next"])
def test_two_ranks_match_transformers_and_peft_while_mtp_drafts(
    saved, tmp_path, monkeypatch, family
):
    always_draft(monkeypatch)
    folder, model, _ = saved[family]
    targets = r".*\.(in_proj_\w+|out_proj|q_proj|o_proj|shared_expert_gate)"
    adapter = save_adapter(tmp_path, folder, target_modules=targets)
    settings = speculating("NEXTN", tp_size=2, chunked_prefill_size=16)
    with open_engine(folder, **settings, **EXACT) as engine:
        engine.load_adapter("x", adapter)
        assert largest_error(model, scored_reply(engine, PROMPT)) < 0.002
        adapted = scored_reply(engine, PROMPT, adapter="x")
        cold, cached = (engine.generate(random_ids(50, 1), params(20)) for _ in range(2))
    assert largest_error(adapted_reference(folder, adapter), adapted) < 0.01
    assert (cached.cached_tokens, bits(cached)) == (48, bits(cold))
    assert metric(engine, "spec_draft_tokens_total") > 0
