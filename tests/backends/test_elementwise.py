"""Each function of `Elementwise` in each kernel table, against float64 over its whole range."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from playhead.backends.cpu import _native
from playhead.graph.ops import ElementwiseStep
from playhead.step import Capacity
from playhead.step_buffers import StepBuffers

SIZES = np.geomspace(1e-20, 80, 3000)
EDGES = [0, 1, 1e30, 2**23 - 0.5, 2**23 + 1, 2**31, np.inf, np.nan]
X = np.array([sign * x for sign in (1, -1) for x in (*SIZES, *EDGES)], np.float32)

FUNCTIONS = {
    "clamp": lambda x: x.clamp(-0.5, 2),
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": lambda x: x * torch.sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
    "tanh": torch.tanh,
    "exp": lambda x: x.clamp(max=88).exp(),  # The kernels' stops short of infinity.
    "softplus": lambda x: functional.softplus(x, threshold=100),
    "sqrt": torch.sqrt,
    "log": torch.log,
    "floor": torch.floor,
}


def native(table, steps, x, weights=()):
    buffers = StepBuffers(Capacity(tokens=1, rows=1, seats=1, context=2, blocks=1))
    buffers.counts[:2] = buffers.sequence_offsets[1] = 1
    slots = _native.AdapterSlots(_native.Device(table, 2), 1, 1, 1)
    body, out = _native.Recording(slots, buffers, 1, _native.Part.body), np.empty_like(x)
    body.append("elementwise", [x[None]], [out[None]], {"steps": steps, "weights": weights})
    body.replay()
    return out


@pytest.mark.parametrize("table", _native.runnable_kernels())
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_is_within_a_few_roundings_and_keeps_nan(table, kind):
    x = X[~(X < -1e6)] if kind in ("silu", "gelu") else X
    found = native(table, [ElementwiseStep("input"), ElementwiseStep(kind, low=-0.5, high=2)], x)
    expected = FUNCTIONS[kind](torch.from_numpy(x).double())
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-8 if kind == "gelu" else 1e-37)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([], "no steps"),
        ([ElementwiseStep("input")] * 33, "too many"),
        ([ElementwiseStep("input", 1)], "an input is missing"),
        ([ElementwiseStep("weight", -1)], "a weight is missing"),
        ([ElementwiseStep("weight", 0)], "does not divide"),
        ([ElementwiseStep("input"), ElementwiseStep("add", 0, 1)], "reads a later one"),
        ([ElementwiseStep("input"), ElementwiseStep("sin")], "unknown"),
    ],
)
def test_steps_that_would_read_out_of_bounds_are_refused(steps, message):
    with pytest.raises(ValueError, match=message):
        native("baseline", steps, np.zeros(8, np.float32), [np.zeros(3, np.float32)])
