"""A prompt is cut only when its request asks, and the reply says by how much."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead import Chat, RequestError, SamplingParams
from playhead.frontend.truncation import cut_ids, droppable_turns
from tests.support.checkpoints import BOS

CONTEXT = 1024
LONG = " ".join(f"{number} foxes" for number in range(400))
SYSTEM = {"role": "system", "content": "say nothing"}


def ids_of(engine, prompt):
    return engine.core.served_model.encode(prompt, 1 << 16)


def turns(count):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": f"{i} " + "jumps " * 30} for i in range(count)]


@pytest.mark.parametrize(("asked", "kept"), [(40, 40), (-1, CONTEXT - 4)])
def test_a_text_keeps_its_end_and_its_bos(engine, asked, kept):
    ids = ids_of(engine, LONG)
    params = SamplingParams(max_tokens=4, temperature=0, truncate_prompt_tokens=asked)
    reply = engine.generate(LONG, params)
    assert reply.prompt_ids == [BOS, *ids[1 - kept :]]
    assert reply.truncated_tokens == len(ids) - kept
    assert reply.text == engine.generate(reply.prompt_ids, params).text


def test_either_side_is_cut_between_the_added_tokens():
    ids = [0, 5, 6, 7, 8, 1]
    assert cut_ids(ids, 4, "left", [0, 1]) == [0, 7, 8, 1]
    assert cut_ids(ids, 4, "right", [0, 1]) == [0, 5, 6, 1]
    assert cut_ids(ids, 2, "left") == [8, 1]
    assert cut_ids(ids, 1, "right", [0, 1]) == [0]


def test_a_chat_loses_the_fewest_turns_that_make_it_fit(engine):
    messages = [SYSTEM, *turns(41)]
    reply = engine.chat(messages, SamplingParams(max_tokens=8, truncation="auto"))
    dropped = reply.truncated_messages
    assert dropped % 2 == 0
    assert reply.prompt_ids == ids_of(engine, Chat([SYSTEM, *messages[1 + dropped :]]))
    assert len(ids_of(engine, Chat([SYSTEM, *messages[dropped - 1 :]]))) + 8 > CONTEXT
    assert reply.truncated_tokens == len(ids_of(engine, Chat(messages))) - len(reply.prompt_ids)


def test_a_last_message_that_cannot_fit_loses_its_start_and_keeps_the_template(engine):
    messages = [SYSTEM, *turns(2), {"role": "user", "content": LONG}]
    reply = engine.chat(messages, SamplingParams(max_tokens=8, truncation="auto"))
    text = b"".join(map(engine.core.served_model.tokenizer.token_bytes, reply.prompt_ids))
    assert (len(reply.prompt_ids), reply.truncated_messages) == (CONTEXT - 8, 2)
    assert text.startswith(b"<s>system: say nothing</s>\nuser:")
    assert text.endswith(b"399 foxes</s>\nassistant:")


@given(st.lists(st.sampled_from(["system", "user", "assistant", "calls", "split", "aside"])))
def test_no_call_is_parted_from_its_result(kinds):
    call, result = {"role": "assistant"}, {"role": "tool"}
    shapes = {
        "calls": [call, result, result],
        "split": [call, call, result, result],
        "aside": [call, {"role": "user"}, result],
    }
    messages = [
        {**message, "round": number}
        for number, kind in enumerate(kinds)
        for message in shapes.get(kind, [{"role": kind}])
    ]
    left = dict(enumerate(messages))
    for turn in droppable_turns(messages):
        gone = [left.pop(place) for place in turn]
        assert not {each["round"] for each in gone} & {each["round"] for each in left.values()}
        assert "system" not in {each["role"] for each in gone}
    assert not messages or len(messages) - 1 in left


def test_an_agent_keeps_its_task_and_its_latest_round():
    roles = ["system", "user", "assistant", "user", *["assistant", "tool"] * 3]
    assert droppable_turns([{"role": role} for role in roles]) == [[1, 2], [4, 5], [6, 7]]


@pytest.mark.parametrize(
    "fields",
    [{"truncate_prompt_tokens": 0}, {"truncation": True}, {"truncation_side": "middle"}],
)
def test_a_bad_value_is_named(fields):
    with pytest.raises(RequestError, match=f"^{next(iter(fields))}: must be"):
        SamplingParams(**fields)


def test_replies_say_how_much_was_cut(server):
    whole = len(ids_of(server.engine, LONG))
    assert server.post("/v1/completions", prompt=LONG).status_code == 400
    asked = {"max_tokens": 1, "truncate_prompt_tokens": 9}
    reply = server.post("/v1/completions", prompt=LONG, echo=True, **asked).json()
    assert reply["usage"]["prompt_tokens"] == 9
    assert reply["usage"]["prompt_tokens_details"]["truncated_tokens"] == whole - 9
    kept = server.post("/detokenize", tokens=ids_of(server.engine, LONG)[-8:]).json()["text"]
    assert reply["choices"][0]["text"].startswith(kept)
    options = {"include_usage": True}
    last = server.events(
        "/v1/chat/completions",
        messages=turns(41),
        truncation="auto",
        stream_options=options,
        max_tokens=1,
    )[-1]
    assert last["usage"]["prompt_tokens_details"]["truncated_messages"] > 0
    native = server.post(
        "/generate", text=LONG, sampling_params={"max_new_tokens": 1, "truncate_prompt_tokens": 9}
    )
    assert native.json()["meta_info"]["truncated_tokens"] == whole - 9
    too_long = server.post("/v1/completions", prompt="a", max_tokens=CONTEXT, truncation="auto")
    assert too_long.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize("longest", [CONTEXT - 10, 32_000])
def test_a_max_tokens_that_is_only_a_ceiling_leaves_the_chat_most_of_the_context(engine, longest):
    params = SamplingParams(max_tokens=longest, clamp_max_tokens=True, truncation="auto")
    with engine.stream(Chat(turns(41)), params) as stream:
        assert CONTEXT // 2 < len(stream.job.prompts[0]) <= CONTEXT * 3 // 4
