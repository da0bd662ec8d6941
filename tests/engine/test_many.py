"""`generate_many`: a row's own parameters, adapter and error, progress, and very many rows."""

import asyncio
import io
import itertools
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd
import pytest
from safetensors.torch import load_file, save_file

from playhead import (
    AsyncEngine,
    Chat,
    EngineError,
    OverloadedError,
    RequestError,
    SamplingParams,
    UnknownAdapterError,
)
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_ids
from tests.support.engines import assert_nothing_held, bits, gated, metric, open_engine, wait_until

NAN = 330
PARAMS = SamplingParams(max_tokens=5, seed=1, ignore_eos=True, logit_bias={NAN: -100})
SMALL = {"max_running_requests": 3, "max_queued_requests": 2}
ROWS = [
    ("the fox", PARAMS, None),
    (random_ids(20), replace(PARAMS, seed=2, n=3, top_logprobs=2), "a"),
    (Chat([{"role": "user", "content": "hi"}]), replace(PARAMS, regex="[a-c]{4}"), "b"),
    ("the fox", replace(PARAMS, max_tokens=0, score_prompt=True), "a"),
    ("the fox", replace(PARAMS, temperature=0, stop="e"), "b"),
] * 3


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {n: save_adapter(tmp_path_factory.mktemp(n), tiny, i) for i, n in enumerate("ab")}


@pytest.fixture(scope="module")
def small(tiny, adapters):
    with open_engine(tiny, **SMALL) as engine:
        for name, path in adapters.items():
            engine.load_adapter(name, path)
        yield engine


def test_each_row_gets_the_bits_that_it_would_alone(small, tiny, adapters):
    expected = [bits(small.generate(prompt, own, adapter=name)) for prompt, own, name in ROWS]
    prompts, params, names = zip(*ROWS, strict=True)
    replies = small.generate_many(prompts, iter(params), adapter=pd.Series(names, dtype=object))
    assert [*map(bits, replies)] == expected
    digests = [name and small.adapters[name].digest for name in names]
    assert [reply.system_fingerprint for reply in replies] == digests
    assert pickle.loads(pickle.dumps(replies)) == replies

    async def main():
        assert [*map(bits, small.generate_many(prompts, params, adapter=names))] == expected
        async with open_engine(tiny, AsyncEngine, **SMALL) as engine:
            for name, path in adapters.items():
                await engine.load_adapter(name, path)
            return await engine.generate_many(prompts, params, adapter=names)

    assert [*map(bits, asyncio.run(main()))] == expected


def test_choosing_for_many_is_choosing_for_each(small):
    prompts, _, names = zip(*ROWS, strict=True)
    shared, own = ["yes", "no"], [["yes", f"no {i}"] for i in range(len(ROWS))]
    for given, labels in ((shared, [shared] * len(ROWS)), ([*map(iter, own)], own)):
        rows = zip(prompts, labels, names, strict=True)
        expected = [
            small.choose(prompt, each, adapter=name).logprobs for prompt, each, name in rows
        ]
        assert [d.logprobs for d in small.choose_many(prompts, given, adapter=names)] == expected
    good, bad = small.choose_many(["a", "a"], [shared, ["no", "no"]], return_exceptions=True)
    assert (good.choice in shared, bad.field, bad.index) == (True, "choices", 1)


def test_rows_without_seeds_draw_them_as_one_call_after_another_would(tiny):
    params, found = replace(PARAMS, seed=None), []
    for run in (
        lambda engine: [engine.generate("a", params) for _ in range(9)],
        lambda engine: engine.generate_many(["a"] * 9, params),
        lambda engine: engine.generate_many(["a"] * 9, params, return_exceptions=True),
    ):
        with open_engine(tiny, random_seed=7, **SMALL) as engine:
            found.append([tuple(reply.token_ids) for reply in run(engine)])
    assert found[0] == found[1] == found[2]
    assert len(set(found[0])) == 9


def test_a_row_that_fails_costs_the_others_nothing(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][NAN] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    bad = [
        (None, PARAMS, None, RequestError, "not None"),
        ("a", PARAMS, "lost", UnknownAdapterError, "'lost' is not loaded"),
        ("a", PARAMS, float("nan"), RequestError, "or None for the base, not nan"),
        ([5] * 2000, PARAMS, None, RequestError, "context length"),
        ("a", {"max_tokens": 3}, None, RequestError, "one SamplingParams, not dict"),
        ("a", replace(PARAMS, regex="("), None, RequestError, "regex"),
        ("a", replace(PARAMS, n=6), None, RequestError, "more than the queue holds"),
        ([5, NAN, 6], replace(PARAMS, n=2), None, EngineError, "not finite"),
    ]
    rows = [row for each in bad for row in (each[:3], ("the fox", PARAMS, None))]
    prompts, params, names = zip(*rows, strict=True)
    with open_engine(folder, **SMALL) as engine:
        results = engine.generate_many(prompts, params, adapter=names, return_exceptions=True)
        assert [*map(bits, results[1::2])] == [bits(engine.generate("the fox", PARAMS))] * len(bad)
        with pytest.raises(EngineError, match=r"not finite.*row 1 ") as raised:
            engine.generate_many(["a", [5, NAN], "a"], replace(PARAMS, max_tokens=900))
        assert (raised.value.index, engine.core.loop.admission.unfinished) == (1, 0)
        assert_nothing_held(engine)
    for i, (*_, kind, words) in enumerate(bad):
        error = pickle.loads(pickle.dumps(results[2 * i]))
        assert (isinstance(error, kind), error.index) == (True, 2 * i)
        assert words in str(error)
        assert f"row {2 * i} " in str(error)


@pytest.mark.parametrize(("last", "adapter"), [([5] * 2000, None), ("a", "lost"), (None, None)])
def test_a_bad_last_row_raises_before_any_has_run(small, last, adapter):
    before = metric(small, "prompt_tokens_total")
    with pytest.raises(RequestError, match="row 30 ") as raised:
        small.generate_many(["a"] * 30 + [last], PARAMS, adapter=[None] * 30 + [adapter])
    assert (raised.value.index, metric(small, "prompt_tokens_total")) == (30, before)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"params": [PARAMS]}, "params: .* 2 prompts, and 1 here"),
        ({"adapter": itertools.repeat("a")}, "adapter: .* 2 prompts, and more here"),
        ({"adapter": {"a", "b"}}, "adapter: .* not set"),
        ({"params": {"max_tokens": 1, "n": 1}}, "params: .* not dict"),
    ],
)
def test_values_that_do_not_pair_up_with_the_prompts_are_refused(small, options, words):
    with pytest.raises(RequestError, match=words):
        small.generate_many(["a", "b"], **options, return_exceptions=True)


def test_all_rows_have_the_adapter_as_it_was_when_the_call_began(small, adapters):
    small.load_adapter("changing", adapters["a"])
    with ThreadPoolExecutor() as pool, gated(small) as gate:
        call = pool.submit(small.generate_many, ["x"] * 12, PARAMS, adapter="changing")
        assert gate.waiting.wait(30)
        small.load_adapter("changing", adapters["b"], load_inplace=True)
        small.unload_adapter("changing")
    assert [*map(bits, call.result())] == [bits(small.generate("x", PARAMS, adapter="a"))] * 12


def test_rows_wait_for_a_queue_that_others_have_filled(small):
    with ThreadPoolExecutor() as pool, gated(small):
        other = small.stream("a", replace(PARAMS, n=5))
        call = pool.submit(small.generate_many, ["a"] * 20, PARAMS)
        with pytest.raises(OverloadedError):
            small.generate("a", PARAMS)
    assert len(list(other)) == 25
    assert [*map(bits, call.result())] == [bits(small.generate("a", PARAMS))] * 20


def test_closing_the_engine_keeps_the_rows_that_had_ended(tiny):
    params = replace(PARAMS, max_tokens=1)
    with ThreadPoolExecutor() as pool, open_engine(tiny, **SMALL) as engine:
        with gated(engine) as gate:
            call = pool.submit(engine.generate_many, ["a"] * 99, params, return_exceptions=True)
            gate.allow(2)
            closing = pool.submit(engine.close)
            wait_until(lambda: engine.core.loop.admission.closed)
        closing.result()
        first, *_, last = call.result()
        assert (first.finish_reason, last.index) == ("length", 98)
        assert "closed" in str(last)
        with pytest.raises(EngineError, match="closed"):
            engine.generate_many(["a"], return_exceptions=True)


def test_rows_take_no_memory_beyond_their_results(small):
    prompts, params = [f"row {i}" for i in range(400)], replace(PARAMS, max_tokens=1)
    small.generate_many(prompts[:20], params)
    tracemalloc.start()
    try:
        replies = small.generate_many(prompts, params)
        kept, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [reply.prompt for reply in replies] == prompts
    assert kept < 1500 * len(prompts)
    assert most < 1.5 * kept


@pytest.mark.parametrize(
    ("place", "asked", "shown"),
    [
        ("pipe", None, False),
        ("pipe", True, True),
        ("terminal", None, True),
        ("terminal", False, False),
        ("notebook", None, True),
    ],
)
def test_progress_shows_where_someone_watches(small, monkeypatch, place, asked, shown):
    stderr = io.StringIO()
    stderr.isatty = lambda: place == "terminal"
    monkeypatch.setattr("sys.stderr", stderr)
    if place == "notebook":
        shell = type("ZMQInteractiveShell", (), {})
        monkeypatch.setattr("builtins.get_ipython", shell, raising=False)
    small.generate_many(["a", None, "b"], PARAMS, return_exceptions=True, show_progress=asked)
    assert "3/3" in stderr.getvalue() if shown else not stderr.getvalue()
