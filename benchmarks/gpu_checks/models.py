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
_SHARPENED = (
    *("q_proj.weight", "q_b_proj.weight", "q_norm.weight"),
    *("mlp.gate.weight", "mlp.router.weight", "experts.down_proj"),
    *("_hc.base", "_hc.scale"),  # So that the streams differ.
)
_SHARPNESS = 3
_ADAPTER_SCALE = 0.5
CACHE_SCALES = {"k": 3 / 128, "v": 5 / 128}  # Of an FP8 cache. Latents take the first.


class _TextModel(torch.nn.Module):
    """A decoder with its head, for a family that Transformers has only beside a vision tower."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.model = transformers.AutoModel.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def device(self) -> torch.device:
        return self.lm_head.weight.device


def random_model(case: Case) -> Any:
    """Builds the model in float32, with values that the case's 16-bit type holds."""
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would plan anew for each length of prompt.
    config = transformers.AutoConfig.for_model(case.form.model_type, **case.config())
    with torch.device(case.device):
        if case.form.model_type == "glm5_next_text":
            model = _TextModel(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)  # type: ignore[no-untyped-call]
    for name, parameter in model.requires_grad_(False).named_parameters():
        noise = torch.randn_like(parameter)
        is_norm = "norm" in name
        is_matrix = noise.dim() > 1 and not name.endswith("bias")
        values = noise / parameter.shape[-1] ** 0.5 if is_matrix else 0.3 * noise + is_norm
        if name.endswith(_SHARPENED):
            values *= _SHARPNESS
        if is_norm and _adds_one(case, name):
            values -= 1
        # So that a state lasts long enough for a lost token to show.
        if name.endswith("forget_gate.dt_bias"):
            values -= 4
        elif name.endswith("A_log") and "forget_gate" not in name:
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
    weights, quantization = _stored_weights(model), case.form.quantization
    if case.has_fp8_cache:
        quantization = quantization or {"quant_method": "fp8"}
        for layer in (name for name, each in model.named_modules() if hasattr(each, "scaling")):
            weights |= {f"{layer}.{k}_scale": torch.tensor(x) for k, x in CACHE_SCALES.items()}
    save_weights(case, weights.items(), folder)
    config = model.config.to_dict() | {"dtype": case.dtype, "quantization_config": quantization}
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
        stacked, is_bias, _ = stacked.partition("_bias")
        kinds = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
        for index, expert in enumerate(parameter):
            parts = expert.chunk(len(kinds))
            if model.config.model_type == "gpt_oss":  # Its outputs are columns, and take turns.
                parts = [expert.t()[i :: len(kinds)] for i in range(len(kinds))]
            for kind, part in zip(kinds, parts, strict=True):
                weights[f"{experts}.{index}.{kind}.{'bias' if is_bias else 'weight'}"] = part
    return weights
