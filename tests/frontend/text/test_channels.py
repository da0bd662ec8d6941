"""Replies in channels, as gpt-oss and Muse write them, and the choice of a model's formats."""

from dataclasses import replace

import pytest

from playhead import Chat
from playhead.frontend.text.format_choice import choose_formats
from playhead.frontend.text.reply_formats import GEMMA_4, HARMONY, LFM2, MUSE, THINKING
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.stops import AnswerStopScanner, ReasoningSplitter
from playhead.frontend.text.template import ChatTemplate
from tests.frontend.text.test_reply_formats import BREW, shape_for
from tests.frontend.text.test_reply_parser import parse
from tests.support.replies import FAMILIES, THOUGHTS
from tests.support.tools import template

NEXT, EOM = "<|end|><|start|>assistant", "<|eom|><|start|>assistant"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
SEARCH = '<|channel|>analysis to=browser.search code<|message|>{"query": "tea"}'
BROKEN = "<|channel|>commentary to=functions.brew<|message|>{cups: 2}"
CALL, ATEM = FAMILIES["gpt-oss"].brew, FAMILIES["muse"].brew.partition("<|message|>")[2]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gpt-oss", f"{ANALYSIS}a{NEXT}{ANALYSIS}b{NEXT}{FINAL}c<|return|>", ("a\nb", "c", [])),
        ("gpt-oss", f"<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", ("", "Wait.", [BREW])),
        ("gpt-oss", f" to=functions.brew{ANALYSIS}{BREW[1]}<|call|>", ("", "", [BREW])),
        ("gpt-oss", f"<|channel|>commentary to=brew json<|message|>{BREW[1]}", ("", "", [BREW])),
        ("gpt-oss", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        ("gpt-oss", f"{ANALYSIS}a<|start|>assistant{FINAL}b", ("a", "b", [])),
        ("gpt-oss", SEARCH, (SEARCH, "", [])),
        ("gpt-oss", BROKEN, ("", BROKEN, [])),
        ("gpt-oss", "No header.", ("", "No header.", [])),
        ("gpt-oss", "<|channel|>final: no body!", ("", "<|channel|>final: no body!", [])),
        ("muse", "to=you, with love", ("", "to=you, with love", [])),
        ("muse", "<|message|>Tea.<|eot|>", ("", "Tea.", [])),
        ("muse", f" to=commentary<|message|>So{EOM} to=brew<|message|>{ATEM}", ("", "So", [BREW])),
        ("muse", f" to=self<|message|>{ATEM}{EOM} to=user<|message|>{ATEM}", (ATEM, ATEM, [])),
        ("muse", FAMILIES["muse"].brew.replace("brew", "brew.brew"), ("", "", [BREW])),
    ],
)
def test_a_message_goes_where_its_header_says(name, text, expected):
    shape = shape_for(name)
    assert parse(shape, *text) == parse(shape, text, streamed=False) == expected


def test_a_tool_may_have_the_name_of_a_channel():
    text = FAMILIES["muse"].brew.replace("brew", "self")
    assert parse(shape_for("muse", {"self": {}}), *text) == ("", "", [("self", BREW[1])])


def test_a_call_stays_text_if_no_tool_is_offered():
    assert parse(ReplyShape(HARMONY.thinking), *CALL) == ("", CALL, [])


def test_a_header_that_is_cut_off_is_no_content():
    text = f"{ANALYSIS}Hm.{NEXT}<|channel|>fin"
    assert parse(shape_for("gpt-oss"), *text, finish="length") == ("Hm.", "", [])


def test_the_prompt_may_have_begun_a_message_and_thoughts_may_stay_in_the_content():
    shape, text = shape_for("gpt-oss"), f"to=a{NEXT}{FINAL}b"
    assert parse(replace(shape, starts_in_thought=True), text) == ("to=a", "b", [])
    assert parse(replace(shape, starts_in_answer=True), "to=a", finish="length") == ("", "to=a", [])
    assert parse(shape, ANALYSIS + text, separates_reasoning=False) == ("", "to=a\nb", [])


@pytest.mark.parametrize("name", ["gpt-oss", "muse", "gemma4"])
def test_a_stop_applies_to_the_answer_and_to_no_header(name):
    before = "".join(THOUGHTS[name]).replace("Hm.", "Tea.")
    splitter = ReasoningSplitter(*THINKING[name].before_answer, starts_in_thought=False)
    scanner = AnswerStopScanner(["a"], False, 0, [], splitter)
    assert "".join(map(scanner.add, before + "Tea")) == before + "Te"
    assert scanner.stopped == "a"


def test_minimaxs_thoughts_can_stay_in_the_content_with_both_tags():
    shape = ReplyShape(THINKING["minimax-append-think"], starts_in_thought=True)
    assert parse(shape, *"Hm.</think>\nYes") == ("", "<think>Hm.</think>\nYes", [])


@pytest.mark.parametrize(
    ("source", "flags", "expected"),
    [
        (template(FAMILIES["gpt-oss"].call), (None, None), (HARMONY, HARMONY.thinking)),
        (template(FAMILIES["muse"].call), (None, "qwen3"), (MUSE, MUSE.thinking)),
        (template(FAMILIES["gemma4"].call), (None, None), (GEMMA_4, GEMMA_4.thinking)),
        (template(""), ("hermes", "openai_gptoss"), (HARMONY, HARMONY.thinking)),
        (template("", " to=self<|message|>"), (None, "auto"), (MUSE, MUSE.thinking)),
        (template("", "<|tool_list_start|>"), (None, None), (LFM2, None)),
        (template(FAMILIES["lfm2"].call, "<think>"), (None, "auto"), (LFM2, THINKING["qwen3"])),
    ],
    ids=lambda value: "",
)
def test_channels_frame_both_calls_and_reasoning_and_need_no_flag(source, flags, expected):
    assert choose_formats(*flags, ChatTemplate(source, {}))[:2] == expected


def test_a_reply_with_reasoning_a_preamble_and_a_call_can_be_sent_back():
    source = """{% for m in messages %}{% if m.content and m.thinking and m.tool_calls %}
        {{ raise_exception("Not both") }}{% endif %}
        {{- m.thinking }}{{ m.content }}{{ (m.tool_calls or [{}])[0].function }};{% endfor %}"""
    call = {"function": {"name": "rest", "arguments": "{}"}}
    reply = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    text = ChatTemplate(source, {}).render(Chat([reply]))
    assert text == "Wait.;Hm.{'name': 'rest', 'arguments': {}};"
