"""The recurrent layers' Triton kernels, against Transformers' own functions."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from playhead.backends.triton import recurrent, tiles
from playhead.backends.triton.recurrent_lists import RecurrentLists
from playhead.backends.triton.recurrent_sizes import CHUNK, RecurrentSizes
from playhead.step import Capacity, ranges
from playhead.step_buffers import StepBuffers
from tests.support.recurrent import Layer, MambaLayer, Recorded, some_ids, with_drafts


def largest_error(found, expected):
    return ((found - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("layer", "dtype", "tolerance"),
    [
        (Layer(2, 4, 12, 20, bias=True, in_parts=True), "float32", 1e-5),
        (Layer(1, 1, 128, 16, taps=2, silu=False), "bfloat16", 0.015),
        (Layer(), "float16", 0.002),
        (Layer(1, 2, 12, 10, by_channel=True), "float32", 1e-5),
        pytest.param(
            Layer(1, 1, 32, 16, by_channel=True, lower_bound=-5),
            "bfloat16",
            0.015,
            marks=pytest.mark.slow,
        ),
        (MambaLayer(2, 4, 12, 20, bias=True), "float32", 1e-5),
        pytest.param(
            MambaLayer(1, 1, 128, 16, step_limits=(0.05, 2)),
            "bfloat16",
            0.015,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_chunks_and_single_tokens_in_one_batch_match_transformers(layer, dtype, tolerance):
    recorded = Recorded(layer, "triton", dtype=dtype, tokens=128)
    sequences = {2: some_ids(135), 0: some_ids(21, 1)}
    results = recorded.in_chunks(sequences, {2: [2, 30, 134], 0: [1, 19]})
    for seat, ids in sequences.items():
        assert largest_error(results[seat], layer.expected(ids)) < tolerance


@pytest.mark.on_device
def test_chunks_of_one_repeated_token_are_solved_stably():
    """Equal keys with beta at 1 are the worst case for the inverse."""
    layer, ids = Layer(1, 1), [7] * CHUNK
    layer.weights["inputs.weight"][7, -2:] = torch.tensor([-20, 20])
    [found] = (
        Recorded(layer, "triton", dtype="bfloat16", tokens=CHUNK)
        .run({0: (ids, 0, 0, CHUNK)})
        .values()
    )
    assert largest_error(found, layer.expected(ids)) < 0.02


@pytest.mark.on_device
@pytest.mark.parametrize(
    "layer",  # The first is so small that each head's log takes a piece.
    [Layer(1, 2, 4, 6), Layer(1, 2, 4, 6, by_channel=True), MambaLayer(1, 2, 4, 6)],
)
def test_drafts_that_are_taken_back_leave_no_trace(layer, monkeypatch):
    monkeypatch.setattr(recurrent, "_STEPPED_SHARE", 1)
    monkeypatch.setattr(tiles, "PROGRAMS", 4)  # So that a program takes two spans.
    recorded = Recorded(layer, "triton", lookahead=3, tokens=20)
    for ids, rows in with_drafts(recorded, 3, steps=8):
        assert largest_error(rows, layer.expected(ids)[-len(rows) :]) < 1e-4
    # A span that is long enough for chunks, but has a log to write and then one to read.
    ids = some_ids(34)
    recorded.run({0: (ids[:17], 0, 0, 15)})
    assert largest_error(recorded.run({0: (ids, 17, 15, 34)})[0], layer.expected(ids)[17:]) < 1e-4


@pytest.mark.on_device
def test_no_cut_or_log_changes_a_bit_of_deterministic_inference():
    recorded = Recorded(Layer(1, 1), "triton", 2, "bfloat16", tokens=24, deterministic=True)
    ids = some_ids(20)
    whole = recorded.run({0: (ids, 0, 0, 20)})[0]
    recorded.run({1: ([*ids[:2], 0], 0, 0, 1), 0: (ids[:1], 0, 0, 1)})
    assert torch.equal(recorded.run({1: (ids, 2, 1, 20)})[1], whole[2:])


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(1, 150)), min_size=1, max_size=5))
def test_the_lists_cover_each_token_once_within_the_grids_of_the_tightest_bucket(spans):
    starts, lengths = np.array(spans).T
    tokens, seats = lengths.sum(), np.arange(len(spans))
    step = StepBuffers(Capacity(tokens, rows=1, seats=5, context=350, blocks=1))
    step.counts[:2] = tokens, len(spans)
    step.sequence_offsets[seats + 1] = lengths.cumsum()
    step.token_seats[:], step.token_positions[:] = seats.repeat(lengths), ranges(starts, lengths)
    step.state_from[seats], step.state_to[seats] = starts, starts + lengths
    lists = RecurrentLists(step, RecurrentSizes(seats=5, is_chunked=True), tokens)
    lists.update()

    tiles, chunks = lists.arrays["conv_tiles"], lists.arrays["chunks"]
    assert ranges(tiles[:, 0] + tiles[:, 4], tiles[:, 5]).tolist() == [*range(tokens)]
    for long in (chunks, lists.arrays["chunked_spans"]):
        firsts, counts = np.concatenate([long[:, :2], lists.arrays["stepped_spans"][:, :2]]).T
        assert sorted(ranges(firsts, counts)) == [*range(tokens)]
    assert (step.token_positions[chunks[:, 0]] % CHUNK + chunks[:, 1] <= CHUNK).all()
