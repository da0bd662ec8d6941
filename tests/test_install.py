"""The base install, alone in a fresh venv: the test dependencies can hide a wrong version range."""

import subprocess
import sys
import zipfile

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.servers import launched


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_is_small_and_serves_with_no_compiler(
    request, tmp_path, monkeypatch
):
    root, venv = request.config.rootpath, tmp_path / "venv"
    source = f"git+{root.as_uri()}" if (root / ".git").exists() else root
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", source], check=True)
    [wheel] = tmp_path.glob("playhead-*-cp311-abi3-*.whl")
    assert "playhead/backends/cpu/_native.abi3.so" in zipfile.ZipFile(wheel).namelist()
    monkeypatch.setenv("PATH", str(venv / "bin"))  # From here on there is no compiler.
    subprocess.run([*pip, "install", "--only-binary=:all:", wheel], check=True)

    installed = {path.name for path in venv.glob("lib/*/site-packages/*")}
    assert "tokenizers" in installed
    assert not installed & {"torch", "transformers"}
    assert sum(path.lstat().st_size for path in venv.rglob("*")) < 300e6

    with launched(SMOLLM2, program=[venv / "bin/playhead", "serve"]) as server:
        question = {"role": "user", "content": "What is the capital of France?"}
        reply = server.client.chat.completions.create(
            model=SMOLLM2, messages=[question], temperature=0
        )
        metrics = server.http.get("/metrics").text
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason == "stop"
    assert f"playhead_graph_replays_total {reply.usage.completion_tokens}.0" in metrics
    assert "playhead_eager_steps_total 0.0" in metrics

    refused = subprocess.run(
        [venv / "bin/playhead", "chat", SMOLLM2, "--backend", "torch"],
        capture_output=True,
        text=True,
    )
    assert refused.returncode == 1
    assert "'torch' extra" in refused.stderr
