"""The tier on disk: a file for each page and snapshot, in a folder that servers may share.

The file system is the store. A file appears whole by a rename, its time of change is its last use,
and damage to it costs no other. Readers take no lock. Writers take one, and keep a count of the
bytes, which a crash can leave only too high, and which is made again whenever they evict.
"""

import logging
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from playhead.core.cache.transfer import Key, Piece
from playhead.core.tiers.entry_format import HEADER_BYTES, decode, header_of
from playhead.core.tiers.tier import KEPT_SHARE, Stamps
from playhead.errors import SettingsError
from playhead.step import round_up

log = logging.getLogger(__name__)

_OWN_FOLDER = "playhead-prefixes"  # Nothing outside it is ever read or deleted.
_COUNT = re.compile(rb"\d{20}")
_UNIT = 4096  # A file takes a whole number of these.
_LOCK_SECONDS = 10
_PAUSE_SECONDS = 10  # With no writing, after a write has failed.

_open_private = partial(os.open, mode=0o600)


def claim_folder(path: str) -> Path:
    """Returns the tier's own folder in `--hicache-dir`, which only this user can enter."""
    try:
        root = Path(path).expanduser().absolute() / _OWN_FOLDER
        root.parent.mkdir(0o700, parents=True, exist_ok=True)
        root.mkdir(0o700, exist_ok=True)
        if not _is_own(root):
            raise SettingsError(
                f"--hicache-dir {path}: {root} belongs to another user; choose another folder"
            )
        root.chmod(0o700)
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingsError(f"--hicache-dir {path}: cannot keep a cache there: {error}") from error
    return root


def _is_own(folder: Path) -> bool:
    return folder.lstat().st_uid == os.geteuid()


class DiskTier:
    """One model's files. The size is for those of all models in the folder together."""

    def __init__(self, root: Path, identity: str, size: int) -> None:
        self._root = root
        self._folder = root / identity[:32]
        self._size = size
        self._lock = FileLock(root / "lock", timeout=_LOCK_SECONDS, mode=0o600)
        self._paused_until = 0.0
        self._is_failing = False
        self._is_stale = False  # It has files that a flush could not remove.

    def has(self, key: Key) -> bool:
        return not self._is_stale and os.access(self._path(key), os.R_OK)

    def get(self, key: Key) -> Piece | None:
        path = Path(self._path(key))
        try:
            with path.open("rb") as file:
                # The folder may have been deleted, and made again by a user who would forge them.
                if os.fstat(file.fileno()).st_uid != os.geteuid() or not _is_own(self._root):
                    raise PermissionError(f"{path} or its folder belongs to another user")
                contents = file.read()
            if piece := decode(key, np.frombuffer(contents, np.uint8)):
                return piece
            log.warning("%s is damaged or of another version, so it is computed again", path)
            path.unlink()
        except FileNotFoundError:  # It has been evicted.
            pass
        except OSError as error:
            log.warning("--hicache-dir: %s", error)
        return None

    def put(self, pieces: Sequence[Piece], stamps: Stamps) -> None:
        if self._is_paused():
            return
        try:
            self._root.mkdir(0o700, parents=True, exist_ok=True)  # A user may have deleted it.
            if not _is_own(self._root):
                raise PermissionError(f"{self._root} belongs to another user")
            with self._lock:
                (self._root / "partial").unlink(missing_ok=True)  # A crash may have left it.
                self._folder.mkdir(0o700, exist_ok=True)
                used = self._read_count()
                for piece in pieces:
                    used = self._add(piece, stamps[piece.key], used)
        except OSError as error:
            if not self._is_failing:
                log.warning("--hicache-dir: new prefixes are not kept for now: %s", error)
            self._paused_until, self._is_failing = time.monotonic() + _PAUSE_SECONDS, True
        else:
            self._is_failing = False

    def touch(self, stamps: Stamps) -> list[Key]:
        missing = []
        for key, stamp in stamps.items():
            try:
                os.utime(self._path(key), ns=(stamp, stamp))
            except OSError:
                missing.append(key)
        return [] if self._is_paused() else missing

    def clear(self) -> None:
        self._is_stale = True
        if self._folder.exists():
            with self._lock:
                (self._root / "used").unlink(missing_ok=True)
                (self._root / "partial").unlink(missing_ok=True)
                with suppress(FileNotFoundError):
                    shutil.rmtree(self._folder)
        self._is_stale = False

    def rename(self, identity: str) -> None:
        """Leaves the old files to be evicted, since another server may still have those weights."""
        self._folder = self._root / identity[:32]

    def _is_paused(self) -> bool:
        return self._is_stale or time.monotonic() < self._paused_until

    def _path(self, key: Key) -> str:
        return f"{self._folder}/{key.digest.hex()}.{key.group + 1}"

    def _add(self, piece: Piece, stamp: int, used: int) -> int:
        """Writes a piece's file, and returns at least the bytes that the folder then takes.

        It replaces any that is there: a lookup stops at one damaged file, and there may be more.
        """
        size = round_up(HEADER_BYTES + piece.contents.nbytes, _UNIT)
        if size > self._size:
            return used
        if used + size > self._size:
            used = self._evict(int(KEPT_SHARE * self._size) - size)
        self._write_count(used + size)
        partial = self._root / "partial"
        try:
            with open(partial, "xb", opener=_open_private) as file:
                file.write(header_of(piece))
                file.write(np.ascontiguousarray(piece.contents).data)
            os.utime(partial, ns=(stamp, stamp))
            partial.replace(self._path(piece.key))
        except OSError:
            partial.unlink(missing_ok=True)
            raise
        return used + size

    def _read_count(self) -> int:
        with suppress(FileNotFoundError):
            if _COUNT.fullmatch(count := (self._root / "used").read_bytes()):
                return int(count)
        (self._root / "used").unlink(missing_ok=True)
        return sum(size for _, size, _ in self._files())

    def _write_count(self, used: int) -> None:
        """Overwrites it in place, since some file systems would sync a file that is replaced."""
        with os.fdopen(_open_private(self._root / "used", os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%020d" % used)

    def _evict(self, most: int) -> int:
        """Deletes the least recently used files down to `most` bytes, and returns what is left."""
        files = sorted(self._files(), reverse=True)
        used = sum(size for _, size, _ in files)
        while files and used > most:
            _, size, path = files.pop()
            Path(path).unlink(missing_ok=True)
            used -= size
        return used

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """Yields the last use, the size and the path of each file of every model."""
        for folder in self._root.glob("[0-9a-f]" * 32):
            with os.scandir(folder) as files:
                for file in files:
                    with suppress(FileNotFoundError):  # A reader has found it damaged.
                        stat = file.stat()
                        yield stat.st_mtime_ns, round_up(stat.st_size, _UNIT), file.path
