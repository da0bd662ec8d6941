"""Weights on a device. Every quantised format is repacked there into one layout."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from playhead.backends.contract import ReadWeight
from playhead.backends.device.runtime import Runtime, torch_dtype
from playhead.backends.device.sizes import Grouping, grouping
from playhead.checkpoint import tensors
from playhead.checkpoint.quantised import BITS, Quantised
from playhead.errors import ModelError
from playhead.graph.ops import Packing, Weight

if TYPE_CHECKING:
    from playhead.backends.cpu.backend import CpuBackend

_NUMBERS_AT_A_TIME = 1 << 23  # Each has an index of 8 bytes while it is repacked.


@dataclass(frozen=True)
class Matrix:
    """Floats are [output, input]. Quantised numbers are [place, output], a byte each.

    At 4 bits, a run of places takes half as many rows: the low nibbles hold its first half, and the
    high nibbles the rest.
    """

    kind: str  # "floats", "int4", "int8" or "fp8".
    data: Tensor
    inputs: int
    group: int = 0  # Places that share a scale.
    run: int = 0
    scales: Tensor | None = None  # [group, output]
    zeros: Tensor | None = None
    order: Tensor | None = None  # The input at each place, or -1. None if they are in order.
    places: Tensor | None = None  # The place of each input.
    input_scales: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.data.shape[0 if self.scales is None else 1]

    def select(self, outputs: slice | Tensor) -> "Matrix":
        if self.scales is None:
            return replace(self, data=self.data[outputs])
        zeros = None if self.zeros is None else self.zeros[:, outputs]
        return replace(
            self, data=self.data[:, outputs], scales=self.scales[:, outputs], zeros=zeros
        )

    def member(self, index: int | Tensor) -> "Matrix":
        """Of a stack from `DeviceWeights.grouped`. A tensor of one index is read on the device."""
        held = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        picked: dict[str, Any] = {
            name: value[index] if isinstance(index, int) else value.index_select(0, index)[0]
            for name, value in held.items()
        }
        return replace(self, **picked)

    def floats(self) -> Tensor:
        """[output, input], in float32."""
        if self.scales is None:
            return self.data.float()
        numbers, outputs = self.data, self.outputs
        if self.kind == "int4":
            pairs = numbers.reshape(-1, self.run // 2, outputs)
            numbers = torch.cat([pairs & 15, pairs >> 4], 1)
        numbers = numbers.reshape(-1, self.group, outputs)
        if self.kind == "fp8":
            codes = numbers.to(torch.int16)
            size = ((codes & 0x7F) << 7).view(torch.float16).float() * 256
            values = torch.where(codes < 0x80, size, -size)
        elif self.zeros is None:
            values = numbers.float() - (8 if self.kind == "int4" else 128)
        else:
            values = numbers.float() - self.zeros[:, None].float()
        values = (values * self.scales[:, None].float()).flatten(0, 1)
        values = values[: self.inputs] if self.places is None else values[self.places]
        return values.T if self.input_scales is None else values.T * self.input_scales

    def stacks_with(self, other: "Matrix") -> bool:
        def form(of: Matrix) -> object:
            scales = None if of.scales is None else (of.scales.dtype, len(of.scales))
            return of.kind, of.group, scales, of.zeros is None, of.order is None

        if form(self) != form(other) or not (self.input_scales is other.input_scales is None):
            return False
        return self.order is None or other.order is None or torch.equal(self.order, other.order)


class DeviceWeights:
    def __init__(self, runtime: Runtime, read: ReadWeight, threads: int) -> None:
        self._runtime = runtime
        self._read = read
        self._threads = threads
        self._matrices: dict[Weight, Matrix] = {}
        self._vectors: dict[Weight, Tensor] = {}
        self._joined: dict[tuple[object, ...], Matrix] = {}

    def base_rows(self, weight: Weight, first: int, end: int) -> tensors.Floats:
        with self._runtime.beside_steps():
            if weight in self._vectors:
                return self._vectors[weight][first:end].cpu().numpy()
            return self._matrices[weight].select(slice(first, end)).floats().cpu().numpy()

    def vector(self, weight: Weight) -> Tensor:
        if weight not in self._vectors:
            self._vectors[weight] = self._moved(self._read(weight).floats())
        return self._vectors[weight]

    def matrix(self, weight: Weight) -> Matrix:
        if weight not in self._matrices:
            self._matrices[weight] = self._load(weight)
        return self._matrices[weight]

    def stacked(self, weights: Sequence[Weight]) -> list[Matrix]:
        """Joins neighbours that are held alike, so that one launch serves them."""
        groups: list[list[Weight]] = []
        for weight in weights:
            if groups and self.matrix(groups[-1][0]).stacks_with(self.matrix(weight)):
                groups[-1].append(weight)
            else:
                groups.append([weight])
        return [self._once("stacked", group, self._stack) for group in groups]

    def grouped(self, weights: Sequence[Weight]) -> Matrix:
        """Each tensor of the result has a first axis that runs over the weights."""
        return self._once("grouped", weights, self._group)

    def _once(
        self, how: str, weights: Sequence[Weight], join: Callable[[Sequence[Weight]], Matrix]
    ) -> Matrix:
        if (key := (how, *weights)) not in self._joined:
            self._joined[key] = join(weights)
        return self._joined[key]

    def _group(self, weights: Sequence[Weight]) -> Matrix:
        parts, joined = [*map(self.matrix, weights)], {}
        if any(part.order is not None for part in parts):
            parts = [*map(_with_order, parts)]
        for field in ("data", "scales", "zeros", "order", "places", "input_scales"):
            held = [getattr(part, field) for part in parts]
            shapes = {None if each is None else each.shape for each in held}
            if len(shapes) > 1 or len({(part.kind, part.group) for part in parts}) > 1:
                raise ModelError(
                    f"{weights[0].name} and the other experts of its layer are quantised in "
                    "different ways, which only the cpu backend serves"
                )
            joined[field] = None if held[0] is None else torch.stack(held)
        stack = replace(parts[0], **joined)  # type: ignore[arg-type]
        self._matrices |= {weight: stack.member(i) for i, weight in enumerate(weights)}
        return stack

    def _stack(self, weights: Sequence[Weight]) -> Matrix:
        stack, *_ = parts = [*map(self.matrix, weights)]
        if len(parts) == 1:
            return stack
        for field in ("data", "scales", "zeros"):
            if getattr(stack, field) is not None:
                joined = torch.cat(
                    [getattr(p, field) for p in parts], int(stack.scales is not None)
                )
                stack = replace(stack, **{field: joined})  # type: ignore[arg-type]
        for weight, end in zip(weights, accumulate(part.outputs for part in parts), strict=True):
            self._matrices[weight] = stack.select(slice(end - weight.shape[0], end))
        return stack

    def _load(self, weight: Weight) -> Matrix:
        source = self._read(weight)
        if weight.packing:
            if isinstance(source, tensors.Tensor):
                from playhead.backends.cpu.matrices import round_tensor

                source = round_tensor(self._rounder.device, source, weight.dtype)
            return self._repacked(source, weight.packing)
        assert isinstance(source, tensors.Tensor)
        stored = self._moved(source.bytes()).view(torch_dtype(source.dtype)).view(weight.shape)
        return Matrix("floats", stored.to(torch_dtype(weight.dtype)), weight.shape[1])

    @cached_property
    def _rounder(self) -> "CpuBackend":
        """So that every backend serves the same rounded weights."""
        from playhead.backends.cpu.backend import CpuBackend

        return CpuBackend(self._threads)

    def _repacked(self, source: Quantised, packing: Packing) -> Matrix:
        groups, inputs = grouping(packing), len(source.input_bits)
        order = _padded_order(source.arrangement.inputs, packing.group, groups)
        in_order = np.array_equal(order[:inputs], np.arange(inputs))

        def by_group(array: tensors.Array) -> Tensor:
            return self._moved(array.take(source.arrangement.sources, 1)).T.contiguous()

        return Matrix(
            source.dtype,
            self._numbers(source, order, groups.run),
            inputs,
            groups.group,
            groups.run,
            by_group(source.scales).to(torch.float32 if packing.wide_scales else torch.float16),
            None if source.zeros is None else by_group(source.zeros),
            None if in_order else self._moved(order),
            None if in_order else self._moved(order.argsort()[-inputs:].astype(np.int32)),
            None if source.input_scales is None else self._moved(source.input_scales),
        )

    def _numbers(self, source: Quantised, order: tensors.Array, run: int) -> Tensor:
        width, outputs = BITS[source.dtype], len(source.output_bits)
        stored, output_bits = self._moved(source.read_data()), self._moved(source.output_bits)
        input_bits = self._moved(source.input_bits[order])  # Padding has an input of zero.
        data = self._runtime.empty(len(order) * width // 8 * outputs, torch.uint8).view(-1, outputs)
        some = max(1, _NUMBERS_AT_A_TIME // len(order))
        for first in range(0, outputs, some):
            bits = input_bits[:, None] + output_bits[first : first + some]
            numbers = stored[bits >> 3]
            if width == 4:
                nibbles = numbers >> (bits & 7).to(torch.uint8) & 15
                low, high = nibbles.view(-1, 2, run // 2, bits.shape[1]).unbind(1)
                numbers = (low | high << 4).flatten(0, 1)
            data[:, first : first + some] = numbers
        return data

    def _moved(self, array: tensors.Array) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # That a mapped file is read-only.
            return torch.from_numpy(array).to(self._runtime.device, copy=True)


def _with_order(matrix: Matrix) -> Matrix:
    """An expert that calibration never reached is in order, unlike the others."""
    if matrix.order is not None or matrix.scales is None:
        return matrix
    places = torch.arange(len(matrix.scales) * matrix.group, device=matrix.data.device).int()
    order = torch.where(places < matrix.inputs, places, -1)
    return replace(matrix, order=order, places=places[: matrix.inputs])


def _padded_order(inputs: tensors.Array, group: int, to: Grouping) -> tensors.Array:
    whole = np.pad(inputs, (0, -len(inputs) % group), constant_values=-1).reshape(-1, group)
    return np.pad(whole, [(0, 0), (0, to.group - group)], constant_values=-1).reshape(-1)
