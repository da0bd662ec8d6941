"""The formats of tables. Each module has `read` and `write`, and is imported on first use."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import PurePath
from typing import IO, NamedTuple

from playhead.errors import SettingsError
from playhead.server.batch.tables.table import Input, Output, ReadOptions

SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "xlsx",
}
# Reading or writing one of these as CSV would be no help.
_UNSUPPORTED = (".xls", ".xlsb", ".ods", ".numbers", ".feather", ".arrow", ".gz", ".zst", ".zip")


class Format(NamedTuple):
    """How to read and write one kind of file."""

    read: Callable[[IO[bytes], ReadOptions], Input]
    write: Callable[[IO[bytes], Output], None]
    check: Callable[[Output], None] = lambda output: None  # Refuses what it cannot hold.
    nests: bool = False  # A cell may be a map.


def format_by_name(flag: str, path: str) -> str | None:
    """Returns the format that a file's suffix stands for, if any."""
    suffix = PurePath(path).suffix.lower()
    if suffix in _UNSUPPORTED:
        raise SettingsError(
            f"{flag} {path}: a {suffix} file is not supported; use CSV, TSV, JSON Lines, JSON, "
            "Parquet or XLSX, or a pipe with -"
        )
    return SUFFIXES.get(suffix)


def format_by_content(file: IO[bytes]) -> str:
    """Returns the format of a file whose name does not tell, such as standard input."""
    start = file.read(4096).removeprefix(b"\xef\xbb\xbf").lstrip()
    file.seek(0)
    starts = {b"PAR1": "parquet", b"PK\x03\x04": "xlsx", b"{": "jsonl", b"[": "json"}
    delimited = "tsv" if b"\t" in start.partition(b"\n")[0] else "csv"
    return next((name for mark, name in starts.items() if start.startswith(mark)), delimited)


def load_format(name: str) -> Format:
    """Imports a format's library, or says how to install it."""
    modules = {"csv": "delimited", "tsv": "delimited", "json": "records", "jsonl": "records"}
    try:
        module = import_module(f"{__name__}.{modules.get(name, name)}")
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"a .{name} file needs {error.name}; install Playhead with its 'tables' extra, as in "
            "pip install '.[tables]'"
        ) from error
    match name:
        case "csv" | "tsv":
            delimiter = "," if name == "csv" else "\t"
            return Format(module.read, partial(module.write, delimiter=delimiter))
        case "json" | "jsonl":
            return Format(module.read, partial(module.write, as_array=name == "json"), nests=True)
        case "xlsx":
            return Format(module.read, module.write, module.check)
    return Format(module.read, module.write)
