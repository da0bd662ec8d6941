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
from playhead.backends.device.sizes import (
    AFFINE_KINDS,
    CHUNK_WORDS,
    FP4_KINDS,
    KIND_BITS,
    Grouping,
    grouping,
    held_kind,
)
from playhead.checkpoint import tensors
from playhead.checkpoint.quantised import BITS, CODE_TABLES, Quantised
from playhead.errors import ModelError
from playhead.graph.ops import Module, Packing, Weight

if TYPE_CHECKING:
    from playhead.backends.cpu.backend import CpuBackend

_NUMBERS_AT_A_TIME = 1 << 23  # Each has an index of 8 bytes while it is repacked.


@dataclass(frozen=True)
class Matrix:
    """A matrix on a device, as [output, input] floats or [output, word] quantised numbers.

    A word has 16 bits, and so 2 or 4 numbers. A chunk of 8 words holds consecutive places: the
    first 8 in their lowest bits, the next 8 above those, and so on. Masking a register of two words
    then gives the two neighbouring places that a tensor core wants in it.

    `scales` is [row, output], in 32 bits, since kernels fetch no less ahead. A row is a group's
    float32 scales. The affine kinds have a row of minimums after each. The FP4 kinds have four
    groups' bytes in a row, the first lowest, and NVFP4 has a last row of float32 factors.
    """

    kind: str  # "floats", or one of KIND_BITS.
    data: Tensor
    inputs: int
    group: int = 0  # Places that share a scale.
    scales: Tensor | None = None
    has_zeros: bool = False  # In the lowest byte of each scale, which a 16-bit one leaves empty.
    order: Tensor | None = None  # The input at each place, or -1. None if they are in order.
    places: Tensor | None = None  # The place of each input.
    input_scales: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

    @property
    def depth(self) -> int:
        """The places in a row: its inputs, and their padding."""
        return self.data.shape[-1] * 16 // KIND_BITS.get(self.kind, 16)

    @property
    def groups(self) -> int:
        if self.scales is None:
            return 0
        if self.kind in FP4_KINDS:
            return self.depth // self.group
        return self.scales.shape[-2] // (2 if self.kind in AFFINE_KINDS else 1)

    def select(self, outputs: slice | Tensor) -> "Matrix":
        scales = None if self.scales is None else self.scales[:, outputs]
        return replace(self, data=self.data[outputs], scales=scales)

    def member(self, index: int | Tensor) -> "Matrix":
        """Returns one matrix of a `DeviceWeights.grouped`. A tensor index is read on the device."""
        held = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        picked: dict[str, Any] = {
            name: value[index] if isinstance(index, int) else value.index_select(0, index)[0]
            for name, value in held.items()
        }
        return replace(self, **picked)

    def floats(self) -> Tensor:
        """Returns it as [output, input], in float32."""
        if self.scales is None:
            return self.data.float()
        bits, chunks = KIND_BITS[self.kind], self.data.unflatten(1, (-1, 1, CHUNK_WORDS))
        fields = [chunks >> shift & (1 << bits) - 1 for shift in range(0, 16, bits)]
        numbers = torch.cat(fields, 2).flatten(1)[:, : self.groups * self.group]
        numbers, scales = numbers.unflatten(1, (-1, self.group)), self.scales.T[..., None]
        minimums = None
        if self.kind == "fp8":
            values = _from_e4m3(numbers)
        elif self.kind in FP4_KINDS:
            # An e2m1 number's bits, placed in a float16, stand for it divided by 2^14.
            size = ((numbers & 7) << 9).view(torch.float16).float() * 2**14
            values, scales = torch.where(numbers < 8, size, -size), self._fp4_scales(scales)
        elif self.kind in AFFINE_KINDS:
            values, scales, minimums = numbers.float(), scales[:, ::2], scales[:, 1::2]
        elif self.has_zeros:
            both = scales.view(torch.int32)
            values, scales = (numbers - (both & 0xFF)).float(), (both & ~0xFF).view(torch.float32)
        else:
            values = numbers.float() - (1 << bits - 1)
        values = (values * scales if minimums is None else values * scales + minimums).flatten(1)
        values = values[:, : self.inputs] if self.places is None else values[:, self.places]
        return values if self.input_scales is None else values * self.input_scales

    def _fp4_scales(self, rows: Tensor) -> Tensor:
        words = rows[:, : self.groups // 4].view(torch.int32)
        codes = torch.cat([words >> shift & 0xFF for shift in range(0, 32, 8)], 2).flatten(1)
        if self.kind == "mxfp4":
            return (codes << 23).view(torch.float32)[..., None]
        return _from_e4m3(codes.short())[..., None] * rows[:, -1:]

    def with_order(self) -> "Matrix":
        """Returns the matrix with the order of its inputs spelled out, if it is quantised."""
        if self.order is not None or self.scales is None:
            return self
        places = torch.arange(self.depth, device=self.data.device).int()
        order = torch.where(places < self.inputs, places, -1)
        return replace(self, order=order, places=places[: self.inputs])

    def stacks_with(self, other: "Matrix") -> bool:
        def form(of: Matrix) -> object:
            return of.kind, of.group, of.groups, of.has_zeros, of.order is None

        if form(self) != form(other) or not (self.input_scales is other.input_scales is None):
            return False
        return self.order is None or other.order is None or torch.equal(self.order, other.order)


class DeviceWeights:
    """Loads each weight onto the device once, and joins those that one launch reads."""

    def __init__(self, runtime: Runtime, read: ReadWeight, threads: int) -> None:
        self._runtime = runtime
        self._read = read
        self._threads = threads
        self._matrices: dict[Weight, Matrix] = {}
        self._vectors: dict[Weight, Tensor] = {}
        self._biases: dict[tuple[Weight, ...], Tensor] = {}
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
        """Returns a stack of matrices, in which each tensor's first axis runs over the weights."""
        return self._once("grouped", weights, self._group)

    def biases(self, modules: Sequence[Module]) -> Tensor | None:
        """Returns the biases of a `grouped` as [matrix, output], or None if it has none."""
        weights = tuple(module.bias for module in modules if module.bias)
        if weights and weights not in self._biases:
            self._biases[weights] = torch.stack([*map(self.vector, weights)])
            self._vectors |= dict(zip(weights, self._biases[weights], strict=True))
        return self._biases.get(weights)

    def _once(
        self, how: str, weights: Sequence[Weight], join: Callable[[Sequence[Weight]], Matrix]
    ) -> Matrix:
        if (key := (how, *weights)) not in self._joined:
            self._joined[key] = join(weights)
        return self._joined[key]

    def _group(self, weights: Sequence[Weight]) -> Matrix:
        parts, joined = [*map(self.matrix, weights)], {}
        if any(part.order is not None for part in parts):
            # An expert that calibration never reached is in order, unlike the others.
            parts = [part.with_order() for part in parts]
        for field in ("data", "scales", "order", "places", "input_scales"):
            held = [getattr(part, field) for part in parts]
            shapes = {None if each is None else each.shape for each in held}
            if len(shapes) > 1 or len({(p.kind, p.group, p.has_zeros) for p in parts}) > 1:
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
        for field in ("data", "scales"):
            if getattr(stack, field) is not None:
                joined = torch.cat([getattr(part, field) for part in parts], int(field != "data"))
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
        """The cpu backend, so that every backend serves the same rounded weights."""
        from playhead.backends.cpu.backend import CpuBackend

        return CpuBackend(self._threads)

    def _repacked(self, source: Quantised, packing: Packing) -> Matrix:
        groups, inputs = grouping(packing), len(source.input_bits)
        order = _padded_order(source.arrangement.inputs, packing.group, groups)
        in_order = np.array_equal(order[:inputs], np.arange(inputs))

        kind = held_kind(source.dtype, packing)
        held = _byte_scales(source, groups) if kind in FP4_KINDS else _float_scales(source)
        return Matrix(
            kind,
            self._words(source, order, KIND_BITS[kind]),
            inputs,
            groups.group,
            self._moved(held).T.contiguous().view(torch.float32),
            source.zeros is not None,
            None if in_order else self._moved(order),
            None if in_order else self._moved(order.argsort()[-inputs:].astype(np.int32)),
            None if source.input_scales is None else self._moved(source.input_scales),
        )

    def _words(self, source: Quantised, order: tensors.Array, width: int) -> Tensor:
        stored_width, outputs = BITS[source.dtype], len(source.output_bits)
        stored, output_bits = self._moved(source.read_data()), self._moved(source.output_bits)
        by_word = order.reshape(-1, 16 // width, CHUNK_WORDS).swapaxes(1, 2).reshape(-1)
        input_bits = self._moved(source.input_bits[by_word])  # Padding has an input of zero.
        high_bits = None if source.high_bits is None else self._moved(source.high_bits[by_word])
        widened = None if width == stored_width else self._moved(_as_bytes(source))

        def field(bits: Tensor, size: int) -> Tensor:
            octets = stored[bits >> 3]
            return octets if size == 8 else octets >> (bits & 7).to(torch.uint8) & (1 << size) - 1

        data = self._runtime.empty(len(order) * width // 8 * outputs, torch.uint8).view(outputs, -1)
        some = max(1, _NUMBERS_AT_A_TIME // len(order))
        for first in range(0, outputs, some):
            starts = output_bits[first : first + some, None]
            numbers = field(starts + input_bits, 8 if stored_width == 8 else 4)
            if high_bits is not None:
                numbers |= field(starts + high_bits, stored_width - 4) << 4
            if widened is not None:
                numbers = widened[numbers.int()]
            if width == 4:
                numbers = numbers[:, ::2] | numbers[:, 1::2] << 4
            data[first : first + some] = numbers
        return data.view(torch.int16)

    def _moved(self, array: tensors.Array) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # That a mapped file is read-only.
            return torch.from_numpy(array).to(self._runtime.device, copy=True)


def _from_e4m3(codes: Tensor) -> Tensor:
    size = ((codes & 0x7F) << 7).view(torch.float16).float() * 256
    return torch.where(codes < 0x80, size, -size)


def _as_bytes(source: Quantised) -> tensors.Array:
    """Lists the byte that stands for each of a narrower type's numbers. FP4's are doubled."""
    numbers = np.arange(1 << BITS[source.dtype])
    if source.minimums is not None:
        return numbers.astype(np.uint8)
    values = CODE_TABLES.get(source.dtype, numbers - len(numbers) // 2)
    return ((2 if source.dtype == "fp4" else 1) * values + 128).astype(np.uint8)


def _float_scales(source: Quantised) -> tensors.Array:
    """Returns the [output, row] words of a matrix whose scales are float32."""
    held = source.with_float_scales().arranged()
    scales = held.scales * np.float32(0.5 if source.dtype == "fp4" else 1)
    if held.minimums is not None:
        scales = np.stack([scales, held.minimums], 2).reshape(len(scales), -1)
    words = scales.view(np.int32)
    return np.asarray(words if held.zeros is None else words + 0x80 & ~0xFF | held.zeros)


def _byte_scales(source: Quantised, groups: Grouping) -> tensors.Array:
    """Returns the [output, row] words of an MXFP4 or NVFP4 matrix."""
    held = source.arranged()
    codes = np.zeros((len(held.scales), groups.depth // groups.group), np.uint8)
    codes[:, : groups.groups] = held.scales
    if held.factors is None:
        return codes.view(np.int32)
    return np.hstack([codes.view(np.int32), held.factors.astype(np.float32).view(np.int32)])


def _padded_order(inputs: tensors.Array, group: int, to: Grouping) -> tensors.Array:
    whole = np.pad(inputs, (0, -len(inputs) % group), constant_values=-1).reshape(-1, group)
    order = np.pad(whole, [(0, 0), (0, to.group - group)], constant_values=-1).reshape(-1)
    return np.pad(order, (0, to.depth - len(order)), constant_values=-1)
