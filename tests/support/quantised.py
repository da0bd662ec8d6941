"""Quantised checkpoints from each format's own library, beside the values that it unpacks."""

import atexit
import json
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from subprocess import PIPE

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.reference import load_reference

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}


def is_projection(name):
    """Whether releases quantise a tensor. They leave the delta rule's a and b in floats."""
    return bool(re.search(r"_proj(_qkvz?|_z)?\.weight$", name))


def save_packable(folder):
    """A tiny Qwen2 whose sizes the packers accept."""
    sizes = {"hidden_size": 96, "intermediate_size": 288, "head_dim": 16}
    return save_checkpoint(folder, "Qwen2", torch.float16, **sizes)


@cache
def _packer():
    """One process serves every call, since it takes seconds to start."""
    command = [sys.executable, "-m", "tests.support.packers"]
    root = Path(__file__).parents[2]
    process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, cwd=root)
    atexit.register(process.communicate)
    return process


def pack_with_auto_round(jobs):
    listed = json.dumps([[str(source), str(target), config] for source, target, config in jobs])
    print(listed, file=_packer().stdin, flush=True)
    assert "packed\n" in iter(_packer().stdout.readline, ""), "the packer has failed"


def pack_with_compressed_tensors(source, target, layout, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if is_projection(name)]:
        weight = tensors.pop(name).float()
        scale, zero = calculate_qparams(*_ranges(weight, args), args)
        state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
        parts = compressor.compress(state, scheme)
        tensors |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
        unpacked[name] = compressor.decompress(dict(parts), scheme)["weight"].float().contiguous()
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors")
    save_file(unpacked, target / "unpacked.st")
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    edit_json(target / "config.json", quantization_config=config)


def _ranges(weight, args):
    if args.strategy == "tensor":
        return weight.min().view(1), weight.max().view(1)
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    pool = torch.nn.MaxPool2d(tuple(block), ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def save_quantised(source, target, kind, group=32):
    """Writes compressed-tensors' layout for any sizes, on a machine that lacks that library."""
    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if is_projection(name) and "kv_b" not in name]:
        parts, unpacked[name] = _quantise(tensors.pop(name).float(), kind, group)
        tensors |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors")
    save_file(unpacked, target / "unpacked.st")
    weights = {
        "type": "float" if kind == "fp8" else "int",
        "num_bits": int(kind[-1]),
        "strategy": "group",
        "group_size": group,
        "symmetric": kind != "int4",
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    edit_json(target / "config.json", quantization_config=config)
    return target


def _quantise(weight, kind, group):
    """Returns the checkpoint's tensors, and the values that they hold."""
    inputs = weight.shape[1]
    groups = torch.nn.functional.pad(weight, (0, -inputs % group)).unflatten(1, (-1, group))

    def rows(of):
        return of.flatten(1)[:, :inputs].contiguous()

    if kind != "int4":
        scales = (groups.abs().amax(2, keepdim=True) / 127).half().float()
        numbers = (groups / scales).round().to(torch.int8)
        if kind == "fp8":
            numbers = (groups / scales).to(torch.float8_e4m3fn)
        parts = {"weight": rows(numbers), "weight_scale": scales[..., 0]}
        return parts, rows(numbers.float() * scales)
    least, most = groups.aminmax(dim=2, keepdim=True)
    scales = ((most.clamp(min=0) - least.clamp(max=0)) / 15).half().float()
    zeros = (-least / scales).round().clamp(0, 15)
    numbers = ((groups / scales).round() + zeros).clamp(0, 15)
    nibbles = numbers.flatten(1)[:, : inputs + -inputs % 8].to(torch.uint8)
    parts = {
        "weight_packed": (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32),
        "weight_scale": scales[..., 0],
        "weight_zero_point": (zeros[..., 0] - 8).to(torch.int8),
    }
    return parts, rows((numbers - zeros) * scales)


def unpacked_weights(folder):
    return load_file(folder / "unpacked.st")


def dequantised_reference(source, folder):
    return hold_in(load_reference(source), unpacked_weights(folder))


def hold_in(model, weights):
    """Puts a checkpoint's matrices into a model that has its experts stacked."""
    state = model.state_dict()
    for name, weight in weights.items():
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            stacked = state[f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj"]
            stacked[int(found[2])].split(len(weight))[found[3] == "up"].copy_(weight)
        else:
            state[name].copy_(weight)
    return model


def held_weights(engine):
    """Each matrix, as the kernels multiply by it."""
    rows = engine.core.model.runner.program.adapters.base_rows
    return {
        weight.name: torch.from_numpy(rows(weight, 0, weight.shape[0]))
        for weight in engine.core.model.plan.layout.graph.weights()
        if len(weight.shape) == 2 and not weight.cut
    }
