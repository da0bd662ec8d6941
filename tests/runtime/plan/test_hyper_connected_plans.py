"""`playhead plan` on the released configs of GLM-5.3-Flash and DeepSeek-V4-Flash."""

import json
from pathlib import Path

import pytest

from playhead.cli.main import main
from tests.support.releases import DEEPSEEK_V4_FLASH, GLM_5_3_FLASH

pytestmark = pytest.mark.slow

FOUR_GPUS = "--device cuda --device-memory 140GiB --tp-size 4 --chunked-prefill-size 16384"
ONE_DEVICE = "--device cuda --device-memory 2TiB --speculative-algorithm NEXTN"
# FP8 is stored with a scale for each block of 128 x 128, and held with a float32 for each row.
ROW_SCALES = 4 / 128

# The bytes of its files, less two for each parameter that Transformers counts in the vision tower.
GLM_TEXT_BYTES = 328_326_771_576 - 2 * 563_627_008
# Experts and shared experts, three dense MLPs, and four of each MLA layer's projections.
GLM_FP8 = 4096 * (3 * 2048 * 289 * 43 + 3 * 12288 * 3 + 12 * (1536 + 6144 + 512 + 16384))
V4_BYTES = 159_609_485_896
V4_O_A_PROJ = 44 * 8192 * 4096  # It is held in 16 bits.
V4_FP8 = 4096 * (44 * (1024 + 512 + 8192 + 8192 + 3 * 2048) + 21 * 2048 + 2 * 4096)


@pytest.fixture
def plan(tmp_path, capsys):
    def run(config, flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), *flags.split()]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


def test_glm_on_four_gpus_has_a_graph_for_every_step_up_to_a_whole_chunk(plan):
    printed = plan(GLM_5_3_FLASH, FOUR_GPUS)
    rows = {line[:22].strip(): line[22:32].strip() for line in printed.splitlines()}
    gibibytes = {name: float(rows[name].removesuffix(" GiB")) for name in ("Weights", "Graphs")}
    assert rows["Tokens in a step"] == "16,384"
    assert "Every step, of up to 16,384 tokens, replays a device graph: none is eager." in printed
    assert 0 < gibibytes["Graphs"] < 4
    # A quarter of all but the MTP layer, and whole copies of what the ranks do not share out.
    quarter = (GLM_TEXT_BYTES + GLM_FP8 * ROW_SCALES) * 42 / 43 / 4 / 2**30
    assert quarter < gibibytes["Weights"] < 1.01 * quarter

    docs = (Path(__file__).parents[3] / "docs/models.md").read_text()
    assert FOUR_GPUS in docs
    assert f"Weights{rows['Weights']:>25}" in docs


@pytest.mark.parametrize(
    ("config", "held"),
    [
        (GLM_5_3_FLASH, GLM_TEXT_BYTES + GLM_FP8 * ROW_SCALES),
        (DEEPSEEK_V4_FLASH, V4_BYTES + V4_O_A_PROJ + V4_FP8 * ROW_SCALES),
    ],
    ids=["GLM-5.3-Flash", "DeepSeek-V4-Flash"],
)
def test_the_weights_with_the_mtp_layer_are_those_of_the_published_files(plan, config, held):
    planned = plan(config, f"{ONE_DEVICE} --json")["memory"]["weights"]
    assert planned == pytest.approx(held, rel=0.001)
