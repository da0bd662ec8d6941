"""compressed-tensors. A module's scheme is the one of the config that fits its tensors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.fp4 import GROUP_SIZES, MXFP4, NVFP4, open_fp4
from playhead.checkpoint.formats.fp8 import MXFP8, Block, block_scales, open_fp8, read_block
from playhead.checkpoint.formats.parts import (
    UNQUANTISED,
    Parts,
    Scheme,
    skipped_modules,
    split_words,
)
from playhead.checkpoint.quantised import Quantised, row_major_bits
from playhead.step import ceil_div

_SIGN = np.uint8(0x80)  # Flipping it adds 128 to a signed byte.
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")
_FLOAT_LAYOUTS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized")


class CompressedTensors:
    name = "compressed-tensors"

    def __init__(self, config: Config) -> None:
        config.expect("transform_config", {})
        config.section("sparsity_config").expect("format", "dense")
        self._blocks: list[Block] = []
        self._bits: set[int] = set()
        self._symmetries: set[bool] = set()
        usual, special = UNQUANTISED, []  # Perhaps only the cache or the activations have scales.
        groups = config.section("config_groups")
        for group in map(groups.section, groups.fields):
            if not group.has("weights"):
                continue
            config.expect("format", *_LAYOUTS, *_FLOAT_LAYOUTS, "mixed-precision")
            group.expect("format", *_LAYOUTS, *_FLOAT_LAYOUTS)
            scheme, targets = self._add_scheme(group.section("weights")), group.texts("targets")
            if not targets or any(target[:1].isupper() for target in targets):
                usual = scheme  # It names a class, such as Linear.
            else:
                special.append((tuple(targets), scheme))
        skipped = skipped_modules(config, "ignore")
        if not any("lm_head" in target for targets, _ in special for target in targets):
            skipped += ("lm_head",)
        self.scheme = usual._replace(skipped=skipped, special=tuple(special))

    def _add_scheme(self, weights: Config) -> Scheme:
        weights.expect("type", "int", "float")
        weights.expect("num_bits", 4, 8)
        bits, is_float = weights.integer("num_bits", 8), weights.text("type", "int") == "float"
        if is_float and bits == 4:
            return _fp4_scheme(weights)
        weights.expect("strategy", "tensor", "channel", "group", "block")
        is_symmetric = weights.flag("symmetric", True)
        self._bits.add(bits)
        self._symmetries.add(is_symmetric)
        blocks = read_block(weights, "block_structure")
        if (group := weights.integer("group_size", -1, least=-1)) > 0:
            blocks.append((1, group))
        self._blocks += blocks
        if is_float and weights.fields.get("scale_dtype") == "torch.uint8":
            return MXFP8
        dtype, group = "fp8" if is_float else f"int{bits}", blocks[0][1] if blocks else -1
        return Scheme(dtype, group, has_zeros=not is_symmetric, wide_scales=True)

    def open(self, parts: Parts) -> Quantised | None:
        parts.accept("input_scale", "input_zero_point", "output_scale", "output_zero_point")
        packed = parts.find("weight_packed")
        if packed and packed.dtype == "uint8":
            parts.accept("input_global_scale", "weight_shape")
            names = "weight_packed", "weight_scale", "weight_global_scale"
            return open_fp4(parts, *names, divides=True)
        if packed:
            words = {bits: ceil_div(parts.inputs * bits, 32) for bits in self._bits}
            bits = next((bits for bits in words if packed.shape[1:] == (words[bits],)), 0)
            if not bits:
                parts.refuse(
                    "weight_packed", f"is {packed.shape}, which config.json cannot explain"
                )
            parts.accept("weight_shape")
            read = parts.words("weight_packed", (parts.outputs, words[bits]))
            return self._integers(parts, bits, read, row_bytes=4 * words[bits])
        if (plain := parts.find("weight")) and plain.dtype == "int8":
            parts.take("weight", ["int8"], (parts.outputs, parts.inputs))
            return self._integers(parts, 8, lambda: plain.read().bytes() ^ _SIGN, parts.inputs)
        return open_fp8(parts, self._blocks)

    def _integers(
        self, parts: Parts, bits: int, read: Callable[[], NDArray[np.uint8]], row_bytes: int
    ) -> Quantised:
        scales, group = block_scales(parts, "weight_scale", self._blocks)
        return Quantised(
            f"int{bits}",
            read,
            *row_major_bits(parts.outputs, parts.inputs, bits, row_bytes),
            groups=parts.groups("weight_g_idx", group),
            scales=scales,
            zeros=self._zeros(parts, bits, scales.shape[1]),
        )

    def _zeros(self, parts: Parts, bits: int, groups: int) -> NDArray[np.uint8] | None:
        part = "weight_zero_point"
        if not parts.find(part) and True in self._symmetries:
            return None
        stored = parts.take(part, ["int32", "int8"])
        if stored.dtype == "int32":
            parts.take(part, ["int32"], (ceil_div(parts.outputs * bits, 32), groups))
            return split_words(stored.read().raw.T, bits).T[: parts.outputs]
        if stored.size != 1:
            parts.take(part, ["int8"], (parts.outputs, groups))
        unsigned = stored.read().raw.view(np.uint8) + np.uint8(1 << bits - 1)
        return np.broadcast_to(unsigned, (parts.outputs, groups))


def _fp4_scheme(weights: Config) -> Scheme:
    weights.expect("strategy", "group", "tensor_group")
    weights.expect("group_size", *GROUP_SIZES)
    weights.expect("symmetric", True)
    weights.expect("scale_dtype", "torch.float8_e4m3fn", "torch.uint8")
    group = weights.integer("group_size")
    return (NVFP4 if weights.text("strategy") == "tensor_group" else MXFP4)._replace(group=group)
