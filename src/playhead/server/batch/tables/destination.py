"""The output file. It appears whole or not at all, and replaces only what can be made again."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, NoReturn

from playhead.errors import SettingsError
from playhead.server.batch.files import STANDARD_STREAM, copy_to_stdout, file_errors
from playhead.server.batch.tables.journal import Journal, WrittenOutput


class Destination:
    """A file, or standard output."""

    def __init__(self, name: str, source: str, overwrite: bool) -> None:
        self._name = name
        self._overwrite = overwrite
        self.path = None if name == STANDARD_STREAM else Path(name).resolve()
        if self.path and self.path.exists():
            if not self.path.is_file():
                self._refuse("it must be a file, or - for standard output")
            if source != STANDARD_STREAM and Path(source).exists() and self.path.samefile(source):
                self._refuse("it is the input; name another file")

    def check(self, journal: Journal) -> WrittenOutput | None:
        """Refuses to replace a file that the journal does not know. Returns what it knows of it."""
        with file_errors("--output", self._name):
            if self._overwrite or not (
                self.path and self.path.exists() and self.path.stat().st_size
            ):
                return None
            with self.path.open("rb") as file:
                written = journal.output(hashlib.file_digest(file, "sha256").hexdigest())
        if written is None and journal.is_empty():
            self.refuse_to_replace("it exists, and no journal says that this command wrote it")
        if written is None:
            self._refuse(
                "it exists, and this command did not write it as it is now; name another file, or "
                "give --overwrite, which still uses the journal's answers"
            )
        return written

    def write(
        self, fill: Callable[[IO[bytes]], None], journal: Journal, origin: WrittenOutput
    ) -> None:
        """Has `fill` write a private file, which then takes the output's place."""
        with file_errors("--output", self._name):
            if self.path is None:
                with tempfile.TemporaryFile() as spooled:
                    fill(spooled)
                    copy_to_stdout(spooled)
                return
            partial = self.path.with_name(f".{self.path.name}.partial")
            partial.unlink(missing_ok=True)  # Of a run that was killed as it wrote.
            private = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                with os.fdopen(private, "w+b") as file:
                    fill(file)
                    file.flush()
                    os.fsync(private)
                    file.seek(0)
                    journal.add_output(hashlib.file_digest(file, "sha256").hexdigest(), origin)
                self.check(journal)  # It may have been edited during the run.
                if not self.path.exists():
                    self.path.touch()  # Gets the mode that a new file has here.
                shutil.copymode(self.path, partial)
                partial.replace(self.path)
            finally:
                partial.unlink(missing_ok=True)

    def refuse_to_replace(self, reason: str) -> NoReturn:
        self._refuse(f"{reason}; name another file, or give --overwrite")

    def _refuse(self, problem: str) -> NoReturn:
        raise SettingsError(f"--output {self._name}: {problem}")
