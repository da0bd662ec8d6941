"""Masks, against a brute-force reading of the same language, and in the head of each backend."""

import json
import random
import re
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import regex
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from playhead import Chat, EngineError, RequestError, SamplingParams
from playhead.core.matchers import MaskMaker, MaskRequest
from playhead.engine.grammars import GrammarCompiler
from playhead.frontend.text.grammar import (
    MAX_GRAMMAR_LENGTH,
    read_grammar,
)
from tests.support.checkpoints import CORPUS, EOS, SMOLLM2, random_ids, save_tokenizer
from tests.support.devices import StandIn
from tests.support.engines import assert_nothing_held, bits, metric, open_engine
from tests.support.reference import load_reference, reference_logprobs
from tests.support.schemas import random_schema
from tests.support.speculation import always_draft, speculating
from tests.support.tools import TOOLS

PATTERN = "[a-z ]{4,12}[0-9,]{2,5}"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "tags": {"type": "array", "items": {"enum": ["é", "世界", "</s>"]}, "maxItems": 3},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
    },
    "required": ["name", "tags", "age"],
    "additionalProperties": False,
}


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def by_brute_force(tokenizer, pattern, text):
    pieces = {id: tokenizer.token_bytes(id) for id in range(2, 320)}
    ids = {
        id for id, p in pieces.items() if regex.fullmatch(pattern.encode(), text + p, partial=True)
    }
    return ids | ({EOS} if re.fullmatch(pattern.encode(), text) else set())


@pytest.mark.parametrize("rolls_back", [True, False])
def test_masks_after_drafts_are_those_of_the_language(engine, rolls_back):
    served, chance = engine.core.served_model, random.Random(0)
    maker, spelt = (
        MaskMaker(engine.core.model.plan.layout.capacity.mask_words, 2),
        served.tokenizer.token_bytes,
    )
    source = f"start: /{PATTERN}/" + ("" if rolls_back else '\nunused[stop="x"]: /.*/')
    compiled = engine.core.compiler.compile(read_grammar("grammar", source))
    walks = [(compiled.copy(), []) for _ in range(12)]
    while walks:
        wanted, expected = [], []
        for matcher, tokens in walks:
            text, drafts = b"".join(map(spelt, tokens)), []
            expected.append(by_brute_force(served.tokenizer, PATTERN, text))
            for _ in range(chance.randrange(4)):
                drafts.append(chance.choice([*expected[-1], 90, EOS]))
                goes_on = drafts[-1] in expected[-1] - {EOS}
                text += spelt(drafts[-1])
                expected.append(
                    by_brute_force(served.tokenizer, PATTERN, text) if goes_on else set()
                )
            wanted.append(MaskRequest(matcher, drafts))
        assert [*map(allowed, maker.make(wanted))] == expected
        for matcher, tokens in walks:
            text = b"".join(map(spelt, tokens))
            tokens.append(chance.choice(sorted(by_brute_force(served.tokenizer, PATTERN, text))))
            matcher.follow(tokens[-1:])
        walks = [walk for walk in walks if walk[1][-1] != EOS]


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "device graphs"])
def test_a_greedy_reply_is_the_references_best_among_the_allowed(tiny, monkeypatch, backend):
    settings = {"kv_cache_dtype": "float32", "chunked_prefill_size": 8}
    if backend == "device graphs":
        engine = StandIn(monkeypatch).open_engine(tiny, dtype="float32", **settings)
    else:
        engine = open_engine(tiny, backend=backend, **settings)
    pattern, prompt = "[a-z ]{3,5}[0-9,]{2}", random_ids(9)
    with engine:
        tokenizer, params = (
            engine.core.served_model.tokenizer,
            SamplingParams(temperature=0, regex=pattern),
        )
        [reply] = engine.generate(prompt, params).choices
        assert metric(engine, "eager_steps_total") == 0
    rows, text = reference_logprobs(load_reference(tiny), prompt + reply.token_ids)[8:], b""
    assert (reply.finish_reason, reply.token_ids[-1]) == ("stop", EOS)
    assert reply.token_ids[:3] != rows[:3].argmax(-1).tolist()
    for row, token in zip(rows, reply.tokens, strict=False):
        ids = torch.tensor(sorted(by_brute_force(tokenizer, pattern, text)))
        assert token.id == ids[row[ids].argmax()]
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
        text += tokenizer.token_bytes(token.id)


@pytest.mark.parametrize(
    ("fields", "holds"),
    [
        ({"json_schema": SCHEMA}, lambda text: not jsonschema.validate(json.loads(text), SCHEMA)),
        ({"json_schema": '{"type": "boolean"}'}, {"true", "false"}.__contains__),
        ({"regex": r"\d\d/[é世]{1,9}"}, re.compile(r"\d\d/[é世]+", re.ASCII).fullmatch),
        ({"choice": ["a", "a b", '"\n😀', ""]}, {"a", "a b", '"\n😀', ""}.__contains__),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
        ({"grammar": '?start: "n=" /[1-3]/', "ignore_eos": True}, re.compile("n=[1-3]").fullmatch),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_every_sampled_reply_is_in_the_language(engine, fields, holds):
    params = SamplingParams(n=70, seed=1, top_k=100, top_p=0.98, presence_penalty=1, **fields)
    choices = engine.generate("a", params).choices
    assert {choice.finish_reason for choice in choices} == {"stop"}
    assert len({choice.text for choice in choices}) > 1
    assert all(holds(choice.text) for choice in choices)


def test_a_json_schema_gives_the_same_reply_with_speculation_on(tiny, engine, monkeypatch):
    """Scenario T6. The rows of one step fill several blocks of the head."""
    always_draft(monkeypatch)
    params = SamplingParams(n=40, seed=3, json_schema=SCHEMA, score_prompt=True)
    with open_engine(tiny, **speculating("STANDALONE", tiny, speculative_num_steps=3)) as fast:
        assert bits(fast.generate("the fox", params)) == bits(engine.generate("the fox", params))
        assert (
            0 < metric(fast, "spec_accepted_tokens_total") < metric(fast, "spec_draft_tokens_total")
        )


def test_forced_text_is_spelt_exactly_by_a_tokenizer_that_adds_a_space(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=120, special_tokens=["<s>", "</s>"], show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    save_tokenizer(folder, tokenizer)
    with open_engine(folder) as engine:
        for text in ("the lazy dog", " the fox"):
            reply = engine.chat([{"role": "user", "content": "a"}], SamplingParams(choice=[text]))
            assert reply.text == text


def test_a_trained_model_fills_a_schema():
    question = {"role": "user", "content": "Give the capital of France, in JSON."}
    schema = {"properties": {"capital": {"type": "string"}}, "required": ["capital"]}
    schema |= {"type": "object", "additionalProperties": False}
    with open_engine(SMOLLM2) as engine:
        reply = engine.chat([question], SamplingParams(temperature=0, json_schema=schema))
    assert json.loads(reply.text) == {"capital": "Paris"}


CHAIN = {
    f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"type": "object"}]} for i in range(3000)
}


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"$ref": "http://127.0.0.1:1/schema"}, "cannot be compiled"),
        (
            "json_schema",
            {"$defs": CHAIN | {"d3000": {}}, "$ref": "#/$defs/d0"},
            "cannot be compiled",
        ),
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "cannot be compiled"),
        ("json_schema", {"description": "a" * MAX_GRAMMAR_LENGTH}, "longer than"),
        ("json_schema", "[" * 50_000, "not valid"),
        ("json_schema", "[1]", "not valid"),
        ("regex", "(", "cannot be compiled"),
        ("regex", "(" * 9000 + ")" * 9000, "cannot be compiled"),
        ("regex", "\ud800", "not valid"),
        ("choice", [], "one or more strings"),
        ("choice", "ab", "a list of strings"),
        ("grammar", "root ::= missing", "not valid"),
        ("grammar", "start: start", "cannot be compiled"),
        (
            "grammar",
            "start: r0\n" + "".join(f"r{i}: r{i + 1}\n" for i in range(15_000)),
            "too deeply",
        ),
        (
            "grammar",
            "start: T0\n" + "".join(f"T{i}: T{i + 1}\n" for i in range(15_000)),
            "too deeply",
        ),
        ("regex", "a?" * 100_000, "more than 2 s"),
    ],
    ids=lambda value: str(value)[:12].encode(errors="replace").decode(),
)
def test_a_bad_grammar_is_refused_by_its_field(engine, monkeypatch, field, value, words):
    monkeypatch.setattr("playhead.frontend.text.grammar_sandbox.MAX_SECONDS", 2)
    with pytest.raises(RequestError, match=f"^{field}: .*{words}"):
        engine.generate("a", SamplingParams(max_tokens=3, **{field: value}))


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend", ["cpu", "torch", "triton"])
def test_a_grammar_that_cannot_go_on_fails_its_request_alone(tiny, backend):
    params = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)
    with open_engine(tiny, backend=backend) as engine:
        other = engine.stream("b", params)
        with pytest.raises(EngineError, match="the grammar cannot go on"):
            engine.generate(
                "a", replace(params, grammar='start: /[ab]/ <[0]> loop\nloop: loop "c"')
            )
        assert sum(len(output.tokens) for output in other) == 4
        assert_nothing_held(engine)


def test_a_grammar_that_turns_slow_is_ended(engine, monkeypatch):
    monkeypatch.setattr("playhead.core.matchers.MAX_MASK_SECONDS", -1)
    with pytest.raises(EngineError, match="one mask has taken more"):
        engine.generate("a", SamplingParams(n=2, regex="[0-9]{40}"))
    assert_nothing_held(engine)


def test_requests_run_while_grammars_compile(server, monkeypatch):
    entered, go, compile = threading.Semaphore(0), threading.Event(), GrammarCompiler._compile

    def slowly(*given):
        entered.release()
        go.wait(60)
        return compile(*given)

    def ask(i):
        texts[i] = server.post("/v1/completions", prompt="a", regex=f"x{i}").json()["choices"][0][
            "text"
        ]

    others = [{"regex": "known"}, {"tools": TOOLS, "tool_choice": "none"}, {}]
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
    server.post("/v1/chat/completions", **chat, **others[0])
    monkeypatch.setattr(GrammarCompiler, "_compile", slowly)
    texts, threads = {}, [threading.Thread(target=ask, args=(i,)) for i in range(40)]
    for thread in threads:
        thread.start()
    assert entered.acquire(timeout=30)
    for fields in others:
        assert server.post("/v1/chat/completions", **chat, **fields).status_code == 200
    assert not texts
    go.set()
    for thread in threads:
        thread.join()
    assert texts == {i: f"x{i}" for i in range(40)}


WITHOUT_LLGUIDANCE = """
import sys
sys.modules["llguidance"] = None
from playhead import Engine, RequestError, SamplingParams, Settings
with Engine(sys.argv[1], Settings(threads=1)) as engine:
    reply = engine.generate("a", SamplingParams(max_tokens=3, ignore_eos=True))
    print(len(reply.choices[0].tokens))
    try:
        engine.generate("a", SamplingParams(regex="a"))
    except RequestError as error:
        print(error)
"""


def test_only_a_grammar_needs_llguidance(tiny):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_LLGUIDANCE, tiny], text=True)
    assert printed == "3\nregex: needs llguidance; run pip install llguidance\n"


def test_a_compiled_grammar_is_known_only_under_its_salt(engine):
    compiler, grammar = engine.core.compiler, read_grammar("regex", "secret")
    assert compiler.compile(grammar, salt="a") is compiler.compile(grammar, salt="a")
    assert compiler.compile(grammar, salt="b") is not compiler.compile(grammar, salt="a")


def test_a_wrapped_schema_binds_in_python_too(engine):
    wrapped = {"name": "id", "schema": {"enum": [1234567890123456789]}}
    for schema in (wrapped, json.dumps(wrapped)):
        reply = engine.generate("a", SamplingParams(json_schema=schema))
        assert reply.text == "1234567890123456789"


FORKS = """
import os, sys
from playhead import Engine, SamplingParams, Settings

def say(engine, word):
    print(engine.generate("a", SamplingParams(n=2, regex=word)).text, flush=True)

def sandboxes(engine):
    return [child._process.pid for child in engine.core.compiler._shared.sandbox._idle]

engine = Engine(sys.argv[1], Settings(threads=2))
say(engine, "before")
before = sandboxes(engine)
if not (child := os.fork()):
    with Engine(sys.argv[1], Settings(threads=2)) as own:
        say(own, "child")
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
say(engine, "after")
assert sandboxes(engine) == before
"""


def test_a_fork_uses_grammars_and_ends_without_its_parents_sandbox(tiny):
    printed = subprocess.check_output([sys.executable, "-c", FORKS, tiny], text=True, timeout=90)
    assert printed.split() == ["before", "child", "after"]


def test_a_forced_call_fits_a_random_schema_or_is_refused(engine):
    closers = engine.core.served_model.tokenizer.encode('"]},', False)
    params = SamplingParams(n=6, seed=1, max_tokens=90, logit_bias=dict.fromkeys(closers, 3))
    checked = 0
    for seed in range(25):
        inner = random_schema(random.Random(seed))
        schema = {"$defs": inner.pop("$defs"), "properties": {"a": inner}, "required": ["a"]}
        function = {"name": "f", "parameters": schema | {"maxProperties": 1}, "strict": True}
        messages = [{"role": "user", "content": "a"}]
        chat = Chat(messages, tools=[{"function": function}], tool_choice={"name": "f"})
        with suppress(RequestError):
            for choice in engine.generate(chat, params).choices:
                if choice.finish_reason == "stop":
                    text = choice.text.removeprefix("<tool_call>").removesuffix("</tool_call>")
                    [call] = json.loads(text)
                    jsonschema.validate(call["arguments"], schema)
                    checked += 1
    assert checked > 50
