"""A model with random weights: in Transformers as the reference, and in a folder to be served."""

import json
import random
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from gpu_checks.forms import Case
from gpu_checks.packing import pack

# Plain random weights spread attention and routing so thin that a lost key or expert barely shows.
_SHARPENED = ("q_proj.weight", "q_norm.weight", "mlp.gate.weight", "experts.down_proj")
_SHARPNESS = 3
_RANK = 16
_ADAPTER_SCALE = 0.5

Lora = dict[str, tuple[Tensor, Tensor]]  # A and B, by module.


def random_model(case: Case) -> Any:
    """Builds the model in float32, with values that the case's 16-bit type holds."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        case.form.model_type, **case.config(), experts_implementation="eager"
    )
    with torch.device(case.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn_like(parameter)
        is_norm = "norm" in name
        values = noise / parameter.shape[-1] ** 0.5 if noise.dim() > 1 else 0.3 * noise + is_norm
        if name.endswith(_SHARPENED):
            values *= _SHARPNESS
        if is_norm and "gemma" in case.form.model_type:  # Its norms add one to their weights.
            values -= 1
        parameter.copy_(values.to(getattr(torch, case.dtype)))
    return model.eval()


def random_prompt(model: Any, length: int) -> list[int]:
    return random.Random(length).choices(range(model.config.vocab_size), k=length)


def save_model(case: Case, model: Any, folder: Path) -> None:
    """Writes a checkpoint. The model is left with the values that were saved."""
    tensors: dict[str, Tensor] = {}
    quantization = case.form.quantization
    for name, weight in _stored_weights(model).items():
        if quantization and name.endswith("_proj.weight"):
            module = name.removesuffix("weight")
            tensors |= {module + part: each for part, each in pack(weight, quantization).items()}
        else:
            tensors[name] = weight.to(getattr(torch, case.dtype))
    _save(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "dtype": case.dtype,
        "quantization_config": quantization,
    }
    (folder / "config.json").write_text(json.dumps(config, default=str))
    Tokenizer(WordLevel({"?": 0}, unk_token="?")).save(str(folder / "tokenizer.json"))


def save_adapter(model: Any, folder: Path) -> Lora:
    """Writes a LoRA on every projection, the experts' among them, as PEFT does."""
    lora, tensors = {}, {}
    for name, weight in _stored_weights(model).items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
            down = (torch.randn(_RANK, inputs) / inputs**0.5).half()
            up = (torch.randn(outputs, _RANK) / _RANK**0.5).half()
            lora[module] = down, up
            tensors[f"base_model.model.{module}.lora_A.weight"] = down
            tensors[f"base_model.model.{module}.lora_B.weight"] = up
    folder.mkdir()
    _save(tensors, folder / "adapter_model.safetensors")
    config = {
        "peft_type": "LORA",
        "r": _RANK,
        "lora_alpha": _ADAPTER_SCALE * _RANK,
        "target_modules": sorted({module.rpartition(".")[2] for module in lora}),
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return lora


def merge_adapter(model: Any, lora: Lora) -> None:
    weights = _stored_weights(model)
    for module, (down, up) in lora.items():
        weight = weights[f"{module}.weight"]
        weight += _ADAPTER_SCALE * up.to(weight) @ down.to(weight)


def _stored_weights(model: Any) -> dict[str, Tensor]:
    """Views of the parameters, by their names in a checkpoint, which has experts one by one."""
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.dim() < 3:
            weights[name] = parameter
            continue
        experts, _, stacked = name.rpartition(".")
        kinds = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for index, expert in enumerate(parameter):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                weights[f"{experts}.{index}.{kind}.weight"] = part
    return weights


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    save_file({name: tensor.contiguous().cpu() for name, tensor in tensors.items()}, path)
