"""The kinds of device, and the choice of one. `device/runtime.py` is what talks to them."""

import logging
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Platform:
    name: str  # As PyTorch names the device.
    backend: str  # Unless --backend says otherwise.
    has_own_memory: bool = False
    graph_class: str | None = None  # In PyTorch's module for the device, if that release has it.
    install: str = "install Playhead with its 'torch' extra"
    largest_tensor: int = 1 << 62  # In numbers.


PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("cpu", "cpu"),
        Platform("cuda", "triton", True, "CUDAGraph", "install Playhead with its 'cuda' extra"),
        Platform("xpu", "triton", True, "XPUGraph", "install PyTorch's build for XPU"),
        Platform("mps", "torch", largest_tensor=(1 << 31) - 1),
    )
}
DEVICES = ("auto", *PLATFORMS)

_NVIDIA_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")


def choose_platform(device: str, backend: str) -> Platform:
    """Importing PyTorch takes seconds, so it is asked only where there is a sign of a GPU."""
    if device != "auto" or backend == "cpu":
        return PLATFORMS["cpu" if device == "auto" else device]
    nvidia, version = any(Path(file).exists() for file in _NVIDIA_FILES), _torch_version()
    for name, likely in (("cuda", nvidia), ("xpu", "xpu" in version)):
        if likely and version:
            from playhead.backends.device.runtime import is_available

            if is_available(name):
                return PLATFORMS[name]
    if nvidia and (not version or "+cpu" in version):
        log.warning("running on the CPU; for the NVIDIA GPU, %s", PLATFORMS["cuda"].install)
    return PLATFORMS["cpu"]


def _torch_version() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""
