"""Each backend turns a graph into something that can be replayed."""

from playhead.backends.contract import Backend
from playhead.errors import SettingsError

BACKENDS = ("cpu", "torch")


def open_backend(name: str, threads: int, cpu_kernels: str | None = None) -> Backend:
    if name == "cpu":
        from playhead.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, cpu_kernels)
    try:
        from playhead.backends.torch.backend import TorchBackend
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"--backend torch needs {error.name}: install Playhead with its 'torch' extra"
        ) from error
    return TorchBackend(threads)
