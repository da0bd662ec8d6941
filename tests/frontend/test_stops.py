"""Where a reply ends: `min_tokens`, stops that are kept, and stops beside reasoning."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead import Chat, RequestError, SamplingParams
from playhead.frontend.text.stops import AnswerStopScanner, ReasoningSplitter
from tests.support.checkpoints import EOS, byte_level_tokenizer, random_ids
from tests.support.engines import bits, gated, metric, open_engine
from tests.support.speculation import always_draft

X = byte_level_tokenizer().token_to_id("x")
CHAT = Chat([{"role": "user", "content": "a"}])


def reply(engine, prompt="a", **fields):
    return engine.generate(prompt, SamplingParams(**{"max_tokens": 30, **fields})).choices[0]


@pytest.mark.parametrize("least", [0, 1, 5])
def test_min_tokens_holds_off_every_kind_of_stop(engine, least):
    eager = {"logit_bias": {EOS: 100, X: 50}, "min_tokens": least}
    assert reply(engine, **eager).token_ids == [X] * least + [EOS]
    by_id = reply(engine, logit_bias={70: 100, X: 50}, stop_token_ids=[70], min_tokens=least)
    assert by_id.token_ids == [X] * least + [70]
    by_text = reply(engine, logit_bias={X: 100}, stop="x", min_tokens=least)
    assert (by_text.text, by_text.finish_reason) == ("x" * least, "stop")


def test_min_tokens_lengthens_a_grammars_reply_only_where_the_grammar_allows(engine):
    eager = {"logit_bias": {EOS: 100}, "min_tokens": 6}
    assert reply(engine, regex="x+", **eager).text == "x" * 6
    assert reply(engine, regex="x{1,3}", **eager).token_ids == [X, X, X, EOS]


def test_min_tokens_must_fit(engine):
    for most in (5, None):
        with pytest.raises(RequestError, match=r"^min_tokens"):
            reply(engine, min_tokens=2000, max_tokens=most)


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("method", [None, "NGRAM"])
def test_min_tokens_holds_with_drafts_and_steps_in_flight(tiny, monkeypatch, method, in_flight):
    always_draft(monkeypatch)
    monkeypatch.setattr("playhead.backends.cpu.backend.CpuBackend.steps_in_flight", in_flight)
    prompt = [X] * 9 + [EOS] + [X] * 9
    base = SamplingParams(max_tokens=40, temperature=0, logit_bias={EOS: 100, X: 50})
    asked = [replace(base, min_tokens=least) for least in (0, 7, 23, 30)]
    asked += [replace(base, min_tokens=least, regex="x+") for least in (1, 17)]
    with open_engine(tiny, chunked_prefill_size=16, speculative_algorithm=method) as other:
        streams = [other.stream(prompt, params) for params in asked]
        for params, stream in zip(asked, streams, strict=True):
            tokens = [id for output in stream for id in output.token_ids]
            assert tokens == [X] * params.min_tokens + [EOS]
        assert (metric(other, "spec_draft_tokens_total") > 0) == bool(method)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_requests_that_share_a_mask_keep_their_own_bans_across_blocks_of_rows(
    tiny, monkeypatch, backend
):
    for limit in ("_HEAD_ROWS", "_MOST_HEAD_ROWS"):
        monkeypatch.setattr(f"playhead.runtime.plan.limits.{limit}", 4)
    asked = [(stop, least) for least in (5, 0, 3, 5) for stop in (70, 71, 70)]
    with open_engine(tiny, backend=backend) as other, gated(other) as gate:
        streams = []
        for stop, least in asked:
            ends = {"stop_token_ids": [stop], "min_tokens": least, "max_tokens": 9}
            params = SamplingParams(temperature=0, logit_bias={stop: 100, X: 50}, **ends)
            streams.append(other.stream("a", params))
        gate.open()
        for (stop, least), stream in zip(asked, streams, strict=True):
            assert [id for output in stream for id in output.token_ids] == [X] * least + [stop]
    assert max(map(len, gate.steps)) > 8


def test_a_stop_token_keeps_its_text_when_asked(engine):
    stopped = {"logit_bias": {X: 100}, "stop_token_ids": [X]}
    assert reply(engine, **stopped).text == ""
    assert reply(engine, **stopped, include_stop_str_in_output=True).text == "x"
    ended = {"logit_bias": {EOS: 100}, "include_stop_str_in_output": True}
    assert reply(engine, **ended).text == ""
    assert reply(engine, **ended, skip_special_tokens=False).text == "</s>"
    assert reply(engine, **ended, skip_special_tokens=False, regex="x").text == "x"


@pytest.mark.parametrize(("keep", "text"), [(False, ""), (True, "<s>")])
def test_a_stop_string_may_be_a_special_token(engine, keep, text):
    found = reply(engine, logit_bias={0: 100}, stop="<s>", include_stop_str_in_output=keep)
    assert (found.text, found.token_ids, found.finish_reason) == (text, [0], "stop")


def test_the_choices_of_a_prompt_share_its_scores(engine):
    params = SamplingParams(max_tokens=2, score_prompt=True, top_logprobs=2, seed=1)
    [alone] = bits(engine.generate(random_ids(700), params))
    first, *rest = engine.generate(random_ids(700), replace(params, n=3)).choices
    assert first.prompt_scores == alone.prompt_scores
    for other in rest:
        assert [*map(id, other.prompt_scores)] == [*map(id, first.prompt_scores)]


@pytest.fixture(scope="module")
def thinker(tiny):
    with open_engine(tiny, reasoning_parser="qwen3") as engine:
        yield engine


def scripted(engine, text, **fields):
    """The reply to a chat when the model writes `text`."""
    script = iter([*engine.core.served_model.tokenizer.encode(text, False), EOS])
    runner, run = engine.core.model.runner, engine.core.model.runner.run

    def run_script(step, masking=None):
        result = run(step, masking)()
        result.ids[:] = [next(script, EOS) for _ in result]
        return lambda: result

    runner.run = run_script
    try:
        return reply(engine, CHAT, max_tokens=200, **fields).text
    finally:
        runner.run = run


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": "END"}, "<think>x END\n</think>\n\nOK "),
        ({"stop": "\n"}, "<think>x END\n</think>\n\nOK END x"),
        ({"stop": "<"}, "<think>x END\n</think>\n\nOK END x\nmore"),
        ({"stop_token_ids": [X]}, "<think>x END\n</think>\n\nOK END "),
        ({"stop": ["END", "</think>"]}, "<think>x END\n"),
    ],
)
def test_stops_apply_to_the_answer_and_not_to_the_reasoning(thinker, fields, expected):
    assert scripted(thinker, "<think>x END\n</think>\n\nOK END x\nmore", **fields) == expected


def test_stops_apply_at_once_to_a_reply_that_does_not_reason(thinker):
    assert scripted(thinker, "OK END <think>", stop="END") == "OK "
    assert scripted(thinker, "x", stop_token_ids=[X]) == ""


@given(
    st.lists(st.sampled_from(["<t>", "</t>", "<", "/t", "t>", ">", "\n", " ", "a", "ab", ""])),
    st.lists(st.sampled_from(["a", "\n", "<", "ba", "\na", "> "]), min_size=1, max_size=2),
    st.booleans(),
)
def test_the_answer_is_cut_at_its_first_stop_wherever_the_pieces_are_cut(pieces, stops, thinking):
    text, opener = "".join(pieces), "" if thinking else r"\s*<t>"
    reasoning = re.match(rf"(?s)({opener}(.*?</t>\n*|.*))?", text)[0]
    answer = text.removeprefix(reasoning)
    found = [(answer.index(s) + len(s), answer.index(s)) for s in stops if s in answer]
    expected = reasoning + (answer[: min(found)[1]] if found else answer)

    scanner = AnswerStopScanner(
        stops, False, 0, [], ReasoningSplitter(("<t>",), ("</t>",), thinking)
    )
    sent = "".join(scanner.add(piece) for piece in pieces if not scanner.stopped)
    assert (sent + scanner.flush(), bool(scanner.stopped)) == (expected, bool(found))
