"""The device that `pytest --device` has chosen, and what the machine has installed."""

import os
from importlib.util import find_spec

DEVICE = os.environ.get("PLAYHEAD_TEST_DEVICE", "cpu")
ON_GPU = DEVICE != "cpu"
HAS_NATIVE = bool(find_spec("playhead.backends.cpu._native"))
BACKENDS = ["cpu"] * (HAS_NATIVE and not ON_GPU) + ["torch", "triton"]

# A GPU computes as a CPU does unless a test says otherwise, so that one tolerance serves both. Each
# bucket may cost compilations, and a dozen workers share the memory.
_ON_A_GPU = {
    "device": DEVICE,
    "dtype": "float32",
    "kv_cache_dtype": "float16",
    "cuda_graph_bs": (8,),
    "cuda_graph_bs_prefill": (128,),
    "device_memory": 4 << 30,
    "threads": 1,
}
ENGINE_DEFAULTS = _ON_A_GPU if ON_GPU else {}


def is_interpreted(backend):
    """Whether a test must keep its prompts short."""
    return backend == "triton" and not ON_GPU


def cpu_kernel_tables():
    """Those that this CPU can run. A GPU image may lack the native extension, and then has none."""
    if not HAS_NATIVE:
        return []
    from playhead.backends.cpu import _native

    return _native.runnable_kernels()
