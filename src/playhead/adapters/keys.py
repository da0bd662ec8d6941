"""Reads the names of an adapter's tensors: which module each is for, and which part of it."""

import re
from collections.abc import Container, Mapping

from playhead.adapters.files import WEIGHTS_FILE
from playhead.adapters.sites import Site
from playhead.checkpoint.layouts import (
    TOWERS,
    VISION_TOWERS,
    other_spellings,
    with_usual_names,
    without_head_class,
)
from playhead.checkpoint.spellings import without_forget_gate
from playhead.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from playhead.errors import ModelError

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
_KEY = re.compile(rf"(?:base_model\.model\.)*(.+?)\.({'|'.join(map(re.escape, _ROLES))})")
# Left in by scripts that save a state dict: the adapter's name, and PyTorch's wrappers.
_LEFT_IN = re.compile(
    r"\.default(?=\.|$)|^module\.|_orig_mod\.|_(checkpoint|fsdp)_wrapped_module\."
)
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_LONGEST_KEY = 512

# Tinker's names, which SGLang reads too.
OTHER_NAMES = {"unembed_tokens": "lm_head", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

_HEADS_OF_OTHER_TASKS = ("pooler.dense", "lm_head")  # That no embedding passes through.
_RECURRENCE = re.compile(r"\.(conv1d|conv\.conv|A_log|dt_bias|D)(\.|$)")


def sort_tensors(
    source: str, tensors: Mapping[str, StoredTensor], sites: Mapping[str, Site]
) -> dict[str, dict[str, str]]:
    """Finds, for each module, the key of the tensor that has each role."""
    found: dict[str, dict[str, str]] = {}
    for key in tensors:
        if _FOR_TRAINING.search(key):
            continue
        if found_in := _RECURRENCE.search(key):
            raise ModelError(
                f"{source}: tensor {key!r:.200} changes a recurrent layer's {found_in[1]}, which "
                "no adapter may; train the layer's projections only, or merge it into the model"
            )
        if len(key) > _LONGEST_KEY or not (parts := split_key(key)):
            raise ModelError(f"{source}: tensor {key!r:.200} is not a part of LoRA that is known")
        trained, role = parts
        # A saved copy of a parent module puts its marker in the middle of the name.
        module = module_named(trained.replace(".modules_to_save.", "."), sites)
        if not module:
            if "lm_head" not in sites and trained.removeprefix("model.").startswith(TOWERS):
                continue  # No text passes through it, and `tower.py` reads it for images.
            if without_head_class(trained) in _HEADS_OF_OTHER_TASKS and _pools(sites):
                continue
            raise ModelError(
                f"{source}: tensor {key!r} is for a module that this model lacks; "
                "was the adapter trained on another model?"
            )
        if sites[module].kind == "embedding" and role in ("down", "up"):  # As vLLM reads them.
            role = f"embedding_{role}"
        first = found.setdefault(module, {}).setdefault(role, key)
        if first != key and not same_tensor(tensors[first], tensors[key]):
            raise ModelError(f"{source}: tensors {first!r} and {key!r} disagree")
    if not found and not any(in_vision_tower(key) for key in tensors):
        raise ModelError(f"{source}: {WEIGHTS_FILE} holds no tensor")
    return found


def in_vision_tower(key: str) -> bool:
    parts = split_key(key)
    return bool(parts and parts[0].removeprefix("model.").startswith(VISION_TOWERS))


def trained_name(key: str) -> str:
    """Names the module of a key that `sort_tensors` has accepted, as PEFT's patterns saw it."""
    parts = split_key(key)
    assert parts
    return parts[0]


def module_named(trained: str, modules: Container[str]) -> str | None:
    """Finds the module that a trainer knew by this name."""
    parent, dot, last = trained.rpartition(".")
    renamed = with_usual_names(without_forget_gate(parent + dot + OTHER_NAMES.get(last, last)))
    # The last is for a decoder that was trained with no head, as embedding models are.
    names = (trained, without_head_class(trained), *other_spellings(renamed))
    names += (*other_spellings(f"model.{renamed}"),)
    return next((name for name in names if name in modules), None)


def _pools(sites: Mapping[str, Site]) -> bool:
    return all(site.kind != "head" for site in sites.values())


def same_tensor(a: StoredTensor, b: StoredTensor) -> bool:
    alike = (a.dtype, a.shape) == (b.dtype, b.shape) and a.dtype in FLOAT_DTYPES
    return alike and bool((a.copy().raw == b.copy().raw).all())


def split_key(key: str) -> tuple[str, str] | None:
    """Returns the module that a key is for, as it was trained, and the tensor's role in it."""
    match = _KEY.fullmatch(_LEFT_IN.sub("", key))
    return (match[1], _ROLES[match[2]]) if match else None
