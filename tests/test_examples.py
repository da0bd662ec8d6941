"""The programs in examples/, at their smallest."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_the_sampler_follows_the_trainer_of_a_policy_gradient(monkeypatch, capsys):
    flags = ["--steps=2", "--prompts=1", "--samples=3", "--tokens=5"]
    monkeypatch.setattr(sys, "argv", ["policy_gradient.py", *flags])
    runpy.run_path(str(EXAMPLES / "policy_gradient.py"), run_name="__main__")
    steps = re.findall(r"gap (\S+), gain (\S+)", capsys.readouterr().out)
    assert len(steps) == 2
    for gap, gain in steps:
        assert float(gap) < 0.005
        assert float(gain) > 0.1  # So a sampler that kept the last adapter would show in the gap.
