"""Finds an adapter's tensors, and the part of a module that each of them is."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from playhead.checkpoint.folder import Folder, open_folder
from playhead.checkpoint.tensors import StoredTensor, list_tensors
from playhead.errors import ModelError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"

# By what follows the module's name in a key. "own" parts belong to a copy of the module, and
# "base" parts to the model's, which tied modules share. A plain weight may be either.
_ROLES = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up_bias",
    "lora_embedding_A": "embedding_down",
    "lora_embedding_B": "embedding_up",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "token_adapter.trainable_tokens_delta": "token_rows",
    "token_adapter.base_layer.weight": "base_weight",
    "token_adapter.base_layer.bias": "base_bias",
    "base_layer.weight": "base_weight",
    "base_layer.bias": "base_bias",
    "original_module.weight": "base_weight",
    "original_module.bias": "base_bias",
    "modules_to_save.weight": "own_weight",
    "modules_to_save.bias": "own_bias",
    "weight": "weight",
    "bias": "bias",
}
_KEY = re.compile(rf"(?:base_model\.model\.)?(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
_ADAPTER_NAME = re.compile(r"\.default(?=\.|$)")  # Left in by scripts that save a state dict.
_LONGEST_KEY = 512

# Transformers names the parts of a model with vision otherwise than its checkpoint does.
_TEXT_TOWER = ("model.language_model.", "language_model.model.")
_TEXT_HEAD = "language_model.lm_head"
_VISION = ("vision_tower.", "multi_modal_projector.")


def open_adapter(name: str, is_update: bool = False) -> Folder:
    """Opens a folder, or the latest commit on the hub, since adapters are often retrained.

    If the hub cannot be reached, the cached commit will do for a load but not for an update.
    """
    folder = open_folder(name, first_file=CONFIG_FILE, latest=True)
    if is_update and folder.may_be_stale:
        raise ModelError(
            f"{name}: the hub cannot be reached, so its latest commit is not known; try again, "
            "or give a folder"
        )
    return folder


@contextmanager
def steady_files(folder: Folder, names: Iterable[str]) -> Iterator[dict[str, Path]]:
    """Yields the named files that an adapter has, and raises if one is written meanwhile."""
    if not folder.find(CONFIG_FILE):
        raise ModelError(
            f"{folder.name}: {CONFIG_FILE} is missing; give the folder that PEFT saved"
        )
    list_tensors(_find_weights(folder))  # Before any time or space is spent on a bad file.
    paths = {name: path for name in names if (path := folder.find(name))}
    before = {name: _stamp(path) for name, path in paths.items()}
    yield paths
    for name, path in paths.items():
        if _stamp(path) != before[name]:
            raise ModelError(f"{folder.name}: {name} changed while it was read; load it again")


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _find_weights(folder: Folder) -> Path:
    if path := folder.find(WEIGHTS_FILE):
        return path
    if "adapter_model.bin" in folder.names():
        raise ModelError(
            f"{folder.name}: adapter_model.bin is a pickle, which can run code; only safetensors "
            'is read. Convert it in that folder: python -c "import torch, safetensors.torch as s; '
            "s.save_file({k: v.clone() for k, v in torch.load('adapter_model.bin', 'cpu', "
            f"weights_only=True).items()}}, '{WEIGHTS_FILE}')\""
        )
    return folder.require(WEIGHTS_FILE)


def sort_tensors(
    source: str, tensors: Mapping[str, StoredTensor], modules: Mapping[str, object]
) -> dict[str, dict[str, str]]:
    """For each module, the key of each role."""
    found: dict[str, dict[str, str]] = {}
    for key in tensors:
        match = len(key) <= _LONGEST_KEY and _KEY.fullmatch(_ADAPTER_NAME.sub("", key))
        if not match:
            raise ModelError(f"{source}: tensor {key!r:.200} is not a part of LoRA that is known")
        # A saved copy of a parent module puts its marker in the middle of the name.
        module, role = match[1].replace(".modules_to_save.", "."), _ROLES[match[2]]
        if module not in modules and _TEXT_HEAD in modules:
            if module.removeprefix("model.").startswith(_VISION):
                continue  # No text passes through it.
            module = _TEXT_HEAD if module == "lm_head" else module.replace(*_TEXT_TOWER, 1)
        if module not in modules:
            raise ModelError(
                f"{source}: tensor {key!r} is for a module that this model lacks; "
                "was the adapter trained on another model?"
            )
        first = found.setdefault(module, {}).setdefault(role, key)
        if first != key and not _same(tensors[first], tensors[key]):
            raise ModelError(f"{source}: tensors {first!r} and {key!r} disagree")
    if not found:
        raise ModelError(f"{source}: {WEIGHTS_FILE} holds no tensor")
    return found


def trained_name(key: str) -> str:
    """The module of a key that `sort_tensors` has accepted, as PEFT's patterns saw it."""
    match = _KEY.fullmatch(_ADAPTER_NAME.sub("", key))
    assert match
    return match[1]


def _same(a: StoredTensor, b: StoredTensor) -> bool:
    alike = (a.dtype, a.shape) == (b.dtype, b.shape)
    return alike and bool((a.copy().raw == b.copy().raw).all())
