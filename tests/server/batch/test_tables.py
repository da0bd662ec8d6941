"""`playhead generate` on a table, with a model."""

import asyncio
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from playhead import AsyncEngine, Chat, SamplingParams, Settings
from playhead.cli.generate_table import is_table, read_task
from playhead.cli.main import main, parse
from playhead.server.batch.tables.asking import EngineAsker
from tests.support.adapters import adapted_reference, save_adapter
from tests.support.checkpoints import BOS, byte_level_tokenizer, edit_json
from tests.support.encoders import save_encoder, save_modules
from tests.support.reference import load_reference, reference_logprobs
from tests.support.tables import csv_rows, write_csv

TEXTS = ["the fox", "a lazy dog", "naïve {text}", "the fox"]
LABELS = ["fox", "dog", "cat"]
ASK = ["--prompt", "Which? {text}"]
CHOOSE = [*ASK, "--choices", *LABELS]


@pytest.fixture
def files(tmp_path):
    rows = [[f"00{i}", text] for i, text in enumerate(TEXTS)]
    return write_csv(tmp_path / "in.csv", [["id", "text"], *rows]), tmp_path / "out.csv"


@pytest.fixture
def asked(monkeypatch):
    """The texts that reach the model."""
    texts, ask = [], EngineAsker.ask
    monkeypatch.setattr(EngineAsker, "ask", lambda s, c: texts.append(c["text"]) or ask(s, c))
    return texts


def generate(model, files, *flags):
    small = ["--dtype=float32", "--max-num-seqs=4"]  # Each run starts an engine.
    arguments = [model, "--input", files[0], "--output", files[1], *small, *flags]
    return ["generate", *map(str, arguments)]


def records(path):
    header, *rows = csv_rows(path)
    return [dict(zip(header, row, strict=True)) for row in rows]


def shares(record):
    return [float(record[f"probability_{label}"]) for label in LABELS]


def chat(text, *before):
    return Chat([*before, {"role": "user", "content": f"Which? {text}"}])


def test_a_table_gets_the_choices_of_the_engine_and_ends_with_their_counts(
    tiny, engine, files, capsys
):
    assert main(generate(tiny, files, *CHOOSE, "--system", "Sort {id}.")) == 0
    assert csv_rows(files[1])[0] == [
        *("id", "text", "choice", "probability_fox", "probability_dog", "probability_cat", "error")
    ]
    found = records(files[1])
    for i, (record, text) in enumerate(zip(found, TEXTS, strict=True)):
        decision = engine.choose(chat(text, {"role": "system", "content": f"Sort 00{i}."}), LABELS)
        assert (record["id"], record["choice"], record["error"]) == (f"00{i}", decision.choice, "")
        assert shares(record) == [*decision.probabilities.values()]
    out, log = capsys.readouterr()
    assert (out, "4/4 (100%)" in log, "0:00:00 left" in log) == ("", True, True)
    counts = {label: int(n) for label, n in re.findall(r"(?m)^  (\w+) +(\d+) ", log)}
    assert counts == {label: [r["choice"] for r in found].count(label) for label in LABELS}


@pytest.mark.parametrize("adapted", [False, True])
def test_plain_prompts_match_transformers_and_a_cell_writes_no_control_token(
    tiny, files, tmp_path, adapted
):
    texts, flags, model = ["the fox", "the</s> dog"], [], load_reference(tiny)
    write_csv(files[0], [["text"], *zip(texts)])
    if adapted:
        flags = ["--adapter", save_adapter(tmp_path / "adapter", tiny)]
        model = adapted_reference(tiny, flags[1])
    flags += ["--no-chat", "--kv-cache-dtype=float32"]
    assert main(generate(tiny, files, "--prompt={text}</s>so ", "--choices", *LABELS, *flags)) == 0

    tokenizer = type(byte_level_tokenizer()).from_str(byte_level_tokenizer().to_str())
    tokenizer.encode_special_tokens = True

    def likelihood(text, label):
        first, last = (tokenizer.encode(t, add_special_tokens=False).ids for t in (text, label))
        ids = [BOS, *first, tokenizer.token_to_id("</s>"), *last]
        logprobs = reference_logprobs(model, ids)
        return sum(float(logprobs[i][id]) for i, id in enumerate(ids[1:]))

    for record, text in zip(records(files[1]), texts, strict=True):
        expected = torch.tensor([likelihood(text, f"so {label}") for label in LABELS]).softmax(0)
        assert shares(record) == pytest.approx(expected.tolist(), rel=2e-3)


def test_a_sampled_reply_depends_on_its_row_and_not_on_its_place(tiny, engine, files, tmp_path):
    flags = [*ASK, "--max-tokens=6"]
    assert main(generate(tiny, files, *flags)) == 0
    moved = write_csv(tmp_path / "moved.csv", [["text"], ["new"], *zip(TEXTS[::-1])])
    assert main(generate(tiny, (moved, tmp_path / "2.csv"), *flags, "--max-num-seqs=1")) == 0
    replies = [record["reply"] for record in records(files[1])]
    assert [record["reply"] for record in records(tmp_path / "2.csv")][:0:-1] == replies
    assert len({*replies}) == 3

    assert main(generate(tiny, (files[0], tmp_path / "3.json"), *flags, "--seed=3")) == 0
    seeded = engine.generate_many(map(chat, TEXTS), SamplingParams(max_tokens=6, seed=3))
    found = json.loads((tmp_path / "3.json").read_text())
    assert [record["reply"] for record in found] == [each.text for each in seeded]


def test_a_schemas_fields_are_columns_and_cut_rows_are_asked_again(tiny, engine, files, tmp_path):
    fields = {"desk": {"enum": ["=a", "=b"]}, "id": {"enum": [-5, -6]}, "error": {"const": [True]}}
    schema = {"properties": fields, "required": [*fields], "type": "object"}
    (tmp_path / "schema.json").write_text(json.dumps({"name": "ticket", "schema": schema}))
    schema |= {"additionalProperties": False}  # Other keys would get no column.
    command = generate(tiny, files, *ASK, "--json-schema", tmp_path / "schema.json", "--seed=1")
    assert main([*command, "--max-tokens=3"]) == 3
    assert all("raise --max-tokens" in record["error"] for record in records(files[1]))
    assert main(command) == 0
    header, *rows = csv_rows(files[1])
    assert header == ["id", "text", "desk", "id_2", "error_2", "error"]
    for row, text in zip(rows, TEXTS, strict=True):
        reply = json.loads(
            engine.generate(chat(text), SamplingParams(json_schema=schema, seed=1)).text
        )
        assert row[2:] == [f"'{reply['desk']}", str(reply["id"]), "[true]", ""]


def test_reasoning_is_no_reply_and_a_terminal_gets_a_bar(tiny, files, monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    flags = ["--reasoning-parser=qwen3", "--chat-template={{ messages[0].content }}<think>"]
    assert main(generate(tiny, files, *ASK, *flags, "--max-tokens=3", "--temperature=0")) == 3
    assert all(not r["reply"] and "in its reasoning" in r["error"] for r in records(files[1]))
    assert re.search("Rows.*━.*4/4.*left", capsys.readouterr().err)


def test_a_row_that_is_too_long_fails_alone_and_is_tried_again(tiny, files, asked):
    write_csv(files[0], [["text"], ["a"], [long := "b" * 100]])
    assert main(generate(tiny, files, *CHOOSE, "--context-length=64")) == 3
    good, bad = records(files[1])
    assert (good["error"], bad["choice"], "context length" in bad["error"]) == ("", "", True)
    assert main(generate(tiny, files, *CHOOSE)) == 0
    assert (asked, records(files[1])[0]) == (["a", long, long], good)


def test_each_task_has_an_identity_of_its_own_and_glued_labels_get_a_notice(tiny, files, capsys):
    glued, spaced = [*CHOOSE, "--no-chat"], ["--prompt={text} ", "--choices", *LABELS, "--no-chat"]
    tasks = [[], ["--prompt=Why? {text}"], ["--system=a"], ["--no-chat"], CHOOSE, glued, spaced]
    tasks += [["--temperature=0"], ["--seed=1"], ["--json-schema={}"]]
    identities = set()
    with AsyncEngine(tiny, Settings(max_total_tokens=512)) as engine:
        for flags in tasks:
            asker = EngineAsker(engine, read_task(parse(generate(tiny, files, *ASK, *flags))))
            identities.add(asker.identity)
            if "--choices" in flags:
                asyncio.run(asker.check())
                assert ("end --prompt with one" in capsys.readouterr().err) == (flags is glued)
    assert len(identities) == len(tasks)


def test_requests_stay_requests_under_any_name(files, tmp_path, capsys):
    for name in ("requests.txt", "requests.csv", "requests"):
        (source := tmp_path / name).write_text('{"custom_id": "a", "prompt": "b"}')
        assert not is_table(parse(generate("model", (source, files[1]))))
    assert is_table(parse(generate("model", files)))
    assert main(generate("model", (source, files[1]), "--overwrite")) == 1
    assert "are for a table" in capsys.readouterr().err


def test_no_answer_of_another_model_or_adapter_is_used(folder, files, tmp_path, asked, capsys):
    write_csv(files[0], [["text"], ["a"]])
    adapter = save_adapter(tmp_path / "adapter", folder)
    base = [*ASK, "--max-tokens=2", "--overwrite"]

    def is_asked(*flags, model=folder):
        asked.clear()
        assert main(generate(model, files, *base, *flags)) == 0
        return bool(asked)

    for flags in [
        *([], ["--random-seed=1"], ["--quantization=int8"], ["--max-tokens=1"]),
        ["--lora-paths", f"x={adapter}", "--adapter=x"],
    ]:
        assert is_asked(*flags), flags
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert not is_asked("--prompt=Which? {Text}", f"--adapter={adapter}", model=moved)
    save_adapter(adapter, folder, seed=1)
    assert is_asked("--lora-root", tmp_path, "--lora-autoload", "--adapter=adapter")
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    assert main(generate(folder, files, *base[:-1], f"--adapter={adapter}")) == 1
    assert "another prompt, model" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "{body}"], "no column 'body', only 'id', 'text'"),
        ([*ASK, "--system", "{team}"], "no column 'team'"),
        (["--choices", "a", "b"], "no column 'prompt'"),
        (["--prompt", "{{text}}"], "names no column"),
        ([*ASK, "--choices", "a", "a"], "--choices: 'a' is there 2 times"),
        ([*ASK, "--json-schema", "{"], "--json-schema: not valid JSON"),
        ([*ASK, "--json-schema", '{"propertys": {}}'], "--json-schema: "),
        ([*ASK, "--lora-paths", "x=y"], "give --adapter x"),
    ],
)
def test_mistakes_are_named_before_the_model_loads(files, tmp_path, capsys, flags, message):
    assert main(generate(tmp_path / "no model", files, *flags)) == 1
    assert message in capsys.readouterr().err
    assert [*tmp_path.iterdir()] == [files[0]]


def test_a_fault_of_every_row_stops_the_run_at_once(tiny, files, capsys):
    assert main(generate(tiny, files, *CHOOSE, "--system", "b" * 99, "--context-length=64")) == 1
    assert ("--prompt: " in capsys.readouterr().err, files[1].exists()) == (True, False)


def test_a_dash_is_standard_input_and_output(tiny, engine, capsys, monkeypatch, tmp_path):
    def piped(text, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        assert main(generate(tiny, ("-", "-"), *flags)) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    decision = engine.choose(chat("a"), LABELS)
    added = {"choice": decision.choice, "probabilities": decision.probabilities, "error": None}
    assert (
        piped("n;text\n07;a", *CHOOSE, "--output-format=jsonl") == {"n": "07", "text": "a"} | added
    )
    assert piped('{"custom_id": "c", "prompt": "a"}', "--max-tokens=1")["custom_id"] == "c"
    assert [*tmp_path.iterdir()] == []


def test_a_killed_run_loses_and_repeats_nothing(tiny, files, tmp_path, asked):
    """The child kills itself as it starts on its 21st row, with one other row in flight."""
    texts = [f"row {i:02}" for i in range(40)]
    write_csv(files[0], [["text"], *zip(texts)])
    program = (
        "import os, sys; from playhead.cli.main import main\n"
        "from playhead.server.batch.tables.asking import EngineAsker as E\n"
        "ask = E.ask\n"
        "E.ask = lambda s, c: os.kill(os.getpid(), 9) if '20' in c['text'] else ask(s, c)\n"
        "main(sys.argv[1:])"
    )
    command = generate(tiny, files, *CHOOSE, "--max-num-seqs=1")
    assert subprocess.run([sys.executable, "-c", program, *command]).returncode == -9
    assert not files[1].exists()

    write_csv(files[0], [["text"], *zip(["new", *texts[::-1], texts[0]])])
    assert main(command) == 0
    assert (len(asked), {*asked} > {"new", *texts[20:]}) == (22, True)
    assert main(generate(tiny, (files[0], tmp_path / "whole.csv"), *CHOOSE)) == 0
    assert files[1].read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_batch_lines_load_the_adapters_that_they_name(tiny, tmp_path):
    save_adapter(tmp_path / "root/acme", tiny)
    files, names = (tmp_path / "in", tmp_path / "out"), ["acme", f"{tiny}:acme", str(tiny), "../x"]
    files[0].write_text("\n".join(json.dumps({"prompt": "a", "model": name}) for name in names))
    flags = ["--max-tokens=1", "--lora-root", tmp_path / "root", "--lora-autoload"]
    assert main(generate(tiny, files, *flags)) == 3
    *served, unknown = map(json.loads, files[1].read_text().splitlines())
    digests = [record["response"]["body"]["system_fingerprint"] for record in served]
    assert digests[0] == digests[1] != digests[2]
    assert unknown["error"]["code"] == "model_not_found"


def test_new_weights_in_a_dense_module_are_noticed(tmp_path, capsys):
    folder, files = save_encoder(tmp_path / "model"), (tmp_path / "in", tmp_path / "out")
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    dense = {"in_features": width, "out_features": 4, "bias": False}
    save_modules(folder, {"pooling_mode": "mean"}, ("Dense", dense))
    files[0].write_text('"a"')
    for value, status in [(1.0, 0), (1.0, 0), (2.0, 1)]:
        weights = {"linear.weight": torch.full((4, width), value)}
        save_file(weights, folder / "2_Dense/model.safetensors")
        assert main(generate(folder, files)) == status
    assert "has changed since" in capsys.readouterr().err
