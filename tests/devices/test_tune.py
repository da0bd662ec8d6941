"""`playhead tune` keeps the fastest right tile of each product, and later starts take it."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from playhead.backends.triton import tuning
from playhead.backends.triton.products import Product
from playhead.backends.triton.table import Problem, Tile
from playhead.backends.triton.trials import ProductTrial
from playhead.backends.triton.tuned import read_tuned, write_tuned
from playhead.cli.main import main
from tests.support.checkpoints import MLA, random_ids, save_checkpoint
from tests.support.engines import open_engine
from tests.support.reference import largest_error, load_reference, scored_reply

GOLDEN = Path(__file__).parents[1] / "golden" / "tiles" / "1.json"
FLAGS = ["--backend", "triton", "--chunked-prefill-size", "16", "--max-running-requests", "2"]
FAST, SLOW = Tile(16, 128, 32, 8, 3, 4), Tile(16, 32, 32, 2, 3, 0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PLAYHEAD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "candidates", lambda problem, table: [SLOW, FAST])
    return tmp_path / "cache"


def test_the_fastest_tiles_are_kept_and_served_with(tmp_path, cache, monkeypatch, capsys):
    timer = ProductTrial.timer

    @contextmanager
    def rigged(self, runtime):
        with timer(self, runtime) as seconds:
            yield lambda choice: seconds(choice) + 1000 * (choice == SLOW)

    monkeypatch.setattr(ProductTrial, "timer", rigged)
    fields = MLA | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    folder = save_checkpoint(tmp_path / "model", "DeepseekV3", **fields)
    assert main(["tune", str(folder), *FLAGS]) == 0
    [path] = cache.rglob("tiles-*.json")
    assert str(path) in capsys.readouterr().out
    kept = read_tuned(path)
    assert set(kept.values()) == {FAST}
    assert {problem.matrices > 1 for problem in kept} == {False, True}

    launches, chosen = Product.launches, []
    monkeypatch.setattr(Product, "launches", lambda p, c: chosen.append(c) or launches(p, c))
    settings = {"chunked_prefill_size": 16, "kv_cache_dtype": "float32"}
    with open_engine(folder, backend="triton", **settings) as engine:
        reply = scored_reply(engine, random_ids(9), max_tokens=1)
    assert chosen.count(FAST) >= 0.75 * len(chosen)  # All but the router's.
    assert largest_error(load_reference(folder), reply) < 1e-4


def test_a_tile_that_gives_another_result_stops_it(tiny, cache, monkeypatch, capsys):
    result = ProductTrial.result
    monkeypatch.setattr(ProductTrial, "result", lambda t, c: result(t, c).roll(int(c == FAST), 1))
    assert main(["tune", str(tiny), *FLAGS, "--quantization", "int4"]) == 1
    assert "disagree" in capsys.readouterr().err
    assert not [*cache.rglob("tiles-*.json")]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--device", "cpu"], "the cpu backend has no tiles"),
        ([*FLAGS, "--enable-deterministic-inference"], "fixes the tiles"),
    ],
)
def test_it_says_when_there_is_nothing_to_tune(tiny, capsys, flags, said):
    assert main(["tune", str(tiny), *flags]) == 1
    assert said in capsys.readouterr().err


def test_version_1_opens_and_is_added_to(tmp_path):
    stored = {
        Problem("floats", "bfloat16", 256, 4096, 4096): "mm",
        Problem("int4", "float16", 16, 1536, 2048, 128): Tile(16, 64, 256, 4, 3, 0),
    }
    path, new = Path(shutil.copy(GOLDEN, tmp_path)), {Problem("fp8", "bfloat16", 16, 8, 8): FAST}
    assert read_tuned(path) == stored
    write_tuned(path, new)
    assert read_tuned(path) == stored | new


@pytest.mark.parametrize(
    ("old", "new"),
    [("}", ""), ('"version": 1', '"version": 2'), ('"mm"', '"magic"'), (": 64", ": 63")],
)
def test_a_damaged_file_is_passed_over_with_a_warning(tmp_path, caplog, old, new):
    (path := tmp_path / "tiles.json").write_text(GOLDEN.read_text().replace(old, new))
    assert read_tuned(path) == {}
    assert "run playhead tune again" in caplog.text
