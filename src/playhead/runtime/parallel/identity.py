"""What must be the same on every rank, since each draws every token by itself."""

import hashlib
import json
from pathlib import Path

from playhead.backends.contract import Backend
from playhead.checkpoint.tensors import list_model_tensors
from playhead.runtime.plan.model import ModelSpec

_SAMPLED_BYTES = 256  # Of each tensor: enough to tell a model from its fine-tune.


def identity(configured: ModelSpec, backend: Backend) -> dict[str, str]:
    digest = hashlib.sha256(json.dumps(configured.config.fields, sort_keys=True).encode())
    for name, stored in sorted(list_model_tensors(configured.folder).items()):
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            digest.update(name.encode() + file.read(min(stored.size, _SAMPLED_BYTES)))
    return {
        "release of Playhead": _source_digest(),
        "checkpoint": digest.hexdigest()[:16],
        "kernels": backend.kernels,
    }


def _source_digest() -> str:
    """Unlike a version, this tells two commits apart, and needs no installed package."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
