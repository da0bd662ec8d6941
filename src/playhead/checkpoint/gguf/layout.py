"""Undoes the converter's changes: gives each tensor its original name, shape, order and numbers."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from playhead.checkpoint.gguf.families import Family
from playhead.checkpoint.gguf.header import Entry
from playhead.checkpoint.gguf.tensors import Order, Recipe, is_readable
from playhead.checkpoint.tensors import Array
from playhead.errors import ModelError

_NAME = re.compile(r"(?:blk\.([0-9]{1,4})\.)?(.*?)(\.weight|\.bias|)", re.DOTALL)
_CONVOLUTIONS = ("ssm_conv1d", "shortconv.conv")
_VECTORS = ("ssm_a", "ssm_d", "ssm_norm")
_MOST_EXPERTS = 4096
_MOST_TENSORS = 1 << 19  # With each expert apart. The largest models have about 70,000.


class Heads(NamedTuple):
    """The sizes by which the converter reorders a layer's rows."""

    dim: int  # Of attention's heads. The others are the delta rule's.
    key_heads: int = 1
    value_heads: int = 1
    key_dim: int = 1
    value_dim: int = 1


class Name(NamedTuple):
    """A tensor's name in GGUF, such as blk.3.attn_q.weight."""

    layer: int | None
    module: str
    suffix: str

    @classmethod
    def of(cls, name: str) -> "Name":
        match = _NAME.fullmatch(name)
        assert match
        return cls(int(match[1]) if match[1] else None, match[2], match[3])

    def beside(self, module: str) -> "Name":
        return self._replace(module=module)

    def __str__(self) -> str:
        return ("" if self.layer is None else f"blk.{self.layer}.") + self.module + self.suffix


class Layout:
    """The relation between one model's tensors in GGUF and those of its original checkpoint."""

    def __init__(self, source: str, family: Family, layers: int, heads: Heads) -> None:
        self._source = source
        self._family = family
        self._layers = layers  # Those after them are MTP's.
        self._heads = heads

    def recipes(self, entries: Mapping[str, Entry]) -> dict[str, Recipe]:
        """Returns how to make each of the original's tensors."""
        for entry in entries.values():
            if not is_readable(entry.type) or (len(entry.shape) == 1 and entry.type.numbers > 1):
                self.refuse(entry, f"is {entry.type.name}, which is not supported")
        stored = {Name.of(name): entry for name, entry in entries.items()}
        for name in list(stored):
            self._unfuse(name, stored)
        whole = [self._join(name, stored) for name in list(stored) if name in stored]
        whole += [(name, self._recipe(name, entry)) for name, entry in stored.items()]
        recipes: dict[str, Recipe] = {}
        for name, recipe in filter(None, whole):
            for original, own in self.originals(name, recipe):
                if original in recipes:
                    self.refuse(recipe.pieces[0], "is stored twice, under two names")
                recipes[original] = own
            if len(recipes) > _MOST_TENSORS:
                self.refuse(recipe.pieces[0], f"takes the model past {_MOST_TENSORS:,} tensors")
        return recipes

    def originals(self, name: Name, recipe: Recipe) -> Iterator[tuple[str, Recipe]]:
        """Yields a tensor under its original name, or each expert's part of a stack."""
        stack, is_fused = recipe.pieces[0], name.module == "ffn_gate_up_exps"
        names = map(name.beside, ("ffn_gate_exps", "ffn_up_exps")) if is_fused else [name]
        for half, original in enumerate(map(self._look_up, names)):
            if not original:
                self.refuse(stack, "is not known in this architecture, and would go unused")
            if "{}" not in original:
                yield original, recipe
                continue
            count, rows = (*stack.shape, 0)[:2]
            if (
                not rows
                or count > _MOST_EXPERTS
                or (is_fused and (rows % 2 or not stack.shape[2:]))
            ):
                self._refuse_shape(stack)
            for expert in range(count):
                own = stack.member(expert)
                own = own.part(half * rows // 2, (half + 1) * rows // 2) if is_fused else own
                yield original.format(expert), Recipe((own,), own.shape)

    def in_gguf(self, original: str) -> str:
        """Names the tensor that the file would have for one of the original's."""
        general = re.sub(r"experts\.\d+\.", "experts.{}.", original)
        number = re.search(r"layers\.(\d+)\.", original)
        layer = int(number[1]) if number else 0
        family = self._family
        for own in (None, layer, self._layers + layer):
            in_layers = [*family.layer_names, *(family.around_mtp or ())]
            for module in family.other_names if own is None else in_layers:
                names = (Name(own, module, suffix) for suffix in ("", ".weight", ".bias"))
                if found := next((n for n in names if self._look_up(n) == general), None):
                    return str(found)
        return original

    def order(self, name: Name, entry: Entry, shape: tuple[int, ...]) -> Order | None:
        """Returns where the converter moved the rows or columns of a tensor of this shape."""
        heads, module, axis = self._heads, name.module, 0
        if self._family.pairs_rope and module in ("attn_q", "attn_k"):
            if not heads.dim or heads.dim % 2 or shape[0] % heads.dim:
                self._refuse_shape(entry)
            return Order(0, _transposed(shape[0] // heads.dim, heads.dim // 2, 2, 1))
        if not self._family.tiles_heads or heads.key_heads == heads.value_heads:
            return None
        keys, size = 0, heads.value_dim
        if module in ("attn_qkv", "ssm_conv1d"):
            keys = 2 * heads.key_heads * heads.key_dim
        elif module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
            size = 1
        elif module == "ssm_out":
            axis = 1
        elif module != "attn_gate":
            return None
        if shape[axis : axis + 1] != (keys + heads.value_heads * size,):
            self._refuse_shape(entry)
        values = _transposed(1, heads.value_heads // heads.key_heads, heads.key_heads, size)
        return Order(axis, np.concatenate([np.arange(keys), keys + values]))

    def refuse(self, entry: Entry, problem: str) -> NoReturn:
        raise ModelError(f"{self._source}: tensor {entry.name!r:.200} {problem}")

    def _refuse_shape(self, entry: Entry) -> NoReturn:
        self.refuse(entry, f"is {entry.shape}, which does not fit the model")

    def _look_up(self, name: Name) -> str | None:
        family, table, prefix = self._family, self._family.other_names, ""
        if name.layer is not None:
            table, prefix = family.layer_names, f"model.layers.{name.layer}."
            if family.around_mtp and name.layer >= self._layers:
                prefix = f"mtp.layers.{name.layer - self._layers}."
                if family.around_mtp.keys() & {name.module, name.module + name.suffix}:
                    table, prefix = family.around_mtp, ""
        if whole := table.get(name.module + name.suffix):
            return prefix + whole
        return prefix + table[name.module] + name.suffix if name.module in table else None

    def _recipe(self, name: Name, entry: Entry) -> Recipe:
        shape, module = entry.shape, name.module
        restore: Callable[[Array], Array] | None = None
        if module in _CONVOLUTIONS and len(shape) == 2:
            shape = (shape[0], 1, shape[1])
        elif module in _VECTORS:
            shape = (math.prod(shape),)
        elif module == "ffn_gate_inp_shexp":
            shape = (1, math.prod(shape))
        if module == "ssm_a":
            restore = _log_of_rate
        elif module.endswith("norm") and self._family.shifts(module):
            restore = _less_one
        return Recipe((entry,), shape, self.order(name, entry, shape), restore)

    def _unfuse(self, name: Name, stored: dict[Name, Entry]) -> None:
        """Cuts a tensor that the converter has made of several into their rows."""
        entry, rows = stored[name], stored[name].shape[0]
        names, module = self._family.layer_names, name.module

        def inputs_of(module: str) -> int:
            found = stored.get(Name(name.layer, module, ".weight"))
            return found.shape[-1] if found else 0

        if module == "attn_qkv" and "self_attn" not in names.get(module, ""):
            if not (queries := inputs_of("attn_output")):
                return
            queries *= 2 if "ssm_beta" in names else 1  # Qwen's hybrids have a gate beside each.
            parts = {"attn_q": queries, "attn_k": (rows + queries) // 2, "attn_v": rows}
        elif module == "attn_qkv_gate":
            parts = {"attn_qkv": rows - inputs_of("ssm_out"), "attn_gate": rows}
        elif module == "ssm_beta_alpha":
            parts = {"ssm_beta": rows // 2, "ssm_alpha": rows}
        else:
            return
        del stored[name]
        first = 0
        for part, end in parts.items():
            if not first < end <= rows or name.beside(part) in stored:
                self._refuse_shape(entry)
            stored[name.beside(part)], first = entry.part(first, end), end

    def _join(self, name: Name, stored: dict[Name, Entry]) -> tuple[Name, Recipe] | None:
        """Takes out a tensor and its partner, if the converter made the two by cutting one."""
        entry = stored[name]
        partner, whole = self._family.splits.get(name.module, ("", ""))
        if not (other := stored.get(name.beside(partner))):
            return None
        del stored[name], stored[name.beside(partner)]
        pieces, shape = (entry, other), entry.shape
        if name.module == "attn_k_b":
            if len(shape) != 3 or other.shape[::2] != shape[:2]:
                self._refuse_shape(other)
            rows = shape[0] * (shape[2] + other.shape[1])
            return name.beside(whole), Recipe(pieces, (rows, shape[1]), restore=_keys_and_values)
        if len(shape) != 2 or other.shape[1:] != shape[1:]:
            self._refuse_shape(other)
        rows = shape[0] + other.shape[0]
        order = self._by_key_head(entry, rows) if whole == "ssm_in" else None
        return name.beside(whole), Recipe(pieces, (rows, shape[1]), order)

    def _by_key_head(self, entry: Entry, rows: int) -> Order:
        """Returns the order that brings each key head's query, key, values and gates together."""
        heads = self._heads
        keys, values = heads.key_heads * heads.key_dim, heads.value_heads * heads.value_dim
        if rows != 2 * (keys + values):
            self._refuse_shape(entry)
        parts = np.split(np.arange(rows), np.cumsum([keys, keys, values]))
        return Order(0, np.hstack([part.reshape(heads.key_heads, -1) for part in parts]).ravel())


def _transposed(outer: int, rows: int, columns: int, inner: int) -> NDArray[np.intp]:
    places = np.arange(outer * rows * columns * inner).reshape(outer, rows, columns, inner)
    return places.swapaxes(1, 2).ravel()


def _less_one(weight: Array) -> Array:
    return weight - 1


def _log_of_rate(rate: Array) -> Array:
    """Returns A_log, from -exp(A_log), which may have underflowed."""
    return np.asarray(np.log(np.where(rate == 0, np.finfo(np.float32).tiny, -rate)))


def _keys_and_values(keys: Array, values: Array) -> Array:
    """Returns `kv_b_proj` by head. The keys' part is stored transposed."""
    return np.concatenate([keys.swapaxes(1, 2), values], axis=1)
