"""The kinds of device. `device/runtime.py` is what talks to them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    """A kind of device, and what Playhead must know of it before PyTorch is imported."""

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
