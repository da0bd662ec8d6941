"""A Qwen3 with random weights, saved in each form that has a GPU kernel of its own."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from playhead.adapters.patch import Adapter, Patch
from playhead.graph.ops import Graph

# Qwen3-1.7B's sizes.
REAL = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
TINY = dict(zip(REAL, (300, 128, 128, 1, 2, 1), strict=True))

_GROUP = 128
_RANK = 16
_GPTQ = {"quant_method": "gptq", "group_size": _GROUP, "sym": True}
FORMS: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "int4": _GPTQ | {"bits": 4},
    "int8": _GPTQ | {"bits": 8},
    "fp8": {"quant_method": "fp8", "weight_block_size": [1, _GROUP]},
}


def random_model(sizes: dict[str, Any], device: str) -> Any:
    """In float32, with values that bfloat16 holds."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(**sizes, tie_word_embeddings=True)
    with torch.device(device):
        model: Any = transformers.Qwen3ForCausalLM(config)
    for parameter in model.requires_grad_(False).parameters():
        noise = torch.randn_like(parameter)
        values = noise / parameter.shape[1] ** 0.5 if parameter.dim() == 2 else 1 + 0.3 * noise
        parameter.copy_(values.bfloat16())
    return model.eval()


def save_as(form: str, model: Any, folder: Path) -> None:
    """The model is left with the values that were saved."""
    tensors: dict[str, Tensor] = {}
    scheme = FORMS[form]
    for name, weight in model.named_parameters():
        if scheme and name.endswith("_proj.weight"):
            parts = _integers(weight, scheme["bits"]) if "bits" in scheme else _fp8(weight)
            tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            tensors[name] = weight.bfloat16()
    save_file({n: t.contiguous().cpu() for n, t in tensors.items()}, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config, default=str))


def _integers(weight: Tensor, bits: int) -> dict[str, Tensor]:
    groups, middle = weight.unflatten(1, (-1, _GROUP)), 1 << bits - 1
    scales = (groups.abs().amax(2, keepdim=True) / (middle - 1)).half()
    numbers = (groups / scales).round().clamp(-middle, middle - 1)
    groups.copy_(numbers * scales)
    octets = (numbers.flatten(1) + middle).to(torch.uint8)
    if bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << 4
    return {"qweight": octets.view(torch.int32).T, "scales": scales[..., 0].T}


def _fp8(weight: Tensor) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, _GROUP))
    scales = groups.abs().amax(2, keepdim=True) / 400
    numbers = (groups / scales).to(torch.float8_e4m3fn)
    groups.copy_(numbers.float() * scales)
    return {"weight": numbers.flatten(1), "weight_scale_inv": scales[..., 0]}


def make_adapter(graph: Graph) -> Adapter:
    rng, patches = np.random.default_rng(0), {}
    for module in graph.modules():
        if module.name.endswith("_proj"):
            outputs, inputs = module.weight.shape
            down = rng.normal(0, inputs**-0.5, (_RANK, inputs)).astype(np.float16)
            up = rng.normal(0, _RANK**-0.5, (outputs, _RANK)).astype(np.float16)
            patches[module.name] = Patch(down=down, up=up, scale=0.3)
    return Adapter(graph.vocab, patches)


def merge_adapter(model: Any, adapter: Adapter) -> None:
    for name, patch in adapter.patches.items():
        weight = model.get_submodule(name).weight
        up, down = (torch.tensor(matrix).to(weight) for matrix in (patch.up, patch.down))
        weight += patch.scale * up @ down
