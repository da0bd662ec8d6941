"""`Engine.choose` against Transformers, and against scoring each label alone."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from playhead import AsyncEngine, Chat, EngineError, RequestError
from playhead.errors import ContextLengthError
from tests.models.test_longrope import LIMIT, save_phi
from tests.support import vision
from tests.support.checkpoints import EOS, SMOLLM2, random_ids, random_model, save_tokenizer
from tests.support.engines import assert_nothing_held, gated, metric, open_engine, wait_until
from tests.support.families import save_family
from tests.support.labels import LABELS, assert_same_bits_as_alone, assert_shares
from tests.support.reference import load_reference
from tests.support.updates import save_trained

EXACT = {"kv_cache_dtype": "float32"}
ASKED = [{"role": "user", "content": "the quick brown fox jumps over what?"}]


@pytest.fixture(scope="module")
def engine(tiny):
    with open_engine(tiny, **EXACT) as engine:
        yield engine


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


def answers(tokenizer, messages, labels):
    """Each label as the assistant's turn, without the line break after that."""
    turns = {label: [*messages, {"role": "assistant", "content": label}] for label in labels}
    render = tokenizer.apply_chat_template
    return {label: render(turn, return_dict=False)[:-1] for label, turn in turns.items()}


def after(tokenizer, ids, labels):
    return {label: ids + tokenizer.encode(label, add_special_tokens=False) for label in labels}


@pytest.mark.parametrize("prompt", ["it jumps over ", "it jumps over:", " "])
def test_shares_after_a_plain_prompt_match_transformers(tiny, engine, tokenizer, prompt):
    labels = [*LABELS, "ver", " the"]
    decision = engine.choose(prompt, labels)
    sequences = {label: tokenizer.encode(prompt + label) for label in labels}
    assert_shares(decision, load_reference(tiny), sequences)
    assert math.fsum(decision.probabilities.values()) == pytest.approx(1, abs=1e-12)


def test_a_label_after_a_word_is_scored_after_the_prompts_own_tokens(tiny, engine, tokenizer):
    prompt, labels = "it jumps o", [*LABELS, "ver", " the"]
    sequences = after(tokenizer, tokenizer.encode(prompt), labels)
    assert sequences["ver"] != tokenizer.encode("it jumps over")
    assert_shares(engine.choose(prompt, labels), load_reference(tiny), sequences)


def test_shares_in_a_chat_match_transformers_and_count_the_end_of_the_turn(tiny, engine, tokenizer):
    decision, sequences = engine.choose(Chat(ASKED), LABELS), answers(tokenizer, ASKED, LABELS)
    assert {ids[-1] for ids in sequences.values()} == {EOS}
    assert_shares(decision, load_reference(tiny), sequences)
    others = (
        engine.choose(messages=iter(ASKED), choices=reversed(LABELS)),
        engine.choose(ASKED, LABELS),
        engine.choose(prompt=Chat(ASKED), choices=LABELS),
    )
    assert [other.probabilities for other in others] == [decision.probabilities] * 3


@pytest.mark.parametrize("settings", [{}, {"disable_radix_cache": True, "max_running_requests": 1}])
def test_the_prompt_and_the_starts_that_labels_share_are_computed_once(tiny, tokenizer, settings):
    labels = [f" the {animal} {number}" for animal in ("fox", "dog") for number in range(10)]
    sequences = after(tokenizer, prompt := random_ids(500), labels).values()
    starts = {tuple(ids[:end]) for ids in sequences for end in range(501, len(ids) + 1)}
    with open_engine(tiny, **settings) as engine:
        decision = engine.choose(prompt, labels)
        assert metric(engine, "step_tokens_total") == 500 + len(starts) - 20 < 520
        assert metric(engine, "graph_replays_total") == (4 + 2 if settings else 4 + 1)
        assert metric(engine, "prompt_tokens_total") == decision.prompt_tokens == 500
        assert metric(engine, "requests_total", finish_reason="length") == 1
        assert (decision.label_tokens, decision.cached_tokens) == (len(starts), 0)
        assert engine.choose(prompt, labels).cached_tokens == (0 if settings else 496)
        assert_nothing_held(engine)


def test_more_labels_than_a_row_can_score_or_than_there_are_seats(tiny, tokenizer):
    with open_engine(tiny, max_running_requests=4, max_queued_requests=12) as engine:
        singles = {tokenizer.decode([id]) for id in range(2, 320)} - {"\ufffd"}
        labels = [*sorted(singles), *map(str, range(10, 300))]
        decision = engine.choose(prompt := random_ids(21), labels)
        assert_same_bits_as_alone(engine, decision, prompt, labels[::37])
        assert_nothing_held(engine)


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_sparse_and_compressed_attention_fork_at_any_position(tmp_path, family):
    save_family(tmp_path, family)
    with open_engine(tmp_path) as engine:
        for length in (61, 64):
            prompt = random_ids(length, length)
            assert_same_bits_as_alone(engine, engine.choose(prompt, LABELS), prompt, LABELS)


def test_longrope_goes_by_the_longest_label(tmp_path, tokenizer):
    labels = ["123", "124", "567"]
    with open_engine(save_phi(tmp_path), **EXACT) as engine:
        for length in (LIMIT - 3, LIMIT - 2):
            prompt = random_ids(length)
            decision = engine.choose(prompt, labels)
            assert_shares(decision, load_reference(tmp_path), after(tokenizer, prompt, labels))


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_labels_follow_an_image(tmp_path, name):
    vision.save_vision(tmp_path, name)
    content = "what is ", vision.picture(1), " this?"
    ids, inputs = vision.reference_inputs(name, *content)
    with vision.tower_in_process(), open_engine(tmp_path, **EXACT) as engine:
        decision = engine.choose(vision.chat(*content), LABELS)
        assert_nothing_held(engine)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    sequences = after(tokenizer, ids, [f"\n{label}</s>" for label in LABELS]).values()
    model = vision.seeing(vision.load_vision(tmp_path, name), name, inputs)
    assert_shares(decision, model, dict(zip(LABELS, sequences, strict=True)))


def test_a_call_that_is_cancelled_between_its_steps_frees_all_that_it_held(tiny):
    async def run(engine):
        with gated(engine) as gate:
            call = asyncio.create_task(engine.choose(random_ids(40), LABELS))
            await asyncio.to_thread(gate.allow, 1)
            assert engine.core.loop.scheduler.cache.forks.open
            call.cancel()
            await asyncio.wait([call])
        wait_until(lambda: metric(engine, "requests_total", finish_reason="cancelled"))
        assert_nothing_held(engine)
        rows = [random_ids(9 + seed, seed) for seed in range(12)]
        crowd = await asyncio.gather(*(engine.choose(row, LABELS) for row in rows))
        for row, decision in zip(rows, crowd, strict=True):
            assert (await engine.choose(row, LABELS)).logprobs == decision.logprobs

    with open_engine(tiny, AsyncEngine, max_running_requests=2, max_total_tokens=96) as engine:
        asyncio.run(run(engine))


@pytest.mark.parametrize("mode", ["in_place", "retract", "abort"])
def test_one_version_of_the_weights_scores_all_labels(tiny, tmp_path, mode):
    prompt = random_ids(40)
    with open_engine(tiny) as engine, ThreadPoolExecutor(2) as pool:
        old = engine.choose(prompt, LABELS)
        with gated(engine) as gate:
            call = pool.submit(engine.choose, prompt, LABELS)
            assert gate.waiting.wait(30)
            pausing = pool.submit(engine.pause_generation, mode, clear_cache=False)
            wait_until(lambda: not engine.core.loop._commands.empty())
        pausing.result()
        engine.update_weights_from_disk(save_trained(tiny, tmp_path), weight_version="new")
        engine.continue_generation()
        new = engine.choose(prompt, LABELS, cache_salt="apart")
        expected, found = old if mode == "abort" else new, call.result()
        assert (found.logprobs, found.weight_version) == (
            expected.logprobs,
            expected.weight_version,
        )
        assert new.weight_version == "new"
        assert new.logprobs != old.logprobs
        assert_nothing_held(engine)


def test_a_label_whose_logits_are_not_finite_fails_only_its_own_call(tmp_path, tokenizer):
    model = random_model()
    model.model.embed_tokens.weight.data[tokenizer.convert_tokens_to_ids("7")] = math.nan
    model.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with open_engine(tmp_path) as engine:
        with pytest.raises(EngineError, match="not finite"):
            engine.choose("the", ["12", "72", "52", "73"])
        assert_nothing_held(engine)
        assert engine.choose("the", ["12", "52"]).choice in ("12", "52")


def test_bad_calls_name_their_field(engine):
    for call, words in [
        ({}, "prompt: give either prompt or messages"),
        ({"prompt": "a", "messages": ASKED}, "prompt: give either"),
        ({"prompt": []}, "prompt: must not be empty"),
        ({"messages": "a"}, "messages: must be a list of dicts"),
        ({"prompt": "a", "adapter": "none"}, "adapter"),
    ]:
        with pytest.raises(RequestError, match=words):
            engine.choose(choices=["a"], **call)
    assert engine.choose(random_ids(1022), ["12", "13"]).prompt_tokens == 1022
    with pytest.raises(ContextLengthError, match=r"1025 tokens \(1022 in the prompt, 3 in the lo"):
        engine.choose(random_ids(1022), ["12", "123"])


@pytest.mark.slow
def test_a_trained_model_matches_transformers():
    labels = ["billing", "shipping", "billing and shipping", "Technical support"]
    text = f"Which desk: {', '.join(labels)}? Answer with its name. Ticket: I was charged twice."
    messages = [{"role": "user", "content": text}]
    asked, desks = "Which desk? I was charged twice.\nAnswer:", ["billing", "shipping"]
    cases = [(asked, desks), (f"{asked} ", desks), (asked, [" billing", " shipping"])]
    with open_engine(SMOLLM2, **EXACT) as engine:
        decision = engine.choose(messages, labels)
        plain = [engine.choose(prompt, choices) for prompt, choices in cases]
        abutting = engine.choose(ticket := "Which desk? Where is my order", desks)
    tokenizer, model = AutoTokenizer.from_pretrained(SMOLLM2), load_reference(SMOLLM2)
    assert_shares(decision, model, answers(tokenizer, messages, labels))
    for (prompt, choices), found in zip(cases, plain, strict=True):
        assert_shares(found, model, {label: tokenizer.encode(prompt + label) for label in choices})
    assert_shares(abutting, model, after(tokenizer, tokenizer.encode(ticket), desks))
    assert plain[1].probabilities["billing"] == plain[2].probabilities[" billing"]
