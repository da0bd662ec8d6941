"""Rank-16 adapters on all seven linears, with random weights. Speed does not depend on them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from playhead import Settings
from playhead.engine.loading import describe_model

RANK = 16


def write_adapters(model: str, root: Path, count: int = 8) -> list[Path]:
    modules = [
        m for m in describe_model(model, Settings()).model.graph.modules() if "_proj" in m.name
    ]
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    folders = [root / f"adapter-{i}" for i in range(count)]
    for seed, folder in enumerate(folders):
        rng, tensors = np.random.default_rng(seed), {}
        for module in modules:
            outputs, inputs = module.weight.shape
            for part, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.{module.name}.lora_{part}.weight"
                tensors[key] = rng.normal(0, 0.01, shape).astype(np.float16)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folders


def lora_flags(folders: list[Path]) -> list[str]:
    return ["--lora-paths", *(f"{folder.name}={folder}" for folder in folders)]
