"""A model with random weights: in Transformers as the reference, and in a folder to be served."""

import json
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from gpu_checks.checkpoints import Lora, random_lora, save_lora, save_tokenizer, save_weights
from gpu_checks.forms import Case

# Plain random weights spread attention and routing so thin that a lost key or expert barely shows.
_SHARPENED = ("q_proj.weight", "q_norm.weight", "mlp.gate.weight", "experts.down_proj")
_SHARPNESS = 3
_ADAPTER_SCALE = 0.5


def random_model(case: Case) -> Any:
    """Builds the model in float32, with values that the case's 16-bit type holds."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length of prompt.
    config = transformers.AutoConfig.for_model(case.form.model_type, **case.config())
    with torch.device(case.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn_like(parameter)
        is_norm = "norm" in name
        values = noise / parameter.shape[-1] ** 0.5 if noise.dim() > 1 else 0.3 * noise + is_norm
        if name.endswith(_SHARPENED):
            values *= _SHARPNESS
        if is_norm and _adds_one(case, name):
            values -= 1
        if name.endswith("A_log"):  # So that a state lasts long enough for a lost token to show.
            values = noise - 3
        parameter.copy_(values.to(getattr(torch, case.dtype)))
    return model.eval()


def _adds_one(case: Case, norm: str) -> bool:
    """Whether a norm multiplies by one more than its weight."""
    return case.form.model_type.startswith(("gemma", "qwen3_5")) and "linear_attn" not in norm


def random_prompt(model: Any, length: int) -> list[int]:
    return random.Random(length).choices(range(model.config.vocab_size), k=length)


def save_model(case: Case, model: Any, folder: Path) -> None:
    """Writes a checkpoint. The model is left with the values that were saved."""
    save_weights(case, _stored_weights(model).items(), folder)
    config = model.config.to_dict() | {
        "architectures": [type(model).__name__],
        "dtype": case.dtype,
        "quantization_config": case.form.quantization,
    }
    (folder / "config.json").write_text(json.dumps(config, default=str))
    save_tokenizer(1, folder)


def save_adapter(model: Any, folder: Path) -> Lora:
    """Writes a LoRA on every projection, the experts' among them, as PEFT does."""
    lora = random_lora({name: weight.shape for name, weight in _stored_weights(model).items()})
    save_lora(lora, _ADAPTER_SCALE, folder)
    return lora


@contextmanager
def merged(model: Any, lora: Lora) -> Iterator[None]:
    """Adds the adapter to the weights for a while. Taking it off leaves a float32 rounding."""
    weights = _stored_weights(model)

    def add(scale: float) -> None:
        for module, (down, up) in lora.items():
            weight = weights[f"{module}.weight"]
            weight.addmm_(up.to(weight), down.to(weight), alpha=scale)

    add(_ADAPTER_SCALE)
    try:
        yield
    finally:
        add(-_ADAPTER_SCALE)


def _stored_weights(model: Any) -> dict[str, Tensor]:
    """Views of the parameters, by their names in a checkpoint, which has experts one by one."""
    weights = {}
    for name, parameter in model.named_parameters():
        if ".experts." not in name:
            weights[name] = parameter
            continue
        experts, _, stacked = name.rpartition(".")
        kinds = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for index, expert in enumerate(parameter):
            for kind, part in zip(kinds, expert.chunk(len(kinds)), strict=True):
                weights[f"{experts}.{index}.{kind}.weight"] = part
    return weights
