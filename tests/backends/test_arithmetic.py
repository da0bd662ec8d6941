"""The faster arithmetic that `--dtype auto` takes on a CPU, against float64 and Transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import native_shape, pack_weight, weight_bytes
from playhead.checkpoint.tensors import Tensor
from playhead.graph.ops import Packing, Weight
from playhead.step import Capacity
from playhead.step_buffers import StepBuffers
from tests.support.checkpoints import CORPUS, SMOLLM2, random_ids
from tests.support.engines import open_engine
from tests.support.reference import load_reference, reference_logprobs, scored_reply
from tests.support.rounding import form_of

TABLES = _native.runnable_kernels()
BFLOAT16, ROTATED = _native.Inputs.bfloat16, _native.Inputs.rotated
# Each form, and the error in a product of Gaussian numbers as a share of its size.
FORMS = {
    "bfloat16": ("bfloat16", BFLOAT16, 0.002),
    "int12": ("bfloat16", ROTATED, 0.001),
    "int8": ("int8", ROTATED, 0.013),
    "int4": ("int4", ROTATED, 0.077),
}


def as_tensor(weights):
    return Tensor("bfloat16", weights.bfloat16().view(torch.uint16).numpy())


def packed(device, form, weights, input_scales=None):
    """Any table can run any form, though it chooses only those that it has instructions for."""
    dtype, takes, _ = FORMS[form]
    packing = Packing(32, -(-weights.shape[1] // 32) * 32) if dtype != "bfloat16" else None
    shape = native_shape(device, Weight("w", weights.shape, dtype, packing))
    shape.takes = takes
    matrix = _native.Matrix(device, shape, np.full(device.matrix_bytes(shape), 0xFF, np.uint8))
    matrix.pack_compact(as_tensor(weights).bytes(), _native.Dtype.bfloat16, input_scales)
    return matrix


def multiply(device, matrix, outputs, x):
    buffers = StepBuffers(Capacity(len(x), 1, seats=1, context=len(x), blocks=64, adapters=0))
    buffers.counts[:2] = len(x), 1
    buffers.sequence_offsets[1] = len(x)
    buffers.token_positions[:] = range(len(x))
    slots = _native.AdapterSlots(device, 1, 1, 1)
    recording = _native.Recording(slots, buffers, 64, _native.Part.body)
    out = np.empty((len(x), outputs), np.float32)
    recording.append("linear", [x.numpy()], [out], {"modules": [("w", matrix, None)]})
    recording.replay()
    return torch.from_numpy(out)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("factor", [1, 10, 100, 1000])
def test_large_inputs_with_small_weights_cost_no_more_than_bfloat16_would(table, factor):
    device, weights, x = _native.Device(table, 1), noise(64, 1024), noise(8, 1024, seed=1)
    weights[:, 5::256] /= factor
    x[:, 5::256] *= factor
    weights = weights.half()
    weight = Weight("w", (64, 1024), "float16")
    storage = np.empty(weight_bytes(device, weight), np.uint8)
    matrix = pack_weight(device, weight, Tensor("float16", weights.numpy()), storage)
    exact = x.double() @ weights.double().T
    assert (multiply(device, matrix, 64, x) - exact).norm() / exact.norm() < 0.002


@pytest.mark.parametrize(("weight_factor", "input_factor"), [(1 / 6, 40), (6, 6)])
def test_int4_stays_accurate_on_large_inputs_whatever_their_weights(weight_factor, input_factor):
    """Scales that only evened out the columns' sizes would give 0.072 in each case."""
    device, weights, x = _native.Device(TABLES[0], 1), noise(256, 1024), noise(32, 1024, seed=1)
    weights[:, 5::64] *= weight_factor
    x[:, 5::64] *= input_factor
    weights = weights.bfloat16()
    matrix = packed(device, "int4", weights, np.empty(1024, np.float32))
    exact = x.double() @ weights.double().T
    assert (multiply(device, matrix, 256, x) - exact).norm() / exact.norm() < 0.068


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("threads", [1, 3])
def test_packing_bfloat16_loses_no_bit_of_any_number(table, threads):
    every = torch.arange(2**16).to(torch.uint16).view(torch.bfloat16)
    shuffled = every[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    usual = noise(70, 333) * torch.logspace(-30, 30, 70)[:, None]
    usual[3], usual[40, ::7], usual[41, 5] = 0, -0.0, torch.inf
    device = _native.Device(table, threads)
    for weights in (every.view(256, 256), shuffled.view(64, 1024), usual.bfloat16()):
        found = np.empty(weights.shape, np.float32)
        packed(device, "bfloat16", weights).unpack(0, found)
        assert np.array_equal(found.view(np.uint32), as_tensor(weights).floats().view(np.uint32))


def test_usual_bfloat16_weights_fill_three_quarters_of_their_room():
    device = _native.Device(TABLES[0], 1)
    if not device.dots_bfloat16:
        pytest.skip("this CPU has no bfloat16 dot product")
    weight = Weight("w", (128, 2048), "bfloat16")
    storage = np.zeros(weight_bytes(device, weight), np.uint8)
    pack_weight(device, weight, as_tensor(noise(128, 2048)), storage)
    assert 8 * len(storage) / weight.size < 16.1
    assert 12 < 8 * storage.nonzero()[0][-1] / weight.size < 12.2


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [7, 150, 1100, 2650])
def test_a_product_is_within_its_rounding_and_the_same_in_any_company(table, form, inputs):
    weights, x = noise(101, inputs).bfloat16(), noise(80, inputs, seed=1)
    x[5, 3] = 1000  # One scale for this row would leave nothing of the rest, were it not rotated.
    x[6], x[7, 2], x[8] = 0, torch.nan, x[8] * 1e-20
    one, three = _native.Device(table, 1), _native.Device(table, 3)
    found = multiply(three, packed(three, form, weights), 101, x)
    expected = x.double() @ weights.double().T
    assert not found[6].any()
    assert found[7].isnan().all()
    errors = ((found - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num()
    assert errors.mean() < FORMS[form][2]
    assert errors.max() < 2 * FORMS[form][2]

    matrix = packed(one, form, weights)
    for rows in range(1, 14):
        some = multiply(one, matrix, 101, x[:rows])
        assert torch.equal(some.nan_to_num(), found[:rows].nan_to_num())


@pytest.mark.parametrize("form", ["int12", "int8"])
def test_no_integer_sum_overflows_where_the_inputs_line_up_with_the_weights(form):
    weights = noise(4, _native.MAX_ROTATED_INPUTS).bfloat16()
    device, x = _native.Device(TABLES[0], 1), torch.cat([weights, -weights]).float()
    found, expected = multiply(device, packed(device, form, weights), 4, x), x @ weights.float().T
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.max().item())


def test_a_form_that_does_not_suit_a_matrix_is_refused():
    device, weight = _native.Device("baseline", 1), Weight("w", (4, 6), "float16")
    for wrong, takes in [
        (weight, BFLOAT16),
        (replace(weight, dtype="float32"), ROTATED),
        (replace(weight, shape=(4, _native.MAX_ROTATED_INPUTS + 1)), ROTATED),
    ]:
        shape = native_shape(device, wrong)
        shape.takes = takes
        with pytest.raises(ValueError, match="does not suit"):
            device.matrix_bytes(shape)


@pytest.mark.parametrize("table", TABLES)
def test_float32_rounds_nothing_and_shares_no_cached_prefix_with_auto(tiny, table):
    forms, roots = {}, set()
    for dtype in ("auto", "float32"):
        with open_engine(tiny, dtype=dtype, cpu_kernels=table) as engine:
            model = engine.core.model
            weights = [weight for weight in model.plan.layout.weights() if weight.is_matrix]
            forms[dtype] = {(weight.is_table, form_of(engine, weight)) for weight in weights}
            roots.add(model.identity)
    assert forms["float32"] == {(True, "floats"), (False, "floats")}
    assert (True, "rotated") not in forms["auto"]
    assert len(roots) == 2


def mean_errors(folder, ids, tables):
    """Yields the mean logprob error of Transformers in bfloat16, then of each table under auto."""

    def scores(model):
        return reference_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]

    expected = scores(load_reference(folder))
    narrow = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).eval()
    narrow.lm_head.register_forward_hook(lambda module, x, logits: logits.float())
    yield (scores(narrow) - expected).abs().mean()
    for table in tables:
        with open_engine(folder, dtype="auto", cpu_kernels=table) as engine:
            found = scored_reply(engine, ids, 0).choices[0].prompt_scores
        yield (torch.tensor([token.logprob for token in found]) - expected).abs().mean()


def test_auto_is_closer_to_float32_than_transformers_in_bfloat16(tiny):
    limit, *errors = mean_errors(tiny, random_ids(200), TABLES)
    assert max(errors) < limit


@pytest.mark.slow
def test_auto_is_closer_to_float32_than_transformers_in_bfloat16_on_smollm2():
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(" ".join(CORPUS)).input_ids
    limit, *errors = mean_errors(SMOLLM2, ids, TABLES[:2])
    assert max(errors) < limit
