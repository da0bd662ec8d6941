"""GPTQ: 4-bit or 8-bit numbers packed along the inputs, whose groups may be in any order."""

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import Parts, Scheme, split_words
from playhead.checkpoint.quantised import Quantised
from playhead.step import ceil_div


class Gptq:
    name = "gptq"

    def __init__(self, config: Config) -> None:
        config.expect("bits", 4, 8)
        config.expect("pack_dtype", "int32")
        config.expect("is_marlin_format", False)
        rules = config.section("dynamic").fields
        if any(changes and not rule.startswith("-:") for rule, changes in rules.items()):
            config.refuse("dynamic", "is not supported, except to leave modules unquantised")
        for field in ("rotation", "adapter"):
            config.expect(field)
        field = "checkpoint_format" if config.has("checkpoint_format") else "format"
        config.expect(field, "gptq", "gptq_v2")
        self._stores_zero_less_one = config.text(field, "gptq") == "gptq"
        self._bits = config.integer("bits")
        self._group = config.integer("group_size", 128, least=-1)
        self._symmetric = config.flag("sym")
        self._reordered = config.flag("desc_act")
        skipped = tuple(f"re:{rule[2:]}" for rule in rules if rule.startswith("-:"))
        if not config.fields.get("lm_head"):
            skipped += ("lm_head",)
        self.scheme = Scheme(f"int{self._bits}", self._group, not self._symmetric, skipped=skipped)

    def open(self, parts: Parts) -> Quantised | None:
        if not parts.find("qweight"):
            return None
        bits, per_word = self._bits, 32 // self._bits
        size = self._group if self._group > 0 else parts.inputs
        groups, inputs = ceil_div(parts.inputs, size), np.arange(parts.inputs)
        if self._reordered and groups > 1 and not parts.find("g_idx"):
            parts.refuse("g_idx", "is missing, and desc_act needs it")

        # Symmetric checkpoints hold the middle of the range here, or that less one, whichever
        # version they claim to be.
        parts.accept("qzeros")
        zeros = None
        if not self._symmetric:
            stored = parts.take("qzeros", ["int32"], (groups, ceil_div(parts.outputs, per_word)))
            zeros = split_words(stored.read().raw, bits)[:, : parts.outputs].T
            zeros = zeros + np.uint8(self._stores_zero_less_one) & np.uint8((1 << bits) - 1)
        return Quantised(
            f"int{bits}",
            parts.words("qweight", (ceil_div(parts.inputs, per_word), parts.outputs)),
            output_bits=32 * np.arange(parts.outputs),
            input_bits=inputs // per_word * (32 * parts.outputs) + inputs % per_word * bits,
            groups=parts.groups("g_idx", size),
            scales=parts.scales("scales", (groups, parts.outputs)).T,
            zeros=zeros,
        )
