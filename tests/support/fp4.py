"""Checkpoints in small float formats, as compressed-tensors packs them and others spell them."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import edit_json
from tests.support.quantised import is_projection

_LAYOUTS = {
    "NVFP4A16": "nvfp4-pack-quantized",
    "MXFP4A16": "mxfp4-pack-quantized",
    "MXFP8A16": "mxfp8-quantized",
    "FP8": "float-quantized",
    "FP8_BLOCK": "float-quantized",
}
EXPERTS = r"re:.*\.experts\..*"


def compress(weight, preset):
    """Returns compressed-tensors' tensors for a weight, and what it makes of them in float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    args, state = scheme.weights, {"weight": weight}
    block = args.block_structure or (1, args.group_size) if preset != "FP8" else weight.shape
    pool = torch.nn.MaxPool2d(tuple(block), ceil_mode=True)
    if preset == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    ranges = -pool(-weight[None])[0], pool(weight[None])[0]
    state["weight_scale"], _ = calculate_qparams(*ranges, args, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(_LAYOUTS[preset])
    parts = compressor.compress(state, scheme)
    if preset != "NVFP4A16":
        return parts, compressor.decompress(dict(parts), scheme)["weight"].float().contiguous()
    # Its compressor would round these to bfloat16.
    codes = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape, torch.float32)
    scales, divisor = parts["weight_scale"].float(), parts["weight_global_scale"]
    return parts, dequantize(codes, scales, args=args, global_scale=divisor)


def save_compressed(source, target, usual, experts=None):
    """Quantises every projection with one preset, or the experts' with another."""
    from compressed_tensors.quantization import preset_name_to_scheme

    tensors, unpacked = load_file(source / "model.safetensors"), {}
    for name in [name for name in tensors if is_projection(name)]:
        preset = experts if experts and ".experts." in name else usual
        parts, unpacked[name] = compress(tensors.pop(name).float(), preset)
        tensors |= {name.removesuffix("weight") + part: t.contiguous() for part, t in parts.items()}
    shutil.copytree(source, target)
    save_file(tensors, target / "model.safetensors")
    save_file(unpacked, target / "unpacked.st")
    targets = {usual: "Linear"} | ({experts: EXPERTS} if experts else {})
    groups = {
        preset: preset_name_to_scheme(preset, [own]).model_dump(mode="json")
        for preset, own in targets.items()
    }
    layout = "mixed-precision" if experts else _LAYOUTS[usual]
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    edit_json(target / "config.json", quantization_config=config)
    return target


def respell(source, target, change, **config):
    """Copies a checkpoint with each (name, tensor) replaced by those that `change` yields."""
    shutil.copytree(source, target)
    stored = load_file(source / "model.safetensors")
    tensors = {name: tensor for pair in stored.items() for name, tensor in change(*pair)}
    save_file(tensors, target / "model.safetensors")
    edit_json(target / "config.json", **config)
    return target


def save_as_modelopt(source, target, **fields):
    def change(name, tensor):
        if name.endswith("weight_global_scale"):
            yield name.replace("global_scale", "scale_2"), 1 / tensor[0]
            yield name.replace("weight_global_scale", "input_scale"), torch.tensor(0.1)
        else:
            yield name.replace("weight_packed", "weight"), tensor

    respell(source, target, change, quantization_config=None)
    settings = {"kv_cache_quant_algo": None, "exclude_modules": ["lm_head", "*.mlp.gate"]}
    (target / "hf_quant_config.json").write_text(json.dumps({"quantization": settings | fields}))
    return target


def stack_experts(folder):
    """Stacks a Model Optimizer checkpoint's experts, with the gate's rows before up's."""
    tensors, stacks = {}, {}
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        if found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(.*)", name):
            part = "" if found[4] == "weight" else f"_{found[4]}"
            stack = f"{found[1]}.{'down' if found[3] == 'down' else 'gate_up'}_proj{part}"
            stacks.setdefault(stack, {}).setdefault(found[2], []).append(torch.atleast_1d(tensor))
        else:
            tensors[name] = tensor
    for name, experts in stacks.items():
        tensors[name] = torch.stack([*map(torch.cat, experts.values())])
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_gpt_oss_in_mxfp4(model, folder):
    """Saves random codes as the experts, and gives the model Transformers' reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = (stack := tensors.pop(name)).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    edit_json(folder / "config.json", quantization_config=config, dtype="float32")
