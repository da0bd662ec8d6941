"""Runs one product with random weights, to check and to time a choice of tile."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

import torch
from torch import Tensor

from playhead.backends.device.runtime import Runtime
from playhead.backends.device.sizes import FP4_KINDS, KIND_BITS, grouping, held_kind, scale_rows
from playhead.backends.device.weights import Matrix
from playhead.backends.triton.experts import grouped_product
from playhead.backends.triton.launches import Launch, Workspace
from playhead.backends.triton.products import Product, problem_of
from playhead.backends.triton.table import Choice, Problem, Tile
from playhead.graph.ops import Weight
from playhead.step import ceil_div

_UNCACHED_BYTES = 256 << 20  # Twice the largest L2 cache.
_MOST_LAUNCHES = 24


@dataclass(frozen=True)
class Shape:
    """A linear, or a stack of matrices of which each row uses some."""

    weight: Weight  # Of one matrix.
    matrices: int = 1
    uses: int = 1
    shares_input: bool = True
    is_routed: bool = False
    has_bias: bool = False


def random_matrices(shape: Shape, dtype: torch.dtype, device: torch.device) -> list[Matrix]:
    """Copies of one matrix, enough that none is still in the L2 cache when its turn comes again."""
    weight, stack = shape.weight, (shape.matrices,) * (shape.matrices > 1)
    outputs, inputs = weight.shape
    if packing := weight.packing:
        groups, kind = grouping(packing), held_kind(weight.dtype, packing)
        size = *stack, outputs, groups.depth * KIND_BITS[kind] // 16
        words = torch.randint(-(1 << 15), 1 << 15, size, dtype=torch.int16, device=device)
        if weight.dtype == "fp8":
            words &= ~0x4040  # Below 2, and so never NaN.
        scales = torch.full((*stack, scale_rows(kind, groups), outputs), 2.0**-9, device=device)
        if kind in FP4_KINDS:  # Bytes that are small scales, in a word that is a small factor.
            scales.view(torch.int32).fill_(0x38383838 if kind == "nvfp4" else 0x78787878)
        matrix = Matrix(kind, words, inputs, groups.group, scales, packing.has_zeros)
    else:
        values = torch.randn(*stack, outputs, inputs, dtype=dtype, device=device)
        matrix = Matrix("floats", values.mul_(inputs**-0.5), inputs)
    copies = min(_MOST_LAUNCHES, ceil_div(_UNCACHED_BYTES, matrix.data.nbytes))
    return [replace(matrix, data=matrix.data.clone()) for _ in range(copies)]


class ProductTrial:
    """One product on random inputs, which can be run with any choice of tile."""

    def __init__(
        self,
        shape: Shape,
        matrices: Sequence[Matrix],
        rows: int,
        dtype: torch.dtype,
        space: Workspace,
    ) -> None:
        self._shape, self._matrices, self._space = shape, matrices, space
        (outputs, inputs), device = shape.weight.shape, matrices[0].data.device
        width = inputs if shape.shares_input else inputs * shape.uses
        self._x = torch.randn(rows, width, dtype=dtype, device=device)
        self._out = torch.empty(rows, outputs * shape.uses, dtype=dtype, device=device)
        self._bias = torch.ones(outputs, dtype=dtype, device=device) if shape.has_bias else None
        self._lists = _random_routes(shape, rows, device) if shape.is_routed else None

    @property
    def problem(self) -> Problem:
        items = len(self._x) * self._shape.uses
        return problem_of(self._matrices[0], self._x, ceil_div(items, self._shape.matrices))

    def launches(self, choice: Choice, copy: int = 0) -> list[Launch]:
        matrix = self._matrices[copy]
        if self._shape.matrices == 1:
            return [*Product(self._x, matrix, self._bias, self._out, self._space).launches(choice)]
        assert isinstance(choice, Tile)
        return [grouped_product(self._x, matrix, self._out, self._lists, choice)]

    def result(self, choice: Choice) -> Tensor:
        self._out.fill_(torch.nan)
        for launch in self.launches(choice):
            launch()
        return self._out.clone()

    @contextmanager
    def timer(self, runtime: Runtime) -> Iterator[Callable[[Choice], float]]:
        """Yields a function that gives a choice's time, from a device graph of many launches."""
        with runtime.capturing() if runtime.has_graphs else nullcontext() as capture:

            def seconds(choice: Choice) -> float:
                count = max(2, _MOST_LAUNCHES * 256 // max(256, len(self._x))) if capture else 1
                copies = islice(cycle(range(len(self._matrices))), count)
                listed = [*chain.from_iterable(self.launches(choice, copy) for copy in copies)]

                def run() -> None:
                    for launch in listed:
                        launch()

                listed[-1]()  # A library may not set itself up during a capture.
                replay = capture(run) if capture else run
                return min(_time(runtime, replay) for _ in range(4 if capture else 1)) / count

            yield seconds
        runtime.release_graphs()


def _time(runtime: Runtime, work: Launch) -> float:
    started = time.perf_counter()
    work()
    runtime.mark()()
    return time.perf_counter() - started


def _random_routes(shape: Shape, rows: int, device: torch.device) -> dict[str, object]:
    """Returns the lists that `list_items` would write for experts picked at random."""
    experts = torch.rand(rows, shape.matrices, device=device).topk(shape.uses).indices.flatten()
    uses = experts == torch.arange(shape.matrices, device=device)[:, None]
    listed = uses.int().argsort(dim=1, descending=True, stable=True)[:, :rows]
    return {"totals": uses.sum(1).int(), "listed": listed.int().contiguous(), "room": rows}
