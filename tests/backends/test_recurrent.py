"""The convolution and the scans, against Transformers' own functions."""

import pytest
import torch

from tests.support.hardware import BACKENDS, cpu_kernel_tables
from tests.support.recurrent import Layer, MambaLayer, Recorded, some_ids, with_drafts

LAYERS = {
    "odd sizes": Layer(2, 6, 21, 75, bias=True),
    "in parts": Layer(3, 3, 90, 7, taps=2, silu=False, in_parts=True),
    "real sizes": Layer(1, 2, 128, 128),
    "by channel": Layer(2, 4, 21, 75, by_channel=True),
    "bounded": Layer(2, 2, 32, 32, by_channel=True, lower_bound=-5),
    "mamba": MambaLayer(2, 6, 21, 75, bias=True),
    "mamba with limits": MambaLayer(1, 2, 128, 64, step_limits=(0.05, 2)),
}
FORMS = {table: ("cpu", {"cpu_kernels": table}) for table in cpu_kernel_tables()}
FORMS["torch"] = "torch", {}
SEQUENCES = {2: some_ids(150), 0: some_ids(41, 1), 1: some_ids(5, 2)}
ENDS = {2: [1, 2, 77, 78], 0: [33, 40], 1: [1, 2, 3, 4]}

needs_native = pytest.mark.skipif("cpu" not in BACKENDS, reason="it is about the cpu backend")


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6 * expected.abs().max().item())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_a_ragged_batch_in_odd_chunks_matches_transformers(name, form):
    layer, (backend, choices) = LAYERS[name], FORMS[form]
    results = Recorded(layer, backend, **choices).in_chunks(SEQUENCES, ENDS)
    for seat, ids in SEQUENCES.items():
        assert_close(results[seat], layer.expected(ids))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "triton"])
@pytest.mark.parametrize(
    ("name", "lookahead"),
    [("odd sizes", 1), ("odd sizes", 6), ("in parts", 16), ("by channel", 3), ("mamba", 3)],
)
def test_drafts_that_are_taken_back_leave_no_trace(name, lookahead, backend):
    layer = LAYERS[name]
    for ids, rows in with_drafts(Recorded(layer, backend, lookahead), lookahead, steps=25):
        assert_close(rows, layer.expected(ids)[-len(rows) :])


@needs_native
@pytest.mark.parametrize("table", cpu_kernel_tables())
@pytest.mark.parametrize(
    ("name", "threads"), [("odd sizes", 1), ("odd sizes", 3), ("by channel", 3), ("mamba", 3)]
)
def test_no_cut_batch_log_or_number_of_threads_changes_a_bit(name, table, threads):
    layer = LAYERS[name]
    alone = Recorded(layer, "cpu", cpu_kernels=table)
    recorded = Recorded(layer, "cpu", lookahead=4, cpu_kernels=table, threads=threads)

    def whole(ids):
        return alone.in_chunks({0: ids}, {0: []})[0]

    for seat, rows in recorded.in_chunks(SEQUENCES, ENDS).items():
        assert torch.equal(rows, whole(SEQUENCES[seat]))
    for ids, rows in with_drafts(recorded, 4, steps=40):
        assert torch.equal(rows, whole(ids)[-len(rows) :])


@pytest.mark.on_device
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_copy_of_its_blocks_resumes_a_sequence_and_no_other_block_is_written(backend):
    layer, ids = Layer(), some_ids(9)
    recorded = Recorded(layer, backend, lookahead=2, tokens=12)
    recorded.run({1: ([*ids[:4], 0], 0, 0, 3)})
    others = [0, *recorded.blocks(0), *recorded.blocks(2)]
    assert recorded.pool[others].isnan().all()
    recorded.pool[recorded.blocks(2)] = recorded.pool[recorded.blocks(1)]
    assert_close(recorded.run({2: (ids, 4, 3, 9)})[2], layer.expected(ids)[4:])


@needs_native
@pytest.mark.parametrize(("before", "after"), [(2, 8), (5, 5), (6, 8), (5, 9), (5, 4), (-1, 8)])
def test_a_state_that_is_out_of_reach_is_refused_before_anything_is_written(before, after):
    recorded = Recorded(Layer(), "cpu", lookahead=2)
    with pytest.raises(ValueError, match="step: a state"):
        recorded.run({0: (some_ids(8), 5, before, after)})
    assert recorded.pool.isnan().all()
