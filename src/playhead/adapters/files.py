"""Finds an adapter's folder and its files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.header import read_header
from playhead.checkpoint.locate import locate
from playhead.checkpoint.tensors import list_tensors
from playhead.errors import ModelError

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
GGUF_FILE = "adapter_model.gguf"  # What copies of an adapter call its GGUF file.


class _GgufAdapter(Folder):
    """A folder that has one file, `GGUF_FILE`, whatever that is called where it lies."""

    def __init__(self, name: str, holder: Folder, file: str) -> None:
        [path] = holder.require_weights([file])
        super().__init__(name, path)
        self.commit, self.may_be_stale = holder.commit, holder.may_be_stale

    def names(self) -> set[str]:
        return {GGUF_FILE}

    def _fetch(self, file: str) -> Path | None:
        return self.path if file == GGUF_FILE else None


def open_adapter(name: str, is_update: bool = False) -> Folder:
    """Opens a folder or a GGUF file, or the latest commit on the hub: adapters get retrained.

    If the hub cannot be reached, the cached commit will do for a load but not for an update.
    """
    folder, file = locate(name, None, CONFIG_FILE, latest=True)
    if is_update and folder.may_be_stale:
        raise ModelError(
            f"{name}: the hub cannot be reached, so its latest commit is not known; try again, "
            "or give a folder"
        )
    return _GgufAdapter(name, folder, file) if file else folder


def is_gguf_adapter(folder: Folder) -> bool:
    return folder.names() == {GGUF_FILE}


@contextmanager
def steady_files(folder: Folder, names: Iterable[str]) -> Iterator[dict[str, Path]]:
    """Yields the named files that an adapter has, and raises if one is written meanwhile."""
    # The weights' header is checked before any time or space is spent on a bad file.
    if is_gguf_adapter(folder):
        read_header(folder, GGUF_FILE, folder.name)
        names = [GGUF_FILE]
    elif folder.find(CONFIG_FILE):
        list_tensors(_find_weights(folder))
    else:
        raise ModelError(
            f"{folder.name}: {CONFIG_FILE} is missing; give the folder that PEFT saved"
        )
    paths = {name: path for name in names if (path := folder.find(name))}
    before = {name: stamp(path) for name, path in paths.items()}
    yield paths
    for name, path in paths.items():
        if stamp(path) != before[name]:
            raise ModelError(f"{folder.name}: {name} changed while it was read; load it again")


def stamp(path: Path) -> tuple[int, ...] | None:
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
