"""Finds a model's safetensors files, whole or sharded, and lists the tensors in them all."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.checkpoint.layouts import in_published_layout
from playhead.checkpoint.tensors import StoredTensor, list_tensors
from playhead.errors import ModelError

# As `save_pretrained(variant=...)` names a whole file and an index, and as AutoGPTQ names its file.
_VARIANT = re.compile(
    r"model\.\w+\.safetensors|model\.safetensors\.index\.[\w-]+\.json"
    r"|gptq_model-[\w.-]+\.safetensors"
)


def list_model_tensors(
    folder: Folder, show_progress: bool = False, root: str = ""
) -> Mapping[str, StoredTensor]:
    """Lists all shards' tensors, the text model's under `root`. From the hub, this downloads."""
    if isinstance(folder, GgufFolder):
        return folder.tensors(show_progress)
    return in_published_layout(folder.name, list_stored_tensors(folder, show_progress), root)


def list_stored_tensors(folder: Folder, show_progress: bool) -> dict[str, StoredTensor]:
    """Lists all shards' tensors by the names that they are stored under."""
    if isinstance(folder, GgufFolder):
        raise ModelError(f"{folder.name}: only a language model or an adapter may be GGUF")
    tensors: dict[str, StoredTensor] = {}
    for path in folder.require_weights(weight_files(folder), show_progress):
        for name, tensor in list_tensors(path).items():
            if name in tensors:
                raise ModelError(f"{folder.name}: tensor {name!r} is stored in two files")
            tensors[name] = tensor
    return tensors


def list_module_tensors(folder: Folder, modules: Iterable[str]) -> dict[str, StoredTensor]:
    """Lists the tensors of sentence-transformers' modules, each under the name of its subfolder."""
    return {
        f"{module}.{name}": tensor
        for module in modules
        for name, tensor in list_tensors(folder.require(f"{module}/model.safetensors")).items()
    }


def list_extents(folder: Folder) -> list[tuple[Path, int, int]]:
    """Lists each tensor's file, start and size, as it is stored and in that order."""
    if isinstance(folder, GgufFolder):
        return folder.extents()
    paths = {stored.path for stored in list_model_tensors(folder).values()}
    return sorted((path, t.start, t.size) for path in paths for t in list_tensors(path).values())


def weight_files(folder: Folder) -> list[str]:
    """Names the files that hold a model's weights."""
    if isinstance(folder, GgufFolder):
        return folder.files
    first = _first_weight_file(folder)
    if not first.endswith(".json"):
        return [first]
    files = folder.read_json(first).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(f, str) for f in files.values()):
        raise ModelError(f"{folder.name}: {first} has no valid weight_map")
    return sorted(set(files.values()))


def _first_weight_file(folder: Folder) -> str:
    """Names the one file of weights, or the shards' index. A variant counts if it is alone."""
    config = Config(folder.read_json("config.json", optional=True), f"{folder.name}: config.json")
    if config.has("transformers_weights"):
        return config.text("transformers_weights")
    names = folder.names()
    for usual in ("model.safetensors", "model.safetensors.index.json"):
        if usual in names:
            return usual
    variants = sorted(name for name in names if _VARIANT.fullmatch(name))
    if len(variants) > 1:
        raise ModelError(
            f"{folder.name}: model.safetensors is missing, and there are several variants, "
            f"{variants}; name one as transformers_weights in config.json"
        )
    if not variants:
        raise ModelError(
            f"{folder.name}: model.safetensors is missing. Only safetensors and GGUF are read; "
            "Transformers converts others with from_pretrained() and then save_pretrained()"
        )
    return variants[0]
