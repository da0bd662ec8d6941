"""A GPU image: PyTorch, Triton, Transformers and their needs, with Playhead only on the path."""

import json
import os
import shutil
import subprocess
import venv
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from playhead import Chat, SamplingParams
from tests.support.adapters import save_adapter
from tests.support.engines import open_engine

# Never allowed. The newest Transformers and typer ask for two of these, but older ones do without.
ABSENT = [
    *("pydantic", "pydantic_core", "fastapi", "starlette", "uvicorn"),
    *("cachetools", "llguidance", "prometheus_client"),
    "kernels",
]

GENERATE = """
import importlib.metadata, importlib.util, json, sys
from playhead import Chat, Engine, SamplingParams, Settings

folder, adapter, ranks, *absent = sys.argv[1:]
assert not any(map(importlib.util.find_spec, [*absent, "playhead.backends.cpu._native"]))
assert not list(importlib.metadata.distributions(name="playhead"))
with Engine(folder, Settings(backend="torch", max_total_tokens=256, tp_size=int(ranks))) as engine:
    engine.load_adapter("x", adapter)
    chat = Chat([{"role": "user", "content": "the quick brown fox"}])
    print(json.dumps(engine.generate(chat, SamplingParams(max_tokens=8, seed=1), adapter="x").text))
"""

# All of gpu-check, and the modules that only a GPU reaches.
IMPORT = """
import sys
sys.path.append("benchmarks")
import playhead.backends.triton.recording, playhead.runtime.parallel.nccl
import gpu_check, gpu_checks.accuracy, gpu_checks.kernels, gpu_checks.peer, gpu_checks.speed
gpu_check.main(["--help"])
"""


def with_their_needs(names):
    found, waiting = {}, list(names)
    while waiting:
        distribution = metadata.distribution(waiting.pop())
        if distribution.name not in (*found, *ABSENT):
            found[distribution.name] = distribution
            for needed in map(Requirement, distribution.requires or ()):
                if not needed.marker or needed.marker.evaluate({"extra": ""}):
                    waiting.append(needed.name)
    return found.values()


@pytest.fixture(scope="module")
def bare_python(request, tmp_path_factory):
    """Runs Python in a copy of the sources, with links to the allowed packages and to no others."""
    root = tmp_path_factory.mktemp("bare")
    venv.create(root / "venv", symlinks=True)
    [packages] = root.glob("venv/lib/*/site-packages")
    for distribution in with_their_needs(["torch", "triton", "transformers"]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    for folder in ("src", "benchmarks"):
        source = request.config.rootpath / folder
        shutil.copytree(source, root / folder, ignore=shutil.ignore_patterns("*.so"))
    env = os.environ | {"PYTHONPATH": "src", "HF_HUB_OFFLINE": "1"}
    del env["TRITON_INTERPRET"]

    def run(*arguments):
        command = [root / "venv/bin/python", *map(str, arguments)]
        done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_engine_loads_a_model_and_an_adapter_and_generates(bare_python, tiny, tmp_path, ranks):
    save_adapter(tmp_path, tiny)
    chat = Chat([{"role": "user", "content": "the quick brown fox"}])
    with open_engine(tiny) as engine:
        engine.load_adapter("x", tmp_path)
        expected = engine.generate(chat, SamplingParams(max_tokens=8, seed=1), adapter="x").text
    assert json.loads(bare_python("-c", GENERATE, tiny, tmp_path, ranks, *ABSENT)) == expected


@pytest.mark.slow
def test_gpu_check_and_the_gpu_modules_import(bare_python):
    assert "--forms" in bare_python("-c", IMPORT)


@pytest.mark.slow
def test_the_whole_of_gpu_check_runs(bare_python, tmp_path):
    out = tmp_path / "results.jsonl"
    flags = ["--tiny", "--device", "cpu", "--forms", "int4", "--layers", 1, "--out", out]
    flags += ["--checks", "accuracy"]
    assert bare_python("benchmarks/gpu_check.py", *flags).endswith("\npassed\n")
    results = [json.loads(line) for line in out.read_text().splitlines()]
    assert [result["passed"] for result in results] == [True] * 13
    for result in results:
        assert (result["form"], result["layers"], result["device"]) == ("int4", 1, "cpu")
        for name in ("torch", "triton", "transformers"):
            assert result[name] == metadata.version(name)
