"""Finds the folder that a model's or an adapter's name stands for, on disk or on the hub."""

import logging
import re
from pathlib import Path

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError

log = logging.getLogger(__name__)

# The hub forbids "--" and "..", which could make two names share a folder in its cache.
_HUB_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


def open_folder(
    name: str, revision: str | None = None, first_file: str = "config.json", latest: bool = False
) -> Folder:
    """Opens a local folder, or else a repository of the hub.

    `latest` is for adapters: the hub is asked for new commits even if an older one is cached.
    """
    try:
        path = Path(name).expanduser()
        is_folder, is_file, is_link = path.is_dir(), path.is_file(), path.is_symlink()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{name:.200}: cannot be opened: {error!s:.200}") from error
    if name and is_folder:
        return Folder(name, path)
    if is_file:
        raise ModelError(f"{name}: this is a file; give the folder that holds {first_file}")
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
