"""Tools work with any template, and a call has only the names that were offered."""

import json
import logging
import random
from dataclasses import replace

import pytest

from playhead import Chat, RequestError
from playhead.frontend.text.messages import IMAGE_PART
from playhead.frontend.text.reply_formats import HERMES, LLAMA3, THINKING
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.schema.argument_types import argument_names
from playhead.frontend.text.tool_text import with_alternating_turns, with_rounds_as_text
from tests.frontend.text.test_reply_formats import FUNCTIONS, shape_for
from tests.frontend.text.test_reply_parser import parse
from tests.support import chats
from tests.support.replies import FAMILIES, THOUGHTS, Vocabulary
from tests.support.tools import TOOLS, WRITTEN, template
from tests.support.vocabularies import save_chat_tokenizer, served

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
# As Gemma's and Mistral's first templates: no system message, and the roles take turns.
STRICT = (
    "{% for m in messages %}{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + TURNS
)
ASK = {"role": "user", "content": "Rain?"}


def call(id, name="get", **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": function}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


ROUND = [{"role": "assistant", "content": "Wait.", "tool_calls": [call("a")]}, result("a", "No.")]
AS_TEXT = (
    '[assistant]Wait.\n<tool_call>[{"name": "get", "arguments": {}}]</tool_call>'
    "[user]The tool returned: No.\n\n"
    "Using this, continue. If you have all you need, answer in plain words."
)


def prompter(folder, source, special=chats.SPECIAL, **settings):
    save_chat_tokenizer(folder, source, "split", special, ())
    model = served(folder, **settings)

    def prompt(messages, **options):
        ids = model.encode(Chat(messages, **options), 4096)
        return model.tokenizer.pipeline.decode(ids, skip_special_tokens=False)

    return prompt


def test_tools_calls_and_results_are_written_into_the_turns_and_the_log_says_so(tmp_path, caplog):
    prompt = prompter(tmp_path, TURNS)
    system = {"role": "system", "content": "Be brief."}
    with caplog.at_level(logging.WARNING):
        text, _ = (prompt([system, ASK, *ROUND], tools=TOOLS) for _ in range(2))
    description, _, rest = text.partition("[user]Rain?")
    assert description.startswith("[system]Be brief.\n\n")
    assert f"<tools>{json.dumps(TOOLS, ensure_ascii=False)}</tools>" in description
    assert rest == AS_TEXT
    described, rewritten = caplog.messages
    assert ("system message" in described, "into the turns" in rewritten) == (True, True)
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert prompt([ASK, *ROUND], **options) == f"[user]Rain?{AS_TEXT}"


def test_the_log_names_what_a_template_passes_over(tmp_path, caplog):
    messages = [{**ASK, "name": "Ann"}, {"role": "assistant", "content": "", "reasoning": "Hm."}]
    prompter(tmp_path / "all", "{{ messages | tojson }}")(messages)
    assert not caplog.messages
    prompter(tmp_path / "some", TURNS)(messages)
    reasoning, names = caplog.messages
    assert ("reasoning" in reasoning, "names" in names) == (True, True)


def test_an_agents_turns_are_merged_for_a_template_that_insists_on_their_order(tmp_path):
    prompt = prompter(tmp_path, STRICT)
    late = {"role": "developer", "content": "Hurry."}
    text = prompt([ASK, ASK, *ROUND, late], tools=TOOLS)
    assert text.startswith("[user]You have access")
    assert text.endswith(f"\n\nRain?\n\nRain?{AS_TEXT}\n\nHurry.")
    with pytest.raises(RequestError, match="roles must alternate"):
        prompt([ASK, ASK])


@pytest.mark.parametrize("source", [TURNS, STRICT, chats.STRINGS, chats.UNMARKED], ids=range(4))
def test_no_piece_of_an_agents_conversation_is_lost(tmp_path, source):
    prompt, chance = prompter(tmp_path, source), random.Random(0)
    for _ in range(15):
        clues = (f"clue{number}." for number in range(99))
        messages = [{"role": "user", "content": next(clues)}]
        for role in chance.choices(["system", "user", "assistant", "calls"], k=5):
            content = chance.choice([str, lambda text: [{"type": "text", "text": text}]])
            if role != "calls":
                messages.append({"role": role, "content": content(next(clues))})
                continue
            calls = [call(id, key=next(clues)) for id in "ab"[: chance.randint(1, 2)]]
            words = content(next(clues)) if chance.random() < 0.5 else None
            messages.append({"role": "assistant", "content": words, "tool_calls": calls})
            messages += [result(each["id"], content(next(clues))) for each in calls]
        text, sent = prompt(messages, tools=TOOLS, tool_choice="required"), next(clues)[4:-1]
        assert all(f"clue{number}." in text for number in range(int(sent))), messages
        assert "get_weather" in text


def test_results_say_which_call_they_answer_and_keep_their_images():
    calls = [call("a", n=1), call("b", n=2), call("c", "see")]
    results = [result("b", "two"), result("a", "one"), result("c", [IMAGE_PART])]
    written = with_rounds_as_text([{"role": "assistant", "tool_calls": calls}, *results], HERMES)
    _, merged = with_alternating_turns([*written, ASK], has_system=True)
    assert sum(part is IMAGE_PART for part in merged["content"]) == 1
    text = "".join(part.get("text", "IMAGE") for part in merged["content"])
    for each in (
        'get({"n": 2}) returned: two',
        'get({"n": 1}) returned: one',
        "see returned:IMAGE",
    ):
        assert each in text


def test_the_format_that_is_asked_for_is_one_that_the_model_can_be_shown(tmp_path):
    def asked(name, source, **options):
        text = prompter(tmp_path / name, source, **options)([ASK, *ROUND], tools=TOOLS)
        return text.partition('{"name": "func_name"')[0].rpartition("\n")[2], "returned:" in text

    assert asked("special", TURNS, special=["<tool_call>"]) == ("<function_call>[", True)
    assert asked("named", TURNS, tool_call_parser="mistral") == ("[TOOL_CALLS][", True)
    unknown = template("<calls>{{ call | tojson }}")
    assert asked("forced", unknown, tool_call_parser="described") == ("<tool_call>[", True)


def test_a_template_that_writes_calls_and_lists_no_tools_keeps_its_own_format(tmp_path):
    source = template(WRITTEN["deepseekv31"][0]).replace("if tools", "if false")
    text = prompter(tmp_path, source)([ASK, *ROUND], tools=TOOLS)
    assert "begin\uff5c>func_name<\uff5ctool\u2581sep" in text
    assert "tool:No.a" in text


@pytest.mark.parametrize(
    ("schema", "names"),
    [
        (None, []),
        ({"type": "object"}, None),
        ({"type": "object", "properties": {}}, []),
        ({"properties": {"a": {"properties": {"b": {}}}}, "required": ["c"]}, ["a", "c"]),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"b": {"$ref": "#"}}}}}, ["b"]),
        ({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, ["a", "b"]),
        ({"properties": {"a": {}}, "additionalProperties": True}, None),
        ({"properties": {"a": {}}, "patternProperties": {"^x": {}}}, None),
    ],
    ids=str,
)
def test_a_function_has_the_arguments_that_it_lists_unless_it_invites_others(schema, names):
    found = argument_names(schema)
    assert (found and sorted(found)) == names


@pytest.mark.parametrize("name", FAMILIES)
def test_by_default_only_the_names_in_a_call_are_bound(name):
    vocabulary, brew = Vocabulary((*FAMILIES[name].special, "<stop>")), FAMILIES[name].brew
    thought, answer = THOUGHTS[name]
    shape = replace(shape_for(name), special_ids=vocabulary.special_token_ids)
    swapped = brew.replace("cups", "#").replace("tea", "cups").replace("#", "tea")
    good = [brew, thought + brew, swapped, brew.replace("mint", "[mint"), answer + "No"]
    good += [] if shape.channels else [brew + "\n", "No<stop>", thought[: thought.index(".")]]
    wrong = [brew.replace("brew", "boil"), brew.replace("tea", "pot")]
    matcher = vocabulary.matcher(shape)
    assert [text for text in good + wrong if vocabulary.accepts(matcher, text)] == good
    forced = vocabulary.matcher(replace(shape, must_call=True))
    assert [text for text in (brew, *wrong) if vocabulary.accepts(forced, text)] == [brew]


@pytest.mark.parametrize("name", ["qwen3_coder", "deepseekv32", "kimi_k2", "gemma4", "lfm2"])
@pytest.mark.parametrize("mode", ["auto", "required", "strict"])
def test_no_walk_through_a_grammar_makes_up_a_name(name, mode):
    keys = {"none": [], "plain": ["a", "-b"], "odd": ["é[0]"]}
    functions = {
        function: {
            "parameters": {"type": "object", "properties": {key: {"enum": [1]} for key in own}},
            "strict": mode == "strict",
        }
        for function, own in keys.items()
    }
    shape = replace(shape_for(name, functions, must_call=mode == "required"), thinking=None)
    vocabulary, chance, format = Vocabulary(FAMILIES[name].special), random.Random(0), shape.format
    matcher, begun = vocabulary.matcher(shape), vocabulary.encode(format.opener)
    assert matcher.consume_tokens(begun)
    endings = [format.closer or ":", '<|"|>', "\n</parameter>\n", "</\uff5cDSML\uff5cparameter>\n"]
    calls = []
    for ids in filter(None, (vocabulary.walk(matcher, chance, endings) for _ in range(8))):
        text, special = vocabulary.decode(begun + ids)
        calls += parse(shape, text, streamed=False, special=special)[2]
    assert len({called for called, _ in calls}) > 1
    assert all(json.loads(arguments).keys() <= {*keys[called]} for called, arguments in calls)


def test_json_that_is_no_call_is_free_though_calls_have_no_opener():
    vocabulary = Vocabulary()
    matcher = vocabulary.matcher(ReplyShape(format=LLAMA3, functions=FUNCTIONS))
    calls = [
        '{"name": "brew", "parameters": {"tea": 1}}',
        '{"type":"function","name":"brew","parameters":{"tea":1}}',
    ]
    good = [*calls, '{"name": "Ada"}', '{"answer": 4}', "No"]
    wrong = [each.replace("tea", "pot") for each in calls]
    assert [text for text in good + wrong if vocabulary.accepts(matcher, text)] == good


@pytest.mark.parametrize(("name", "key"), [("brew", "tea"), ("boil", "tea"), ("brew", "pot")])
def test_a_call_in_an_unclosed_thought_needs_the_offered_names_too(name, key):
    shape = ReplyShape(THINKING["qwen3"], format=HERMES, functions=FUNCTIONS)
    written = HERMES.write([(name, arguments := json.dumps({key: "a"}))])
    is_offered = (name, key) == ("brew", "tea")
    expected = ("Hm.", "", [(name, arguments)]) if is_offered else (f"Hm.{written}", "", [])
    assert parse(shape, *f"<think>Hm.{written}") == expected


def test_a_result_does_not_repeat_all_of_its_calls_arguments():
    calls = [call(id, text="x" * 100_000 + id) for id in "ab"]
    results = [result("b", "ok")] * 50
    _, merged = with_rounds_as_text([{"role": "assistant", "tool_calls": calls}, *results], HERMES)
    assert len(merged["content"]) < 20_000
    assert "xx... (call 2) returned: ok" in merged["content"]
