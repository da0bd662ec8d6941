"""compressed-tensors. A module's scheme is the one of the config that fits its tensors."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.fp8 import Block, block_scales, open_fp8, read_block
from playhead.checkpoint.formats.parts import Parts, Scheme, skipped_modules, split_words
from playhead.checkpoint.quantised import Quantised, row_major_bits
from playhead.step import ceil_div

_SIGN = np.uint8(0x80)  # Flipping it adds 128 to a signed byte.
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized")


class CompressedTensors:
    name = "compressed-tensors"

    def __init__(self, config: Config) -> None:
        config.expect("transform_config", {})
        config.section("sparsity_config").expect("format", "dense")
        self._blocks: list[Block] = []
        self._bits: set[int] = set()
        self._symmetries: set[bool] = set()
        self.scheme = Scheme("int8", -1, skipped=("lm_head", *skipped_modules(config, "ignore")))
        schemes = config.section("config_groups")
        for scheme in map(schemes.section, schemes.fields):
            if scheme.has("weights"):
                config.expect("format", *_LAYOUTS, "mixed-precision")
                scheme.expect("format", *_LAYOUTS)
                self._add_scheme(scheme.section("weights"))
        if not self._bits:  # Only the cache or the activations have scales.
            self.scheme = self.scheme._replace(skipped=("re:.*",))

    def _add_scheme(self, weights: Config) -> None:
        weights.expect("type", "int", "float")
        weights.expect("strategy", "tensor", "channel", "group", "block")
        weights.expect("num_bits", *((8,) if weights.text("type", "int") == "float" else (4, 8)))
        self._bits.add(weights.integer("num_bits", 8))
        self._symmetries.add(weights.flag("symmetric", True))
        self._blocks += read_block(weights, "block_structure")
        if (group := weights.integer("group_size", -1, least=-1)) > 0:
            self._blocks.append((1, group))
        self.scheme = self.scheme._replace(
            dtype="fp8" if weights.text("type", "int") == "float" else f"int{max(self._bits)}",
            group=self._blocks[0][1] if self._blocks else -1,
            has_zeros=False in self._symmetries,
            wide_scales=True,
        )

    def open(self, parts: Parts) -> Quantised | None:
        parts.accept("input_scale", "input_zero_point", "output_scale", "output_zero_point")
        if packed := parts.find("weight_packed"):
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
