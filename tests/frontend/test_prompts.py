"""Tables, mappings, iterators and missing values, where the Python API takes lists."""

import asyncio

import numpy as np
import pandas as pd
import pytest

from playhead import AsyncEngine, Chat, RequestError, SamplingParams
from tests.support.engines import bits, open_engine

PARAMS = SamplingParams(max_tokens=4, seed=1, ignore_eos=True)
TEXTS = ["the fox", "a dog"]
IDS = [[5, 6, 7], [8, 9, 10]]
MESSAGES = [{"role": "user", "content": "hello"}]
FRAME = pd.DataFrame({"text": TEXTS}, index=[7, 3])


@pytest.mark.parametrize(
    ("prompts", "plain"),
    [
        (FRAME["text"], TEXTS),
        (np.array(TEXTS), TEXTS),
        (iter(TEXTS), TEXTS),
        (dict(enumerate(TEXTS)).values(), TEXTS),
        (np.array(IDS), IDS),
        (pd.Series(map(np.array, IDS)), IDS),
        ([range(5, 8), pd.Series(IDS[1], index=[9, 8, 7])], IDS),
        ([Chat(iter(MESSAGES)), Chat(np.array(MESSAGES))], [Chat(MESSAGES)] * 2),
        ([], []),
    ],
)
def test_any_collection_of_prompts_is_answered_like_a_list(engine, prompts, plain):
    replies, expected = (engine.generate_many(each, PARAMS) for each in (prompts, plain))
    assert len(replies) == len(plain)
    assert [*map(bits, replies)] == [*map(bits, expected)]


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        (FRAME, "not DataFrame; pick one column"),
        ({"text": TEXTS}, "not dict"),
        (None, "not None"),
        ("the fox", "generate()"),
        (Chat(MESSAGES), "generate()"),
        (["a", None], "not None .row 1 "),
        (pd.Series(["a", "b", None]), "row 2 "),
        (["a", pd.NA], "row 1 "),
        (["a", float("nan")], "not nan .row 1 "),
        (FRAME.to_numpy(), "row 0 "),
        (FRAME.to_dict("records"), "not dict.*row 0 "),
        ([5, 6], "not int .row 0 "),
        (["a", MESSAGES], "row 1 "),
        (["a", {5, 6}], "not set.*row 1 "),
        (["a", pd.DataFrame([[5, 6]])], "not DataFrame.*row 1 "),
        (["a", "b", [5] * 2000], "context length.*row 2 "),
        (["a", Chat([*MESSAGES, None])], "item 1 must be a dict, not None .row 1 "),
    ],
)
def test_what_would_be_iterated_wrongly_is_refused_with_its_row(engine, prompts, words):
    with pytest.raises(RequestError, match=words):
        engine.generate_many(prompts, PARAMS)


def test_one_prompt_takes_one_adapter(engine):
    with pytest.raises(RequestError, match="adapter: must be one name, not list"):
        engine.generate("a", PARAMS, adapter=["a"])


@pytest.mark.parametrize(
    "messages", ["hi", MESSAGES[0], pd.DataFrame(MESSAGES), Chat(MESSAGES), [MESSAGES], None]
)
def test_messages_must_be_a_list_of_dicts(engine, messages):
    with pytest.raises(RequestError, match=r"^messages: "):
        engine.chat(messages, PARAMS)


def test_one_prompt_takes_one_set_of_params(engine):
    with pytest.raises(RequestError, match="one SamplingParams, not list"):
        engine.generate("a", [PARAMS])


def test_the_async_engine_checks_prompts_too(tiny):
    async def main():
        async with open_engine(tiny, AsyncEngine) as engine:
            assert len(await engine.generate_many(iter(TEXTS), PARAMS)) == 2
            with pytest.raises(RequestError, match="DataFrame"):
                await engine.generate_many(FRAME, PARAMS)

    asyncio.run(main())


@pytest.mark.parametrize("collect", [iter, set, np.array, pd.Series])
def test_any_collection_serves_as_stops_or_choices(engine, collect):
    def text(**fields):
        return engine.generate("a", SamplingParams(max_tokens=9, **fields)).text

    assert text(regex="ab c", stop=collect([" "])) == "ab"
    assert text(logit_bias={70: 100}, stop_token_ids=collect([70])) == ""
    assert text(choice=collect(["yes"])) == "yes"


@pytest.mark.parametrize(
    "fields",
    [
        {"stop": {"end": "\n"}},
        {"stop": FRAME},
        {"stop": b"\n"},
        {"stop": ["a", float("nan")]},
        {"stop": [0]},
        {"stop_token_ids": 5},
        {"stop_token_ids": {5: "five"}},
        {"choice": "yes"},
        {"choice": FRAME},
        {"logit_bias": [(5, 1.0)]},
        {"ignore_eos": "false"},
        {"max_tokens": 4.5},
    ],
)
def test_a_field_of_the_wrong_kind_is_named(fields):
    with pytest.raises(RequestError) as raised:
        SamplingParams(**fields)
    assert [raised.value.field] == [*fields]


def test_whole_floats_from_a_table_are_whole_numbers(engine):
    row = pd.Series({"max_tokens": 4.0, "seed": 1.0})
    params = SamplingParams(**row, ignore_eos=True)
    assert bits(engine.generate("a", params)) == bits(engine.generate("a", PARAMS))
