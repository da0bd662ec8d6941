"""An adapter's part in a vision tower. It never enters a step: the image encoder applies it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from playhead.adapters.config import LoraConfig
from playhead.adapters.keys import in_vision_tower, split_key
from playhead.checkpoint.tensors import FLOAT_DTYPES, StoredTensor, Tensor


class TowerUpdate(NamedTuple):
    """LoRA's update to one linear, with DoRA's magnitude if it has one."""

    scale: float
    down: Tensor
    up: Tensor
    magnitude: Tensor | None = None


@dataclass(frozen=True)
class TowerAdapter:
    """The updates by module, as Transformers names them in the model without its head."""

    updates: Mapping[str, TowerUpdate]
    digest: str
    problem: str = ""  # Why it cannot be applied. It then serves only text.


def read_tower(config: LoraConfig, tensors: Mapping[str, StoredTensor]) -> TowerAdapter | None:
    """Returns None if the adapter leaves the vision tower as it is."""
    keys: dict[str, dict[str, str]] = {}  # By module, then by role.
    for key in filter(in_vision_tower, tensors):
        module, role = split_key(key) or ("", "")
        keys.setdefault(module, {})[role] = key
    roles = ("down", "up", "magnitude") if config.dora else ("down", "up")
    updates, digest = {}, hashlib.sha256()
    for module, (rank, scale) in config.updates(sorted(keys)).items():
        own = {role: tensors[key] for role, key in keys[module].items()}
        if own.keys() != set(roles) or not _is_update(own, rank):
            key = min(keys[module].values())
            problem = (
                f"its tensor {key!r:.200} changes the vision tower, and is not LoRA on a linear"
            )
            return TowerAdapter({}, "", problem)
        read = [own[role].copy() for role in roles]
        if config.dora or read[1].floats().any():  # Training on text leaves these at zero.
            updates[module.removeprefix("model.")] = TowerUpdate(scale, *read)
            digest.update(repr((module, scale, rank)).encode())
            for tensor in read:
                digest.update(tensor.floats().data)
    return TowerAdapter(updates, digest.hexdigest()) if updates else None


def _is_update(parts: Mapping[str, StoredTensor], rank: int) -> bool:
    down, up = parts["down"].shape, parts["up"].shape
    if any(part.dtype not in FLOAT_DTYPES for part in parts.values()):
        return False
    if "magnitude" in parts and parts["magnitude"].shape != up[:1]:
        return False
    return len(down) == len(up) == 2 and down[0] == up[1] == rank
