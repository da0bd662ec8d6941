"""One PyTorch device. Only this file calls its module, such as `torch.cuda` or `torch.xpu`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from playhead.backends.contract import DeviceMemory
from playhead.backends.platforms import Platform
from playhead.errors import SettingsError


def is_available(name: str) -> bool:
    return bool(torch.get_device_module(name).is_available())


def count_devices(name: str) -> int:
    return int(torch.get_device_module(name).device_count())


def current_index(name: str) -> int:
    """Returns which of several devices this thread is using."""
    return int(torch.get_device_module(name).current_device())


def torch_dtype(name: str) -> torch.dtype:
    """Returns the type that holds a named one. FP8 is held as bytes, which every device has."""
    dtype: torch.dtype = torch.uint8 if name == "fp8_e4m3" else getattr(torch, name)
    return dtype


def device_of(platform: Platform) -> torch.device:
    if not platform.has_own_memory:
        return torch.device(platform.name)
    return torch.device(platform.name, current_index(platform.name))


class Runtime:
    """The device that was current on the thread that made this object.

    PyTorch keeps the current device for each thread, and starts each on the first. So what another
    thread launches, pins or waits for must be under `selected`.
    """

    def __init__(self, platform: Platform) -> None:
        if not is_available(platform.name):
            raise SettingsError(
                f"--device {platform.name}: PyTorch {torch.__version__} finds no such device; "
                f"check its driver, or {platform.install}"
            )
        self.platform = platform
        self.device = device_of(platform)
        self._module: Any = torch.get_device_module(platform.name)
        self._pins = self.device.type in ("cuda", "xpu")
        self._graph_class = platform.graph_class and getattr(
            self._module, platform.graph_class, None
        )
        self._graphs: list[Any] = []

    @property
    def description(self) -> str:
        if not self.platform.has_own_memory:
            return self.platform.name
        return f"{self.platform.name} ({self._module.get_device_name(self.device.index)})"

    @property
    def has_graphs(self) -> bool:
        return bool(self._graph_class)

    def memory(self) -> DeviceMemory | None:
        if not self.platform.has_own_memory:
            return None
        self.release_spare_memory()
        try:
            free, total = self._module.mem_get_info(self.device.index)
        except RuntimeError:  # An integrated XPU cannot tell, since its memory is the host's.
            return None
        return DeviceMemory(total, free)

    def selected(self) -> AbstractContextManager[object]:
        """Makes the device this thread's current one for a while."""
        if self.device.index is None:
            return nullcontext()
        context: AbstractContextManager[object] = self._module.device(self.device.index)
        return context

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Makes tensors that the step thread may write, whatever mode the caller's thread is in."""
        with self.selected(), torch.inference_mode(False):
            yield

    def release_spare_memory(self) -> None:
        if self.platform.has_own_memory:
            with self.selected():
                self._module.synchronize()
                self._module.empty_cache()

    def release_graphs(self) -> None:
        """Frees every device graph now, whoever still refers to it."""
        with self.selected():
            while self._graphs:
                self._graphs.pop().reset()

    @contextmanager
    def beside_steps(self) -> Iterator[None]:
        """Runs work, on any thread, that neither waits for the steps in flight nor delays them."""
        if not self.platform.has_own_memory:
            yield
            return
        with self.selected(), self._module.stream(self._side_stream):
            yield

    @cached_property
    def _side_stream(self) -> object:
        return self._module.Stream()

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=self.device)

    def staging(self, words: int) -> Tensor:
        """Returns host memory for `copy`. PyTorch reuses a pinned block once its copies end."""
        return torch.empty(words, dtype=torch.int32, device="cpu", pin_memory=self._pins)

    def staged(self, words: Tensor) -> Tensor:
        return words.pin_memory() if self._pins else words

    def copy(self, source: Tensor, target: Tensor) -> Tensor:
        """Copies in order with the kernels."""
        return target.copy_(source, non_blocking=self._pins)

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for all that is launched so far, and nothing later."""
        if not self.platform.has_own_memory:  # The copies have waited.
            return lambda: None
        event = self._module.Event()
        with self.selected():
            event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    @contextmanager
    def capturing(self) -> Iterator[Callable[[Callable[[], None]], Callable[[], None]]]:
        """Yields a function that turns launches into the replay of a device graph.

        Whatever else is launched meanwhile runs on the capture's stream, so that a library sets up
        its workspace for that stream before a capture needs it.
        """
        module = self._module
        pool, stream = module.graph_pool_handle(), module.Stream()
        # CUDA would otherwise fail the calls of another engine's thread meanwhile.
        options = {"capture_error_mode": "thread_local"} if self.platform.name == "cuda" else {}

        def capture(launch: Callable[[], None]) -> Callable[[], None]:
            assert self._graph_class
            graph = self._graph_class()
            self._graphs.append(graph)
            with module.graph(graph, pool=pool, stream=stream, **options):
                launch()
            replay: Callable[[], None] = graph.replay
            return replay

        module.synchronize()
        with _collector_paused(), module.stream(stream):
            yield capture
        module.synchronize()


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pauses garbage collection, which would break a capture by freeing an old device graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
