"""Every way to run a linear gives the product of its inputs and its dequantised weights."""

import pytest
import torch

from playhead.backends.device.runtime import Runtime
from playhead.backends.device.weights import Matrix
from playhead.backends.platforms import PLATFORMS
from playhead.backends.triton.launches import Workspace
from playhead.backends.triton.products import Product, problem_of
from playhead.backends.triton.table import TileTable
from playhead.backends.triton.target import current_target
from playhead.backends.triton.tiles import UNPACKED_ROWS, Scratch
from tests.support.hardware import DEVICE, ON_GPU

pytestmark = pytest.mark.on_device

OUTPUTS, INPUTS = (1296, 2048) if ON_GPU else (272, 512)  # The last tile of outputs is cut short.
FORMS = {
    "floats": ("floats", 0, False),
    "int4 with zeros": ("int4", 128, True),
    "int4 in small groups": ("int4", 32, False),
    "int8": ("int8", 64, True),
    "fp8 by blocks": ("fp8", 128, False),
    "fp8 by rows": ("fp8", INPUTS, False),
}


def random_matrix(form, dtype):
    """Returns a matrix, and its values as worked out from the numbers that went into it."""
    kind, group, has_zeros = FORMS[form]
    torch.manual_seed(0)
    if kind == "floats":
        values = (torch.randn(OUTPUTS, INPUTS) / 16).to(dtype)
        return Matrix(kind, values.to(DEVICE), INPUTS), values.double()
    bits, size = 4 if kind == "int4" else 8, (OUTPUTS, INPUTS // group)
    numbers = torch.randint(1 << bits, (OUTPUTS, INPUTS))
    scales = ((0.5 + torch.rand(size)) / (4 << bits)).bfloat16().float()
    zeros = torch.randint(1 << bits, size) if has_zeros else torch.full(size, 1 << bits - 1)
    centred = numbers - zeros.repeat_interleave(group, 1)
    if kind == "fp8":
        numbers[numbers % 128 == 127] = 1  # Those are NaN.
        centred = numbers.to(torch.uint8).view(torch.float8_e4m3fn).double()
    values = centred * scales.double().repeat_interleave(group, 1)
    chunks = numbers.view(OUTPUTS, -1, 16 // bits, 8)
    words = sum(chunks[:, :, i] << bits * i for i in range(16 // bits)).flatten(1).to(torch.int16)
    if has_zeros:
        scales = (scales.view(torch.int32) | zeros.int()).view(torch.float32)
    held = words.to(DEVICE), INPUTS, group, scales.T.contiguous().to(DEVICE), has_zeros
    return Matrix(kind, *held), values


def multiply(x, matrix, bias, choice):
    sizes = Scratch(0, 1 << 21, x.numel(), UNPACKED_ROWS * INPUTS, 0, 0)
    space = Workspace.of(Runtime(PLATFORMS[DEVICE]), sizes, x.dtype)
    out = torch.full((len(x), OUTPUTS), torch.nan, dtype=x.dtype, device=DEVICE)
    for _ in range(2):  # The first must leave the workspace ready for the second.
        for launch in Product(x, matrix, bias, out, space).launches(choice):
            launch()
    return out.cpu().double()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + ON_GPU])
@pytest.mark.parametrize("form", FORMS)
def test_tiles_splits_and_the_library_agree_with_the_weights(form, dtype):
    matrix, values = random_matrix(form, dtype)
    table, bias = TileTable(current_target()), torch.randn(OUTPUTS).to(dtype)
    for rows in (2, 24, 56, 100, 300) if ON_GPU else (2, 24):
        x = torch.randn(rows, INPUTS).to(dtype)
        x[-1] = torch.nan  # As padding may be.
        expected = (x.double() @ values.T + bias)[:-1]
        own = table.own(problem_of(matrix, x, rows))
        for choice in (own._replace(fill=0), own._replace(fill=16), "mm"):
            found = multiply(x.to(DEVICE), matrix, bias.to(DEVICE), choice)[:-1]
            error = (found - expected).abs().max() / expected.abs().max()
            assert error < 2 * torch.finfo(dtype).eps, (rows, choice)


def scaled_mm(x, weights, x_scales, weight_scales, out_dtype, out):
    """What `torch._scaled_mm` computes on a GPU, given scales by group."""
    group = x.shape[1] // x_scales.shape[1]
    inputs = x.float() * x_scales.repeat_interleave(group, 1)
    out.copy_(inputs @ (weights.float() * weight_scales.repeat_interleave(group, 0)))


@pytest.mark.parametrize("form", ["fp8 by blocks", "fp8 by rows"])
def test_fp8_inputs_are_rounded_each_row_by_itself(form, monkeypatch):
    matrix, values = random_matrix(form, torch.bfloat16)
    x = (torch.randn(12, INPUTS) * 10.0 ** torch.arange(-6, 6)[:, None]).bfloat16().to(DEVICE)
    x[-1] = torch.nan
    if not ON_GPU:
        monkeypatch.setattr(Product, "takes_fp8_inputs", lambda self: True)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    expected = (x.cpu().double() @ values.T)[:-1]
    errors = (multiply(x, matrix, None, "scaled_mm")[:-1] - expected).norm(dim=1)
    assert (errors / expected.norm(dim=1)).max() < (0.04 if ON_GPU else 0.1)
