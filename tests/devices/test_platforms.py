import pytest
import torch

from playhead import SettingsError
from playhead.backends import detection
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
    monkeypatch.setattr(detection, "_NVIDIA_FILES", [__file__] * nvidia)
    monkeypatch.setattr(detection, "_torch_version", lambda: version)
    if present:
        StandIn(monkeypatch, present)
    assert detection.choose_platform("auto", backend).name == chosen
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
        assert "already fused" in engine.summary["Unneeded"]
