"""Digests of what must be equal on every rank, since each draws every token by itself."""

import hashlib
import json

from playhead.backends.contract import Backend
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import list_model_tensors
from playhead.runtime.identity import source_digest
from playhead.runtime.plan.model import ModelSpec

_SAMPLED_BYTES = 256  # Of each tensor: enough to tell a model from its fine-tune.


def identity(spec: ModelSpec, backend: Backend) -> dict[str, str]:
    """Returns this rank's sources, checkpoint and kernels, by the names that errors give them."""
    digest = hashlib.sha256()
    for each in (spec, spec.drafter):
        if each:
            digest.update(json.dumps(each.config.fields, sort_keys=True).encode())
            digest.update(sample_checkpoint(each.folder).encode())
    return {
        "release of Playhead": source_digest(),
        "checkpoint": digest.hexdigest()[:16],
        "kernels": backend.kernels,
    }


def sample_checkpoint(folder: Folder) -> str:
    """Returns a digest of each tensor's name and first bytes."""
    digest = hashlib.sha256()
    for name, stored in sorted(list_model_tensors(folder).items()):
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            digest.update(name.encode() + file.read(min(stored.size, _SAMPLED_BYTES)))
    return digest.hexdigest()
