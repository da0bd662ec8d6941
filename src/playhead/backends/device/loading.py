"""What a device backend's table is given to lower an op with."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from playhead.backends.contract import Exchange
from playhead.backends.device.weights import DeviceWeights, Matrix
from playhead.graph.ops import Attention, Op


@dataclass(frozen=True)
class Loading:
    """Ops are lowered before the arena and the cache exist, so that the weights come first."""

    weights: DeviceWeights
    device: torch.device
    dtype: torch.dtype  # Of the arena.
    exchange: Exchange | None = None

    def vectors(self, op: Op) -> list[Tensor]:
        """Returns the weight of each of an op's modules, none of which is a matrix."""
        return [self.weights.vector(module.weight) for module in op.modules]

    def stack(self, op: Op) -> Matrix:
        """Returns the matrices of an op's modules along a first axis."""
        return self.weights.grouped([module.weight for module in op.modules])

    def cache_scales(self, op: Attention) -> Tensor | None:
        """Returns the scales of an attention's FP8 cache, if it has any."""
        return self.constant([op.cache_scales])[0] if op.cache_scales else None

    def indices(self, numbers: Sequence[int]) -> Tensor | None:
        return torch.tensor(numbers, dtype=torch.int32, device=self.device) if numbers else None

    def constant(self, numbers: Sequence[Sequence[float]]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.float32, device=self.device)
