"""Quantises a matrix into a checkpoint's tensors, and leaves in it the values that they hold."""

from typing import Any

import torch
from torch import Tensor

from gpu_checks.forms import GROUP

_AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # Of eight outputs, in the nibbles of a word.
_FP4 = 0, 0.5, 1, 1.5, 2, 3, 4, 6  # By code. The fourth bit is the sign.


def pack(weight: Tensor, quantization: dict[str, Any]) -> dict[str, Tensor]:
    if quantization["quant_method"] == "fp8":
        return _fp8(weight, *quantization.get("weight_block_size", (1, weight.shape[1])))
    if quantization["quant_method"] == "modelopt":
        return _nvfp4(weight) if quantization["quant_algo"] == "NVFP4" else _mxfp4(weight)
    groups = weight.unflatten(1, (-1, GROUP))
    if quantization["quant_method"] == "gptq":
        return _gptq(groups, quantization["bits"])
    return _awq(groups)


def _gptq(groups: Tensor, bits: int) -> dict[str, Tensor]:
    middle = 1 << bits - 1
    scales = (groups.abs().amax(2, keepdim=True) / (middle - 1)).half()
    numbers = (groups / scales).round().clamp(-middle, middle - 1)
    groups.copy_(numbers * scales)
    return {"qweight": _words(numbers.flatten(1) + middle, bits).T, "scales": scales[..., 0].T}


def _awq(groups: Tensor) -> dict[str, Tensor]:
    least, most = groups.aminmax(dim=2, keepdim=True)
    scales = ((most - least) / 15).half()
    zeros = (-least / scales).round().clamp(0, 15)
    numbers = ((groups / scales).round() + zeros).clamp(0, 15)
    groups.copy_((numbers - zeros) * scales)

    def along_outputs(of: Tensor) -> Tensor:
        shuffled = of.flatten(1).T.unflatten(1, (-1, 8))[..., _AWQ_ORDER]
        return _words(shuffled.flatten(1), 4)

    return {
        "qweight": along_outputs(numbers),
        "qzeros": along_outputs(zeros),
        "scales": scales[..., 0].T,
    }


def _fp8(weight: Tensor, block_outputs: int, block_inputs: int) -> dict[str, Tensor]:
    """Random blocks have much the same largest value. The scales vary, so a wrong one shows."""
    groups = weight.unflatten(1, (-1, block_inputs))
    largest = groups.abs().amax(2)
    padded = torch.nn.functional.pad(largest, (0, 0, 0, -len(largest) % block_outputs))
    by_block = padded.unflatten(0, (-1, block_outputs)).amax(1)
    by_block /= torch.empty_like(by_block).uniform_(100, 440)
    scales = by_block.repeat_interleave(block_outputs, 0)[: len(groups), :, None]
    numbers = (groups / scales).to(torch.float8_e4m3fn)
    groups.copy_(numbers.float() * scales)
    return {"weight": numbers.flatten(1), "weight_scale_inv": by_block}


def _nvfp4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, 16))
    whole = weight.abs().max() / (_FP4[-1] * 448)
    scales = (groups.abs().amax(2) / (_FP4[-1] * whole)).to(torch.float8_e4m3fn)
    numbers = _fp4(groups, scales.float() * whole)
    return {"weight": numbers, "weight_scale": scales, "weight_scale_2": whole}


def _mxfp4(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2) / _FP4[-1]).log2().round()
    exponents += torch.randint_like(exponents, 2)  # So that a wrong one shows.
    return {"weight": _fp4(groups, exponents.exp2()), "weight_scale": (exponents + 127).byte()}


def _fp4(groups: Tensor, scales: Tensor) -> Tensor:
    sizes, scales = groups.new_tensor(_FP4), scales[..., None]
    codes = torch.bucketize((groups / scales).abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)
    numbers = codes + 8 * (groups < 0)
    groups.copy_(sizes[codes] * groups.sign() * scales)
    return _words(numbers.flatten(1), 4).view(torch.uint8)


def _words(numbers: Tensor, bits: int) -> Tensor:
    """Packs each row, the lowest bits first."""
    octets = numbers.to(torch.uint8)
    if bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << 4
    return octets.contiguous().view(torch.int32)
