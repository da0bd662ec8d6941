"""A model of any depth whose file holds one layer, and one expert, of random weights.

The engine copies each weight to the device by itself, so it has as much to read as with a real
model, and tens of GB need not be written first.
"""

import json
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from gpu_checks.checkpoints import (
    WEIGHTS_FILE,
    random_lora,
    save_lora,
    save_rescaled,
    save_tokenizer,
    save_weights,
)
from gpu_checks.forms import Case
from playhead import Engine, Settings
from playhead.checkpoint.tensors import StoredTensor, list_tensors
from playhead.graph.ops import Weight
from playhead.runtime.plan.model import configure_model

# The fewest that have every kind of op in the body: an MoE's first layer may be dense, and the end
# of the last layer runs in the head.
FEW_LAYERS = 3
# Random layers would soon make all tokens alike, and send them to the same experts. With embeddings
# this large each token keeps its own direction. Every layer normalises what it reads.
_EMBEDDING_SIZE = 100

_NUMBER = re.compile(r"\.\d+(?=\.)")  # Of a layer or an expert, in a name.


class RepeatedModel:
    def __init__(self, case: Case, folder: Path) -> None:
        self._case = case
        self._folder = folder
        self._adapters: list[Path] = []
        torch.manual_seed(0)
        distinct = {_kind(weight): weight for weight in self._configure(case.layers)}
        self._prefixes = {kind: f"{i}:" for i, kind in enumerate(distinct)}
        named = ((self._prefixes[kind] + w.name, w) for kind, w in distinct.items())
        save_weights(case, ((name, _random(w, case.device)) for name, w in named), folder)
        save_tokenizer(case.config()["vocab_size"], folder)

    def write_adapters(self) -> None:
        """The adapters differ only in their scales. The engine holds each one's weights apart."""
        if not self._case.form.adapters:
            return
        lora = random_lora({each.name: each.shape for each in self._configure(self._case.layers)})
        self._adapters = [self._folder / f"adapter-{i}" for i in range(self._case.form.adapters)]
        first, *others = self._adapters
        save_lora(lora, 1 / 2, first)
        for i, folder in enumerate(others):
            save_rescaled(first, 1 / (3 + i), folder)

    def load_adapters(self, engine: Engine) -> list[str]:
        return [engine.load_adapter(folder.name, folder).name for folder in self._adapters]

    def open(self, settings: Settings, layers: int | None, show_progress: bool = False) -> Engine:
        parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in list_tensors(self._folder / WEIGHTS_FILE).items():
            parts[name[: name.index(":") + 1]][name.rpartition(".")[2]] = tensor
        tensors: dict[str, StoredTensor] = {}
        for weight in self._configure(layers):
            module, stored = weight.name.rpartition(".")[0], parts[self._prefixes[_kind(weight)]]
            tensors |= {f"{module}.{part}": tensor for part, tensor in stored.items()}
        # A safetensors header may not give two names the same bytes, so the list is given instead.
        with patch("playhead.runtime.plan.model.list_model_tensors", return_value=tensors):
            return Engine(self._folder, settings, show_progress=show_progress)

    def _configure(self, layers: int | None) -> list[Weight]:
        """Writes the config for this depth, and returns the weights that a checkpoint must hold."""
        write_config(replace(self._case, layers=layers), self._folder)
        weights = configure_model(str(self._folder), Settings()).model.graph.weights()
        return [
            weight.cut.whole if weight.cut else weight for weight in weights if weight.is_stored
        ]


def write_config(case: Case, folder: Path) -> None:
    config = case.config() | {
        "model_type": case.form.model_type,
        "dtype": case.dtype,
        "quantization_config": case.form.quantization,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))


def _kind(weight: Weight) -> tuple[str, tuple[int, ...]]:
    """Layers of two kinds may have weights of one name and different shapes."""
    return _NUMBER.sub("", weight.name), weight.shape


def _random(weight: Weight, device: str) -> Tensor:
    noise = torch.randn(weight.shape, device=device)
    if "embed_tokens" in weight.name:
        return noise.mul_(_EMBEDDING_SIZE)
    if noise.dim() > 1:
        return noise.div_(weight.shape[-1] ** 0.5)
    return 0.1 * noise + ("norm" in weight.name) - weight.offset
