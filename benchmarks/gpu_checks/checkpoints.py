"""Writes the files of a model or an adapter."""

import json
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor

from gpu_checks.forms import Case
from gpu_checks.packing import pack

RANK = 16
WEIGHTS_FILE = "model.safetensors"
_ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PROJECTION = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")

Lora = dict[str, tuple[Tensor, Tensor]]  # A and B, by module.


def save_weights(case: Case, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Quantises the projections if the form does, and leaves in them the values that were saved."""
    tensors: dict[str, Tensor] = {}
    quantization = case.form.quantization
    for name, weight in weights:
        if quantization and name.endswith(_PROJECTION) and not _is_kept(name, quantization):
            module = name.removesuffix("weight")
            parts = {module + part: each for part, each in pack(weight, quantization).items()}
        else:
            parts = {name: weight.to(getattr(torch, case.dtype))}
        tensors |= {name: part.contiguous().cpu() for name, part in parts.items()}
    save_file(tensors, folder / WEIGHTS_FILE)


def _is_kept(name: str, quantization: Mapping[str, Any]) -> bool:
    return any(fnmatch(name, each) for each in quantization.get("exclude_modules", ()))


def save_tokenizer(words: int, folder: Path) -> None:
    vocab = {f"w{i}": i for i in range(words)}
    Tokenizer(WordLevel(vocab, unk_token="w0")).save(str(folder / "tokenizer.json"), pretty=False)


def random_lora(shapes: Mapping[str, Sequence[int]]) -> Lora:
    """Makes a LoRA for every projection among the weights whose shapes are given."""
    lora = {}
    for name, shape in shapes.items():
        if name.endswith(_PROJECTION):
            outputs, inputs = shape
            down = (torch.randn(RANK, inputs) / inputs**0.5).half()
            up = (torch.randn(outputs, RANK) / RANK**0.5).half()
            lora[name.removesuffix(".weight")] = down, up
    return lora


def save_lora(lora: Lora, scale: float, folder: Path) -> None:
    """Writes an adapter's folder as PEFT does."""
    tensors = {}
    for module, (down, up) in lora.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
    folder.mkdir()
    save_file(tensors, folder / _ADAPTER_WEIGHTS)
    config = {
        "peft_type": "LORA",
        "r": RANK,
        "lora_alpha": scale * RANK,
        "target_modules": sorted({module.rpartition(".")[2] for module in lora}),
    }
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(config))


def save_rescaled(source: Path, scale: float, folder: Path) -> None:
    """Writes an adapter that shares another's file of weights."""
    folder.mkdir()
    (folder / _ADAPTER_WEIGHTS).hardlink_to(source / _ADAPTER_WEIGHTS)
    config = json.loads((source / _ADAPTER_CONFIG).read_text()) | {"lora_alpha": scale * RANK}
    (folder / _ADAPTER_CONFIG).write_text(json.dumps(config))
