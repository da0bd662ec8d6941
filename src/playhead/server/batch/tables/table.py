"""A table as every format reads and writes it: columns by name, and rows of Python values."""

import base64
import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

ABSENT = ...  # The cell of a JSON record that lacks the key, which is not the same as null.
_MOST_DECIMALS = 76  # As in the widest decimal of Parquet.


class TableError(Exception):
    """A file cannot be read or written as a table. The caller adds the flag and the path."""


class Row(NamedTuple):
    """A row as it was read. It may have fewer cells than the table has columns."""

    cells: list[Any]
    problem: str = ""  # Why its cells cannot be trusted to be in their columns.


@dataclass(frozen=True)
class ReadOptions:
    """What a reader knows beside the file."""

    wanted: Sequence[str]  # The columns that the prompt names, by which a header is found.
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    literal_quotes: bool = False


@dataclass
class Input:
    """A table that is being read. Its rows come once, and may add columns as they come."""

    columns: list[str]
    rows: Iterator[Row]
    notices: list[str] = field(default_factory=list)
    is_grid: bool = False  # As a sheet is, whose empty rows are no records.
    is_delimited: bool = False  # Every cell is text, and may have a guard against formulas.
    arrow_schema: Any = None  # Of a Parquet file.


@dataclass(frozen=True)
class Output:
    """A table to write: the input's columns, then the added ones."""

    columns: Sequence[str]
    rows: Callable[[], Iterator[list[Any]]]  # A format with typed columns reads them twice.
    untyped_columns: int = 0  # So many come from delimited text, which spells numbers as text.
    arrow_schema: Any = None  # Of the input's columns.


def is_blank(cell: Any) -> bool:
    return cell is None or cell is ABSENT or (isinstance(cell, str) and not cell.strip())


def cell_text(cell: Any) -> str:
    """Returns a cell as a prompt or a CSV file shows it."""
    if isinstance(cell, str):
        return cell
    if cell is None or cell is ABSENT:
        return ""
    if isinstance(cell, bool | dict | list | tuple):
        return json_text(cell)
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, Decimal) and -_MOST_DECIMALS <= int(cell.as_tuple().exponent) < 0:
        return f"{cell:f}"  # `str` would write 0.0000001 as 1E-7.
    if isinstance(cell, bytes):
        try:
            return cell.decode()
        except UnicodeError:
            return base64.b64encode(cell).decode()
    return str(cell)


def json_text(value: Any) -> str:
    """Returns a value as JSON. `json.dumps` could write a `Decimal` only by rounding it."""
    if isinstance(value, dict):
        pairs = (f"{json_text(str(key))}: {json_text(each)}" for key, each in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(json_text, value))}]"
    if isinstance(value, Decimal):
        return cell_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    is_json = isinstance(value, str | int | float | None)
    return _encode(value if is_json else cell_text(value))


def encodable(text: str) -> str:
    """Spells out halves of surrogate pairs, which JSON can hold and UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def not_decodable(error: UnicodeError, encoding: str) -> TableError:
    return TableError(
        f"it is not text in {encoding.removesuffix('-sig')} ({getattr(error, 'reason', error)}); "
        "name its encoding, such as --encoding cp1252 for Excel's CSV or --encoding utf-16 for "
        "its Unicode text"
    )


_encode = json.JSONEncoder(ensure_ascii=False).encode
