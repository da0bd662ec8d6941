"""The GPU that Triton compiles for."""

from dataclasses import dataclass
from functools import cache

import triton

RELEASE = f"triton-{triton.__version__}"  # Its folder in the compile cache.


@dataclass(frozen=True)
class Target:
    """The facts about a GPU that tiles depend on."""

    sm: int  # An NVIDIA GPU's architecture, such as 90. Any other device has 0.
    multiprocessors: int


_INTERPRETER = Target(0, 2)


def current_target() -> Target:
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    return _target_of(triton.runtime.driver.active.get_current_device())


@cache
def _target_of(device: int) -> Target:
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(device)
    sm = target.arch if target.backend == "cuda" else 0
    return Target(sm, properties["multiprocessor_count"])
