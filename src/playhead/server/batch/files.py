"""What batch files and tables share: errors that name a flag, and standard input and output."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from playhead.errors import SettingsError

STANDARD_STREAM = "-"


@contextmanager
def file_errors(flag: str, path: Path | str) -> Iterator[None]:
    """Reports a failure to read or write a file as a `SettingsError` that names its flag."""
    try:
        yield
    except BrokenPipeError:  # The reader has left, which is no fault of the file's.
        raise
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"{flag} {path}: {getattr(error, 'strerror', '') or error}") from error


def copy_from_stdin(file: IO[bytes]) -> None:
    with file_errors("--input", STANDARD_STREAM):
        shutil.copyfileobj(sys.stdin.buffer, file)
        file.seek(0)


def copy_to_stdout(file: IO[bytes]) -> None:
    with file_errors("--output", STANDARD_STREAM):
        file.seek(0)
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()
