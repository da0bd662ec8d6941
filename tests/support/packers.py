"""Writes AWQ and GPTQ checkpoints with auto-round's packers, and what they unpack to.

Importing auto-round patches Transformers, so this is a program of its own. Each line of its
input is a JSON list of [source folder, target folder, quantization_config].
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from safetensors.torch import load_file, save_file

from tests.support.quantised import is_projection


def fit(weight, bits, group, symmetric):
    """The weight on its grid, and the [output, group] scales and zero points of that grid."""
    top, groups = 2**bits - 1, weight.float().view(len(weight), -1, group)
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / top).clamp(min=1e-5).half().float()
    zeros = (-low / scales).round().clamp(1, top)  # GPTQ's first version cannot store 0.
    if symmetric:
        zeros = torch.full_like(zeros, 2 ** (bits - 1))
    levels = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, top)
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
    linear.weight.data = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
    return linear, scales, zeros


def pack_awq(weight, config, group):
    linear, scales, zeros = fit(weight, 4, group, symmetric=False)
    packed = WQLinear_GEMM.from_linear(
        linear, 4, group, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
    )
    unpacked = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
    return {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales")}, unpacked.T


def pack_gptq(weight, config, group):
    bits, (outputs, inputs) = config["bits"], weight.shape
    linear, scales, zeros = fit(weight, bits, group, config["sym"])
    packed = QuantLinear(bits, group, inputs, outputs, bias=False)
    packed.pack(linear, scales, zeros.int())
    groups = (torch.arange(inputs) // group).int()
    if config["desc_act"]:  # The numbers stay, and the forward pass says what they now mean.
        groups = groups[torch.randperm(inputs)]
    reader = QuantLinear(bits, group, inputs, outputs, bias=False, g_idx=True)
    reader.qweight, reader.qzeros = packed.qweight, packed.qzeros
    reader.g_idx = groups.repeat(-(-outputs // inputs))  # It takes one for each square of weights.
    reader.scales = packed.scales.float()
    unpacked = reader(torch.eye(inputs)).T
    if config.get("checkpoint_format") == "gptq_v2":
        packed.qzeros = packed.qzeros + {4: 0x11111111, 8: 0x01010101}[bits]
    tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "scales")}
    return tensors | {"g_idx": groups}, unpacked


def write(source, target, config):
    pack = {"awq": pack_awq, "gptq": pack_gptq}[config["quant_method"]]
    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if is_projection(name)]:
        weight = tensors.pop(name)
        group = config["group_size"] if config["group_size"] > 0 else weight.shape[1]
        parts, values = pack(weight, config, group)
        tensors |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        unpacked[name] = values.contiguous()
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    save_file(tensors, target / "model.safetensors")
    save_file(unpacked, target / "unpacked.st")
    fields = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(fields | {"quantization_config": config}))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for line in sys.stdin:
        torch.manual_seed(0)
        for source, target, config in json.loads(line):
            write(Path(source), Path(target), config)
        print("packed", flush=True)
