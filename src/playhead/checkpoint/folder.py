"""The files of a model, in a local folder or on the Hugging Face hub."""

import json
import logging
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from playhead.errors import ModelError

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Folder:
    """A local folder. `name` is how the user wrote it."""

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path

    def find(self, file: str) -> Path | None:
        parts = PurePosixPath(file)
        if parts.is_absolute() or ".." in parts.parts:
            raise ModelError(f"{self.name}: the file name {file!r} leads out of the folder")
        return self._fetch(file)

    def names(self) -> set[str]:
        """Of its files, without downloading them."""
        return {path.name for path in self.path.glob("*")}

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise ModelError(f"{self.name}: {file} is missing")

    def read_text(self, file: str) -> str:
        """Without a byte order mark, and with every kind of line end as a newline."""
        try:
            return self.require(file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"{self.name}: cannot read {file}: {error}") from error

    def read_json(self, file: str, optional: bool = False) -> dict[str, Any]:
        if optional and not self.find(file):
            return {}
        try:
            content = json.loads(self.read_text(file))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{self.name}: {file} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ModelError(f"{self.name}: {file} must hold a JSON object")
        return content

    def _fetch(self, file: str) -> Path | None:
        path = self.path / file
        return path if path.is_file() else None


class HubFolder(Folder):
    """One commit of a repository. A file is downloaded when first needed, and only then."""

    def __init__(self, name: str, revision: str | None, first_file: str, latest: bool) -> None:
        # Imported late: local folders never need it.
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        self._hub = hub
        with _hub_errors(f"{name}: not a folder here, and not available from the hub"):
            cached = hub.try_to_load_from_cache(name, first_file, revision=revision)
            self._listed = self._cached_listing(name, revision)
            if isinstance(cached, str) and self._listed and not latest:
                path = Path(cached).parent
            else:
                with disable_progress_bars():
                    path = Path(
                        hub.snapshot_download(name, revision=revision, allow_patterns=[first_file])
                    )
                self._listed = self._cached_listing(name, path.name)
        if not self._listed:
            log.warning("%s: the hub cannot be reached; using the files that are cached", name)
        super().__init__(name, path)

    def _cached_listing(self, name: str, revision: str | None) -> set[str]:
        try:
            return {file.path for file in self._hub.get_cached_repo_tree(name, revision=revision)}
        except self._hub.errors.CachedRepoTreeNotFoundError:
            return set()

    def names(self) -> set[str]:
        return self._listed | super().names()

    def _fetch(self, file: str) -> Path | None:
        if file in self._listed and not super()._fetch(file):
            with _hub_errors(f"{self.name}: cannot download {file}"):
                self._hub.hf_hub_download(self.name, file, revision=self.path.name)
        return super()._fetch(file)


class Overlay(Folder):
    """The files of `top`, and those among `inherited` that only `under` has."""

    def __init__(self, top: Folder, under: Folder, inherited: Container[str]) -> None:
        super().__init__(top.name, top.path)
        self._top, self._under, self._inherited = top, under, inherited

    def _fetch(self, file: str) -> Path | None:
        return self._top.find(file) or (self._under.find(file) if file in self._inherited else None)


def open_folder(
    name: str, revision: str | None = None, first_file: str = "config.json", latest: bool = False
) -> Folder:
    """With `latest`, the hub is asked for new commits even if an older one is cached."""
    try:
        path = Path(name).expanduser()
        is_folder, is_file = path.is_dir(), path.is_file()
    except (OSError, RuntimeError) as error:
        raise ModelError(f"{name:.200}: cannot be opened: {error!s:.200}") from error
    if name and is_folder:
        return Folder(name, path)
    if is_file:
        raise ModelError(f"{name}: this is a file; give the folder that holds {first_file}")
    if not _HUB_NAME.fullmatch(name):
        raise ModelError(f"{name}: no such folder")
    return HubFolder(name, revision, first_file, latest)


@contextmanager
def _hub_errors(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its transport's errors as well as its own.
        raise ModelError(f"{what}: {' '.join(str(error).split())}") from error
