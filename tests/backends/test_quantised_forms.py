"""Code tables, odd widths, minimums and two-level scales, on every kernel table of this CPU."""

import numpy as np
import pytest

from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import pack_weight, weight_bytes
from playhead.graph.ops import Weight
from playhead.step import Capacity
from playhead.step_buffers import StepBuffers
from tests.support.coded import FORMS, random_coded

TABLES = _native.runnable_kernels()
OUTPUTS, INPUTS, ROWS = 101, 768, 13
# All of the inputs; a rank's share, which cuts spans; and one that cuts groups.
SHARES = [range(INPUTS), range(384, INPUTS), [*range(40, 200), *range(272, 600)]]


def weight_of(quantised):
    shape = len(quantised.output_bits), len(quantised.input_bits)
    return Weight("weight", shape, quantised.dtype, quantised.packing)


def packed(device, quantised):
    weight = weight_of(quantised)
    return pack_weight(device, weight, quantised, np.empty(weight_bytes(device, weight), np.uint8))


def multiply(device, matrix, x, rows):
    buffers = StepBuffers(Capacity(tokens=ROWS, rows=1, seats=1, context=32, blocks=3))
    buffers.counts[:2] = rows, 1
    buffers.sequence_offsets[1] = rows
    buffers.token_positions[:] = buffers.token_slots[:] = np.arange(ROWS)
    body = _native.Recording(_native.AdapterSlots(device, 1, 8, 8), buffers, 3, _native.Part.body)
    out = np.zeros((ROWS, OUTPUTS), np.float32)
    body.append("linear", [x], [out], {"modules": [("linear", matrix, None)]})
    body.replay()
    return out[:rows]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_held_without_loss_at_about_its_stored_width(name, table):
    device, (whole, values) = _native.Device(table, 1), random_coded(name, 128, INPUTS)
    held_bits = 8 * weight_bytes(device, weight_of(whole)) / values.size
    assert held_bits < 1.03 * FORMS[name].stored_bits
    for share in SHARES:
        quantised = whole.take(range(3, 3 + OUTPUTS), 0).take(share, 1)
        found = np.empty((OUTPUTS, len(share)), np.float32)
        packed(device, quantised).unpack(0, found)
        np.testing.assert_allclose(found, values[3 : 3 + OUTPUTS, share], rtol=2**-23)
        np.testing.assert_array_equal(found, quantised.floats())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", FORMS)
def test_products_are_right_and_have_the_same_bits_in_any_batch(name, table, exact):
    device, rng = _native.Device(table, 1, exact), np.random.default_rng(1)
    whole, values = random_coded(name, OUTPUTS, INPUTS)
    for share in SHARES:
        # With 127 at the start of every 8 inputs, whole numbers are not changed by rounding.
        x = rng.integers(-127, 128, (ROWS, len(share))).astype(np.float32)
        x[:, ::8] = x[0] = 127
        x = x + exact * rng.random(x.shape, np.float32)
        matrix, expected = packed(device, whole.take(share, 1)), x @ values[:, share].T
        found = multiply(device, matrix, x, ROWS)
        np.testing.assert_allclose(found, expected, atol=2e-6 * np.abs(expected).max())
        for rows in range(1, 8):
            np.testing.assert_array_equal(multiply(device, matrix, x, rows), found[:rows])
