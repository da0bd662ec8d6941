"""The output file, which is also the record of what has been done. It is a stored format."""

import codecs
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from playhead.errors import SettingsError
from playhead.server.batch.files import file_errors
from playhead.server.batch.lines import Line, read_lines
from playhead.server.http.encoding import encode

_RECORD_START = b'{"id":"batch_req_'


class OutputFile:
    """A run's records, each added as it ends, so an interruption loses only what was running."""

    def __init__(self, source: Path, path: Path, run_description: str) -> None:
        """Locks the file and reads its records. `run_description` names the model and flags."""
        if source.exists() and not source.is_file():
            raise SettingsError(f"--input {source}: must be a file, since it is read twice")
        self._source = source
        self._run_digest = hashlib.sha256(run_description.encode(errors="replace")).digest()
        self._line_numbers = {self._id(line): line.number for line in read_lines(source)}
        self.total = len(self._line_numbers)
        self.done: dict[int, int] = {}  # Where each line's record starts.
        self.errors = 0
        self._fingerprint = ""
        self._earlier_fingerprints: set[str] = set()
        self._earlier_adapters: set[str] = set()  # Digests, of records with no fingerprint.

        if path.exists() and (not path.is_file() or path.samefile(source)):
            raise SettingsError(f"--output {path}: must be a file, and not the input")
        self._path = path.resolve()
        self._sorted_path = self._path.with_name(f".{self._path.name}.ordered")
        with file_errors("--output", path):
            self._file = path.open("a+b")
            try:
                self._lock()
                self._read_records()
                self._end = self._file.seek(0, os.SEEK_END)
                self._sorted_path.unlink(missing_ok=True)  # Of a run that was killed as it sorted.
            except BaseException:
                self._file.close()
                raise

    def check_run(self, fingerprints: Sequence[str], adapters: Collection[str] | None) -> None:
        """Refuses records that other files have made. `adapters` has the digests, if known.

        New records get the first of the `fingerprints`, and earlier ones may have any.
        """
        stale_adapter = adapters is not None and self._earlier_adapters.difference(adapters)
        if self._earlier_fingerprints.difference(fingerprints) or stale_adapter:
            self._refuse(
                "the model, an adapter, the chat template or a flag has changed since its "
                "records were written; name another file"
            )
        self._fingerprint = fingerprints[0]

    def lines_left(self) -> Iterator[Line]:
        """Yields the lines that have no record, for as long as the input is as it was."""
        for line in read_lines(self._source):
            if self._id(line) not in self._line_numbers:
                return
            if line.number not in self.done:
                yield line

    def add(self, line: Line, fields: Mapping[str, Any]) -> None:
        """Appends a line's record, and flushes it."""
        record = {"id": self._id(line), "line": line.number, **fields}
        record["run_fingerprint"] = self._fingerprint
        with file_errors("--output", self._path):
            self._check_untouched()
            size = self._file.write(encode(record) + b"\n")
            self._file.flush()
        self.done[line.number] = self._end
        self._end += size
        self.errors += fields["error"] is not None

    def finish(self) -> None:
        """Puts the records in order, and checks that every line of the input has one."""
        with file_errors("--output", self._path):
            self._check_untouched()
            if [*self.done] != sorted(self.done):
                self._sort()
        if len(self.done) < self.total or sum(1 for _ in read_lines(self._source)) != self.total:
            raise SettingsError(
                f"--input {self._source}: it changed during the run; {self._path} has records for "
                f"{len(self.done):,} of the {self.total:,} lines that it had"
            )

    def _sort(self) -> None:
        private = os.open(self._sorted_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(private, "wb") as file:
                for _, start in sorted(self.done.items()):
                    self._file.seek(start)
                    file.write(self._file.readline().removeprefix(codecs.BOM_UTF8))
                file.flush()
                os.fsync(private)
            shutil.copymode(self._path, self._sorted_path)
            self._sorted_path.replace(self._path)
        except BaseException:
            self._sorted_path.unlink(missing_ok=True)
            raise

    def _id(self, line: Line) -> str:
        """Returns a record's id, which hashes its line and its run so that a change is noticed."""
        digest = hashlib.sha256(self._run_digest + line.content).hexdigest()
        return f"batch_req_{line.number}_{digest[:12]}"

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._refuse("another run is writing it")
        if not self._is_at_path():
            self._refuse("another run has just replaced it")

    def _check_untouched(self) -> None:
        """Refuses a file that has been moved or edited: it may lack records that were counted."""
        if not self._is_at_path() or self._file.seek(0, os.SEEK_END) != self._end:
            self._refuse("it was moved, deleted or edited during the run; run the command again")

    def _is_at_path(self) -> bool:
        opened = os.fstat(self._file.fileno())
        return self._path.exists() and os.path.samestat(opened, self._path.stat())

    def _read_records(self) -> None:
        start, text = self._file.seek(0), b"\n"
        for number, text in enumerate(self._file, 1):
            if _is_cut_record(text):
                self._file.truncate(start)  # The last run was killed as it wrote this.
                return
            if text.removeprefix(codecs.BOM_UTF8).strip():
                self._note_record(number, text, start)
            start += len(text)
        if not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _note_record(self, number: int, text: bytes, start: int) -> None:
        try:
            record = json.loads(text.decode("utf-8-sig"))
            line = self._line_numbers[record["id"]]
            self.errors += record["error"] is not None
            if "run_fingerprint" in record:
                self._earlier_fingerprints.add(record["run_fingerprint"])
            elif record["response"] and (used := record["response"]["body"]["system_fingerprint"]):
                self._earlier_adapters.add(used)
        except (ValueError, TypeError, KeyError, RecursionError):
            self._refuse(
                f"its line {number} is not a record of this input, model and flags; name another "
                "file, or remove that line"
            )
        if line in self.done:
            self._refuse(f"its line {number} is a second record for the input's line {line}")
        self.done[line] = start

    def _refuse(self, problem: str) -> NoReturn:
        raise SettingsError(f"--output {self._path}: {problem}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with file_errors("--output", self._path):
            self._file.close()


def _is_cut_record(text: bytes) -> bool:
    """Says whether a line begins as a record does, and stops before its JSON is complete."""
    if text.endswith(b"\n") or not _RECORD_START.startswith(text[: len(_RECORD_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return True
    return False
