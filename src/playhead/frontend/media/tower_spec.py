"""All that it takes to load a vision tower, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from playhead.checkpoint.copies import check_finite, loaded
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import list_model_tensors
from playhead.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from playhead.errors import ModelError
from playhead.models.vision.base import Vision


@dataclass(frozen=True)
class TowerSpec:
    name: str  # The model's.
    vision: Vision
    tensors: Mapping[str, StoredTensor]  # Those of the checkpoint that no text passes through.
    dtype: str
    threads: int

    def with_weights_of(self, folder: Folder) -> "TowerSpec":
        """Reads another folder's tower now, since its files may be gone by the next image."""
        stored, tensors = list_model_tensors(folder), {}
        for name, old in self.tensors.items():
            where = f"{folder.name}: the vision tower's tensor {name!r}"
            if not (new := stored.get(name)):
                raise ModelError(f"{where} is missing")
            if new.shape != old.shape or new.dtype not in (old.dtype, *FLOAT_DTYPES):
                raise ModelError(f"{where} is {new.dtype} {new.shape}, and was {old.shape}")
            contents = new.copy()
            if not name.endswith(("_min", "_max")):  # A bound on activations may be infinite.
                check_finite(folder.name, name, contents)
            tensors[name] = loaded(new, contents)
        return replace(self, name=folder.name, tensors=tensors)
