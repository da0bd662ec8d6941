"""Random matrices of every packed form, beside their values as worked out from their parts."""

from typing import NamedTuple

import numpy as np
import torch

from playhead.checkpoint.quantised import Factors, Quantised

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]
NL4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


class Form(NamedTuple):
    dtype: str
    stored_bits: float  # For each weight, in the format that has this form.
    group: int = 32
    scale_type: str = "float"
    span: int = 0  # In inputs.
    has_minimums: bool = False


FORMS = {
    "Q4_1": Form("int4", 5, has_minimums=True),
    "Q5_0": Form("int5", 5.5),
    "Q5_1": Form("int5", 6, has_minimums=True),
    "Q4_K": Form("int4", 4.5, 32, "int8", 256, has_minimums=True),
    "Q5_K": Form("int5", 5.5, 32, "int8", 256, has_minimums=True),
    "Q6_K": Form("int6", 6.5625, 16, "int8", 256),
    "Q8_0": Form("int8", 8.5),
    "IQ4_NL": Form("nl4", 4.5),
    "IQ4_XS": Form("nl4", 4.25, 32, "int8", 256),
    "MXFP4": Form("fp4", 4.25, 32, "e8m0"),
    "NVFP4": Form("fp4", 4.5, 16, "e4m3", 1 << 20),
}


def random_coded(name, outputs, inputs, seed=0):
    """Returns a `Quantised`, and its values in float64, which are of about the size 1."""
    form, rng = FORMS[name], np.random.default_rng(seed)
    bits, groups = int(form.dtype[-1]), np.arange(inputs) // form.group
    numbers = rng.integers(1 << bits, size=(outputs, inputs), dtype=np.uint8)
    numbers[0], numbers[1] = (1 << bits) - 1, 7  # The largest sums.
    levels = {"fp4": E2M1, "nl4": NL4}.get(form.dtype)
    if levels is None:
        levels = np.arange(1 << bits) - (0 if form.has_minimums else 1 << bits - 1)
    unit = 2.0 ** -np.ceil(np.log2(np.abs(levels).max()))
    grid = outputs, groups[-1] + 1
    scales, factors, values = _scales(form, grid, unit, rng)
    values = np.array(levels, np.float64)[numbers] * values[:, groups]
    minimums = minimum_factors = None
    if form.has_minimums:
        minimums, minimum_factors, added = _scales(form, grid, -0.5, rng)
        values += added[:, groups]
    places = 8 * np.arange(inputs)
    quantised = Quantised(
        form.dtype,
        numbers.ravel,
        8 * inputs * np.arange(outputs),
        places,
        groups,
        scales,
        high_bits=places + 4 if bits in (5, 6) else None,
        minimums=minimums,
        scale_type=form.scale_type,
        factors=Factors(form.span // form.group, factors, minimum_factors) if form.span else None,
    )
    return quantised, values


def _scales(form, grid, size, rng):
    """Returns what is stored of some scales, their factors, and their values."""
    if form.scale_type == "float":
        stored = (size * rng.uniform(0.5, 2, grid)).astype(np.float16)
        return stored, None, stored.astype(np.float64)
    if form.scale_type == "e8m0":
        stored = rng.integers(123, 127, grid, np.uint8)
        return stored, None, 2.0 ** (stored - 127.0)
    owners = np.arange(grid[1]) * form.group // form.span
    factors = size * rng.uniform(0.5, 2, (grid[0], owners[-1] + 1))
    if form.scale_type == "e4m3":
        stored, factors = rng.integers(127, size=grid, dtype=np.uint8), np.float32(factors / 256)
        values = torch.from_numpy(stored).view(torch.float8_e4m3fn).double().numpy()
    else:
        stored = values = rng.integers(0 if form.has_minimums else -64, 64, grid, np.int8)
        factors = np.float16(factors / 32)
    return stored, factors, values * factors.astype(np.float64)[:, owners]
