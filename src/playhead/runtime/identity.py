"""Names all that a block's bytes depend on, besides the request, for every prefix's digest."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from playhead.backends.contract import Backend, Layout
from playhead.checkpoint.folder import Folder
from playhead.checkpoint.shards import list_model_tensors
from playhead.errors import ModelError
from playhead.runtime.plan.model import ModelSpec
from playhead.settings import Settings

_NATIVE = "playhead.backends.cpu._native"
_HASHING_THREADS = 8


class ModelIdentity:
    """A model's files as they were before it was loaded, from which its digest is made after."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._parts = [each for each in (spec, spec.drafter) if each]
        self._files = [_weight_files(each.folder) for each in self._parts]
        self._stamps = self._read_stamps()

    def digest(self, layout: Layout, settings: Settings, backend: Backend) -> str:
        """Returns the identity. If blocks may leave the process, it reads local weights again."""
        spec = self._spec
        facts: list[object] = [
            [each.config.fields for each in self._parts],
            (backend.kernels, settings.enable_deterministic_inference, spec.ranks, spec.ep_size),
            (settings.enable_torch_compile, layout.dtype, layout.cache_dtype, spec.quantization),
            (layout.blocks.size, layout.blocks.groups, spec.dcp_size, *spec.model.cuts),
        ]
        if not settings.shares_blocks:
            facts.append(self._stamps)
        else:
            folders = (each.folder for each in self._parts)
            facts += [[*map(_contents, folders, self._files)], _build(spec, backend)]
            facts.append(repr(layout.weights()))  # How each is rounded, and cut for the ranks.
            if self._read_stamps() != self._stamps:
                raise ModelError(f"{spec.folder.name}: its files changed while it was loaded")
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def _read_stamps(self) -> list[tuple[int, int, int]]:
        stats = [file.stat() for files in self._files for file in files]
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]


def source_digest() -> str:
    """Hashes Playhead's sources. Unlike a version, that tells commits apart with no install."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _weight_files(folder: Folder) -> list[Path]:
    return sorted({stored.path for stored in list_model_tensors(folder).values()})


def _contents(folder: Folder, files: list[Path]) -> object:
    """Names a folder's weights by every byte, since an edit may change a single row."""
    if folder.commit:  # It may hold several GGUF models.
        return folder.commit, [file.name for file in files]
    quantisers = sorted(folder.path.glob("*quant*.json"))
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return [*threads.map(_file_digest, [*files, *quantisers])]


def _build(spec: ModelSpec, backend: Backend) -> list[object]:
    """Names the code that computes: Playhead's, its compiled kernels, and the libraries'."""
    native, packages = find_spec(_NATIVE), ["numpy"]
    if backend.name != "cpu":
        packages += ["torch", "triton"]
    if spec.model.media and not spec.model.vision:  # An image is known by its embeddings.
        packages += ["torch", "transformers"]
    return [
        source_digest(),
        native and native.origin and _file_digest(Path(native.origin)),
        [[each.version for each in distributions(name=name)][:1] for name in packages],
    ]


def _file_digest(path: Path) -> str:
    from xxhash import xxh3_128  # A GPU's image may lack it, and only blocks that leave need it.

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()
