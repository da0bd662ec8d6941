"""Copies of adapters' files, named by their content, and the writes that survive a crash."""

import hashlib
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from playhead.checkpoint.folder import Folder
from playhead.errors import ModelError

SHA256 = re.compile(r"[0-9a-f]{64}")
PARTIAL = ".partial"

_CHUNK_BYTES = 1 << 20


class StoredFolder(Folder):
    """An adapter's files as they were when it was loaded. `files` has each one's SHA-256."""

    def __init__(self, name: str, store: Path, files: Mapping[str, str]) -> None:
        super().__init__(name, store)
        self.files = files

    def names(self) -> set[str]:
        return set(self.files)

    def _fetch(self, file: str) -> Path | None:
        return self.path / self.files[file] if file in self.files else None


class FileStore:
    """A folder that has one copy of each file, for as long as something holds it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._holds: Counter[str] = Counter()
        self._checked: set[str] = set()
        self._lock = threading.Lock()

    def add(self, source: Path) -> str:
        """Copies a file in and holds it. Returns its SHA-256."""
        digest = hashlib.sha256()

        def chunks() -> Iterator[bytes]:
            try:
                with source.open("rb") as file:
                    while chunk := file.read(_CHUNK_BYTES):
                        digest.update(chunk)
                        yield chunk
            except OSError as error:  # Told apart from a failure of the store's own disk.
                raise ModelError(f"cannot read {source}: {error.strerror}") from error

        with _written(self.path, chunks()) as copy, self._lock:
            sha = digest.hexdigest()
            # A copy that is held may be in use. One that has been damaged must be replaced.
            if not (sha in self._holds and _has_content(self.path / sha, sha)):
                copy.replace(self.path / sha)
            self._holds[sha] += 1
        return sha

    def hold(self, shas: Iterable[str]) -> None:
        with self._lock:
            self._holds.update(shas)

    def release(self, shas: Iterable[str]) -> None:
        with self._lock:
            for sha in shas:
                self._holds[sha] -= 1
                if not self._holds[sha]:
                    del self._holds[sha]
                    with suppress(OSError):  # The next start sweeps it up.
                        (self.path / sha).unlink()

    def sweep(self) -> None:
        """Deletes the copies that nothing holds, which a crash leaves behind."""
        for path in self.path.iterdir():
            if SHA256.fullmatch(path.name) and path.name not in self._holds:
                path.unlink()

    def open(self, name: str, files: Mapping[str, str]) -> StoredFolder:
        """Checks that each file still has the content that it was stored with."""
        for file, sha in files.items():
            # Many adapters share one tokenizer, which is read once.
            if sha not in self._checked and not _has_content(self.path / sha, sha):
                raise ModelError(f"the copy of its {file} is lost or damaged ({self.path / sha})")
            self._checked.add(sha)
        return StoredFolder(name, self.path, files)


def replace_file(path: Path, content: bytes) -> None:
    """Replaces a file atomically, whenever the process ends. Call `sync_folder` after it."""
    with _written(path.parent, [content]) as copy:
        copy.replace(path)


def sync_folder(path: Path) -> None:
    """Makes the names that were added to a folder, or taken from it, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_private_folder(path: Path) -> None:
    if not path.is_dir():
        make_private_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        sync_folder(path.parent)


def _has_content(path: Path, sha: str) -> bool:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == sha
    except OSError:
        return False


@contextmanager
def _written(folder: Path, chunks: Iterable[bytes]) -> Iterator[Path]:
    """Yields a private file that is wholly on disk, and deletes it unless it was renamed."""
    descriptor, name = tempfile.mkstemp(PARTIAL, dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
