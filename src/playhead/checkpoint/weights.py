"""Matches a graph's weights with a checkpoint's tensors: each is used, or refused by name."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from playhead.checkpoint.cache_scales import with_cache_scales
from playhead.checkpoint.formats.parts import Format, Parts
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import FLOAT_DTYPES, Array, Floats, StoredTensor, Tensor
from playhead.errors import ModelError
from playhead.graph.ops import Graph, Module, Weight

# Older checkpoints stored these, which follow from the config.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
# For rounding keys and values to 8 bits. Only an FP8 cache reads any of them.
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale", ".q_scale", ".k_zero_point", ".v_zero_point")

UNPACKED = "float16"  # The type of the cuts of a quantised matrix.


class Weights:
    """A checkpoint's tensors, and which of them the graphs have used."""

    described_by = "config.json"

    def __init__(
        self, name: str, tensors: Mapping[str, StoredTensor], format: Format | None = None
    ) -> None:
        self._name = name
        self._tensors = tensors
        self._format = format
        self._used: set[str] = set()
        self._wholes: dict[Weight, Weight] = {}
        self._whole: tuple[Weight, Tensor] | None = None

    def under(self, prefix: str) -> dict[str, StoredTensor]:
        """Returns the tensors whose names start so."""
        return {name: each for name, each in self._tensors.items() if name.startswith(prefix)}

    def bind(self, graph: Graph) -> Graph:
        """Returns the graph with each weight named and typed as it is stored."""
        sharers: dict[str, list[str]] = {}
        for module in graph.modules():
            sharers.setdefault(module.weight.name, [module.weight.name]).append(
                f"{module.name}.weight"
            )

        def bound(module: Module) -> Module:
            weight = module.weight
            if weight.is_matrix and not weight.cut:
                self._used.update(sharers[weight.name])
                name = self._pick(f"{module.name}.weight", sharers[weight.name])
                weight = replace(weight, name=name)
            if self._format and not module.bias:
                name = weight.cut.whole.name.removesuffix(".weight") if weight.cut else module.name
                self._accept_zeros(f"{name}.bias")
            bias = module.bias and self._describe(module.bias)
            return Module(module.name, self._describe(weight), bias)

        return graph.map_modules(bound)

    def with_cache_scales(self, graph: Graph) -> Graph:
        """Returns an unsharded graph with the stored scales for an FP8 KV cache."""
        return with_cache_scales(graph, self._name, self._tensors)

    def check_all_used(self, spare: tuple[str, ...]) -> None:
        """Refuses a tensor that no bound graph uses, unless its name starts with a `spare` one."""
        inert = _DERIVED + (_CACHE_SCALES if self._format else ())
        left = self._tensors.keys() - self._used
        unused = [name for name in left if not (name.endswith(inert) or name.startswith(spare))]
        if unused:
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise ModelError(
                f"{self._name}: tensor {self._stored_name(min(unused))!r}{more} would go unused; "
                f"{self.described_by} does not describe these weights"
            )

    def read(self, weight: Weight) -> Tensor | Quantised:
        if not weight.is_stored:
            return Tensor("float32", np.full(weight.shape, weight.offset, np.float32))
        if cut := weight.cut:
            whole = self._read_whole(cut.whole)
            rows = whole.raw[cut.first :][: weight.shape[cut.transposed]]
            return Tensor(whole.dtype, np.ascontiguousarray(rows.T if cut.transposed else rows))
        found = self._open_quantised(weight) or self._tensors[weight.name].read()
        if weight.repeats > 1 and isinstance(found, Tensor):
            found = Tensor(found.dtype, np.tile(found.raw, weight.repeats))
        if (part := weight.shard) and isinstance(found, Tensor):
            found = Tensor(found.dtype, found.raw.take(part.indices, part.axis))
        return Tensor("float32", found.floats() + weight.offset) if weight.offset else found

    def plain(self, weight: Weight) -> StoredTensor | None:
        """Finds the tensor that holds exactly a weight's numbers, if there is one."""
        is_derived = weight.cut or weight.shard or weight.offset or weight.packing
        is_derived = is_derived or weight.repeats > 1
        stored = self._tensors.get(weight.name)
        return stored if stored and stored.dtype in FLOAT_DTYPES and not is_derived else None

    def _read_whole(self, whole: Weight) -> Tensor:
        """Reads a matrix that is used in cuts, and keeps it for the cuts that follow."""
        if not self._whole or self._whole[0] != whole:
            stored = self.plain(whole)
            found = stored.copy() if stored else self.read(whole)  # What is kept is not mapped.
            if isinstance(found, Quantised):
                found = Tensor(UNPACKED, found.floats().astype(UNPACKED))
            self._whole = whole, found
        return self._whole[1]

    def _open_quantised(self, weight: Weight, outline: bool = False) -> Quantised | None:
        """Describes a weight if it is quantised. Of an `outline`, only the packing is used."""
        if not self._format or not weight.is_matrix:
            return None
        part, module = weight.shard, weight.name.removesuffix(".weight")
        parts = Parts(self._name, self._tensors, module, part.whole if part else weight.shape)
        quantised = self._format.open(parts)
        self._used |= parts.used
        return quantised.take(part.indices, part.axis) if quantised and part else quantised

    def _accept_zeros(self, name: str) -> None:
        """Accepts a bias of zeros, which older quantisers gave every linear that had none."""
        stored = self._tensors.get(name)
        if stored and stored.dtype in FLOAT_DTYPES and not stored.read().floats().any():
            self._used.add(name)

    def _stored_name(self, name: str) -> str:
        """Returns what errors call a tensor."""
        return name

    def stores(self, name: str) -> bool:
        spellings = (name, f"{name}_packed", f"{name.removesuffix('weight')}qweight")
        return any(spelling in self._tensors for spelling in spellings)

    def _pick(self, own: str, sharers: list[str]) -> str:
        """Names a tied module's tensor: the first copy that is stored, unless its own differs."""
        first = next(filter(self.stores, sharers), sharers[0])
        if own == first or not self.stores(own):
            return first
        if own not in self._tensors or first not in self._tensors:
            return own
        a, b = self._tensors[first], self._tensors[own]
        alike = (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype in FLOAT_DTYPES
        return first if alike and _same_bits(a.read().raw, b.read().raw) else own

    def _describe(self, weight: Weight) -> Weight:
        if not weight.is_stored:
            return weight
        if cut := weight.cut:
            if cut.whole not in self._wholes:
                self._wholes[cut.whole] = self._describe(cut.whole)
            whole = self._wholes[cut.whole]
            return replace(weight, dtype=UNPACKED if whole.packing else whole.dtype)
        self._used.add(weight.name)
        if quantised := self._open_quantised(weight, outline=True):
            return replace(weight, dtype=quantised.dtype, packing=quantised.packing)
        stored = self._tensors.get(weight.name)
        where = f"{self._name}: tensor {self._stored_name(weight.name)!r}"
        if stored is None:
            raise ModelError(f"{where} is missing")
        shape = weight.shard.whole if weight.shard else weight.shape
        shape = (shape[0] // weight.repeats, *shape[1:])
        if stored.shape != shape:
            raise ModelError(f"{where} is {stored.shape}, but {self.described_by} implies {shape}")
        if weight.choices:
            _check_choices(where, stored, weight.choices)
            return weight
        if stored.dtype not in FLOAT_DTYPES:
            raise ModelError(f"{where} is {stored.dtype}; it must be {', '.join(FLOAT_DTYPES)}")
        return replace(weight, dtype=stored.dtype)


class StoredRows:
    """Reads rows of whole weights from the files, for when no one process holds them."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._read = lru_cache(maxsize=1)(weights.read)

    def __call__(self, weight: Weight, first: int, end: int) -> Floats:
        if stored := self._weights.plain(weight):
            try:  # Not mapped: the file may be overwritten while the server runs.
                return stored.rows(first, end).copy().floats()
            except OSError as error:
                raise ModelError(f"cannot read the model's {weight.name!r}: {error}") from error
        if isinstance(found := self._read(weight), Quantised):
            return found.take(range(first, end), 0).floats()
        return found.floats(slice(first, end))


def _check_choices(where: str, table: StoredTensor, count: int) -> None:
    if table.dtype not in ("int32", "int64"):
        raise ModelError(f"{where} is {table.dtype}; it must be int32 or int64")
    rows = np.sort(table.read().raw)
    wrong = (rows[:, 0] < 0) | (rows[:, -1] >= count) | (rows[:, 1:] == rows[:, :-1]).any(1)
    if wrong.any():
        raise ModelError(
            f"{where} has {rows[wrong.argmax()].tolist()} in row {wrong.argmax()}; each row must "
            f"have different numbers from 0 to {count - 1}"
        )


def _same_bits(a: Array, b: Array) -> bool:
    rows = 1024  # At a time, so that comparing two embeddings needs no third.
    return all(
        np.array_equal(a[i : i + rows].view(np.uint16), b[i : i + rows].view(np.uint16))
        for i in range(0, len(a), rows)
    )
