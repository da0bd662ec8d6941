"""Parquet, with PyArrow, a batch of rows at a time. Columns keep their types from file to file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from playhead.server.batch.tables.columns import distinct_names, find_columns
from playhead.server.batch.tables.table import (
    ABSENT,
    Input,
    Output,
    ReadOptions,
    Row,
    TableError,
    cell_text,
    encodable,
)

_BATCH_ROWS = 128  # A cell may be a whole document or an image.
_GROUP_ROWS, _GROUP_BYTES = 1 << 15, 1 << 24


@dataclass(frozen=True)
class _FineTime:
    """A timestamp, time or duration with nanoseconds, which Python's own types cannot hold."""

    nanoseconds: int
    coarse: Any  # Rounded down to microseconds.

    def __str__(self) -> str:
        if isinstance(self.coarse, timedelta):
            return f"{self.nanoseconds} ns"
        text = self.coarse.isoformat(timespec="microseconds")
        return re.sub(r"\.\d{6}", lambda found: f"{found[0]}{self.nanoseconds % 1000:03}", text)


def read(file: IO[bytes], options: ReadOptions) -> Input:
    with _arrow_errors("it cannot be read as Parquet"):
        # Without a buffer of a set size, a row group's whole column would be read at once.
        source = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    schema = source.schema_arrow
    find_columns(schema.names, options.wanted)
    return Input(schema.names, _rows(source), arrow_schema=schema)


def write(file: IO[bytes], output: Output) -> None:
    schema, rows = _schema(output), output.rows()
    with _arrow_errors("it cannot be written as Parquet"), pq.ParquetWriter(file, schema) as writer:
        group, size = [], 0
        while some := [*islice(rows, _BATCH_ROWS)]:
            arrays = map(_array, zip(*some, strict=True), schema.types)
            group.append(pa.Table.from_arrays([*arrays], schema=schema))
            size += group[-1].nbytes
            if size >= _GROUP_BYTES or len(group) * _BATCH_ROWS >= _GROUP_ROWS:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _rows(source: Any) -> Iterator[Row]:
    with _arrow_errors("it cannot be read as Parquet"):
        for batch in source.iter_batches(_BATCH_ROWS, use_threads=False):
            yield from (Row([*cells]) for cells in zip(*map(_cells, batch.columns), strict=True))


def _cells(column: Any) -> Sequence[Any]:
    """Returns a column's values. A time is Python's own, unless that would lose nanoseconds."""
    plain = _plain_type(column.type)
    column = column.cast(plain)
    if getattr(plain, "unit", None) != "ns":
        return [*column.to_pylist()]
    if pa.types.is_timestamp(plain):
        coarser = pa.timestamp("us", plain.tz)
    else:
        coarser = pa.time64("us") if pa.types.is_time(plain) else pa.duration("us")
    counts = column.cast(pa.int64()).to_pylist()
    values = pa.array([count and count // 1000 for count in counts], coarser).to_pylist()
    return [
        _FineTime(count, value) if count and count % 1000 else value
        for count, value in zip(counts, values, strict=True)
    ]


def _plain_type(stored: Any) -> Any:
    return stored.value_type if pa.types.is_dictionary(stored) else stored


def _schema(output: Output) -> Any:
    """Gives the input's columns the types that they had, and others one that fits every cell."""
    names, known = [*map(encodable, distinct_names(output.columns))], output.arrow_schema or []
    kinds: list[set[str]] = [set() for _ in names[len(known) :]]
    for row in output.rows():
        for found, cell in zip(kinds, row[len(known) :], strict=True):
            if cell is not None and cell is not ABSENT:
                found.add(_kind(cell))
    fields = [field.with_name(name) for field, name in zip(known, names, strict=False)]
    fields += map(pa.field, names[len(known) :], map(_common_type, kinds))
    # pandas finds its index and its own types there.
    metadata = getattr(known, "metadata", None) or {}
    return pa.schema(fields, {key: metadata[key] for key in metadata.keys() & {b"pandas"}})


def _kind(cell: Any) -> str:
    """Names the narrowest type that holds a cell exactly."""
    match cell:
        case bool():
            return "bool"
        case int() if abs(cell) <= 1 << 53:
            return "small int"  # A double holds it too.
        case int() if -(1 << 63) <= cell < 1 << 63:
            return "int64"
        case float():
            return "double"
        case Decimal() if Decimal(repr(float(cell))) == cell:
            return "double"
        case datetime():
            return "string" if cell.tzinfo else "timestamp[us]"
        case date():
            return "date32"
    return "string"


def _common_type(kinds: set[str]) -> Any:
    for name in ("int64", "double"):
        if kinds and kinds <= {"small int", name}:
            return pa.type_for_alias(name)
    return pa.type_for_alias(kinds.pop()) if len(kinds) == 1 else pa.string()


def _array(cells: Sequence[Any], stored: Any) -> Any:
    plain = _plain_type(stored)
    values = [None if cell is ABSENT else cell for cell in cells]
    if plain == pa.string():
        values = [None if each is None else encodable(cell_text(each)) for each in values]
    elif plain == pa.float64():
        values = [None if each is None else float(each) for each in values]
    elif getattr(plain, "unit", None) == "ns":
        values = [each.nanoseconds if isinstance(each, _FineTime) else each for each in values]
    return pa.array(values, plain).cast(stored)


@contextmanager
def _arrow_errors(problem: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise TableError(f"{problem}: {error!s:.300}") from error
