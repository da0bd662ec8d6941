"""How a checkpoint's weights are most likely stored, from its config alone."""

import re
from dataclasses import replace
from functools import cache

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import Format, Scheme
from playhead.checkpoint.quantised import arrange
from playhead.checkpoint.tensors import FLOAT_DTYPES
from playhead.graph.ops import Graph, Module, Packing


def expect_weights(graph: Graph, config: Config, format: Format | None) -> Graph:
    """What `Weights.bind` would find, unless the checkpoint mixes schemes."""
    named = (config.fields.get(field) for field in ("dtype", "torch_dtype"))
    dtype = next((name for name in named if name in FLOAT_DTYPES), "bfloat16")
    embedding = graph.body[0].modules[0].weight

    def stored(module: Module) -> Module:
        weight = replace(module.weight, dtype=dtype)
        is_linear = len(weight.shape) == 2 and weight.rounds and weight.name != embedding.name
        if format and is_linear and not any(_names(p, module.name) for p in format.scheme.skipped):
            packing = _packing(format.scheme, weight.shape[1])
            weight = replace(weight, dtype=format.scheme.dtype, packing=packing)
        return replace(
            module, weight=weight, bias=module.bias and replace(module.bias, dtype=dtype)
        )

    return graph.map_modules(stored)


@cache
def _packing(scheme: Scheme, inputs: int) -> Packing:
    groups = np.arange(inputs) // (scheme.group if scheme.group > 0 else inputs)
    arranged = arrange(groups, scheme.dtype)
    return Packing(arranged.group, len(arranged.inputs), scheme.has_zeros, scheme.wide_scales)


def _names(pattern: str, module: str) -> bool:
    try:
        return bool(re.match(pattern[3:], module)) if pattern[:3] == "re:" else pattern in module
    except re.error:
        return False
