"""Matches a graph's weights with a checkpoint's tensors: each is used, or refused by name."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from playhead.checkpoint.formats.parts import Format, Parts
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import FLOAT_DTYPES, Array, StoredTensor, Tensor
from playhead.errors import ModelError
from playhead.graph.ops import Graph, Module, Weight

# Older checkpoints stored these, which follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# For rounding keys and values to 8 bits. The cache here has 16 or more, and needs no scale.
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".k_zero_point", ".v_zero_point")


class Weights:
    def __init__(
        self, name: str, tensors: Mapping[str, StoredTensor], format: Format | None = None
    ) -> None:
        self._name = name
        self._tensors = tensors
        self._format = format
        self._used: set[str] = set()

    def bind(self, graph: Graph) -> Graph:
        """The same graph, with each weight named and typed as it is stored."""
        sharers: dict[str, list[str]] = {}
        for module in graph.modules():
            sharers.setdefault(module.weight.name, []).append(f"{module.name}.weight")

        def bound(module: Module) -> Module:
            name = self._pick(f"{module.name}.weight", sharers[module.weight.name])
            weight = self._describe(replace(module.weight, name=name))
            if self._format and not module.bias:
                self._accept_zeros(f"{module.name}.bias")
            return Module(module.name, weight, module.bias and self._describe(module.bias))

        graph = graph.map_modules(bound)
        used = {weight.name for weight in graph.weights()}.union(self._used, *sharers.values())
        inert = _DERIVED + (_CACHE_SCALES if self._format else ())
        if unused := [n for n in self._tensors if n not in used and not n.endswith(inert)]:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise ModelError(
                f"{self._name}: tensor {min(unused)!r}{more} would go unused; "
                "config.json does not describe these weights"
            )
        return graph

    def read(self, weight: Weight) -> Tensor | Quantised:
        return self._open_quantised(weight) or self._tensors[weight.name].read()

    def _open_quantised(self, weight: Weight) -> Quantised | None:
        if not self._format or len(weight.shape) != 2:
            return None
        parts = Parts(self._name, self._tensors, weight.name.removesuffix(".weight"), weight.shape)
        quantised = self._format.open(parts)
        self._used |= parts.used
        return quantised

    def _accept_zeros(self, name: str) -> None:
        """Older quantisers gave every linear a bias, of zeros where the model has none."""
        stored = self._tensors.get(name)
        if stored and stored.dtype in FLOAT_DTYPES and not stored.read().floats().any():
            self._used.add(name)

    def _stores(self, name: str) -> bool:
        spellings = (name, f"{name}_packed", f"{name.removesuffix('weight')}qweight")
        return any(spelling in self._tensors for spelling in spellings)

    def _pick(self, own: str, sharers: list[str]) -> str:
        """Tied modules share the first copy that is stored, unless their own differs from it."""
        first = next(filter(self._stores, sharers), sharers[0])
        if own == first or not self._stores(own):
            return first
        if own not in self._tensors or first not in self._tensors:
            return own
        a, b = self._tensors[first], self._tensors[own]
        alike = (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype in FLOAT_DTYPES
        return first if alike and _same_bits(a.read().raw, b.read().raw) else own

    def _describe(self, weight: Weight) -> Weight:
        if quantised := self._open_quantised(weight):
            return replace(weight, dtype=quantised.dtype, packing=quantised.packing)
        stored = self._tensors.get(weight.name)
        where = f"{self._name}: tensor {weight.name!r}"
        if stored is None:
            raise ModelError(f"{where} is missing")
        if stored.shape != weight.shape:
            raise ModelError(f"{where} is {stored.shape}, but config.json implies {weight.shape}")
        if stored.dtype not in FLOAT_DTYPES:
            raise ModelError(f"{where} is {stored.dtype}; it must be {', '.join(FLOAT_DTYPES)}")
        return replace(weight, dtype=stored.dtype)


def _same_bits(a: Array, b: Array) -> bool:
    rows = 1024  # At a time, so that comparing two embeddings needs no third.
    return all(
        np.array_equal(a[i : i + rows].view(np.uint16), b[i : i + rows].view(np.uint16))
        for i in range(0, len(a), rows)
    )
