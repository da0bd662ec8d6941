"""Finds the platform that `--device auto` stands for."""

import logging
from importlib import metadata
from pathlib import Path

from playhead.backends.platforms import PLATFORMS, Platform

log = logging.getLogger(__name__)

_NVIDIA_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")


def choose_platform(device: str, backend: str) -> Platform:
    """Returns the platform for `--device` and `--backend`.

    Importing PyTorch takes seconds, so it is asked only where there is a sign of a GPU.
    """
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
