"""The folder of `--state-dir`. It is a stored format, which docs/adapters.md describes."""

import fcntl
import hashlib
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from playhead.adapters.file_store import (
    PARTIAL,
    SHA256,
    FileStore,
    StoredFolder,
    make_private_folder,
    replace_file,
    sync_folder,
)
from playhead.adapters.files import steady_files
from playhead.adapters.records import LaunchFlag, Load, Record, decode_record
from playhead.checkpoint.config import Config, decode_object
from playhead.checkpoint.folder import Folder
from playhead.errors import EngineError, ModelError, SettingsError

VERSION = 1

_HEADER = "adapter-state.json"
_LOCK = "adapter-state.lock"
_RECORDS = "adapter-records"
_FILES = "adapter-files"


class AdapterState:
    """A record for each name that was changed, and a copy of the files that each one loaded.

    Nothing can be changed until `claim` has succeeded. Changes to one name must come in turn.
    """

    def __init__(self, path: Path, model: str) -> None:
        self.path = path
        self.records: dict[str, Record] = {}
        self.damaged: dict[Path, str] = {}  # Records that cannot be read, and why.
        self.problem: str | None = "it has not been claimed"  # Why changes are refused.
        self.files = FileStore(path / _FILES)
        self._model = model
        self._next_order = 0
        self._writing = threading.Lock()
        self._claim = ExitStack()

    @property
    def exists(self) -> bool:
        return os.path.exists(self.path / _HEADER)  # noqa: PTH110  # Never raises.

    def claim(self, patience: float = 0) -> bool:
        """Takes the folder, or sets `problem`. False if another server has it for that long."""
        try:
            make_private_folder(self.path)
            lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
            self._claim.callback(os.close, lock)
            if not _take_lock(lock, patience):
                self.close()
                self.problem = "another server is using it"
                return False
            self._check_header()
            make_private_folder(self.path / _RECORDS)
            make_private_folder(self.files.path)
            if not self.exists:
                header = json.dumps({"version": VERSION, "model": self._model}, indent=2)
                replace_file(self.path / _HEADER, f"{header}\n".encode())
                sync_folder(self.path)
            self.problem = None
        except OSError as error:
            self.problem = error.strerror or str(error)
        except SettingsError:
            self.close()
            raise
        return True

    def read(self) -> None:
        """Reads the records, and clears away what a crash has left."""
        if not self.exists:
            return
        self._check_header()
        try:
            paths = sorted((self.path / _RECORDS).iterdir())
        except OSError as error:
            raise SettingsError(f"cannot read the adapter state: {error}") from error
        records = []
        for path in paths:
            if path.suffix == ".json" and SHA256.fullmatch(path.stem):
                try:
                    records.append(self._read_record(path))
                except (ModelError, OSError) as error:
                    self.damaged[path] = str(error)
        for record in sorted(records, key=lambda record: record.order):
            self.records[record.name] = record
            self.files.hold(record.shas)
            self._next_order = record.order + 1
        if not self.problem:
            self._sweep()

    def close(self) -> None:
        self.problem = "the server is stopping"
        self._claim.close()

    def is_damaged(self, name: str) -> bool:
        return self._record_path(name) in self.damaged

    def copy_in(self, folder: Folder, names: Iterable[str]) -> StoredFolder:
        """Copies the named files that `folder` has. The caller releases them from `files`."""
        copies: dict[str, str] = {}
        try:
            with self._changing(), steady_files(folder, names) as paths:
                for name, path in paths.items():
                    copies[name] = self.files.add(path)
                sync_folder(self.files.path)
        except BaseException:
            self.files.release(copies.values())
            raise
        return StoredFolder(folder.name, self.files.path, copies)

    def record(self, name: str, flag: LaunchFlag | None, load: Load | None) -> None:
        """Returns once the change is on disk. With no flag and no load, the name is forgotten."""
        with self._writing, self._changing():
            path, old = self._record_path(name), self.records.get(name)
            order = old.order if old and old.load else self._next_order
            new = Record(name, order, flag, load) if flag or load else None
            _put(path, new)
            try:
                sync_folder(path.parent)
            except OSError:
                _put(path, old)  # Or a change that was refused would take effect at a restart.
                raise
            self._next_order = max(self._next_order, order + 1)
            self.damaged.pop(path, None)
            self.records.pop(name, None)
            if new:
                self.records[name] = new
                self.files.hold(new.shas)
            if old:
                self.files.release(old.shas)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        try:
            if self.problem:
                raise OSError(self.problem)
            yield
        except OSError as error:
            raise EngineError(
                f"nothing was changed, since the change cannot be recorded in {self.path}: "
                f"{error.strerror or error}. Mend that, or restart with another --state-dir; "
                "with --state-dir none, changes last until the server stops"
            ) from error

    def _check_header(self) -> None:
        """Refuses a folder that cannot be understood: to ignore it would undo its changes."""
        if not self.exists:
            return
        path = self.path / _HEADER
        way_out = "give another --state-dir, or delete this one and load its adapters again"
        try:
            header = Config(decode_object(path.read_bytes(), str(path)), str(path))
            if header.integer("version") != VERSION:
                header.refuse("version", "was written by a newer Playhead")
            if header.text("model") != self._model:
                header.refuse("model", f"is not {self._model!r}: edit it if the adapters suit both")
        except (ModelError, OSError) as error:
            raise SettingsError(f"{error}; {way_out}") from error

    def _read_record(self, path: Path) -> Record:
        record = decode_record(path.read_bytes(), str(path))
        if self._record_path(record.name) != path:
            raise ModelError(f"{path} is not the record of {record.name!r:.200}")
        return record

    def _record_path(self, name: str) -> Path:
        sha = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
        return self.path / _RECORDS / f"{sha}.json"

    def _sweep(self) -> None:
        with suppress(OSError):  # Litter is no reason not to start.
            for folder in (self.path / _RECORDS, self.files.path):
                for partial in folder.glob(f"*{PARTIAL}"):
                    partial.unlink()
            if not self.damaged:  # Such a record may be mended, and then needs its files.
                self.files.sweep()


def _put(path: Path, record: Record | None) -> None:
    if record:
        replace_file(path, record.encode())
    else:
        path.unlink(missing_ok=True)


def _take_lock(descriptor: int, patience: float) -> bool:
    """Locks the folder. The kernel lets go when this process ends, however that happens."""
    deadline = time.monotonic() + patience
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
