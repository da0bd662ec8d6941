"""One run of an op's launches on random inputs, and how its results are judged."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from playhead.backends.device.lists import Run
from playhead.backends.device.weights import DeviceWeights
from playhead.backends.torch.adapters import Patch
from playhead.backends.torch.cache import to_cached
from playhead.backends.triton.launches import Frame
from playhead.backends.triton.self_check.step import ADAPTER_SLOT, TrialStep
from playhead.checkpoint.tensors import Array
from playhead.graph import ops
from playhead.graph.ops import Module, Op, Value

# Each is several times what rounding gives. float32's leaves room for a library that uses TF32.
_TOLERANCES = {torch.float32: 0.004, torch.float16: 0.004, torch.bfloat16: 0.02}
_NEGLIGIBLE = 1e-6  # Above the spacing of float16's subnormals.
_MOST_ROWS, _LEAST_ROWS, _MOST_NUMBERS = 32, 8, 1 << 21  # That are compared.


@dataclass(frozen=True)
class Comparison:
    """Some rows of one result."""

    found: Tensor
    expected: Tensor
    # The size of the terms of each sum, which its rounding error follows even where they cancel.
    spread: Tensor | None = None
    rounded_to: torch.dtype | None = None  # A type that it has passed through, besides its own.
    tolerance: float = 0  # For a type coarser than any of those.

    def mismatch(self) -> str | None:
        """Describes the first element that is further off than rounding explains."""
        found, expected = self.found, self.expected.to(self.found.device)
        wrong = self._too_far(expected) if found.is_floating_point() else found != expected
        if not wrong.any():
            return None
        first = int(wrong.flatten().byte().argmax())
        ours, theirs = (each.flatten()[first].item() for each in (found, expected))
        return (
            f"{int(wrong.sum()):,} of {wrong.numel():,} numbers differ, "
            f"such as {ours:.6g} for {theirs:.6g}"
        )

    def _too_far(self, expected: Tensor) -> Tensor:
        dtypes = self.found.dtype, self.rounded_to or self.found.dtype
        size = terms = expected.abs()
        if self.spread is not None:
            terms = self.spread.to(size.device)
            size = size + terms
        size = size + terms.nan_to_num(0, 0).mean(-1, keepdim=True)  # For those near zero.
        allowed = max(self.tolerance, *map(_TOLERANCES.__getitem__, dtypes)) * size + _NEGLIGIBLE
        # Weights that overflow or hold NaN are no fault of a kernel. Requests will report them.
        in_range = size < min(torch.finfo(dtype).max for dtype in dtypes) / 8
        return in_range & ~((self.found - expected).abs() <= allowed)


@dataclass(frozen=True)
class Trial:
    """An op in one bucket, with a made-up step in the device's buffers."""

    op: Op
    frame: Frame
    step: TrialStep
    lists: dict[str, Array]  # What the host has derived from the step.
    adapted: Sequence[Run]
    weights: DeviceWeights
    launch: Callable[[Op], None]  # Takes this op, or one before it.
    maker: Callable[[Value], Op]
    generator: torch.Generator

    @cached_property
    def rows(self) -> Array:
        """The rows that are compared: both ends, and a few from between."""
        count, widest = self.step.tokens, max(v.width for v in self.op.inputs + self.op.outputs)
        wanted = min(_MOST_ROWS, max(_LEAST_ROWS, _MOST_NUMBERS // widest))
        ends = np.array([0, 1, count - 3, count - 2, count - 1]).clip(0, count - 1)
        return np.union1d(ends, np.random.default_rng(0).permutation(count)[: wanted - len(ends)])

    def picked(self, of: Tensor) -> Tensor:
        """Returns a copy of the rows that are compared."""
        return of[self._on_device]

    def view(self, value: Value) -> Tensor:
        return self.frame.memory.view(value)[: self.frame.rows]

    def randomise(self, x: Tensor) -> Tensor:
        """Fills it with quarters up to 1.75, which every type holds exactly, scaled FP8 too."""
        return x.random_(-7, 8, generator=self.generator).mul_(0.25)

    def random_inputs(self) -> list[Tensor]:
        return [self.randomise(self.view(value)) for value in self.op.inputs]

    def run(self) -> list[Tensor]:
        """Returns the compared rows of each output. What was not written is NaN."""
        outputs = [self.view(value).fill_(torch.nan) for value in self.op.outputs]
        self.launch(self.op)
        return [*map(self.picked, outputs)]

    def patched(
        self,
        module: Module,
        y: Tensor,
        x: Tensor,
        rewrite: Callable[[Tensor, Tensor, float, Patch], Tensor],
    ) -> Tensor:
        """Applies the adapter to those of the compared rows that have it."""
        pool = self.frame.pool
        for run in self.adapted:
            scale, patch = pool.patch(ADAPTER_SLOT, pool.sites[module.name])
            if patch:
                own = (self._on_device >= run.first) & (self._on_device < run.end)
                y = torch.where(own[:, None], rewrite(y, x, scale, patch), y)
        return y

    def cache_scales(self, op: ops.Attention) -> Tensor | None:
        return self.frame.floats.new_tensor(op.cache_scales) if op.cache_scales else None

    @contextmanager
    def random_cache(self, op: ops.Attention) -> Iterator[Tensor]:
        """Yields a layer's cache with random numbers in the step's pages, and then restores it."""
        cache = self.frame.memory.layer(op)
        used = cache[self.step.first_page :]
        before = used.clone()
        try:
            if used.dtype == torch.uint8:
                numbers = self.randomise(torch.empty_like(used, dtype=torch.float16))
                used.copy_(to_cached(numbers, used.dtype, self.cache_scales(op)))
            else:
                self.randomise(used)
            yield cache
        finally:
            used.copy_(before)

    @cached_property
    def _on_device(self) -> Tensor:
        return torch.from_numpy(self.rows).to(self.frame.floats.device)
