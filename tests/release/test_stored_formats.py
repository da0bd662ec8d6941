"""What a release has stored keeps opening. tests/golden/README.md says who wrote each file."""

import json
import shutil

import pytest

from playhead import Engine, Settings
from playhead.cli.main import main
from tests.release.surface import GOLDEN

DIGESTS = json.loads((GOLDEN / "adapters/digests.json").read_text())
RUNS = json.loads((GOLDEN / "generate/runs.json").read_text())
TABLE_RUNS = json.loads((GOLDEN / "tables/runs.json").read_text())


@pytest.fixture
def golden(tmp_path, monkeypatch):
    """A record's id holds the paths as they were typed, so they are relative."""
    monkeypatch.chdir(shutil.copytree(GOLDEN, tmp_path / "golden"))
    return tmp_path / "golden"


def replies(content):
    records = map(json.loads, content.splitlines())
    return [
        (r["id"], r["custom_id"], r["response"] and r["response"]["body"]["system_fingerprint"])
        for r in records
    ]


@pytest.mark.parametrize("model", DIGESTS)
def test_adapters_keep_their_digests(model):
    with Engine(GOLDEN / "models" / model, Settings(max_total_tokens=64)) as engine:
        found = {n: engine.load_adapter(n, GOLDEN / "adapters" / n).digest for n in DIGESTS[model]}
    assert found == DIGESTS[model]


@pytest.mark.parametrize("run", RUNS)
def test_a_half_done_output_resumes(golden, run):
    output, fresh = golden / f"generate/{run}.jsonl", golden / "fresh.jsonl"
    *kept, cut = output.read_bytes().split(b"\n")
    assert len(kept) == 3
    assert cut
    for path in (output, fresh):
        assert main(["generate", *RUNS[run], "--output", str(path)]) == 3
    assert {*kept} < {*output.read_bytes().splitlines()}
    assert replies(output.read_bytes()) == replies(fresh.read_bytes())
    assert len(replies(output.read_bytes())) == 6


@pytest.mark.parametrize("run", TABLE_RUNS)
def test_a_tables_journal_resumes(golden, run, capsys):
    source, output = golden / "tables/in.csv", golden / f"tables/{run}.csv"
    before = output.read_bytes()
    source.write_bytes(source.read_bytes() + b"003,a new row\n")
    assert main(["generate", *TABLE_RUNS[run], f"--input={source}", f"--output={output}"]) == 0
    assert "2 rows have their answers, and 1 are left" in capsys.readouterr().err
    assert output.read_bytes().startswith(before + b"003,a new row,")


def test_new_weights_in_an_adapters_folder_are_noticed_without_a_run_fingerprint(golden, capsys):
    shutil.copytree("adapters/dora", "adapters/plain", dirs_exist_ok=True)
    assert main(["generate", *RUNS["1-adapter"], "--output", "generate/1-adapter.jsonl"]) == 1
    assert "has changed since" in capsys.readouterr().err
