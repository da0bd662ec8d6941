import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _always_small(small_device):
    pass


@pytest.fixture
def gpu(monkeypatch):
    # Not above: this file may be read before --device has decided whether Triton interprets.
    from tests.support.devices import StandIn

    return StandIn(monkeypatch, "cuda")


@pytest.fixture
def tensor_cores(monkeypatch):
    """NumPy's order of sums depends on a tile's shape. A tensor core adds 16 products at a time."""
    from triton.runtime import interpreter

    def dot(self, a, b, total, *precision):
        sums = total.data
        for k in range(0, a.data.shape[1], 16):
            products = a.data[:, k : k + 16].astype(np.float64) @ b.data[k : k + 16]
            sums = (sums + products).astype(np.float32)
        return interpreter.TensorHandle(sums, total.dtype.scalar)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", dot)
