"""Each backend turns a graph into something that can be replayed."""

from dataclasses import dataclass

from playhead.backends.contract import Backend
from playhead.backends.platforms import Platform
from playhead.errors import SettingsError

BACKENDS = ("auto", "cpu", "triton", "torch")


@dataclass(frozen=True)
class Choices:
    """The settings that a backend is made with."""

    threads: int
    cpu_kernels: str | None = None
    compiles: bool = False
    eager: bool = False
    deterministic: bool = False
    exact: bool = False  # The cpu backend rounds no activation below float32.


def make_backend(name: str, platform: Platform, choices: Choices) -> Backend:
    """Returns a backend that can size a model. Only `open` and `record` need PyTorch."""
    name = platform.backend if name == "auto" else name
    if (name == "cpu" != platform.name) or (name, platform.name) == ("triton", "mps"):
        raise SettingsError(f"--backend {name} has no kernels for --device {platform.name}")
    if name == "cpu":
        from playhead.backends.cpu.backend import CpuBackend

        return CpuBackend(choices.threads, choices.cpu_kernels, choices.exact)
    if name == "triton":
        from playhead.backends.triton.backend import TritonBackend

        return TritonBackend(platform, choices.threads, choices.eager, choices.deterministic)
    if choices.deterministic:
        raise SettingsError(
            "--enable-deterministic-inference is not supported by the torch backend, whose "
            "logprobs vary a little with the batch; leave it out, or use --backend triton or cpu"
        )
    from playhead.backends.torch.backend import TorchBackend

    return TorchBackend(platform, choices.threads, choices.compiles and not choices.eager)
