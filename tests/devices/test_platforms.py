import os
import subprocess
import sys

import pytest
import torch

from playhead import SettingsError
from playhead.backends import platforms
from tests.support.devices import StandIn
from tests.support.engines import open_engine


@pytest.mark.parametrize(
    ("nvidia", "version", "present", "backend", "chosen"),
    [
        (True, "2.11.0+cu128", "cuda", "auto", "cuda"),
        (True, "2.11.0", "cuda", "torch", "cuda"),
        (True, "2.11.0", "cuda", "cpu", "cpu"),
        (False, "2.11.0+xpu", "xpu", "auto", "xpu"),
        (True, "", None, "auto", "cpu"),
        (False, "2.11.0", "mps", "auto", "cpu"),
    ],
)
def test_auto_takes_a_gpu_that_pytorch_finds(
    monkeypatch, caplog, nvidia, version, present, backend, chosen
):
    monkeypatch.setattr(platforms, "_NVIDIA_FILES", [__file__] * nvidia)
    monkeypatch.setattr(platforms, "_torch_version", lambda: version)
    if present:
        StandIn(monkeypatch, present)
    assert platforms.choose_platform("auto", backend).name == chosen
    assert ("'cuda' extra" in caplog.text) == (not version)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"device": "cuda"}, "finds no such device.*'cuda' extra"),
        ({"device": "xpu"}, "finds no such device.*build for XPU"),
        ({"device": "mps"}, "finds no such device"),
        ({"device": "cuda", "backend": "cpu"}, "no kernels for --device cuda"),
        ({"backend": "triton"}, "needs a GPU; TRITON_INTERPRET=1"),
    ],
)
def test_a_missing_device_is_one_line(tiny, monkeypatch, settings, said):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(SettingsError, match=f"^[^\n]*{said}[^\n]*$"):
        open_engine(tiny, **settings)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_compiling_is_accepted_where_kernels_are_fused_already(tiny, backend):
    with open_engine(tiny, backend=backend, enable_torch_compile=True) as engine:
        assert "already fused" in engine.loaded.summary["Unneeded"]


def test_gpu_check_runs_without_the_servers_packages_or_the_native_kernels():
    absent = [
        "fastapi",
        "uvicorn",
        "httptools",
        "prometheus_client",
        "playhead.backends.cpu._native",
    ]
    program = (
        f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
        "sys.path.insert(0, 'benchmarks'); runpy.run_module('gpu_check', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, "--tiny", "--device", "cpu", "--forms", "int4", "fp8"],
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": ok") == 4
    assert "x Transformers" in done.stdout
