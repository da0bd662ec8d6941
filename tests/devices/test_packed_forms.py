"""Code tables, odd widths, minimums and two-level scales, as devices hold and multiply them."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from playhead.backends.device.runtime import Runtime
from playhead.backends.device.sizes import weight_bytes
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton import trials
from playhead.backends.triton.kernels.quantised import _two_at_a_time
from playhead.backends.triton.products import problem_of
from playhead.backends.triton.rowwise import embed_launches
from playhead.backends.triton.table import TileTable
from playhead.backends.triton.target import current_target
from playhead.graph.ops import Weight
from tests.devices.test_products import INPUTS, OUTPUTS, multiply
from tests.support.coded import E2M1, FORMS, random_coded
from tests.support.hardware import DEVICE, ON_GPU


def on_device(quantised):
    shape = len(quantised.output_bits), len(quantised.input_bits)
    weight = Weight("weight", shape, quantised.dtype, quantised.packing)
    matrix = DeviceWeights(Runtime(PLATFORMS[DEVICE]), lambda _: quantised, 1).matrix(weight)
    assert matrix.data.nbytes + matrix.scales.nbytes <= weight_bytes(weight)
    return matrix


@pytest.mark.on_device
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_held_without_loss(name):
    whole, values = random_coded(name, 24, 768)
    for share in (range(768), range(384, 768), [*range(40, 200), *range(272, 600)]):
        found = on_device(whole.take(share, 1)).floats().cpu()
        np.testing.assert_allclose(found, values[:, share], rtol=2**-23)
    if name.endswith("FP4"):
        matrix = on_device(whole)
        held_bits = 8 * (matrix.data.nbytes + matrix.scales.nbytes) / values.size
        assert held_bits < 1.01 * FORMS[name].stored_bits


@pytest.mark.on_device
@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "Q4_K", "Q5_K", "Q6_K"])
def test_tiles_and_the_library_agree_with_the_weights(name):
    quantised, values = random_coded(name, OUTPUTS, INPUTS)
    matrix, table = on_device(quantised), TileTable(current_target())
    for dtype in [torch.float16, torch.bfloat16][: 1 + ON_GPU]:
        for rows in (2, 24, 56, 100, 300) if ON_GPU else (2,):
            x = torch.randn(rows, INPUTS).to(dtype)
            expected = x.double().numpy() @ values.T
            for choice in (table.own(problem_of(matrix, x, rows))._replace(fill=16), "mm"):
                found = multiply(x.to(DEVICE), matrix, None, choice).numpy()
                error = abs(found - expected).max() / abs(expected).max()
                assert error < 2 * torch.finfo(dtype).eps, (rows, choice)


@pytest.mark.on_device
@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "Q4_K", "Q5_K", "Q6_K"])
def test_an_embedding_looks_up_its_rows(name):
    quantised, values = random_coded(name, 7, 288)
    table, ids = on_device(quantised), [6, 2, 7]  # The last is one that only an adapter has.
    step = {"history": ids, "token_seats": [0] * 3, "token_positions": [0, 1, 2], "counts": [3]}
    out = torch.full((3, 288), torch.nan, device=DEVICE)
    frame = SimpleNamespace(
        rows=3,
        buffers={key: torch.tensor(own, device=DEVICE).int() for key, own in step.items()},
        memory=SimpleNamespace(view=lambda value: out),
        adapters=lambda op: {"pool": None, "adapters": None, "site": 0},
        capacity=SimpleNamespace(context=3),
    )
    for launch in embed_launches(SimpleNamespace(outputs=[None], alias=None), table, frame):
        launch()
    np.testing.assert_allclose(out.cpu(), [*values[ids[:2]], np.zeros(288)], atol=1e-6)


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "Q4_K", "Q6_K"])
def test_tuning_makes_matrices_that_are_held_as_real_ones_are(name, monkeypatch):
    monkeypatch.setattr(trials, "_MOST_LAUNCHES", 1)
    quantised, _ = random_coded(name, 8, 288)
    shape = trials.Shape(Weight("", (8, 288), quantised.dtype, quantised.packing))
    [made], real = trials.random_matrices(shape, torch.float16, "cpu"), on_device(quantised)
    forms = [(m.kind, m.group, m.data.shape, m.scales.shape) for m in (made, real)]
    assert forms[0] == forms[1]
    assert 0 < made.floats().abs().max() < 1


def run_ptx(ptx, dtype, *operands):
    """Runs the few instructions that unpack weights, which Triton's interpreter cannot."""
    registers = {f"${i + 1}": each for i, each in enumerate(operands)}

    def halves(words):
        return words.int().view(dtype).double()

    for op, target, *sources in (re.findall(r"[^\s,]+", line) for line in ptx.split(";")[1:-1]):
        a, b, c, *_ = [
            registers[name] if name in registers else torch.tensor([int(name, 0)])
            for name in (*sources, "0", "0")
        ]
        if op.startswith("fma"):
            a, b, c = map(torch.Tensor.contiguous, torch.broadcast_tensors(a, b, c))
            result = (halves(a) * halves(b) + halves(c)).to(dtype).view(torch.int32).long()
        else:
            assert op != "lop3.b32" or sources[3] == "0xEA"
            results = {"mov": a, "shl": a << b % 32, "shr": a >> b % 32, "and": a & b}
            result = (results | {"lop3": a & b | c})[op.partition(".")[0]]
        registers[target] = result & 0xFFFFFFFF
    return halves(registers["$0"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["int4", "affine4", "mxfp4", "fp8"])
def test_the_assembly_gives_every_code_its_value(kind, dtype):
    def twice(number):
        return torch.full((2,), number, dtype=dtype).view(torch.int32).long() & 0xFFFFFFFF

    bits, words = 8 if kind == "fp8" else 4, torch.arange(1 << 16)
    levels = torch.tensor(E2M1) if kind == "mxfp4" else torch.arange(16.0) - 8
    if kind == "fp8":
        levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    zero = twice(-8 - (1024 if dtype == torch.float16 else 128))
    pairs = words[::2] | words[1::2] << 16
    for field in range(16 // bits):
        ptx = _two_at_a_time(kind, field, dtype == torch.float16)
        found = run_ptx(ptx, dtype, pairs, zero, twice(0.5), twice(3))
        expected = 0.5 * levels[words >> bits * field & (1 << bits) - 1] + 3 * (kind == "affine4")
        assert torch.equal(found[~expected.isnan()], expected[~expected.isnan()].double())
