"""`playhead generate`"""

import errno
import json
import os
import re
import shutil
import subprocess

import pytest

from playhead import SamplingParams
from playhead.cli.main import main
from playhead.server.batch import running
from playhead.server.batch.output import OutputFile
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, random_model, randomise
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
    '{"url": "/v1/moderations", "body": {}}',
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


def unseeded(tiny, source, output, *flags):
    return ["generate", str(tiny), f"--input={source}", f"--output={output}", *flags]


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").write_text('"a"\n"b"\n"c"\n')
    return tmp_path / "in", tmp_path / "out"


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: b"\n".join(lines),
        lambda lines: b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines) + b"\r\n ",
    ],
    ids=["no last newline", "as an editor on Windows saves it"],
)
def test_records_that_an_editor_has_saved_are_all_kept(tiny, files, saved):
    source, output = files
    command = generate(tiny, source, output, "--max-tokens", "2")
    assert main(command) == 0
    _, *kept = output.read_bytes().splitlines()
    output.write_bytes(saved(kept))
    assert main(command) == 0
    assert output.read_bytes().splitlines()[1:] == kept
    assert [record["line"] for record in records(output)] == [1, 2, 3]


def test_a_last_line_that_is_whole_is_never_taken_for_a_cut_one(tiny, files, capsys):
    source, output = files
    assert main(generate(tiny, source, output, "--max-tokens", "2")) == 0
    first = output.read_bytes().splitlines()[0]
    for content, tokens, words in [
        (first, "3", "line 1 is not a record"),
        (first + b" a note", "2", "line 1 is not a record"),
        (first + b"\n\n" + first, "2", "line 3 is a second record"),
    ]:
        output.write_bytes(content)
        assert main(generate(tiny, source, output, "--max-tokens", tokens)) == 1
        assert words in capsys.readouterr().err
        assert output.read_bytes() == content


@pytest.mark.parametrize("changed", ['"a"\n', '"a"\n"x"\n"c"\n', '"a"\n"b"\n"c"\n"d"\n'])
def test_an_input_that_changes_during_the_run_is_reported(
    tiny, files, monkeypatch, capsys, changed
):
    (source, output), run_lines = files, running.run_lines
    before, command = source.read_text(), generate(tiny, source, output, "--max-tokens", "2")
    with monkeypatch.context() as patch:
        patch.setattr(
            running, "run_lines", lambda *given: source.write_text(changed) and run_lines(*given)
        )
        assert main(command) == 1
    assert f"records for {len(records(output))} of the 3 lines" in capsys.readouterr().err
    source.write_text(before)
    assert main(command) == 0
    assert len(records(output)) == 3


@pytest.mark.parametrize("change", [os.unlink, lambda path: os.truncate(path, 0)])
@pytest.mark.parametrize("after_line", [1, 3])
def test_an_output_that_is_lost_during_the_run_is_reported(
    tiny, files, monkeypatch, capsys, change, after_line
):
    (source, output), add = files, OutputFile.add
    command = generate(tiny, source, output, "--max-tokens", "2")

    def add_and_lose(self, line, fields):
        add(self, line, fields)
        if len(self.done) == after_line:
            change(output)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "add", add_and_lose)
        assert main(command) == 1
    assert "during the run" in capsys.readouterr().err
    assert main(command) == 0
    assert [record["line"] for record in records(output)] == [1, 2, 3]


def test_a_line_past_the_limit_gets_an_error_wherever_its_text_is(tiny, files):
    (source, output), space = files, " " * (17 << 20)
    source.write_text(f'{space}"a"\n"a"{space}"b"\n{space}\n"c"\n')
    assert main(generate(tiny, source, output, "--max-tokens", "1")) == 3
    found = [(r["line"], r["error"] and "16 MiB" in r["error"]["message"]) for r in records(output)]
    assert found == [(1, True), (2, True), (4, None)]


def test_the_sorted_copy_is_private_and_a_full_disk_leaves_none(tiny, files, monkeypatch):
    source, output = files
    command, modes = generate(tiny, source, output, "--max-tokens", "2"), []
    assert main(command) == 0
    lines = output.read_bytes().splitlines(keepends=True)
    output.write_bytes(b"".join(lines[::-1]))
    output.chmod(0o640)

    def full_disk(descriptor):
        modes.append(os.fstat(descriptor).st_mode & 0o777)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_disk)
        assert main(command) == 1
    assert (modes, output.read_bytes()) == ([0o600], b"".join(lines[::-1]))
    assert {*output.parent.iterdir()} == {source, output}

    output.with_name(".out.ordered").write_text("left by a run that was killed")
    assert main(command) == 0
    assert (output.read_bytes(), output.stat().st_mode & 0o777) == (b"".join(lines), 0o640)
    assert {*output.parent.iterdir()} == {source, output}


def test_a_random_seed_gives_the_same_file_whether_or_not_the_run_was_broken(tiny, tmp_path):
    source, whole, broken, other = (tmp_path / name for name in "abcd")
    source.write_text('{"prompt": "the fox", "ignore_eos": true}\n' * 40)
    flags = ["--max-tokens=8", "--random-seed=0"]
    assert main(unseeded(tiny, source, whole, *flags)) == 0
    broken.write_bytes(b"".join(whole.read_bytes().splitlines(keepends=True)[:20:2]))
    assert main(unseeded(tiny, source, broken, flags[0])) == 1
    assert main(unseeded(tiny, source, broken, *flags, "--max-num-seqs=3")) == 0
    assert choices(broken) == choices(whole)
    assert main(unseeded(tiny, source, other, flags[0], "--random-seed=1")) == 0
    assert len({reply[0]["text"] for _, reply in choices(whole) + choices(other)}) == 80


@pytest.mark.parametrize(
    "change", ["adapter", "model", "template", "generation config", "flag", "overrides"]
)
def test_new_content_under_an_old_name_is_noticed(folder, files, tmp_path, capsys, change):
    (source, output), template = files, tmp_path / "template.jinja"
    adapter = save_adapter(tmp_path / "adapter", folder)
    template.write_text("{{ messages[0].content }}")
    source.write_text('{"prompt": "a", "model": "x", "max_tokens": 2}\n')
    flags = ["--lora-paths", f"x={adapter}", "--chat-template", str(template)]
    command = generate(folder, source, output, *flags)
    assert main(command) == 0
    before = output.read_bytes()
    assert main(command) == 0
    match change:
        case "adapter":
            save_adapter(adapter, folder, seed=1)
        case "model":
            randomise(random_model(), 1).bfloat16().save_pretrained(tmp_path / "new")
            shutil.copy(tmp_path / "new/model.safetensors", folder)
        case "template":
            template.write_text("{{ messages[0].content }}:")
        case "flag":
            command.append("--trust-special-tokens")
        case "overrides":
            command.append("--hf-overrides.rms_norm_eps=0.1")
        case _:
            edit_json(folder / "generation_config.json", repetition_penalty=1.1)
    assert main(command) == 1
    assert ("has changed since" in capsys.readouterr().err, output.read_bytes()) == (True, before)


def test_adapters_that_no_line_picks_are_refused(tiny, files, tmp_path, capsys):
    source, output = files
    command = generate(tiny, source, output, f"--lora-paths=x={save_adapter(tmp_path / 'x', tiny)}")
    assert main(command) == 1
    assert "no line of" in capsys.readouterr().err
    source.write_text(json.dumps({"prompt": "a", "model": f"{tiny}:x", "max_tokens": 1}))
    assert main(command) == 0
    assert records(output)[0]["response"]["body"]["system_fingerprint"]


def test_responses_and_messages_are_answered_in_their_own_shapes(tiny, files):
    source, output = files
    as_response = {"input": CHAT["messages"], "max_output_tokens": 5, "seed": 2}
    bodies = {"chat/completions": CHAT, "responses": as_response, "messages": CHAT}
    source.write_text(
        "\n".join(json.dumps({"url": f"/v1/{k}", "body": v}) for k, v in bodies.items())
    )
    assert main(generate(tiny, source, output)) == 0
    chat, response, message = (record["response"]["body"] for record in records(output))
    text = chat["choices"][0]["message"]["content"]
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text


def test_other_providers_lines_read_as_openais_do(tiny, files):
    source, output = files
    lines = [
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": CHAT},
        {"custom_id": "a", "method": "post", "url": "/chat/completions", "body": CHAT},
        {"custom_id": "a", "url": "http://localhost/v1/chat/completions/?v=1", "body": CHAT},
        {"custom_id": "a", "body": CHAT},
        {"custom_id": "a", "params": CHAT},
        {"recordId": "a", "modelInput": CHAT},
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    assert main(generate(tiny, source, output)) == 0
    assert {record["custom_id"] for record in records(output)} == {"a"}
    assert [reply for _, reply in choices(output)] == [choices(output)[0][1]] * len(lines)


def test_anthropics_system_and_stop_sequences_are_those_of_a_chat(tiny, engine, files):
    source, output = files
    messages = [{"role": "system", "content": "be brief"}, *CHAT["messages"]]
    whole = engine.chat(messages, SamplingParams(max_tokens=5, seed=2)).text
    stop = whole[-1]
    body = CHAT | {"system": "be brief", "stop_sequences": [stop], "anthropic_version": "1"}
    source.write_text("\n".join(json.dumps({key: body}) for key in ("params", "modelInput")))
    assert main(generate(tiny, source, output)) == 0
    replies = [(each["message"]["content"], each["finish_reason"]) for _, [each] in choices(output)]
    assert replies == [(whole.partition(stop)[0], "stop")] * 2


def test_an_indented_json_array_is_named_as_the_cause(tiny, files, capsys):
    source, output = files
    source.write_text(json.dumps(["a", "b"], indent=2))
    assert main(generate(tiny, source, output)) == 1
    assert "one JSON document over many lines" in capsys.readouterr().err
    assert records(output) == []
