"""The metadata of a file's architecture. Each key is read, known to be inert, or refused."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.header import Entry
from playhead.errors import ModelError

Fields = dict[str, Any]

_INERT = {
    "vocab_size",  # The embedding has it too.
    "tensor_data_layout",
    "rope.dimension_sections",  # Text has one position on all of these axes.
    "n_deepstack_layers",  # This and the next place an image's embeddings.
    "deepstack_mapping",
}
# With the value at which each changes nothing.
_NEUTRAL = {
    "attention.causal": True,
    "pooling_type": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_MOST_LAYERS = 1024
_MOST_FACTORS = 2048


class Keys(Config):
    """The keys that start with an architecture's name, and the tensors that stand in for keys."""

    def __init__(
        self,
        source: str,
        architecture: str,
        metadata: Mapping[str, Any],
        entries: Mapping[str, Entry],
        folder: Folder,
    ) -> None:
        prefix = f"{architecture}."
        own = {
            key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)
        }
        super().__init__(own, source, prefix)
        self._entries = entries
        self._folder = folder
        self._asked: set[str] = set()
        self.in_config: set[str] = set()  # The tensors that `factors` has read.
        self.blocks = self.integer("block_count")
        if self.blocks > _MOST_LAYERS:
            self.refuse("block_count", f"must be at most {_MOST_LAYERS}")
        self.mtp_layers = self.integer("nextn_predict_layers", 0, least=0)
        self.layers = self.blocks - self.mtp_layers
        if self.layers < 1:
            self.refuse("nextn_predict_layers", "must be below block_count")

    def has(self, name: str) -> bool:
        self._asked.add(name)
        return super().has(name)

    def ignore(self, *names: str) -> None:
        self._asked.update(names)

    def renamed(self, fields: Mapping[str, str]) -> Fields:
        """Returns those of these keys that are set, each under the name of its config field."""
        return {field: self.fields[key] for key, field in fields.items() if self.has(key)}

    def by_layer(self, name: str, default: int | None = None) -> list[int]:
        """Reads a number for each layer but MTP's, from a list or from one number for all."""
        values = self._get(name, default)
        if not isinstance(values, list):
            values = [values] * self.blocks
        has_all = len(values) in (self.layers, self.blocks)
        if not has_all or not all(isinstance(value, int) for value in values):
            self.refuse(name, "must be a whole number, or have one for each layer")
        return [int(value) for value in values[: self.layers]]

    def common(self, name: str, default: int | None = None) -> int:
        """Reads the number that all layers share, but for those that have 0."""
        values = set(self.by_layer(name, default)) - {0}
        if len(values) != 1 or min(values) < 0:
            self.refuse(name, "must be the same positive number in all layers that have it")
        return values.pop()

    def stores(self, tensor: str, layer: int | None = None) -> bool:
        """Whether a layer has a tensor, or by default whether any does."""
        layers = range(self.layers) if layer is None else [layer]
        return any(f"blk.{i}.{tensor}" in self._entries for i in layers)

    def shape(self, tensor: str) -> tuple[int, ...]:
        """Returns the shape of a tensor that is in no layer, or () if there is none."""
        return self._entries[tensor].shape if tensor in self._entries else ()

    def factors(self, tensor: str) -> list[float]:
        """Reads a small tensor that stands for a config's field, such as RoPE's scaling."""
        if not (entry := self._entries.get(tensor)):
            return []
        self.in_config.add(tensor)
        if entry.type.name == "F32" and entry.size <= 4 * _MOST_FACTORS:
            stored = self._folder.read_range(entry.file, entry.start, entry.size)
            values = np.frombuffer(stored.ljust(entry.size, b"\0"), "<f4")
            if ((values > 0) & (values < 1e38)).all():
                return [float(value) for value in values]
        return self.refuse_tensor(tensor, "must be a few positive F32 numbers")

    def refuse_tensor(self, tensor: str, problem: str) -> NoReturn:
        raise ModelError(f"{self._source}: tensor {tensor!r} {problem}")

    def refuse_unread(self) -> None:
        for name in sorted(self.fields.keys() - self._asked - _INERT):
            if name not in _NEUTRAL or self.fields[name] != _NEUTRAL[name]:
                self.refuse(name, "is not supported, and may change what the model computes")
