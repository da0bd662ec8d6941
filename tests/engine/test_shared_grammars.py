"""A slow mask holds up only its own request, and adapters share what grammars need."""

import json
import os
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer

from playhead import RequestError, SamplingParams
from playhead.core.matchers import MaskMaker, MaskRequest, Matcher
from playhead.engine.grammars import CompilerCache
from playhead.frontend.text.grammar import MAX_GRAMMAR_LENGTH, read_grammar
from playhead.frontend.text.grammar_sandbox import GrammarSandbox
from tests.support.checkpoints import EOS, VOCAB, byte_level_tokenizer, save_tokenizer
from tests.support.engines import assert_nothing_held, bits, open_engine
from tests.support.vocabularies import served

WORDS = 12


def test_a_grammar_works_in_a_thread_that_outlives_the_main_one(tiny, monkeypatch):
    with open_engine(tiny) as engine:
        monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
        assert engine.generate([5], SamplingParams(regex="[0-9]{6}")).text.isdigit()


@pytest.mark.parametrize("n", [1, 5])
def test_a_stuck_mask_holds_up_only_its_own_request_and_changes_no_bit(engine, monkeypatch, n):
    slow = SamplingParams(n=n, seed=1, regex="[0-9]{8}")
    others = [SamplingParams(seed=2, regex="[a-z]{12}"), SamplingParams(seed=3, max_tokens=12)]
    alone = [bits(engine.generate("a", params)) for params in (slow, *others)]
    stuck, release, follow = threading.Event(), threading.Event(), Matcher.follow
    digits = engine.core.compiler.compile(read_grammar("regex", slow.regex)).first_mask

    def following(self, tokens):
        if self.first_mask is digits and self.followed == 2:
            stuck.set()
            release.wait(60)
        follow(self, tokens)

    monkeypatch.setattr(Matcher, "follow", following)
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(engine.generate, "a", slow)
        assert stuck.wait(30)
        assert [bits(engine.generate("a", params)) for params in others] == alone[1:]
        assert not held.done()
        release.set()
        assert bits(held.result()) == alone[0]
    assert_nothing_held(engine)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_reply_is_the_same_when_every_mask_is_late(tiny, monkeypatch, backend):
    params = SamplingParams(n=3, seed=1, regex="[a-z ]{4,12}[0-9,]{2,5}")
    with open_engine(tiny, backend=backend) as engine:
        timely = engine.generate("a", params)
        monkeypatch.setattr("playhead.core.mask_threads.PATIENCE_SECONDS", 0)
        monkeypatch.setattr("playhead.core.masks._SLOW_BATCH_SECONDS", 0)
        late = engine.generate("a", params)
        assert [each.token_ids for each in late.choices] == [
            each.token_ids for each in timely.choices
        ]
        assert_nothing_held(engine)


@pytest.fixture(scope="module")
def base(tiny):
    return replace(served(tiny), vocab=VOCAB, largest_vocab=32 * WORDS)


def ending_with(model, *ids):
    return replace(model, generation=replace(model.generation, end_ids=frozenset(ids)))


def with_token(tiny, folder, base, token):
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens([token])
    save_tokenizer(shutil.copytree(tiny, folder), tokenizer)
    return replace(base, tokenizer=served(folder).tokenizer), tokenizer.token_to_id(token.content)


def set_bits(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def allowed(matcher):
    return set_bits(MaskMaker(WORDS, 1).make([MaskRequest(matcher, ())]))


def test_adapters_with_their_own_end_tokens_share_the_base_models_index(tiny, base, tmp_path):
    compilers, chance = CompilerCache(base, 2), random.Random(0)
    text_id = base.tokenizer.token_id("Ġthe")
    added, added_id = with_token(tiny, tmp_path / "a", base, AddedToken("<|end|>", special=True))
    for model, ends in ((base, {0}), (base, {text_id}), (base, {EOS, 0}), (added, {added_id})):
        compiler = compilers.get(ending_with(model, *ends))
        for regex in ("a the fox", "( the|[0-9]){2,4}"):
            for _ in range(8):
                matcher, text = compiler.compile(read_grammar("regex", regex)).copy(), b""
                ids = allowed(matcher)
                assert ids == set_bits(matcher.first_mask)
                while (id := chance.choice(ids)) not in ends:
                    assert id not in base.tokenizer.special_ids
                    matcher.follow([id])
                    ids, text = allowed(matcher), text + base.tokenizer.token_bytes(id)
                assert ends <= set(ids)
                assert re.fullmatch(regex.encode(), text)
    by_id, by_name = (
        read_grammar("grammar", f"start: {t}") for t in (f'<[{added_id}]> "a"', "<|end|>")
    )
    matcher = compilers.get(added).compile(by_id).copy()
    assert allowed(matcher) == [added_id]
    matcher.follow([added_id])
    assert allowed(matcher) == [base.tokenizer.token_id("a")]
    assert not compilers._shared.indexes
    assert allowed(compilers.get(added).compile(by_name).copy()) == [added_id]
    assert len(compilers._shared.sandbox._idle) == 1


def test_only_the_latest_indexes_of_other_vocabularies_are_kept(tiny, base, tmp_path):
    compilers = CompilerCache(base, 2)
    for word in ("zebra", "yak", "xerus"):
        model, id = with_token(tiny, tmp_path / word, base, AddedToken(word))
        assert id in allowed(compilers.get(model).compile(read_grammar("regex", "[a-z]+")).copy())
    assert len(compilers._shared.indexes) == 2


def test_a_pause_does_not_count_against_a_grammars_time():
    sandbox, special = GrammarSandbox(), {0: "</s>"}
    assert not sandbox.run(json.dumps([{"regex": "a"}]), special, 1).problem
    [child], done = sandbox._idle, threading.Event()

    def stutter():
        while not done.wait(0.001):
            os.kill(child._process.pid, signal.SIGSTOP)
            done.wait(0.6)
            os.kill(child._process.pid, signal.SIGCONT)
            done.wait(0.02)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(stutter)
        try:
            verdict = sandbox.run(json.dumps([{"regex": "a?" * 1000}]), special, 1, seconds=0.5)
        finally:
            done.set()
    assert not verdict.problem


def test_a_schemas_length_counts_characters_and_not_escapes(engine):
    def schema(length):
        return {"const": "是", "description": "世" * length}

    fitting = schema(MAX_GRAMMAR_LENGTH - 30)
    for spelling in (fitting, json.dumps(fitting)):
        assert json.loads(engine.generate("a", SamplingParams(json_schema=spelling)).text) == "是"
    with pytest.raises(RequestError, match="longer than"):
        engine.generate("a", SamplingParams(json_schema=schema(MAX_GRAMMAR_LENGTH)))


def test_hundreds_of_optional_properties_are_enforced(engine):
    properties = {f"属性{i}": {"const": i} for i in range(499)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    params = SamplingParams(json_schema=schema | {"minProperties": 1}, seed=1, max_tokens=900)
    reply = json.loads(engine.generate("a", params).text)
    assert reply
    assert all(properties[name] == {"const": value} for name, value in reply.items())
