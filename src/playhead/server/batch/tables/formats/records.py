"""JSON records, one on each line or all in an array. `ijson` reads an array a record at a time.

A number is read as an `int` or a `Decimal`, so it keeps every digit.
"""

import io
import json
from collections.abc import Iterator
from decimal import Decimal
from typing import IO, Any

import ijson

from playhead.server.batch.tables.columns import distinct_names
from playhead.server.batch.tables.table import (
    ABSENT,
    Input,
    Output,
    ReadOptions,
    Row,
    TableError,
    json_text,
    not_decodable,
)

_CHUNK = 1 << 18  # In characters.
_MOST_COLUMNS = 16_384  # Each row has a cell for each, so keys that are data would be quadratic.

_decode = json.JSONDecoder(parse_float=Decimal).decode


def read(file: IO[bytes], options: ReadOptions) -> Input:
    columns: list[str] = []
    return Input(columns, _rows(io.TextIOWrapper(file, options.encoding), columns))


def write(file: IO[bytes], output: Output, as_array: bool) -> None:
    names = distinct_names(output.columns)
    file.write(b"[" if as_array else b"")
    for number, row in enumerate(output.rows()):
        record = {name: cell for name, cell in zip(names, row, strict=True) if cell is not ABSENT}
        # Half of a surrogate pair gets the escape that it came as.
        text = json_text(record).encode(errors="backslashreplace")
        file.write((b",\n" if number else b"\n") + text if as_array else text + b"\n")
    file.write(b"\n]\n" if as_array else b"")


def _rows(text: IO[str], columns: list[str]) -> Iterator[Row]:
    """Yields a row for each record. A key gets its column when it is first seen."""
    seen: set[str] = set()
    try:
        is_array = text.read(_CHUNK).lstrip().startswith("[")
        text.seek(0)
        for place, record in _array_items(text) if is_array else _lines(text):
            if not isinstance(record, dict):
                raise TableError(f'{place}: a record must be an object, such as {{"text": "..."}}')
            columns += [key for key in record if key not in seen]
            seen.update(record)
            if len(columns) > _MOST_COLUMNS:
                raise TableError(f"{place}: the records have over {_MOST_COLUMNS:,} different keys")
            yield Row([record.get(name, ABSENT) for name in columns])
    except UnicodeError as error:
        raise not_decodable(error, getattr(text, "encoding", "")) from error


def _lines(text: IO[str]) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text, 1):
        # Files that were joined have a byte order mark in the middle.
        if content := line.removeprefix("\ufeff").strip():
            try:
                record = _decode(content)
            except (ValueError, ArithmeticError, RecursionError) as error:
                raise TableError(
                    f"line {number}: not valid JSON: {getattr(error, 'msg', error)}; give each "
                    "record a line of its own, or put them all in one array"
                ) from error
            yield f"line {number}", record


def _array_items(text: IO[str]) -> Iterator[tuple[str, Any]]:
    chunks = (chunk.encode() for chunk in iter(lambda: text.read(_CHUNK), ""))
    number = 0
    try:
        for number, item in enumerate(ijson.items(ijson.from_iter(chunks), "item"), 1):
            yield f"record {number}", item
    except (ijson.JSONError, ArithmeticError) as error:
        cause = str(error).partition("\n")[0]
        raise TableError(f"after record {number}: not valid JSON: {cause}") from error
