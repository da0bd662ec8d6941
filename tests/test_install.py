"""The base install, alone in a fresh venv: the test dependencies can hide a wrong version range."""

import subprocess
import sys

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.servers import launched


@pytest.mark.slow
def test_a_wheel_built_from_a_git_url_is_small_and_serves(request, tmp_path, monkeypatch):
    root, venv = request.config.rootpath, tmp_path / "venv"
    source = f"git+{root.as_uri()}" if (root / ".git").exists() else root
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    pip = [venv / "bin/pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", source], check=True)
    subprocess.run([*pip, "install", *tmp_path.glob("playhead-*.whl")], check=True)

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
