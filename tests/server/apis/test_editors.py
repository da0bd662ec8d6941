"""`suffix`, and llama.cpp's routes as llama.vim and llama.vscode call them."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from tests.support.checkpoints import byte_level_tokenizer, save_tokenizer
from tests.support.engines import assert_nothing_held
from tests.support.servers import serving

MARKS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"]
GAP = {"input_prefix": "the quick\n", "prompt": "brown fox", "input_suffix": " the dog\n"}
LAID_OUT = "<|fim_prefix|>the quick\nbrown fox<|fim_suffix|> the dog\n<|fim_middle|>"
TIMINGS = [f"timings/{a}_{b}" for a in ("prompt", "predicted") for b in ("n", "ms", "per_second")]
FROM_VIM = {
    "id_slot": 0,
    "input_extra": [{"text": "the lazy dog\n" * 9, "time": [1, 2], "filename": "dog.txt"}],
    "n_predict": 6,
    "stop": [],
    "n_indent": 0,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 60_000,
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def coder(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("coder") / "model")
    tokenizer = Tokenizer.from_str(byte_level_tokenizer().to_str())
    tokenizer.add_tokens(MARKS)  # Not special, as Qwen has them.
    save_tokenizer(folder, tokenizer)
    with serving(folder) as server:
        yield server


def continued(server, prompt, **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, temperature=0, **fields)


def test_both_routes_fill_the_gap_as_the_laid_out_prompt_goes_on(coder):
    expected = continued(coder, LAID_OUT, max_tokens=6)
    filled = continued(coder, "the quick\nbrown fox", suffix=" the dog\n", max_tokens=6)
    reply = coder.post("/infill", **GAP, n_predict=6, temperature=0).json()
    assert expected.choices[0].text == filled.choices[0].text == reply["content"]
    assert expected.usage.prompt_tokens == filled.usage.prompt_tokens == reply["tokens_evaluated"]
    assert (reply["stop"], reply["stop_type"], reply["truncated"]) == (True, "limit", False)


def test_a_plug_in_warms_the_cache_and_then_gets_the_fields_that_it_names(coder):
    warming = {**FROM_VIM, "n_predict": 0, "samplers": [], "response_fields": [""]}
    assert coder.post("/infill", **dict.fromkeys(GAP, ""), **warming).json() == {}
    reply = coder.post("/infill", **GAP, **FROM_VIM).json()
    assert [*reply] == FROM_VIM["response_fields"]
    assert reply["tokens_cached"] >= 32
    files = "<|file_sep|>dog.txt\n" + "the lazy dog\n" * 9 + "<|file_sep|>file\n"
    assert reply["content"] == continued(coder, files + LAID_OUT, max_tokens=6).choices[0].text
    too_many = {**FROM_VIM, "input_extra": FROM_VIM["input_extra"] * 99}
    assert coder.post("/infill", **GAP, **too_many).json()["truncated"]


def test_a_marker_ends_the_middle_and_healing_reaches_into_the_prefix(coder):
    separator, jumps = coder.post("/tokenize", content="<|file_sep|> jumps").json()["tokens"]
    [ended] = continued(coder, "a", suffix="b", logit_bias={separator: 99}).choices
    assert (ended.text, ended.finish_reason) == ("", "stop")
    healing = {"extra_body": {"token_healing": True}, "logit_bias": {jumps: 99}, "max_tokens": 1}
    assert continued(coder, "the fox jum", suffix="b", **healing).choices[0].text == "ps"


@pytest.mark.parametrize(
    ("fields", "content"),
    [({"n_indent": 2}, "a\n  b\n "), ({"t_max_predict_ms": 1e-9}, "a\n"), ({"stop": "b"}, "a\n  ")],
)
def test_indentation_and_time_end_a_reply_at_a_line(coder, fields, content):
    grammar = 'root ::= "a\\n  b\\n c" "d"{900}'
    replies = coder.post("/infill", **GAP, grammar=grammar, n_cmpl=2, **fields).json()
    assert [(each["index"], each["content"]) for each in replies] == [(0, content), (1, content)]
    assert_nothing_held(coder.engine)


def test_a_stream_adds_up_to_the_whole_reply(server):
    asked = {"prompt": "the fox", "n_predict": 5, "n_probs": 2, "temperature": 0, "seed": -1}
    whole = server.post("/completion", **asked).json()
    assert whole["content"] == continued(server, "the fox", max_tokens=5).choices[0].text
    lines = server.post("/completion", stream=True, **asked).text.split("\n\n")[:-1]
    *chunks, last = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert "".join(chunk["content"] for chunk in chunks) == whole["content"]
    probabilities = [each for chunk in chunks for each in chunk["completion_probabilities"]]
    assert probabilities == whole["completion_probabilities"]
    assert (last["stop"], last["tokens_predicted"]) == (True, 5)


def test_the_template_and_the_limits_can_be_read(server):
    rendered = server.post("/apply-template", messages=[{"role": "user", "content": "hi"}])
    assert rendered.json() == {"prompt": "<s>user: hi</s>\nassistant:"}
    assert server.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 1024


def test_what_cannot_be_filled_in_gets_400(server, coder):
    for reply, field, words in (
        (server.post("/infill", **GAP), "input_suffix", "no fill-in-the-middle tokens"),
        (server.post("/v1/completions", prompt="a", suffix="b"), "suffix", "no fill-in-the-middle"),
        (coder.post("/v1/completions", prompt=[5], suffix="b"), "suffix", "not token ids"),
        (coder.post("/v1/completions", prompt="a", suffix="b", echo=True), "echo", "suffix"),
        (coder.post("/infill", **GAP, input_extra=[{}]), "input_extra[0].text", "required"),
        (coder.post("/infill", **GAP, lora=[{"id": 0}]), "lora", "not supported"),
    ):
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (400, field)
        assert words in error["message"]
