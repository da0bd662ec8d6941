"""AWQ's GEMM layout: 4-bit numbers packed along the outputs, in a shuffled order."""

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import Parts, Scheme, skipped_modules, split_words
from playhead.checkpoint.quantised import Quantised
from playhead.step import ceil_div

# Where each of eight consecutive outputs is in their word.
_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class Awq:
    name = "awq"

    def __init__(self, config: Config) -> None:
        for field in ("bits", "w_bit"):
            config.expect(field, 4)
        for field in ("version", "format"):
            config.expect(field, "gemm", "GEMM")
        config.expect("zero_point", True)
        if config.fields.get("backend") == "llm-awq":
            config.refuse("backend", "is not supported; only the GEMM layout of AutoAWQ is")
        field = "q_group_size" if config.has("q_group_size") else "group_size"
        self._group = config.integer(field, 128, least=-1)
        skipped = ("lm_head", *skipped_modules(config, "modules_to_not_convert"))
        self.scheme = Scheme("int4", self._group, has_zeros=True, skipped=skipped)

    def open(self, parts: Parts) -> Quantised | None:
        if not parts.find("qweight"):
            return None
        size = self._group if self._group > 0 else parts.inputs
        groups, words = ceil_div(parts.inputs, size), ceil_div(parts.outputs, 8)
        outputs, inputs = np.arange(parts.outputs), np.arange(parts.inputs)
        nibbles = outputs // 8 * 8 + _NIBBLES[outputs % 8]
        zeros = parts.take("qzeros", ["int32"], (groups, words)).read().raw
        return Quantised(
            "int4",
            parts.words("qweight", (parts.inputs, words)),
            output_bits=4 * nibbles,
            input_bits=32 * words * inputs,
            groups=inputs // size,
            scales=parts.scales("scales", (groups, parts.outputs)).T,
            zeros=split_words(zeros, 4)[:, nibbles].T,
        )
