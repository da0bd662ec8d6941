"""The input's lines, and the output, which is also the record of what has been done."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

from playhead.errors import SettingsError
from playhead.server.limits import MAX_BODY_BYTES
from playhead.server.responses import encode

_RECORD_START = b'{"id":"batch_req_'


class Line(NamedTuple):
    number: int  # From 1.
    content: bytes


def read_lines(path: Path) -> Iterator[Line]:
    """Those that are not blank. One that is too long is cut just past the limit."""
    with _file_errors("--input", path), path.open("rb") as raw:
        is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if is_wide else "utf-8-sig"
    with (
        _file_errors("--input", path),
        path.open(encoding=encoding, errors="surrogateescape") as file,
    ):
        for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 2), ""), 1):
            rest = text
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BODY_BYTES)
            if content := text.strip().removeprefix("\ufeff"):
                yield Line(number, content.encode(errors="surrogateescape"))


class Ledger:
    """Records are added as they end, so an interrupted run loses only what was running."""

    def __init__(self, source: Path, path: Path, recipe: str) -> None:
        """`recipe` is all else that the replies depend on."""
        self._recipe = hashlib.sha256(recipe.encode(errors="replace")).digest()
        self.done: dict[int, int] = {}  # Where each line's record starts.
        self.errors = 0
        self._path = path.resolve()
        if source.exists() and not source.is_file():
            raise SettingsError(f"--input {source}: must be a file, since it is read twice")
        ids = {self._id(line): line.number for line in read_lines(source)}
        self.total = len(ids)
        if path.exists() and (not path.is_file() or path.samefile(source)):
            raise SettingsError(f"--output {path}: must be a file, and not the input")
        with _file_errors("--output", path):
            self._file = path.open("a+b")
        try:
            self._resume(ids)
        except BaseException:
            self._file.close()
            raise

    def add(self, line: Line, record: Mapping[str, Any]) -> None:
        with _file_errors("--output", self._path):
            self.done[line.number] = self._file.seek(0, os.SEEK_END)
            self._file.write(encode({"id": self._id(line), "line": line.number, **record}) + b"\n")
            self._file.flush()
        self.errors += record["error"] is not None

    def put_in_order(self) -> None:
        if [*self.done] == sorted(self.done):
            return
        ordered = self._path.with_name(f".{self._path.name}.ordered")
        with _file_errors("--output", ordered), ordered.open("wb") as file:
            for _, start in sorted(self.done.items()):
                self._file.seek(start)
                file.write(self._file.readline())
            file.flush()
            os.fsync(file.fileno())
            shutil.copymode(self._path, ordered)
            ordered.replace(self._path)

    def _id(self, line: Line) -> str:
        """It ties a record to its line and its run, so that a change to either is noticed."""
        digest = hashlib.sha256(self._recipe + line.content).hexdigest()
        return f"batch_req_{line.number}_{digest[:12]}"

    def _resume(self, ids: Mapping[str, int]) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(f"--output {self._path}: another run is writing it") from None
        start = self._file.seek(0)
        for text in self._file:
            if not text.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                self._file.truncate(start)  # The last run was killed as it wrote this.
                return
            try:
                record = json.loads(text)
                self.done[ids[record["id"]]] = start
                self.errors += record["error"] is not None
            except (ValueError, TypeError, KeyError, RecursionError):
                raise SettingsError(
                    f"--output {self._path}: its line {len(self.done) + 1} is not a record of "
                    "this input, model and flags; name another file, or remove that line"
                ) from None
            start += len(text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with _file_errors("--output", self._path):
            self._file.close()


@contextmanager
def _file_errors(flag: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{flag} {path}: {getattr(error, 'strerror', error)}") from error
