"""What a Python caller can read: parsed replies, rendered prompts and the tokenizer."""

import asyncio
import datetime
import json
from dataclasses import dataclass, replace
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel
from transformers import AutoTokenizer

from playhead import AsyncEngine, Chat, ParseError, RequestError, SamplingParams
from tests.support.checkpoints import TEMPLATE, save_tokenizer
from tests.support.engines import open_engine

PARAMS = SamplingParams(max_tokens=900, seed=1)
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo 🦊"}]


class Desk(Enum):
    BILLING = "billing"
    SHIPPING = "shipping"


class Refund(BaseModel):
    kind: Literal["refund"]
    euros: int = Field(ge=1, le=99)


class Visit(BaseModel):
    kind: Literal["visit"]
    day: datetime.date = Field(alias="on-day")


class Ticket(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)

    help_desk: Desk
    short_note: Annotated[str, Field(max_length=5)] | None = None
    actions: list[Annotated[Refund | Visit, Field(discriminator="kind")]] = Field(max_length=2)
    also: set[Desk] = Field(max_length=2)


@dataclass
class Point:
    x: Literal[1, 2]


class Picky(BaseModel):
    desk: Desk

    @field_validator("desk")
    @classmethod
    def refuse(cls, value):
        raise ValueError("no desk will do")


def test_a_pydantic_class_serves_as_a_schema(engine):
    reply = engine.generate("a", replace(PARAMS, json_schema=Ticket, n=12))
    tickets = [reply.parse(i) for i in range(12)]
    assert tickets == [Ticket.model_validate_json(choice.text) for choice in reply.choices]
    assert reply.parsed == tickets[0]
    assert {ticket.help_desk for ticket in tickets} == {*Desk}
    assert {type(action) for ticket in tickets for action in ticket.actions} == {Refund, Visit}
    keys = {key for choice in reply.choices for key in json.loads(choice.text)}
    assert keys == {"helpDesk", "shortNote", "actions", "also"}


def test_each_row_is_parsed_by_its_own_schema(engine):
    schemas = [Point, Desk, tuple[Desk, bool], {"enum": [[1]]}]
    replies = engine.generate_many(["a"] * 4, [replace(PARAMS, json_schema=s) for s in schemas])
    assert [type(reply.parsed) for reply in replies] == [Point, Desk, tuple, list]


def test_a_reply_that_cannot_be_parsed_says_why_and_keeps_its_text(engine):
    cut = engine.generate("a", replace(PARAMS, json_schema=Ticket, max_tokens=3))
    assert cut.finish_reason == "length"
    with pytest.raises(ParseError, match="cut short after 3 tokens; raise max_tokens"):
        cut.parse()
    refused = engine.generate("a", replace(PARAMS, json_schema=Picky))
    with pytest.raises(ParseError, match="no desk will do"):
        refused.parse()
    assert (refused.finish_reason, [*json.loads(refused.text)]) == ("stop", ["desk"])


@pytest.mark.parametrize("schema", [Refund(kind="refund", euros=1), ParseError])
def test_an_instance_or_another_class_is_no_schema(engine, schema):
    with pytest.raises(RequestError, match=r"^json_schema: "):
        engine.generate("a", replace(PARAMS, json_schema=schema))


def test_reasoning_is_no_part_of_what_is_parsed(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"])
    save_tokenizer(folder, tokenizer.backend_tokenizer, TEMPLATE + "<think>")
    closer = tokenizer.convert_tokens_to_ids("</think>")
    with open_engine(folder, reasoning_parser="qwen3") as engine:
        reply = engine.chat(MESSAGES, replace(PARAMS, json_schema=Point, logit_bias={closer: 5}))
    assert reply.parsed == Point(**json.loads(reply.text.partition("</think>")[2]))


def test_the_rendered_prompt_is_that_of_transformers_before_and_after_a_run(tiny, engine):
    reference, params = AutoTokenizer.from_pretrained(tiny), replace(PARAMS, max_tokens=1)
    chat = reference.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    ids = reference.encode("the quick fox")
    cut = replace(params, truncate_prompt_tokens=3)
    cases = [
        (Chat(MESSAGES), params, chat),
        ("the quick fox", params, "the quick fox"),
        (ids, params, reference.decode(ids)),
        ("the quick fox", cut, reference.decode([ids[0], *ids[-2:]])),
    ]
    for prompt, own, expected in cases:
        assert engine.render(prompt, own) == engine.generate(prompt, own).prompt == expected
    assert "x y" * 900 in engine.render(Chat([{"role": "user", "content": "x y" * 900}]))

    async def main():
        async with open_engine(tiny, AsyncEngine) as other:
            assert other.tokenizer.encode("the quick fox") == ids
            return await other.render(Chat(MESSAGES)), (await other.chat(MESSAGES, params)).prompt

    assert asyncio.run(main()) == (chat, chat)


def test_the_tokenizer_agrees_with_transformers_and_outlives_its_engine(tiny):
    with open_engine(tiny) as engine:
        ours, theirs = engine.tokenizer, AutoTokenizer.from_pretrained(tiny)
    text = "héllo 🦊</s> " * 500
    for flag in (True, False):
        ids = theirs.encode(text, add_special_tokens=flag)
        assert ours.encode(text, add_special_tokens=flag) == ids
        assert ours.decode(ids, flag) == theirs.decode(ids, skip_special_tokens=flag)
        options = {"tokenize": flag, "add_generation_prompt": flag}
        expected = theirs.apply_chat_template(MESSAGES, **options, return_dict=False)
        assert ours.apply_chat_template(MESSAGES, **options) == expected
    assert ours.convert_ids_to_tokens(ids) == theirs.convert_ids_to_tokens(ids)
    assert (len(ours), ours.get_vocab()) == (len(theirs), theirs.get_vocab())
    for name in ("eos_token", "eos_token_id", "chat_template"):
        assert getattr(ours, name) == getattr(theirs, name)
