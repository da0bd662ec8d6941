"""FP8 (e4m3), with a scale for the whole tensor, for each output or for each block."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.fp4 import MXFP4, open_fp4
from playhead.checkpoint.formats.parts import (
    E8M0_DTYPES,
    ROUTED_EXPERTS,
    Parts,
    Scheme,
    skipped_modules,
)
from playhead.checkpoint.quantised import CODE_TABLES, Quantised, row_major_bits
from playhead.checkpoint.tensors import Array
from playhead.step import ceil_div

Block = tuple[int, int]  # The outputs and the inputs that share a scale.

MXFP8 = Scheme("fp8", 32, scale_type="e8m0")


class Fp8:
    name = "fp8"

    def __init__(self, config: Config) -> None:
        config.expect("fmt", "e4m3", "float8_e4m3fn")
        self._blocks = read_block(config, "weight_block_size")
        skipped = ("lm_head", *skipped_modules(config, "modules_to_not_convert", "ignored_layers"))
        group = self._blocks[0][1] if self._blocks else -1
        self.scheme = Scheme("fp8", group, wide_scales=True, skipped=skipped)
        # DeepSeek-V4's routed experts are MXFP4.
        field = "store_dtype" if config.has("store_dtype") else "expert_dtype"
        config.expect(field, "fp8", "fp4", "mxfp4")
        if config.text(field, "fp8") != "fp8":
            self.scheme = self.scheme._replace(special=((ROUTED_EXPERTS, MXFP4),))

    def open(self, parts: Parts) -> Quantised | None:
        stored = parts.find("weight")
        if stored and stored.dtype in ("int8", "uint8"):
            return open_fp4(parts, "weight", _scale_part(parts))
        return open_fp8(parts, self._blocks)


def read_block(config: Config, field: str) -> list[Block]:
    sizes = config.fields.get(field)
    if sizes is None:
        return []
    if isinstance(sizes, str) and (both := re.fullmatch(r"([0-9]{1,9})x([0-9]{1,9})", sizes)):
        sizes = [int(both[1]), int(both[2])]  # As compressed-tensors once wrote it.
    if not isinstance(sizes, list) or [type(n) is int and n > 0 for n in sizes] != [True, True]:
        config.refuse(field, "must be two sizes")
    return [(sizes[0], sizes[1])]


def open_fp8(parts: Parts, blocks: Iterable[Block]) -> Quantised | None:
    found = parts.find("weight")
    if not found or found.dtype != "float8_e4m3fn":
        return None
    stored = parts.take("weight", [found.dtype], (parts.outputs, parts.inputs))

    def read() -> NDArray[np.uint8]:
        codes = stored.read().bytes()
        if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
            parts.refuse("weight", "holds NaN")
        return codes

    parts.accept("input_scale", "input_scale_ub", "activation_scale")
    scales, group = block_scales(parts, _scale_part(parts), blocks)
    bits = row_major_bits(parts.outputs, parts.inputs, 8, parts.inputs)
    scale_type = "e8m0" if scales.dtype == np.uint8 else "float"
    groups = np.arange(parts.inputs) // group
    return Quantised("fp8", read, *bits, groups, scales, scale_type=scale_type)


def _scale_part(parts: Parts) -> str:
    return "weight_scale_inv" if parts.find("weight_scale_inv") else "weight_scale"


def block_scales(parts: Parts, part: str, blocks: Iterable[Block]) -> tuple[Array, int]:
    """Reads the [output, group] scales and a group's size, by the block that fits the tensor.

    They are floats, but for MXFP8's, which stay bytes.
    """
    stored, outputs, inputs = parts.find(part), parts.outputs, parts.inputs
    weight = parts.find("weight")
    if stored and stored.dtype in E8M0_DTYPES and weight and weight.dtype == "float8_e4m3fn":
        scales: Array = parts.byte_scales(part)[0]
    else:
        scales = parts.scales(part)
    if scales.ndim == 4 and scales.shape[1::2] == (1, 1):  # As Model Optimizer has its blocks'.
        scales = scales[:, 0, :, 0]
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    fitting = {
        (min(height, outputs), min(width, inputs))
        for height, width in (*blocks, (outputs, inputs), (1, inputs))
        if scales.shape == (ceil_div(outputs, height), ceil_div(inputs, width))
    }
    if len(fitting) != 1:
        parts.refuse(part, f"is {scales.shape}, which does not fit one scheme of config.json")
    [(height, width)] = fitting
    if scales.dtype == np.uint8 and width != MXFP8.group:
        scales = CODE_TABLES["e8m0"][scales]
    return scales[np.arange(outputs) // height], width
