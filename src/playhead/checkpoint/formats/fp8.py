"""FP8 (e4m3), with a scale for the whole tensor, for each output or for each block."""

import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import Parts, Scheme, skipped_modules
from playhead.checkpoint.quantised import Quantised, row_major_bits
from playhead.checkpoint.tensors import Floats
from playhead.step import ceil_div

Block = tuple[int, int]  # The outputs and the inputs that share a scale.


class Fp8:
    name = "fp8"

    def __init__(self, config: Config) -> None:
        config.expect("fmt", "e4m3", "float8_e4m3fn")
        self._blocks = read_block(config, "weight_block_size")
        skipped = ("lm_head", *skipped_modules(config, "modules_to_not_convert", "ignored_layers"))
        group = self._blocks[0][1] if self._blocks else -1
        self.scheme = Scheme("fp8", group, wide_scales=True, skipped=skipped)

    def open(self, parts: Parts) -> Quantised | None:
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
    part = "weight_scale_inv" if parts.find("weight_scale_inv") else "weight_scale"
    scales, group = block_scales(parts, part, blocks)
    bits = row_major_bits(parts.outputs, parts.inputs, 8, parts.inputs)
    return Quantised("fp8", read, *bits, np.arange(parts.inputs) // group, scales)


def block_scales(parts: Parts, part: str, blocks: Iterable[Block]) -> tuple[Floats, int]:
    """Reads the [output, group] scales and a group's size, by the block that fits the tensor."""
    scales, outputs, inputs = parts.scales(part), parts.outputs, parts.inputs
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    fitting = {
        (min(height, outputs), min(width, inputs))
        for height, width in (*blocks, (outputs, inputs), (1, inputs))
        if scales.shape == (ceil_div(outputs, height), ceil_div(inputs, width))
    }
    if len(fitting) != 1:
        parts.refuse(part, f"is {scales.shape}, which does not fit one scheme of config.json")
    [(height, width)] = fitting
    return scales[np.arange(outputs) // height], width
