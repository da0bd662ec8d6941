"""The journal: an SQLite file with every answer so far, and a digest of each output written.

It is a stored format. An answer is filed under its run's identity and a digest of its row's cells,
so it is found wherever the row has moved, and by no run that would answer differently.
"""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

from playhead.errors import SettingsError
from playhead.server.batch.files import file_errors
from playhead.server.batch.tables.table import encodable
from playhead.server.batch.tables.task import Answer

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"PLHD")
_SCHEMA = f"""
BEGIN;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE answers (
    run TEXT, cells BLOB, text TEXT, probabilities TEXT, error TEXT, tokens INTEGER, is_cut INTEGER,
    PRIMARY KEY (run, cells)
) WITHOUT ROWID;
CREATE TABLE outputs (sha256 TEXT PRIMARY KEY, run TEXT, rows INTEGER);
COMMIT;
"""


class WrittenOutput(NamedTuple):
    """Where an output file came from."""

    run: str
    rows: int  # Of those that were put to the model.


def cells_digest(cells: Iterable[str]) -> bytes:
    """Returns the key of a row whose prompts take these cells."""
    return hashlib.sha256(json.dumps([*cells]).encode()).digest()[:16]


class Journal:
    """An open journal, which no other run can open."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def answer(self, run: str, cells: bytes) -> Answer | None:
        found = self._database.execute(
            "SELECT text, probabilities, error, tokens, is_cut FROM answers "
            "WHERE run = ? AND cells = ?",
            (run, cells),
        ).fetchone()
        if found is None:
            return None
        text, probabilities, error, tokens, is_cut = found
        return Answer(text, json.loads(probabilities), error, tokens, bool(is_cut))

    def add_answer(self, run: str, cells: bytes, answer: Answer) -> None:
        """Commits an answer, which then survives `kill -9`."""
        text, probabilities, error, tokens, is_cut = answer
        fields = (text, json.dumps([*probabilities]), error and encodable(error), tokens, is_cut)
        self._database.execute(
            "REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?)", (run, cells, *fields)
        )

    def output(self, sha256: str) -> WrittenOutput | None:
        query = "SELECT run, rows FROM outputs WHERE sha256 = ?"
        found = self._database.execute(query, (sha256,)).fetchone()
        return WrittenOutput(*found) if found else None

    def add_output(self, sha256: str, output: WrittenOutput) -> None:
        self._database.execute("REPLACE INTO outputs VALUES (?, ?, ?)", (sha256, *output))
        self._database.execute("PRAGMA wal_checkpoint")  # Syncs it before the output appears.

    def is_empty(self) -> bool:
        query = "SELECT 1 FROM answers UNION ALL SELECT 1 FROM outputs LIMIT 1"
        return not self._database.execute(query).fetchone()


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """Locks or creates a journal. With no path it is temporary. One that stays empty is removed."""

    def refuse(problem: object) -> NoReturn:
        raise SettingsError(f"the journal {path or 'of this run'}: {problem}") from None

    if path:
        with file_errors("the journal", path), suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))  # It holds the replies.
    try:
        database = sqlite3.connect(path or "", timeout=0, isolation_level=None)
    except sqlite3.Error as error:
        refuse(error)
    try:
        # The lock is held until the process ends, and the log then needs no shared memory.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        database.executescript("BEGIN EXCLUSIVE; COMMIT;")
        [application], [version], [tables] = (
            database.execute(query).fetchone()
            for query in (
                *("PRAGMA application_id", "PRAGMA user_version"),
                "SELECT count(*) FROM sqlite_master",
            )
        )
        if not application and not tables:
            database.executescript(_SCHEMA)
        elif application != _APPLICATION_ID:
            refuse("it is another program's database; name another file with --journal")
        elif version > VERSION:
            refuse(f"it has version {version}, from a later Playhead; this one reads {VERSION}")
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        journal = Journal(database)
        try:
            yield journal
        finally:
            if path and journal.is_empty():
                database.execute("PRAGMA journal_mode = OFF")  # Removes the log.
                path.unlink(missing_ok=True)
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", "") == "SQLITE_BUSY":
            refuse("another run is writing it, and the same output")
        if getattr(error, "sqlite_errorname", "") == "SQLITE_CORRUPT":
            refuse("it is damaged; delete it, and every row will be asked again")
        refuse(f"{error}; check its disk, or name another file with --journal")
    finally:
        database.close()
