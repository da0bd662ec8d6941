"""All that it takes to load a vision tower, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass

from playhead.checkpoint.tensors import StoredTensor
from playhead.models.vision.base import Vision


@dataclass(frozen=True)
class TowerSpec:
    name: str  # The model's.
    vision: Vision
    tensors: Mapping[str, StoredTensor]  # Those of the checkpoint that no text passes through.
    dtype: str
    threads: int
