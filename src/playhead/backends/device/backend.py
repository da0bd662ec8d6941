"""The part of a backend that is the same on every PyTorch device."""

import gc
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from playhead.backends.contract import DeviceMemory, Exchange, Layout, Program, ReadWeight
from playhead.backends.device import sizes
from playhead.backends.platforms import Platform
from playhead.errors import SettingsError
from playhead.graph.ops import Graph, Weight

if TYPE_CHECKING:
    from playhead.backends.device.runtime import Runtime


class DeviceBackend(ABC):
    """The base of the torch and triton backends."""

    name: str
    pads_steps = True
    steps_in_flight = 2

    def __init__(self, platform: Platform, threads: int) -> None:
        self.platform = platform
        self.threads = threads
        self.description = f"{self.name} on {platform.name}"

    @property
    def kernels(self) -> str:
        return self.description

    @cached_property
    def runtime(self) -> "Runtime":
        """The device that was current when the backend was first opened."""
        from playhead.backends.device.runtime import Runtime

        return Runtime(self.platform)

    def open(self) -> DeviceMemory | None:
        if not find_spec("torch"):
            flag = f"--backend {self.name}"
            if self.platform.name != "cpu":
                flag = f"--device {self.platform.name}"
            raise SettingsError(f"{flag} needs torch: {self.platform.install}")
        self.description = f"{self.name} on {self.runtime.description}"
        return self.runtime.memory()

    def close(self) -> None:
        if self.platform.has_own_memory:
            self.runtime.release_graphs()
            gc.collect()
            self.runtime.release_spare_memory()

    def record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None = None) -> Program:
        with self.runtime.loading():
            program = self._record(layout, read, exchange)
        return replace(program, get_ready=self.runtime.loading()(program.get_ready))

    @abstractmethod
    def _record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None) -> Program: ...

    def graph_bytes(self, layout: Layout) -> int:
        return 0

    def weight_bytes(self, weight: Weight) -> int:
        return sizes.weight_bytes(weight)

    def bytes_read(self, weight: Weight) -> int:
        return self.weight_bytes(weight)

    def cache_dtype(self, graph: Graph, dtype: str) -> str:
        """Chooses float16 on a CPU, as it rounds float32 least, and else the activations' type."""
        return "float16" if self.platform.name == "cpu" else dtype

    def block_bytes(self, size: int) -> int:
        return size
