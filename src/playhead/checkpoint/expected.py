"""How a checkpoint's weights are most likely stored, from its config alone."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.formats.parts import UNQUANTISED, Format, Scheme
from playhead.checkpoint.layouts import other_spellings, with_usual_names
from playhead.checkpoint.quantised import arrange
from playhead.checkpoint.tensors import FLOAT_DTYPES
from playhead.graph.ops import Embed, Graph, Module, Packing


def expect_weights(graph: Graph, config: Config, format: Format | None) -> Graph:
    """Types the weights as `Weights.bind` would, if the config tells all that the tensors do."""
    sections = (config, config.section("text_config"))
    named = (each.fields.get(field) for each in sections for field in ("dtype", "torch_dtype"))
    usual = "float32" if graph.vector_width else "bfloat16"  # Encoders predate the field.
    dtype = next((name for name in named if name in FLOAT_DTYPES), usual)
    tables = {op.modules[0].weight.name for op in graph.body if isinstance(op, Embed)}
    scheme_of = _chooser(format.scheme if format else UNQUANTISED)

    def stored(module: Module) -> Module:
        weight = replace(module.weight, dtype=dtype)
        is_linear = weight.is_matrix and weight.rounds and weight.name not in tables
        if format and is_linear and (scheme := scheme_of(module.name)).dtype:
            packing = _packing(scheme, weight.shape[1])
            weight = replace(weight, dtype=scheme.dtype, packing=packing)
        bias = module.bias and replace(module.bias, dtype=dtype)
        return replace(module, weight=weight, bias=bias)

    return graph.map_modules(stored)


@cache
def _packing(scheme: Scheme, inputs: int) -> Packing:
    groups = np.arange(inputs) // (scheme.group if scheme.group > 0 else inputs)
    arranged = arrange(groups, scheme.dtype)
    depth = len(arranged.inputs)
    return Packing(
        arranged.group,
        depth,
        scheme.has_zeros,
        scheme.wide_scales,
        scale_type=scheme.scale_type,
        span=depth if scheme.scale_type == "e4m3" else 0,
    )


def _chooser(scheme: Scheme) -> Callable[[str], Scheme]:
    """Makes a function that gives a module's scheme."""
    rules = [
        (_matcher(names), own) for names, own in ((scheme.skipped, UNQUANTISED), *scheme.special)
    ]
    usual = scheme._replace(skipped=(), special=())  # The lists are too long to hash often.

    def scheme_of(module: str) -> Scheme:
        spellings = other_spellings(module)
        return next((own for has, own in rules if any(map(has, spellings))), usual)

    return scheme_of


def _matcher(listed: tuple[str, ...]) -> Callable[[str], bool]:
    """Makes a test of whether a config's list of modules has a module.

    A name must match whole words, or `mlp.gate` would take in `mlp.gate_proj`. Releases list
    hundreds of names, for models that have 70,000 modules, so those are looked up in a set.
    """
    names = {
        with_usual_names(entry + ".").strip(".") for entry in listed if not entry.startswith("re:")
    }
    patterns = []
    for entry in listed:
        if entry.startswith("re:"):
            with suppress(re.error):
                patterns.append(re.compile(entry.removeprefix("re:")))

    def is_listed(module: str) -> bool:
        words = module.split(".")
        runs = (".".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2))
        return not names.isdisjoint(runs) or any(pattern.match(module) for pattern in patterns)

    return is_listed
