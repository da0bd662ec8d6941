"""Packs weights for the native kernels."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from playhead.backends.cpu import _native
from playhead.backends.cpu.memory import aligned
from playhead.checkpoint.quantised import Quantised, row_major_bits
from playhead.checkpoint.tensors import Array, Floats, Tensor
from playhead.graph.ops import BLOCK_INPUTS, Module, Packing, Weight


def choose_inputs(device: _native.Device, weight: Weight) -> _native.Inputs:
    """Returns the form in which a weight takes its inputs, which decides its arithmetic."""
    forms = _native.Inputs
    if device.exact or weight.dtype in ("float32", "fp8"):
        return forms.floats
    # A rotated row comes back only roughly, and a table's rows are read one by one.
    can_rotate = not weight.is_table and weight.shape[1] <= _native.MAX_ROTATED_INPUTS
    if weight.packing:
        has_dots = device.dots_bytes or (weight.dtype == "int4" and device.dots_shorts)
        rotates = weight.packing.at_load and can_rotate and has_dots
        return forms.rotated if rotates else forms.blocks
    if not weight.rounds:
        return forms.floats
    if weight.dtype == "bfloat16" and device.dots_bfloat16:
        return forms.bfloat16
    return forms.rotated if can_rotate and device.dots_shorts else forms.floats


def takes_bytes(device: _native.Device, weight: Weight) -> bool:
    """Returns whether a weight's inputs are rounded to 8 bits."""
    return bool(weight.packing) and choose_inputs(device, weight) is not _native.Inputs.floats


def as_16_bits(device: _native.Device, module: Module) -> Module:
    """Has a float32 matrix multiplied as 16-bit ones are, if that rotates it.

    Embedding models are published in float32, whose products take twice as long.
    """
    narrow = replace(module.weight, dtype="float16")
    if module.weight.dtype != "float32" or not narrow.is_matrix:
        return module
    rotates = choose_inputs(device, narrow) is _native.Inputs.rotated
    return replace(module, weight=narrow) if rotates else module


def native_shape(device: _native.Device, weight: Weight) -> _native.Shape:
    outputs, inputs = weight.shape
    how = weight.packing or Packing(group=0, depth=inputs)
    dtype = _native.Dtype[weight.dtype]
    shape = _native.Shape(
        dtype, outputs, inputs, how.group, how.depth, how.has_zeros, how.wide_scales
    )
    shape.has_minimums, shape.span = how.has_minimums, how.span
    shape.scale_type = _native.ScaleType[how.scale_type]
    shape.takes = choose_inputs(device, weight)
    return shape


def weight_bytes(device: _native.Device, weight: Weight) -> int:
    if not weight.is_matrix:
        return aligned(4 * weight.size)
    return aligned(device.matrix_bytes(native_shape(device, weight)))


def bytes_read(device: _native.Device, weight: Weight) -> int:
    """Returns what a step reads of a weight. Packed bfloat16 has room that it seldom needs."""
    is_packed = weight.is_matrix and choose_inputs(device, weight) is _native.Inputs.bfloat16
    size = weight_bytes(device, weight)
    return size * 3 // 4 if is_packed else size


def pack_weight(
    device: _native.Device, weight: Weight, source: Tensor | Quantised, storage: NDArray[np.uint8]
) -> _native.Matrix:
    shape = native_shape(device, weight)
    matrix = _native.Matrix(device, shape, storage)
    if isinstance(source, Tensor):
        if shape.takes in (_native.Inputs.bfloat16, _native.Inputs.rotated):
            rotates = shape.takes is _native.Inputs.rotated
            input_scales = np.empty(weight.shape[1], np.float32) if rotates else None
            matrix.pack_compact(source.bytes(), _native.Dtype[source.dtype], input_scales)
            return matrix
        if not weight.packing:
            matrix.pack(source.bytes(), use_pool=True)
            return matrix
        source = round_tensor(device, source, weight.dtype)
    _pack_quantised(matrix, source)
    return matrix


def _pack_quantised(matrix: _native.Matrix, source: Quantised) -> None:
    inputs, count = source.arrangement.inputs, len(source.input_bits)
    in_order = np.array_equal(inputs[:count], np.arange(count))
    held = source.arranged()

    def as_bytes(grid: Array) -> NDArray[np.uint8]:
        dtype = np.float32 if grid.dtype.kind == "f" else grid.dtype
        return np.ascontiguousarray(grid, dtype).view(np.uint8)

    def as_floats(grid: Array | None) -> Floats | None:
        return None if grid is None else np.ascontiguousarray(grid, np.float32)

    matrix.pack_quantised(
        source.read_data(),
        source.output_bits,
        source.input_bits[inputs],  # Padding reads any number, and its input is zero.
        None if source.high_bits is None else source.high_bits[inputs],
        as_bytes(held.scales),
        None if held.zeros is None else as_bytes(held.zeros),
        None if held.minimums is None else as_bytes(held.minimums),
        as_floats(held.factors),
        as_floats(held.minimum_factors),
        None if in_order else inputs,
        source.input_scales,
    )


def plain_shape(device: _native.Device, tensor: Tensor) -> _native.Shape:
    """Returns the shape of an adapter's matrix, which takes its inputs as floats."""
    return native_shape(device, Weight("", tensor.raw.shape, tensor.dtype, rounds=False))


def pack_beside_steps(
    device: _native.Device, tensor: Tensor, storage: NDArray[np.uint8]
) -> _native.Matrix:
    """Packs on the calling thread alone, so that it neither waits for a step nor delays one."""
    matrix = _native.Matrix(device, plain_shape(device, tensor), storage)
    matrix.pack(tensor.bytes(), use_pool=False)
    return matrix


def round_tensor(device: _native.Device, tensor: Tensor, dtype: str) -> Quantised:
    """Quantises symmetrically, with a scale for each block, and at 4 bits for each input too."""
    outputs, inputs = tensor.raw.shape
    blocks = -(-inputs // BLOCK_INPUTS)
    values = np.empty((outputs, blocks * BLOCK_INPUTS), np.uint8)
    scales = np.empty((outputs, blocks), np.float32)
    input_scales = np.empty(inputs, np.float32) if dtype == "int4" else None
    source, target = _native.Dtype[tensor.dtype], _native.Dtype[dtype]
    _native.round_weights(
        device, tensor.bytes(), source, inputs, target, values, scales, input_scales
    )
    bits = row_major_bits(outputs, inputs, 8, values.shape[1])
    return Quantised(
        dtype, values.ravel, *bits, np.arange(inputs) // BLOCK_INPUTS, scales, None, input_scales
    )
