"""A private copy of the input's rows on disk, which also sorts the work.

The input is read once, so it may be a pipe or change meanwhile, and memory does not grow with it.
SQLite unlinks a temporary database as it makes it, so even `kill -9` leaves nothing behind.
"""

import hashlib
import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from playhead.errors import SettingsError
from playhead.server.batch.tables.table import Row

_SORTED_BYTES = 96  # Of each cell.


def place_in_queue(cells: Iterable[str], digest: bytes) -> bytes:
    """Returns a sort key that puts prompts which start alike together, and equal ones in one place.

    A long cell counts as its start and its hash, so the rows that share all of it stay together.
    """
    parts = []
    for cell in cells:
        data = cell.encode(errors="surrogatepass")
        is_long = len(data) > _SORTED_BYTES
        parts.append(data[:_SORTED_BYTES] + hashlib.sha256(data).digest()[:8] if is_long else data)
    return b"\0".join([*parts, digest])


class Spool:
    """The rows, numbered from 1, and a queue of those that need an answer."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._database = sqlite3.connect("")
        try:
            with _disk_errors():
                self._database.executescript(
                    "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE;"
                    "CREATE TABLE rows (number INTEGER PRIMARY KEY, row BLOB);"
                    "CREATE TABLE queue (place BLOB, number INTEGER);"
                )
                pickled = ((pickle.dumps(tuple(row)),) for row in rows)
                added = self._database.executemany("INSERT INTO rows (row) VALUES (?)", pickled)
        except BaseException:
            self.close()
            raise
        self.count = added.rowcount

    def rows(self) -> Iterator[Row]:
        with _disk_errors():
            for (row,) in self._database.execute("SELECT row FROM rows ORDER BY number"):
                yield Row(*pickle.loads(row))

    def enqueue(self, place: bytes, number: int) -> None:
        with _disk_errors():
            self._database.execute("INSERT INTO queue VALUES (?, ?)", (place, number))

    def queue(self) -> Iterator[tuple[Row, int]]:
        """Yields one row for each place in the queue, in order, with how many rows share it."""
        places = "SELECT min(number), count(*) FROM queue GROUP BY place ORDER BY place"
        with _disk_errors():
            for number, count in self._database.execute(places):
                found = self._database.execute("SELECT row FROM rows WHERE number = ?", (number,))
                yield Row(*pickle.loads(found.fetchone()[0])), count

    def close(self) -> None:
        self._database.close()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise SettingsError(
            f"the temporary copy of the input: {error}; set TMPDIR to a folder with room for it"
        ) from error
