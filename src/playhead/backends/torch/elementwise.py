"""`Elementwise` in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from playhead.graph.ops import Elementwise

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
    "exact_gelu": functional.gelu,
    "tanh": torch.tanh,
    "exp": torch.exp,
    "softplus": functional.softplus,
    "sqrt": torch.sqrt,
    "log": torch.log,
    "floor": torch.floor,
}


def elementwise(
    op: Elementwise, inputs: list[Tensor], weights: list[Tensor], positions: Tensor | None
) -> Tensor:
    width = max(x.shape[1] for x in inputs)

    def spread(x: Tensor) -> Tensor:
        size = x.shape[-1]
        return x.float() if size in (1, width) else x.float().repeat_interleave(width // size, -1)

    results: list[Any] = []  # A constant stays a number.
    for kind, a, b, low, high in op.steps:
        if kind == "input":
            results.append(spread(inputs[a]))
        elif kind == "weight":
            results.append(spread(weights[a]))
        elif kind == "position":
            assert positions is not None
            results.append(positions[:, None].float())
        elif kind == "constant":
            results.append(low)
        elif kind == "add":
            results.append(results[a] + results[b])
        elif kind == "multiply":
            results.append(results[a] * results[b])
        elif kind == "clamp":
            results.append(results[a].clamp(low, high))
        else:
            results.append(_FUNCTIONS[kind](results[a]))
    last: Tensor = results[-1]
    return last.expand(inputs[0].shape[0], width).to(inputs[0].dtype).contiguous()
