"""The part of a backend that is the same on every PyTorch device."""

import gc
from importlib.util import find_spec

from playhead.backends.contract import DeviceMemory
from playhead.backends.device import sizes
from playhead.backends.platforms import Platform
from playhead.errors import SettingsError
from playhead.graph.ops import Weight


class DeviceBackend:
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

    def open(self) -> DeviceMemory | None:
        if not find_spec("torch"):
            flag = f"--backend {self.name}"
            if self.platform.name != "cpu":
                flag = f"--device {self.platform.name}"
            raise SettingsError(f"{flag} needs torch: {self.platform.install}")
        from playhead.backends.device.runtime import Runtime

        runtime = Runtime(self.platform)
        self.description = f"{self.name} on {runtime.description}"
        return runtime.memory()

    def close(self) -> None:
        from playhead.backends.device.runtime import Runtime

        if self.platform.has_own_memory:
            gc.collect()
            Runtime(self.platform).release_spare_memory()

    def weight_bytes(self, weight: Weight) -> int:
        return sizes.weight_bytes(weight)

    def page_bytes(self, size: int) -> int:
        return size
