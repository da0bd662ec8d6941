"""Updates to all of a layer's experts in one tensor, as PEFT and Tinker stack them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from playhead.adapters.keys import OTHER_NAMES, module_named
from playhead.adapters.sites import Site
from playhead.checkpoint.tensors import StoredTensor, Tensor

# When both are adapted, one wraps the other. Only their shapes tell which is which.
_KEY = re.compile(
    r"(?:base_model\.model\.)?(.{1,400}\.experts)(?:\.base_layer)?\.lora_A(?:\.default)?\.weight"
)
_ALONG_AN_AXIS = re.compile(
    r"((?:base_model\.model\.)?(.{1,400}\.experts))\.(w[123]|\w+_proj)(\.lora_[AB]\.weight)"
)
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.(gate|up|down)_proj$")


class Stacked(NamedTuple):
    """A low-rank update to one parameter that holds all of a layer's experts."""

    parameter: str  # As rank and alpha patterns see it.
    down_key: str
    up_key: str
    experts: list[list[str]]  # Each one's modules, in the order of the parameter's rows.
    outputs: int
    inputs: int
    alternates: bool  # The modules take the rows in turn, as in gpt-oss, and not a half each.


def split_by_expert(
    tensors: Mapping[str, StoredTensor], sites: Mapping[str, Site]
) -> dict[str, StoredTensor]:
    """Gives each expert a key for its slice of a 3-D tensor, whose one slice all may share."""
    split = dict(tensors)
    for key, stored in tensors.items():
        match = _ALONG_AN_AXIS.fullmatch(key)
        count = len(_list_experts(match[2], sites)) if match else 0
        if not (match and count and len(stored.shape) == 3 and stored.shape[0] in (1, count)):
            continue
        kind = OTHER_NAMES.get(match[3], match[3])
        slices = {}
        for i in range(count):
            row = i % stored.shape[0]
            own = replace(stored.rows(row, row + 1), shape=stored.shape[1:])
            slices[f"{match[1]}.{i}.{kind}{match[4]}"] = own
        if split.keys().isdisjoint(slices):  # Otherwise it stays, to be refused.
            del split[key]
            split |= slices
    return split


def stacked_parameter(module: str) -> str | None:
    """Names the parameter that Transformers 5 holds an expert's module in. None for others."""
    match = _ONE_EXPERT.search(module)
    if not match:
        return None
    block = module[: match.start()]
    is_alone = match[1] == "down" or block.endswith(".mixer")  # Nemotron's have no gate.
    return f"{block}.experts.{match[1] if is_alone else 'gate_up'}_proj"


def find_stacked(
    tensors: Mapping[str, StoredTensor], sites: Mapping[str, Site]
) -> Iterator[Stacked]:
    for key, stored in tensors.items():
        match, up_key = _KEY.fullmatch(key), key.replace("lora_A", "lora_B")
        if not (match and up_key in tensors and (names := _list_experts(match[1], sites))):
            continue
        last = sites[f"{names[0]}.down_proj"].module
        hidden, inner = last.weight.shape
        if (tensors[up_key].shape[:1], stored.shape[1:]) == ((hidden,), (inner,)):
            parameter, kinds, shape = "down_proj", ["down_proj"], (hidden, inner)
        elif f"{names[0]}.gate_proj" not in sites:
            parameter, kinds, shape = "up_proj", ["up_proj"], (inner, hidden)
        else:
            parameter, kinds, shape = "gate_up_proj", ["gate_proj", "up_proj"], (2 * inner, hidden)
        experts = [[f"{name}.{kind}" for kind in kinds] for name in names]
        alternates = last.bias is not None  # As checkpoint/layouts.py tells gpt-oss's stacks.
        yield Stacked(f"{match[1]}.{parameter}", key, up_key, experts, *shape, alternates)


def unstack(stacked: Stacked, down: Tensor, up: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields each module's A and B. A's rows are [expert, rank], B's columns [rank, expert]."""
    count = len(stacked.experts)
    for i, (modules, own) in enumerate(
        zip(stacked.experts, np.split(down.raw, count), strict=True)
    ):
        columns, parts = up.raw[:, i::count], len(modules)
        for j, module in enumerate(modules):
            rows = columns[j::parts] if stacked.alternates else np.split(columns, parts)[j]
            yield module, Tensor(down.dtype, own), Tensor(up.dtype, np.ascontiguousarray(rows))


def _list_experts(trained: str, sites: Mapping[str, Site]) -> list[str]:
    """Lists the graph's names for the experts of the block that a trainer knew by this name."""
    names: list[str] = []
    while module := module_named(f"{trained}.{len(names)}.down_proj", sites):
        names.append(module.removesuffix(".down_proj"))
    return names
