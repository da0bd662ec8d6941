"""Finds the folder that a model's or an adapter's name stands for, on disk or on the hub."""

import logging
import re
from pathlib import Path

from playhead.checkpoint.folder import Folder
from playhead.checkpoint.gguf.files import choose_file, is_gguf
from playhead.checkpoint.gguf.folder import GgufFolder
from playhead.errors import ModelError

log = logging.getLogger(__name__)

# The hub forbids "--" and "..", which could make two names share a folder in its cache.
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_TAGGED = re.compile(r"(.+):([^:]+)")
_FILE_ON_HUB = re.compile(r"(\w[^/]*/[^/]+)/(.+\.gguf)")


def open_folder(name: str, revision: str | None = None, first_file: str = "config.json") -> Folder:
    """Opens a local folder or GGUF file, or else a repository of the hub."""
    folder, file = locate(name, revision, first_file)
    return GgufFolder(name, folder, file) if file else folder


def locate(
    name: str, revision: str | None, first_file: str, latest: bool = False
) -> tuple[Folder, str | None]:
    """Returns a folder, and the GGUF file in it if the name means one.

    `latest` is for adapters: the hub is asked for new commits even if an older one is cached.
    """
    place, tag = name, ""
    try:
        path = Path(name).expanduser()
        if path.is_file() and is_gguf(path):
            return Folder(name, path.parent), path.name
        if not (path.exists() or path.is_symlink()):
            place, tag = _without_tag(name, path)
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{name:.200}: cannot be opened: {error!s:.200}") from error
    folder = _open(place, revision, first_file, latest)
    names = folder.names()
    has_others = any(each.endswith(".safetensors") for each in names)
    if not tag and (has_others or (first_file == "tokenizer.json" and first_file in names)):
        return folder, None
    if not latest:  # Over HTTP, only the top of an adapter's folder is checked for links.
        names |= {f"{path.parent.name}/{path.name}" for path in folder.path.glob("*/*.gguf")}
    files = {each for each in names if each.endswith(".gguf")}
    return folder, choose_file(place, files, tag) if tag or files else None


def _without_tag(name: str, path: Path) -> tuple[str, str]:
    """Splits `folder:Q4_K_M`, `owner/repo:Q4_K_M` or `owner/repo/file.gguf`."""
    if found := _TAGGED.fullmatch(name):
        return found[1], found[2]
    if path.suffix != ".gguf" or (name.count("/") == 1 and not path.parent.is_dir()):
        return name, ""  # A repository's own name may end so.
    if (found := _FILE_ON_HUB.fullmatch(name)) and not Path(path.parts[0]).is_dir():
        return found[1], found[2]
    raise ModelError(f"{name}: no such file")


def _open(name: str, revision: str | None, first_file: str, latest: bool) -> Folder:
    try:
        path = Path(name).expanduser()
        is_folder, is_file, is_link = path.is_dir(), path.is_file(), path.is_symlink()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{name:.200}: cannot be opened: {error!s:.200}") from error
    if name and is_folder:
        return Folder(name, path)
    if is_file:
        raise ModelError(
            f"{name}: this is a file; give the folder that holds {first_file}, or a GGUF file"
        )
    if is_link:
        raise ModelError(f"{name}: no such folder; it is a link that leads nowhere")
    if not _HUB_NAME.fullmatch(name):
        raise ModelError(f"{name}: no such folder")

    from playhead.checkpoint import hub  # Its client is slow to import.

    if latest:
        folder = hub.open_latest(name, revision, first_file)
    else:
        folder = hub.open_cached_or_latest(name, revision, first_file)
    if "/" in name and path.parent.is_dir():
        log.warning("%s: there is no such folder in %s/; using the hub's", name, path.parent)
    return folder
