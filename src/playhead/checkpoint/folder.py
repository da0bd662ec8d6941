"""The files of a model, in a local folder or on the Hugging Face hub."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from playhead.checkpoint.config import decode_object
from playhead.errors import ModelError
from playhead.progress import printable


class Folder:
    """A local folder. `name` is how the user wrote it."""

    commit: str | None = None  # Only a folder from the hub has one.
    may_be_stale = False  # The latest commit was asked for, and a cached one had to do.

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path

    def find(self, file: str) -> Path | None:
        parts = PurePosixPath(file)
        if parts.is_absolute() or ".." in parts.parts:
            raise ModelError(f"{self.name}: the file name {file!r} leads out of the folder")
        return self._fetch(file)

    def names(self) -> set[str]:
        """Lists the folder's files, without downloading them."""
        return {path.name for path in self.path.glob("*")}

    def require(self, file: str) -> Path:
        if path := self.find(file):
            return path
        raise ModelError(f"{self.name}: {printable(file)} is missing")

    def require_weights(self, files: Collection[str], show_progress: bool = False) -> list[Path]:
        """Finds the files that are needed last. From the hub they are downloaded in parallel."""
        return [self.require(file) for file in files]

    def size(self, file: str) -> int:
        try:
            return self.require(file).stat().st_size
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {file}: {error}") from error

    def read_range(self, file: str, start: int, count: int) -> bytes:
        """Reads up to `count` bytes of a file. From the hub, that downloads no others."""
        try:
            with self.require(file).open("rb") as opened:
                opened.seek(start)
                return opened.read(count)
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {file}: {error}") from error

    def read_bytes(self, file: str) -> bytes:
        try:
            return self.require(file).read_bytes()
        except OSError as error:
            raise ModelError(f"{self.name}: cannot read {file}: {error}") from error

    def read_text(self, file: str) -> str:
        """Reads UTF-8, dropping a byte order mark and making every line end a newline."""
        try:
            return self.require(file).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"{self.name}: cannot read {file}: {error}") from error

    def read_json(self, file: str, optional: bool = False) -> dict[str, Any]:
        if optional and not self.find(file):
            return {}
        return decode_object(self.read_bytes(file), f"{self.name}: {file}")

    def _fetch(self, file: str) -> Path | None:
        path = self.path / file
        try:
            if path.is_symlink():
                path.stat()  # A broken link must not pass for an optional file's absence.
            return path if path.is_file() else None
        except (OSError, ValueError) as error:
            raise ModelError(f"{self.name}: cannot read {file!r:.200}: {error!s:.300}") from error
