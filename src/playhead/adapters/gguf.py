"""Reads a LoRA adapter in GGUF as the PEFT adapter that it was converted from."""

import re
from collections.abc import Iterator
from pathlib import Path

from playhead.adapters.files import GGUF_FILE
from playhead.checkpoint.config import Config
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.families import read_family
from playhead.checkpoint.gguf.header import Entry, read_header
from playhead.checkpoint.gguf.layout import Heads, Layout, Name
from playhead.checkpoint.gguf.tensors import Recipe, StoredFile, is_readable, stored_tensor
from playhead.checkpoint.tensors import Array, Stamp, StoredTensor
from playhead.errors import ModelError
from playhead.graph.ops import Attention, DeltaRule, Graph

_KEY = re.compile(r"(.+\.weight)\.lora_([ab])")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


def read_gguf_adapter(folder: Folder, graph: Graph) -> tuple[Config, dict[str, StoredTensor]]:
    """Returns what its adapter_config.json and its safetensors file would hold."""
    source, path = folder.name, folder.require(GGUF_FILE)
    files = {GGUF_FILE: StoredFile(source, path, _stamp(path))}
    header = read_header(folder, GGUF_FILE, source)
    metadata = Config(header.metadata, source)
    if metadata.text("general.type", "model") != "adapter":
        raise ModelError(f"{source}: this is a model, and not an adapter")
    metadata.expect("adapter.type", "lora")
    if metadata.has("adapter.alora.invocation_tokens"):
        metadata.refuse("adapter.alora.invocation_tokens", "is not supported: aLoRA is not LoRA")
    layers = {match[1] for each in graph.modules() if (match := _LAYER.search(each.name))}
    layout = Layout(source, read_family(metadata), len(layers), _heads(graph))
    recipes = dict(each for entry in header.entries.values() for each in _recipes(layout, entry))
    ranks = {
        key.rpartition(".lora_")[0]: recipe.shape[0]
        for key, recipe in recipes.items()
        if key.endswith(("lora_A.weight", "lora_embedding_A"))
    }
    if not ranks:
        raise ModelError(f"{source}: it holds no low-rank update")
    # Each tensor has its own rank. With no alpha, llama.cpp does not scale an update.
    alpha, usual = metadata.number("adapter.lora.alpha", 0, allow_zero=True), min(ranks.values())
    others = {re.escape(module): rank for module, rank in ranks.items() if rank != usual}
    fields = {"r": usual, "lora_alpha": alpha or usual, "rank_pattern": others}
    config = Config(fields | ({} if alpha else {"alpha_pattern": others}), source)
    return config, {key: stored_tensor(recipe, files) for key, recipe in recipes.items()}


def _recipes(layout: Layout, entry: Entry) -> Iterator[tuple[str, Recipe]]:
    """Yields PEFT's key for a tensor, or for each expert's part of it, and how that is made."""
    if not (match := _KEY.fullmatch(entry.name)):
        layout.refuse(entry, "is not part of a low-rank update; load the PEFT adapter")
    if not is_readable(entry.type) or len(entry.shape) < 2:
        layout.refuse(entry, f"is {entry.type.name} {entry.shape}, which is not supported")
    name, is_down, shape = Name.of(match[1]), match[2] == "a", entry.shape
    role, recipe = f"lora_{match[2].upper()}.weight", Recipe((entry,), shape)
    if name.module == "token_embd":
        role = f"lora_embedding_{match[2].upper()}"
        if is_down:
            recipe = Recipe((entry,), shape[::-1], restore=_transposed)
    elif is_down == (name.module == "ssm_out"):  # It has the axis that the converter reorders.
        recipe = Recipe((entry,), shape, layout.order(name, entry, shape))
    for original, own in layout.originals(name, recipe):
        yield f"{original.removesuffix('.weight')}.{role}", own


def _heads(graph: Graph) -> Heads:
    dim = next((op.head_dim for op in graph.ops if isinstance(op, Attention)), 0)
    for op in graph.ops:
        if isinstance(op, DeltaRule):
            return Heads(dim, op.key_heads, op.heads, op.key_dim, op.value_dim)
    return Heads(dim)


def _transposed(matrix: Array) -> Array:
    return matrix.T.copy()


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_size, status.st_mtime_ns)
