"""`playhead plan` for several ranks: their memory, what they send, and the smallest layout."""

import json
import re

import pytest

from playhead.cli.main import main
from tests.runtime.plan.test_plan_command import QWEN2_5_14B

LAYERS, WIDTH, LOGITS = 12, 5120, 152064 + 1024


@pytest.fixture
def plan(tmp_path, capsys):
    config = QWEN2_5_14B | {"num_hidden_layers": LAYERS, "quantization_config": None}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def run(flags, memory="80GiB"):
        device = ["--device", "cuda", "--device-memory", memory]
        failed = main(["plan", str(tmp_path), *device, "--json", *flags.split()])
        out, err = capsys.readouterr()
        return err if failed else json.loads(out)

    return run


def test_stages_divide_the_weights_and_the_cache_and_send_the_residual(plan):
    one, two = (plan(f"--tp-size 2 --pp-size {n} --max-total-tokens 65536") for n in (1, 2))
    first, last = two["stages"]
    assert (first["ranks"], last["ranks"]) == ([2, 3], [0, 1])
    assert last["first_layer"] == 7  # The head is as large as three layers.
    for part in ("weights", "cache"):
        assert first["memory"][part] + last["memory"][part] == one["memory"][part]

    # Two ranks each send half of a gathered row, and the whole of one that is summed.
    row, sent = 2 * WIDTH, [stage["bytes_sent"]["token"] for stage in (first, last)]
    assert sent[0]["within_stage"] == row // 2 + 2 * 7 * row
    assert sent[1]["within_stage"] == 2 * 5 * row + LOGITS
    # The residual, and the last MLP's result, which the next norm's kernel adds to it.
    assert [each["to_next_stage"] for each in sent] == [2 * row, 0]
    step = first["bytes_sent"]["largest_step"]
    assert step == {name: size * two["max_step_tokens"] for name, size in sent[0].items()}


def test_a_model_that_does_not_fit_is_given_the_smallest_layout_that_does(plan):
    said = plan("", "4GiB")
    flags, devices = re.search(r"whole context is (.*), on (\d+) devices", said).groups()
    found = plan(f"{flags} --smallest-layout", "4GiB")
    assert found["full_requests"] > 0
    assert flags == "--tp-size {tp_size} --pp-size {pp_size}".format(**found["smallest_layout"])
    for tp_size in (1, 2, 4):
        if pp_size := (int(devices) - 1) // tp_size:
            smaller = plan(f"--tp-size {tp_size} --pp-size {pp_size}", "4GiB")
            assert "not enough memory" in smaller or not smaller["full_requests"]
    assert "No layout of up to 64 such devices" in plan("", "1GiB")
