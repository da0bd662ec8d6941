"""PEFT's `target_parameters` on experts, which Transformers holds as two stacked tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from playhead.adapters.sites import Site
from playhead.checkpoint.tensors import StoredTensor, Tensor

# When both are adapted, one wraps the other. Only their shapes tell which is which.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.{1,400}\.experts)(?:\.base_layer)?\.lora_A(?:\.default)?\.weight"
)


class Stacked(NamedTuple):
    parameter: str  # As rank and alpha patterns see it.
    down_key: str
    up_key: str
    experts: list[list[str]]  # Each one's modules, in the order of the parameter's rows.
    outputs: int
    inputs: int


def find_stacked(
    tensors: Mapping[str, StoredTensor], sites: Mapping[str, Site]
) -> Iterator[Stacked]:
    for key, stored in tensors.items():
        match, up_key = _KEY.fullmatch(key), key.replace("lora_A", "lora_B")
        if not match or up_key not in tensors or f"{match[1]}.0.down_proj" not in sites:
            continue
        name, count = match[1], 1
        while f"{name}.{count}.down_proj" in sites:
            count += 1
        hidden, inner = sites[f"{name}.0.down_proj"].module.weight.shape
        if (tensors[up_key].shape[:1], stored.shape[1:]) == ((hidden,), (inner,)):
            parameter, kinds, shape = "down_proj", ["down_proj"], (hidden, inner)
        else:
            parameter, kinds, shape = "gate_up_proj", ["gate_proj", "up_proj"], (2 * inner, hidden)
        experts = [[f"{name}.{i}.{kind}" for kind in kinds] for i in range(count)]
        yield Stacked(f"{name}.{parameter}", key, up_key, experts, *shape)


def unstack(stacked: Stacked, down: Tensor, up: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A's rows are [expert, rank], but B's columns are [rank, expert]."""
    count = len(stacked.experts)
    for i, (modules, own) in enumerate(
        zip(stacked.experts, np.split(down.raw, count), strict=True)
    ):
        for module, rows in zip(modules, np.split(up.raw[:, i::count], len(modules)), strict=True):
            yield module, Tensor(down.dtype, own), Tensor(up.dtype, np.ascontiguousarray(rows))
