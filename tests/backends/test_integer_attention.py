"""Attention in 16-bit integers, which a CPU takes where the linears round their inputs to 8."""

import numpy as np
import pytest

from playhead.backends.cpu import _native
from playhead.backends.cpu.operands import Operands
from playhead.step import PAGE_SIZE, Capacity, pages_for
from playhead.step_buffers import StepBuffers
from tests.support.engines import open_engine

LENGTH, GROUP = 600, 3

pytestmark = pytest.mark.parametrize("table", _native.runnable_kernels())


def attend(table, q, k, v, window=0, chunk=LENGTH, threads=1):
    """One key head, in pages that are out of order and start with every bit set."""
    dim, blocks = k.shape[1], pages_for(LENGTH) + 1
    buffers = StepBuffers(Capacity(chunk, 1, seats=1, context=LENGTH, blocks=blocks))
    pages = np.arange(blocks - 1, 0, -1)
    buffers.page_table[0, : len(pages)] = pages
    slots = _native.AdapterSlots(_native.Device(table, threads), 1, 1, 1)
    recording = _native.Recording(slots, buffers, blocks, _native.Part.body)
    inputs = [np.zeros((chunk, x.shape[1]), np.float32) for x in (q, k, v)]
    out, found = np.empty_like(inputs[0]), []
    named = {
        "pages": np.full((blocks, 4 * PAGE_SIZE * dim + 64), 0xFF, np.uint8),
        "table": 0,
        "offset": 0,
        "dtype": _native.Dtype.float16,
        "cache_scales": None,
        "key_heads": 1,
        "head_dim": dim,
        "scale": dim**-0.5,
        "may_round": True,
        "window": window,
        "first_key": 0,
        "sinks": None,
        "two_way": False,
    }
    recording.append("attention", inputs, [out], named)
    for start in range(0, LENGTH, chunk):
        positions = np.arange(start, min(start + chunk, LENGTH))
        count, (page, within) = len(positions), divmod(positions, PAGE_SIZE)
        buffers.counts[:2], buffers.sequence_offsets[1] = (count, 1), count
        buffers.token_positions[:count] = positions
        buffers.token_slots[:count] = pages[page] * PAGE_SIZE + within
        for to, x in zip(inputs, (q, k, v), strict=True):
            to[:count] = x[positions]
        recording.replay()
        found.append(out[:count].copy())
    return np.concatenate(found)


def in_float64(q, k, v, window=0):
    dim, seen = k.shape[1], np.tri(LENGTH, dtype=bool)
    if window:
        seen &= ~np.tri(LENGTH, k=-window, dtype=bool)
    scores = q.reshape(LENGTH, GROUP, dim) @ k.T / dim**0.5
    scores = np.where(seen[:, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).reshape(LENGTH, -1)


def noise(dim):
    rng = np.random.default_rng(dim)
    return [rng.standard_normal((LENGTH, heads * dim)) for heads in (GROUP, 1, 1)]


def errors(found, expected):
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize(("dim", "window"), [(8, 0), (42, 37), (64, 0), (144, 300)])
def test_it_is_about_as_fine_as_float16_and_the_same_in_any_chunks(table, dim, window):
    q, k, v = noise(dim)
    v[::7] *= 5
    v[0] /= 100
    found = attend(table, q, k, v, window)
    assert errors(found, in_float64(q, k, v, window)).mean() < 6e-4
    for chunk, threads in ((1, 1), (2, 3), (7, 2), (100, 5)):
        assert np.array_equal(attend(table, q, k, v, window, chunk, threads), found)


@pytest.mark.parametrize("factor", [2.0**-30, 2.0**30])
def test_numbers_beyond_the_range_of_float16_lose_nothing(table, factor):
    q, k, v = noise(64)
    found = attend(table, q / factor, k * factor, v * factor) / factor
    assert errors(found, in_float64(q, k, v)).max() < 2e-3


@pytest.mark.parametrize("size", [0, *np.linspace(1, 2, 9)[1:] - 3e-4, 2 * 65400 / 65536 - 1e-4])
def test_no_sum_overflows_where_all_point_one_way(table, size):
    q, k, v = (np.full(x.shape, size) for x in noise(64))
    k[-1], v[-1] = 0, -size  # Which would stand out, if the others' scores had wrapped around.
    np.testing.assert_allclose(attend(table, q, k, v), in_float64(q, k, v), rtol=2e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("which", "qkv")
def test_a_number_that_is_not_finite_spoils_just_the_rows_that_see_it(table, which, bad):
    inputs = dict(zip("qkv", noise(16), strict=True))
    expected = attend(table, **inputs, window=50)
    inputs[which][251, 9] = bad
    expected[np.s_[251, :16] if which == "q" else np.s_[251:301]] = np.nan
    np.testing.assert_array_equal(attend(table, **inputs, window=50), expected)


@pytest.mark.parametrize(
    ("dtype", "quantization", "rounds"),
    [("auto", "int4", True), ("auto", "auto", False), ("float32", "int4", False)],
)
def test_it_serves_only_models_whose_inputs_are_rounded_to_8_bits(
    tiny, table, dtype, quantization, rounds
):
    with open_engine(tiny, cpu_kernels=table, dtype=dtype, quantization=quantization) as engine:
        device, layout = engine.core.model.backend.device, engine.core.model.plan.layout
        layers = Operands(device, layout, None, None).integer_layers
    assert layers == (set(layout.blocks.pages) if rounds and device.dots_shorts else set())
