"""MXFP4 and NVFP4: e2m1 codes, two to a byte, with a byte for the scale of each small group."""

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import ROUTED_EXPERTS, UNQUANTISED, Parts, Scheme
from playhead.checkpoint.quantised import Factors, Quantised, row_major_bits
from playhead.step import ceil_div

MXFP4 = Scheme("fp4", 32, scale_type="e8m0")
NVFP4 = Scheme("fp4", 16, wide_scales=True, scale_type="e4m3")
GROUP_SIZES = (16, 32)


class Mxfp4:
    """gpt-oss's format. Only experts are quantised, and `layouts.py` has split their stacks."""

    name = "mxfp4"

    def __init__(self, config: Config) -> None:
        self.scheme = UNQUANTISED._replace(special=((ROUTED_EXPERTS, MXFP4),))

    def open(self, parts: Parts) -> Quantised | None:
        if not parts.find("weight_packed"):
            return None
        return open_fp4(parts, "weight_packed", "weight_scale")


def open_fp4(
    parts: Parts, codes: str, scales: str, global_scale: str | None = None, divides: bool = False
) -> Quantised:
    """Describes a weight by the names of its tensors. The scales' type tells the two kinds apart.

    e4m3 scales need the module's `global_scale`, which multiplies them or `divides` them.
    """
    outputs, inputs = parts.outputs, parts.inputs
    row_bytes = ceil_div(inputs, 2)
    stored = parts.take(codes, ["uint8", "int8"], (outputs, row_bytes))
    grid, scale_type = parts.byte_scales(scales, with_e4m3=global_scale is not None)
    fitting = [size for size in GROUP_SIZES if grid.shape == (outputs, ceil_div(inputs, size))]
    if not fitting:
        parts.refuse(scales, f"is {grid.shape}; it must have one for each 16 or 32 inputs")
    factors = None
    if global_scale and scale_type == "e4m3":
        value = parts.scales(global_scale)
        if value.size != 1 or (divides and abs(value.item()) < 1e-30):
            parts.refuse(global_scale, "must be one number, which is not zero if it divides")
        factor = 1 / value.item() if divides else value.item()
        factors = Factors(grid.shape[1], np.full((outputs, 1), factor, np.float32))
    return Quantised(
        "fp4",
        lambda: stored.read().bytes(),
        *row_major_bits(outputs, inputs, 4, row_bytes),
        groups=np.arange(inputs) // fitting[0],
        scales=grid,
        scale_type=scale_type,
        factors=factors,
    )
