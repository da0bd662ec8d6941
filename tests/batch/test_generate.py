"""`playhead generate`"""

import json
import re
import subprocess

import pytest

from playhead import SamplingParams
from playhead.cli.main import main
from tests.support.engines import wait_until
from tests.support.servers import playhead

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 5, "seed": 2}
LINES = [
    '"the fox\u2028"',
    '{"id": 7, "prompt": [5, 6], "regex": "[a-c]{3}"}',
    "",
    json.dumps({"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": CHAT}),
    json.dumps(CHAT),
    '{"prompt": "cut',
    '{"custom_id": "\\ud800", "prompt": "a", "top_p": 2}',
    '{"url": "/v1/embeddings", "body": {}}',
    '{"prompt": "a", "model": "other"}',
    "[" * 100,
]


def generate(tiny, source, output, *flags):
    return [
        "generate",
        str(tiny),
        "--input",
        str(source),
        "--output",
        str(output),
        "--seed",
        "1",
        *flags,
    ]


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def choices(path):
    return [(r["line"], r["response"] and r["response"]["body"]["choices"]) for r in records(path)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_gets_its_reply_or_its_error(tiny, engine, tmp_path, encoding):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes("\r\n".join(LINES).encode(encoding))
    assert main(generate(tiny, source, output, "--max-tokens", "9")) == 3

    found = records(output)
    assert [record["line"] for record in found] == [1, 2, *range(4, 11)]
    assert [record["custom_id"] for record in found[:3]] == [None, 7, "c"]
    plain, bound, batched, chat = (reply[0] for _, reply in choices(output)[:4])
    assert (
        plain["text"] == engine.generate("the fox\u2028", SamplingParams(max_tokens=9, seed=1)).text
    )
    assert bound["text"] == engine.generate([5, 6], SamplingParams(regex="[a-c]{3}", seed=1)).text
    assert batched == chat
    assert (
        chat["message"]["content"]
        == engine.chat(CHAT["messages"], SamplingParams(max_tokens=5, seed=2)).text
    )
    for record, words in zip(
        found[4:], ["valid JSON", "top_p", "url", "other", "nested"], strict=True
    ):
        assert record["error"]["message"].startswith(f"line {record['line']}: ")
        assert words in record["error"]["message"]


def test_a_killed_run_resumes_with_nothing_lost_or_done_twice(tiny, tmp_path):
    source, output, whole = (tmp_path / name for name in ("in", "out", "whole"))
    source.write_text(
        "".join(f'{{"prompt": "{i}", "max_tokens": {i % 7 * 20}}}\n' for i in range(200))
    )
    with subprocess.Popen(
        playhead(*generate(tiny, source, output, "--max-num-seqs", "2"))
    ) as process:
        wait_until(lambda: output.exists() and output.stat().st_size > 3000)
        process.kill()
    with output.open("ab") as file:
        kept = output.read_bytes().splitlines()
        file.write(kept[0][:40])
    assert len(kept) < 200

    assert main(generate(tiny, source, output)) == main(generate(tiny, source, whole)) == 0
    assert choices(output) == choices(whole)
    assert [line for line, _ in choices(output)] == list(range(1, 201))
    assert set(kept[:-1]) < set(output.read_bytes().splitlines())
    assert main(generate(tiny, source, output)) == 0
    assert main(generate(tiny, source, output, "--max-tokens", "3")) == 1


def test_the_progress_bar_counts_bad_lines_and_those_of_an_earlier_run(tiny, tmp_path, capsys):
    source, output = tmp_path / "in", tmp_path / "out"
    source.write_text('"a"\n"b"\n{"cut\n')
    for _ in range(2):
        assert main(generate(tiny, source, output, "--max-tokens", "2")) == 3
        assert re.search("Generating .* 100%", capsys.readouterr().err)
        output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])


def test_an_output_that_is_not_this_inputs_is_left_as_it_is(tiny, tmp_path, capsys):
    source, output, notes = (tmp_path / name for name in ("in", "out", "notes"))
    source.write_text('"a"\n')
    notes.write_text("mine")
    assert main(generate(tiny, source, output)) == 0
    source.write_text('"b"\n')
    for path in (output, notes, source):
        before = path.read_bytes()
        assert main(generate(tiny, source, path)) == 1
        assert (f"--output {path}" in capsys.readouterr().err, path.read_bytes()) == (True, before)
